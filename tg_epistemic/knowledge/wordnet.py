"""WordNet 3.0's nouns, which ImageNet's class ids refer to.

NLTK finds and fetches the corpus. Its reader takes seconds to start and builds an object for every lemma, so
the two files needed here are read directly: an id is the byte offset of its line.
"""

import re
from dataclasses import dataclass
from functools import cache

from tg_epistemic.knowledge.names import split_words

_ID = re.compile(r"n\d{8}")
_SENSE = re.compile(r"(?P<lemma>.+)\.n\.(?P<number>\d+)")
_IMAGENET_SUBSETS = {
    1000: "imagenet-1k",
    11221: "imagenet-21k-miil",
    11821: "imagenet-12k",
    21841: "imagenet-22k",
    21842: "imagenet-22k-ms",
    21843: "imagenet-21k-goog",
}


@dataclass(frozen=True)
class Concept:
    """A class's synonyms and its definition."""

    lemmas: tuple[str, ...]
    gloss: str = ""


def is_id(name: str) -> bool:
    """Returns whether `name` has the form `n02084071`."""
    return _ID.fullmatch(name) is not None


def is_sense(name: str) -> bool:
    """Returns whether `name` has the form `mouse.n.04`."""
    return _SENSE.fullmatch(name) is not None


@cache
def get_imagenet_ids(num_classes: int = 1000) -> tuple[str, ...]:
    """Returns the ids of the ImageNet variant with `num_classes`, in classifier order, or an empty tuple."""
    from timm.data import ImageNetInfo

    subset = _IMAGENET_SUBSETS.get(num_classes)
    return tuple(ImageNetInfo(subset).label_names()) if subset else ()


def is_installed() -> bool:
    """Returns whether NLTK finds the corpus without a download."""
    return _find_corpus() is not None


def _find_corpus() -> str | None:
    import nltk

    for resource in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/"):
        try:
            nltk.data.find(resource)
        except LookupError:
            continue
        return resource
    return None


@cache
def _read_corpus_file(name: str) -> bytes:
    import nltk

    if not is_installed():
        nltk.download("wordnet", quiet=True)
    if (corpus := _find_corpus()) is None:
        raise OSError(
            "WordNet is not installed and could not be downloaded. With a network, run "
            "`python -m nltk.downloader wordnet`, or set NLTK_DATA to a directory with corpora/wordnet.zip."
        )
    with nltk.data.find(corpus + name).open() as file:
        return file.read()


def _read_record(wnid: str) -> tuple[list[str], str]:
    data = _read_corpus_file("data.noun")
    offset = int(wnid[1:])
    if not data.startswith(f"{wnid[1:]} ".encode(), offset):
        raise ValueError(f"{wnid!r} is not the id of a noun in WordNet 3.0.")
    fields, _, gloss = data[offset : data.index(b"\n", offset)].decode().partition(" | ")
    return fields.split(), gloss


@cache
def _load_imagenet_descriptions() -> dict[str, str]:
    from timm.data import ImageNetInfo

    # The large variant lacks one of ImageNet-1k's classes.
    small, large = (ImageNetInfo(_IMAGENET_SUBSETS[size]) for size in (1000, 21843))
    return small.label_descriptions(detailed=True, as_dict=True) | large.label_descriptions(detailed=True, as_dict=True)


def get_concept(wnid: str) -> Concept:
    """Returns the lemmas and the gloss, without its example sentences. ImageNet's classes need no download."""
    if description := _load_imagenet_descriptions().get(wnid):
        synonyms, _, gloss = description.partition(": ")
        lemmas = synonyms.split(", ")
    else:
        fields, gloss = _read_record(wnid)
        lemmas = [lemma.replace("_", " ") for lemma in fields[4 : 4 + 2 * int(fields[3], 16) : 2]]
    return Concept(tuple(lemmas), gloss.partition('"')[0].strip("; \r"))


def get_hypernyms(wnid: str, instances: bool = True) -> list[str]:
    """Returns the ids of the hypernyms and, with `instances`, of the instance hypernyms."""
    fields, _ = _read_record(wnid)
    return [f"n{fields[i + 1]}" for i, field in enumerate(fields) if field == "@" or (instances and field == "@i")]


@cache
def _load_lemma_index() -> dict[str, str]:
    return dict(line.split(" ", 1) for line in _read_corpus_file("index.noun").decode().splitlines())


def find_senses(name: str) -> dict[str, str]:
    """Returns the nouns that `name` can mean, from sense name (`mouse.n.01`) to id."""
    parts = [word.lower() for word in split_words(name)]
    for lemma in (name.lower(), *(separator.join(parts) for separator in ("_", "", "-"))):
        if fields := _load_lemma_index().get(lemma, "").split():
            return {f"{lemma}.n.{i:02}": f"n{offset}" for i, offset in enumerate(fields[-int(fields[1]) :], 1)}
    return {}


def resolve_id(name: str) -> str:
    """Returns the id for an id, a sense name such as `mouse.n.04`, or a noun with one sense."""
    if is_id(name):
        return name
    match = _SENSE.fullmatch(name)
    senses = find_senses(match["lemma"] if match else name)
    if match and 0 < int(match["number"]) <= len(senses):
        return list(senses.values())[int(match["number"]) - 1]
    if not senses:
        raise ValueError(f"WordNet has no noun {name!r}. Use its id, such as n02084071, or a synonym.")
    if len(senses) > 1 or match:
        choices = "".join(f"\n  {sense} or {wnid}: {get_concept(wnid).gloss}" for sense, wnid in senses.items())
        raise ValueError(f"{name!r} does not name one WordNet sense. Use one of:{choices}")
    return next(iter(senses.values()))


def get_display_name(name: str) -> str:
    """Returns the first lemma of an ImageNet id, and any other name unchanged."""
    return (*get_imagenet_lemmas(name), name)[0]


def get_imagenet_lemmas(name: str) -> tuple[str, ...]:
    """Returns the synonyms of an ImageNet id without a download, or an empty tuple for any other name."""
    return get_concept(name).lemmas if is_id(name) and name in _load_imagenet_descriptions() else ()


def find_imagenet_id(lemmas: str) -> str | None:
    """Returns the ImageNet-1k class that has exactly these synonyms, as in `goldfinch, Carduelis carduelis`."""
    wnids = _group_imagenet_ids_by_lemmas().get(lemmas, [])
    return wnids[0] if len(wnids) == 1 else None


@cache
def _group_imagenet_ids_by_lemmas() -> dict[str, list[str]]:
    wnids: dict[str, list[str]] = {}
    for wnid in get_imagenet_ids():
        wnids.setdefault(", ".join(get_concept(wnid).lemmas), []).append(wnid)
    return wnids
