"""Splitting, comparing and validating class names."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property

from tg_epistemic.utils.messages import format_items

DESCRIPTION_HINT = "Describe them in other words with `descriptions`, which maps a name to a text."

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NUMBER_PREFIX = re.compile(r"^\d+\.(?=[^\W\d])")  # As in CUB's and Caltech-256's "001.ak47".
_PLUS_JOINED_WORDS = re.compile(r"[^\W\d]+(\+[^\W\d]+)+")  # As in AwA2's "killer+whale".
_SEPARATING_HYPHENS = re.compile(r"(?<=.)-+|^-+(?!\d)")
_MISSING_VALUE_REPRS = ("None", "nan", "<NA>", "NaT")


def to_name(value: object) -> str | None:
    """Converts a class name or number to text. A missing value (`None`, NaN, pandas' `NA`) gives `None`."""
    if isinstance(value, str):
        return str(value)
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and value.is_integer():  # pandas stores integers as floats if one is missing.
        value = int(value)
    return None if str(value) in _MISSING_VALUE_REPRS else str(value)


def to_name_list(names: Iterable[str]) -> list[str]:
    """Converts class names to a list of `str`, and refuses a single string, no names, and blank or missing names."""
    values = [] if isinstance(names, str) else list(names)
    if not values:
        raise ValueError(f"`names` must be a non-empty list of class names (got {names!r}).")
    converted = [to_name(value) or "" for value in values]
    for index, name in enumerate(converted):
        if not name.strip():
            raise ValueError(f"A class name must not be blank or missing (got {values[index]!r} at index {index}).")
    return converted


def check_unique(names: Sequence[str]) -> None:
    """Raises a `ValueError` if a name occurs more than once."""
    if repeated := find_collisions(names, names):
        raise ValueError(f"These classes are listed more than once: {format_items(group[0] for group in repeated)}.")


def split_words(name: str) -> list[str]:
    """Splits `Alarm_Clock`, `alarm+clock` and `AlarmClock` into two words each. Letter case is kept."""
    name = _NUMBER_PREFIX.sub("", unicodedata.normalize("NFC", name))
    parts = _CAMEL_CASE_BOUNDARY.sub(" ", _replace_separators(name))
    return [word for word in re.split(r"[\s.,/()]+", parts) if word] or [name]


def to_phrase(name: str) -> str:
    """Returns the name's words in lower case, for a text encoder."""
    return " ".join(split_words(name)).lower()


def normalize_name(name: str) -> str:
    """Returns a key that is equal for names that differ only in letter case, separators and Unicode form."""
    words = _replace_separators(unicodedata.normalize("NFKC", name))
    words = re.sub(r"(?<=\d)\s+(?=\d)", "_", words)  # "1 11" is not "11 1".
    return re.sub(r"\s+|(?<=[^\W\d])\.(?=\w)|(?<=\w)\.(?=[^\W\d])|\.$", "", words).casefold()


def _replace_separators(name: str) -> str:
    """Replaces `_`, and the `+` and `-` that join words, with spaces. Those in `CD4+CD8-` and `-1` are signs."""
    words = []
    for word in re.split(r"[\s_]+", name):
        is_signed = word.endswith(("+", "-")) and word.strip("+-") != ""
        if _PLUS_JOINED_WORDS.fullmatch(word):
            words.append(word.replace("+", " "))
        else:
            words.append(word if is_signed else _SEPARATING_HYPHENS.sub(" ", word))
    return " ".join(words).strip() or name


def find_collisions(names: Iterable[str], keys: Iterable[Hashable]) -> list[list[str]]:
    """Returns the groups of names that share a key."""
    groups = defaultdict(list)
    for name, key in zip(names, keys, strict=True):
        groups[key].append(name)
    return [group for group in groups.values() if len(group) > 1]


class NameIndex:
    """Finds names in a list. A name that is not there matches the only one that has the same `normalize_name`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._indices = {name: index for index, name in enumerate(names)}

    def get(self, name: str) -> int | None:
        """Returns the index of `name`, or `None` if it is absent or ambiguous."""
        return self._indices[name] if name in self._indices else self._normalized_indices.get(normalize_name(name))

    @cached_property
    def _normalized_indices(self) -> dict[str, int | None]:
        indices: dict[str, int | None] = {}
        for name, index in self._indices.items():
            key = normalize_name(name)
            indices[key] = None if key in indices else index
        return indices


def select_descriptions(names: Iterable[str], descriptions: Mapping[str, str] | None) -> dict[str, str]:
    """Returns the descriptions of those `names` that have one. The keys are compared by `normalize_name`."""
    if not descriptions:
        return {}
    texts = {name: to_name(text) for name, text in descriptions.items()}
    texts_by_key = {normalize_name(name): text for name, text in texts.items()}
    return {name: text for name in names if (text := texts.get(name) or texts_by_key.get(normalize_name(name)))}


def apply_descriptions(names: Iterable[str], descriptions: Mapping[str, str] | None) -> dict[str, str]:
    """Maps each name to its description, or to itself if it has none."""
    texts = {name: name for name in names}
    return texts | select_descriptions(texts, descriptions)


def check_descriptions(classes: Sequence[str], descriptions: Mapping[str, str] | None) -> None:
    """Raises a `ValueError` if a key of `descriptions` is none of `classes`, since it would have no effect."""
    keys = set(map(normalize_name, classes)) if descriptions else set()
    if unknown_names := [name for name in descriptions or () if normalize_name(name) not in keys]:
        matches = difflib.get_close_matches(unknown_names[0], classes, n=1)
        hint = f" Is {unknown_names[0]!r} meant to be {matches[0]!r}?" if matches else ""
        raise ValueError(
            f"There are descriptions of {format_items(unknown_names)}, but no such classes. "
            f"Correct or remove them.{hint}"
        )


def require_meaningful_names(classes: Sequence[str], descriptions: Mapping[str, str] | None) -> None:
    """Raises a `ValueError` if all classes are numbers, whose text vectors would be noise."""
    if all(text.removeprefix("train ").isdecimal() for text in apply_descriptions(classes, descriptions).values()):
        raise ValueError(
            f"The classes {format_items(classes, limit=3)} are numbers, which have no meaning. {DESCRIPTION_HINT}"
        )
