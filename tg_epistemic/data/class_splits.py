"""Files that say which classes are for training, validation and testing."""

import json
from pathlib import Path

from tg_epistemic.knowledge.names import find_collisions, normalize_name
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.tables import NULL_MARKERS, normalize_text, read_content_lines, read_pairs, read_text

SPLITS = ("train", "val", "test")
_ALIASES = {
    **dict.fromkeys(("training", "base"), "train"),
    **dict.fromkeys(("valid", "validation", "dev"), "val"),
    **dict.fromkeys(("testing", "novel"), "test"),
}


def normalize_split_name(name: str) -> str | None:
    """Returns `train`, `val` or `test` for a common spelling of those, and otherwise `None`."""
    name = _ALIASES.get(name.casefold(), name.casefold())
    return name if name in SPLITS else None


def read_lines(path: PathLike) -> list[str]:
    """Reads a file with one class on each line."""
    lines = list(read_content_lines(path).values())
    if not lines:
        raise ValueError(f"{path} lists no classes.")
    return lines


def read_class_split(path: PathLike) -> dict[str, list[str]]:
    """Reads the classes of each split.

    `path` is a table with the columns `class` and `split`; JSON such as `{"train": [...], "val": [...],
    "test": [...]}`; or a directory with `train.txt`, `val.txt` and `test.txt`, a class a line.
    """
    path = Path(path)
    if path.is_dir():
        pairs = [(name, split) for split in SPLITS for name in read_lines(path / f"{split}.txt")]
    elif path.suffix.lower() == ".json":
        pairs = _read_json_pairs(path)
    else:
        titles = ("class", "classname", "name", "label", "wnid"), ("split", "set", "subset")
        rows = read_pairs(path, titles)
        if row := next((row for row in rows if not row.cells[1] or row.cells[0] in NULL_MARKERS), None):
            raise ValueError(
                f"{path}, line {row.line}: expected a class and its split (got {row.cells}). If that is a title, write "
                'the header "class,split" below it.'
            )
        pairs = [(row.cells[0], row.cells[1]) for row in rows]
    if unknown := sorted({split for _, split in pairs if not normalize_split_name(split)}):
        raise ValueError(f"{path} names the splits {format_items(unknown)}. Expected train, val and test.")
    unique = dict.fromkeys((name, normalize_split_name(split)) for name, split in pairs)
    splits = {split: [name for name, name_split in unique if name_split == split] for split in SPLITS}
    check_disjoint(splits, path)
    return splits


def _read_json_pairs(path: Path) -> list[tuple[str, str]]:
    expected = f'{path} must hold {{"train": [classes], "val": [classes], "test": [classes]}}'
    try:
        content = json.loads(read_text(path), object_pairs_hook=tuple)  # A repeated key loses nothing.
    except json.JSONDecodeError as error:
        raise ValueError(f"{expected}: {error}") from error
    if not isinstance(content, tuple):
        raise ValueError(f"{expected}.")
    pairs = [(name, split) for split, names in content for name in (names if isinstance(names, list) else [names])]
    if invalid_names := [name for name, _ in pairs if not isinstance(name, str | int)]:
        raise ValueError(f"{expected}, but has {invalid_names[0]!r:.80}.")
    return [(normalize_text(str(name)), normalize_text(split)) for name, split in pairs]


def check_disjoint(splits: dict[str, list[str]], source: PathLike) -> None:
    """Raises a `ValueError` that names `source` if a split is empty, or a class is in several."""
    if empty_splits := [split for split, names in splits.items() if not names]:
        raise ValueError(f"{source} has no classes for {format_items(empty_splits)}.")
    names = [name for names in splits.values() for name in names]
    if collisions := find_collisions(names, map(normalize_name, names)):
        raise ValueError(
            f"{source} has classes in more than one split: {format_items(group[0] for group in collisions)}."
        )
