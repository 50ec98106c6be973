"""Class vectors from a word-vector file."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tg_epistemic.knowledge import wordnet
from tg_epistemic.knowledge.names import find_collisions, split_words
from tg_epistemic.knowledge.vector_file import normalize_token, read_vectors
from tg_epistemic.knowledge.wordnet import Concept
from tg_epistemic.utils.storage import PathLike

_MIN_COMPOUND_PART_LENGTH = 4
_FUNCTION_WORDS = re.compile(
    r"\b(a|an|and|any|are|as|at|by|for|from|has|having|in|is|it|its|of|on|or|that|the|to|used|which|with)\b"
)


def _iterate_word_forms(word: str) -> Iterator[str]:
    """Yields the word, then its possible singulars."""
    yield word
    for ending, replacement in (("'s", ""), ("s", ""), ("es", ""), ("ies", "y")):
        if word.lower().endswith(ending) and len(word) > len(ending) + 2:
            yield word[: -len(ending)] + replacement


def _list_compound_splits(word: str) -> list[tuple[str, str]]:
    indices = range(_MIN_COMPOUND_PART_LENGTH, len(word) - _MIN_COMPOUND_PART_LENGTH + 1)
    return [(word[:index], word[index:]) for index in indices]


def _extract_content_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]{2,}", _FUNCTION_WORDS.sub("", text.lower()))


def _average(vectors: Iterable[np.ndarray | None]) -> np.ndarray | None:
    known = [vector for vector in vectors if vector is not None]
    return np.mean(known, axis=0) if known else None


class _Vocabulary:
    """The rows of a vector file that `concepts` can need."""

    def __init__(self, path: PathLike, concepts: Iterable[Concept]) -> None:
        spellings: set[str] = set()
        for concept in concepts:
            spellings.update(_extract_content_words(concept.gloss))
            for lemma in concept.lemmas:
                parts = split_words(lemma)
                spellings.update(
                    parts, [lemma, "".join(parts)], *(half for part in parts for half in _list_compound_splits(part))
                )
        self._rows = read_vectors(
            path, {normalize_token(form) for spelling in spellings for form in _iterate_word_forms(spelling)}
        )

    def embed_word(self, word: str) -> np.ndarray | None:
        for form in _iterate_word_forms(word):
            if tokens := self._rows.get(normalize_token(form)):
                return tokens.get(form.lower(), next(iter(tokens.values())))
        return None

    def embed_phrase(self, phrase: str) -> tuple[np.ndarray | None, str]:
        """Returns the vector of `phrase` as one token, or else the mean of its words, and a note on any fallback."""
        parts = split_words(phrase)
        for token in (phrase, "".join(parts)):
            if (vector := self.embed_word(token)) is not None:
                return vector, ""
        vectors = [self.embed_word(part) for part in parts]
        fallbacks = []
        for i, part in enumerate(parts):
            if vectors[i] is None:
                known = (
                    pair
                    for pair in _list_compound_splits(part)
                    if all(self.embed_word(half) is not None for half in pair)
                )
                pair = max(known, key=lambda pair: min(map(len, pair)), default=())
                vectors[i] = _average(map(self.embed_word, pair))
                fallbacks.append(f"read {part!r} as {' '.join(pair)!r}" if pair else f"left out {part!r}")
        return _average(vectors), ", ".join(fallbacks)

    def embed_lemmas(self, concept: Concept) -> np.ndarray | None:
        return _average(self.embed_phrase(lemma)[0] for lemma in concept.lemmas)

    def embed_gloss(self, concept: Concept) -> np.ndarray | None:
        return _average(map(self.embed_word, _extract_content_words(concept.gloss)))


def embed_with_file(
    path: PathLike, concepts: Mapping[str, Concept], wnids: Mapping[str, str], inherit: bool = True
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the vectors of the classes that have one, and a note for each that came from a fallback.

    `wnids` holds the ids of those classes that are WordNet's. With `inherit` they fall back on a hypernym.
    """
    vocabulary = _Vocabulary(path, concepts.values())
    vectors: dict[str, np.ndarray] = {}
    notes: dict[str, str] = {}
    for name, concept in concepts.items():
        if name not in wnids:
            vector, note = vocabulary.embed_phrase(concept.lemmas[0])
        else:
            vector = vocabulary.embed_lemmas(concept)
            note = ""
            if vector is None:
                vector = vocabulary.embed_gloss(concept)
                note = "from its gloss"
        if vector is not None:
            vectors[name] = vector
            if note:
                notes[name] = note

    # Different senses of one word, such as ImageNet's two cranes, differ only in their glosses.
    for group in find_collisions(vectors, (vector.tobytes() for vector in vectors.values())):
        for name in group:
            if name not in notes and (gloss := vocabulary.embed_gloss(concepts[name])) is not None:
                vectors[name] = (vectors[name] + gloss) / 2
                notes[name] = "from its lemmas and its gloss"

    missing_names = [name for name in wnids if inherit and name not in vectors]
    parents = {name: parent for name in missing_names for parent in wordnet.get_hypernyms(wnids[name])}
    if parents:
        inherited, _ = embed_with_file(path, {name: wordnet.get_concept(i) for name, i in parents.items()}, parents)
        vectors.update(inherited)
        notes.update(dict.fromkeys(inherited, "from its hypernym"))
    return vectors, notes
