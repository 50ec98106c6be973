"""Class vectors from a word-vector file or a text encoder."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tg_epistemic.knowledge import text_encoder, vector_file, wordnet
from tg_epistemic.knowledge.names import DESCRIPTION_HINT, apply_descriptions, find_collisions, to_name_list, to_phrase
from tg_epistemic.knowledge.text_tower import TextTower
from tg_epistemic.knowledge.vision_language import is_vision_language
from tg_epistemic.knowledge.word_vectors import embed_with_file
from tg_epistemic.knowledge.wordnet import Concept
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.tables import NULL_MARKERS, read_pairs

Vectors = Any
"""A word-vector file; a sentence-transformers or vision-language model, its name or its directory; or `None`."""

_DESCRIPTION_TITLES = (
    ("class", "classname", "name", "label", "folder"),
    ("description", "text", "gloss", "definition"),
)


@dataclass(frozen=True)
class ClassVectors:
    """The result of `class_vectors`.

    Attributes:
        values: A vector for each name, `[names, channels]`.
        notes: By name, how its vector was derived if the name's own words had none.
    """

    values: Tensor
    notes: dict[str, str]


def get_vectors_name(vectors: Vectors) -> str | None:
    """Returns the absolute path or the model name that identifies `vectors`, or `None` for a model object."""
    if vectors is None:
        return text_encoder.DEFAULT_ENCODER
    if not isinstance(vectors, str | os.PathLike):
        return None
    return os.path.abspath(vectors) if _is_vector_file(vectors) or os.path.isdir(vectors) else os.fspath(vectors)


def resolve_vector_source(vectors: Vectors) -> Vectors:
    """Returns the absolute path of a file or directory, the name of a text encoder, a `TextTower` or a model object."""
    if hasattr(vectors, "text_tower"):  # It is a Backbone.
        if vectors.text_tower is None:
            raise ValueError(f"{vectors.name} has no text tower, so it gives no class vectors.")
        return vectors.text_tower
    name = get_vectors_name(vectors)
    if name is None:
        if not isinstance(vectors, TextTower) and not callable(getattr(vectors, "encode", None)):
            raise ValueError(
                f"`vectors` must be a word-vector file, a model's name or a model (got a {type(vectors).__name__}). "
                "For class vectors that you already have, use KnowledgeGraph.from_embeddings."
            )
        return vectors
    is_tower = name != text_encoder.DEFAULT_ENCODER and not _is_vector_file(name) and is_vision_language(name)
    return TextTower(name) if is_tower else name


def _is_vector_file(vectors: PathLike) -> bool:
    return os.path.isfile(vectors) or Path(vectors).suffix.lower() in vector_file.SUFFIXES


def read_descriptions(path: PathLike) -> dict[str, str]:
    """Reads a table with the columns `class` and `description`. A class may have an empty description."""
    rows = read_pairs(path, _DESCRIPTION_TITLES, multiline=True)
    pairs = dict.fromkeys(tuple(row.cells) for row in rows if row.cells[1] not in {"", "NA", *NULL_MARKERS})
    names = [name for name, _ in pairs]
    if repeated := find_collisions(names, names):
        raise ValueError(f"{path} has more than one description of {format_items(group[0] for group in repeated)}.")
    return {name: " ".join(text.split()) for name, text in pairs}


def class_vectors(
    names: Sequence[str],
    vectors: Vectors = None,
    descriptions: Mapping[str, str] | None = None,
    optional: Collection[str] = (),
    inherit: bool = True,
) -> ClassVectors:
    """Returns a vector for each class.

    A name is split into words at separators and at camel case. A WordNet id or sense name stands for its lemmas and
    gloss. Vectors that come from a fallback are reported in a warning and in the result's `notes`.

    Args:
        names: The classes.
        vectors: A GloVe, word2vec or fastText text file (plain, `.gz` or `.zip`), a sentence-transformers model, or a
            vision-language model. The default is `all-MiniLM-L6-v2`.
        descriptions: By class name, a text or a WordNet id to encode instead of the name.
        optional: Classes that get a row of zeros, and no error, if the file has no vector for them.
        inherit: Whether a WordNet class that the file lacks takes its hypernym's vector, which needs WordNet.
    """
    names = to_name_list(names)
    texts = apply_descriptions(names, descriptions)
    wnids = {
        name: wordnet.resolve_id(text) for name, text in texts.items() if wordnet.is_id(text) or wordnet.is_sense(text)
    }
    concepts = {name: wordnet.get_concept(wnids[name]) if name in wnids else Concept((texts[name],)) for name in names}
    source = resolve_vector_source(vectors)
    if isinstance(source, TextTower):
        return ClassVectors(source.embed(_get_prompt_phrases(names, texts, concepts)), {})
    if not isinstance(source, str) or not _is_vector_file(source):
        sentences = [text_encoder.format_sentence(concepts[name]) for name in names]
        return ClassVectors(text_encoder.encode_texts(source, sentences), {})

    rows, notes = embed_with_file(source, concepts, wnids, inherit)
    unknown_texts = {name: text for name, text in texts.items() if name not in rows and name not in wnids}
    fallback_rows = _embed_wordnet_senses(source, unknown_texts)
    rows |= fallback_rows
    notes |= dict.fromkeys(fallback_rows, "from WordNet's synonyms, gloss or hypernym")
    absent_names = [name for name in names if name not in rows]
    if missing_names := [name for name in absent_names if name not in optional or not rows]:
        raise ValueError(
            f"{Path(source).name} has no vector for the classes {format_items(missing_names)}. {DESCRIPTION_HINT}"
        )
    notes |= dict.fromkeys(absent_names, "no vector")
    if notes:
        examples = (f"{_format_name(name, concepts[name])}: {note}" for name, note in notes.items())
        warnings.warn(
            f"{Path(source).name} lacks or confuses the words of {len(notes):,} of {len(names):,} classes, "
            f"and {len(absent_names):,} have no vector at all: {format_items(examples, limit=3)}.",
            stacklevel=2,
        )
    zeros = np.zeros_like(next(iter(rows.values())))
    return ClassVectors(torch.from_numpy(np.stack([rows.get(name, zeros) for name in names])), notes)


def _embed_wordnet_senses(path: str, texts: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Embeds the texts that have exactly one sense in WordNet, if it is installed."""
    if not texts or not wordnet.is_installed():
        return {}
    wnids = {name: wordnet.resolve_id(text) for name, text in texts.items() if len(wordnet.find_senses(text)) == 1}
    concepts = {name: wordnet.get_concept(wnid) for name, wnid in wnids.items()}
    return embed_with_file(path, concepts, wnids)[0] if wnids else {}


def _get_prompt_phrases(names: Sequence[str], texts: Mapping[str, str], concepts: Mapping[str, Concept]) -> list[str]:
    """Returns each class's text for a prompt: its name's words, its description as written, or its first lemma."""
    phrases = {
        name: concept.lemmas[0] if concept.gloss or texts[name] != name else to_phrase(name)
        for name, concept in concepts.items()
    }
    for group in find_collisions(phrases, map(str.lower, phrases.values())):  # Such as ImageNet's two cranes.
        phrases |= {name: text_encoder.format_sentence(concepts[name]) for name in group}
    return [phrases[name] for name in names]


def _format_name(name: str, concept: Concept) -> str:
    return f"{name} ({concept.lemmas[0]})" if concept.gloss else name
