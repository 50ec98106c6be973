"""Files that list images, with a path and a label on each line."""

import os
import re
from itertools import dropwhile
from pathlib import Path

from tg_epistemic.data.class_splits import normalize_split_name
from tg_epistemic.data.images import EXTENSIONS, ImageSet, encode_labels
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.tables import NULL_MARKERS, Row, read_content_lines, read_pairs

_ACCEPTED_TITLES = (
    ("path", "filename", "filepath", "imagepath", "image", "file", "img"),
    ("label", "class", "classname", "labelname", "category", "target", "classid", "labelid"),
)
_SPACE_SEPARATED_ROW = re.compile(
    rf'"?(?P<path>.+(?:{"|".join(map(re.escape, EXTENSIONS))}))"?(?P<gap>\s+)"?(?P<label>[^"\s,;|].*?)"?[\s,;]*',
    re.IGNORECASE,
)
_PATH_LIKE = re.compile(r"\S*([^\W\d][/\\]\w|\w\.[A-Za-z]\w{1,4}(\s|$))")


def read_list(file: PathLike, root: PathLike | None = None) -> ImageSet:
    """Reads a list of images and their labels.

    If the labels are numbers and each has a directory of its own, the directories name the classes.

    Args:
        file: A file of "path label" lines, or a table with the columns `path` and `label`.
        root: The directory that the paths are relative to. The default is the file's.
    """
    rows = list(dropwhile(_is_title_or_header, _read_rows(file)))
    if not rows:
        raise ValueError(f"{file} has no lines with an image path and a label.")
    for row in rows:
        if row.cell(1) in {"", *NULL_MARKERS} or not row.cell(0).lower().endswith(EXTENSIONS):
            raise ValueError(f"{file}, line {row.line}: expected an image path and a label (got {row.cells}).")
    paths = [os.path.join(root or Path(file).parent, row.cells[0].replace("\\", "/")) for row in rows]
    if missing_paths := [path for path in paths if not os.path.isfile(path)]:
        raise FileNotFoundError(f"{file} lists images that do not exist: {format_items(missing_paths, limit=3)}.")
    names = [row.cells[1] for row in rows]
    if all(re.fullmatch(r"\d+(\.0)?", name) for name in names):
        names = [name.removesuffix(".0") for name in names]
        directory_names = [os.path.basename(os.path.dirname(path)) for path in paths]
        pairs = set(zip(directory_names, map(int, names), strict=True))
        if len(pairs) == len(set(directory_names)) == len({label for _, label in pairs}):
            names = directory_names
    return ImageSet(paths, *encode_labels(names))


def _is_title_or_header(row: Row) -> bool:
    """A row that starts with a path, or has a numeric label, is data even if it is malformed."""
    first_cell = row.cell(0)
    return not (first_cell.lower().endswith(EXTENSIONS) or _PATH_LIKE.match(first_cell) or row.cell(1).isdecimal())


def _read_rows(file: PathLike) -> list[Row]:
    lines = read_content_lines(file)
    matches = {number: match for number, line in lines.items() if (match := _SPACE_SEPARATED_ROW.fullmatch(line))}
    if all("\t" in match["gap"] for match in matches.values()):
        return read_pairs(file, _ACCEPTED_TITLES)
    labels = [match["label"].split() for match in matches.values()]
    if all(len(words) > 1 and (words[0].isdecimal() or normalize_split_name(words[-1])) for words in labels):
        raise ValueError(
            f"{file} seems to have more columns than a path and a label, as in {lines[min(matches)]!r}. Separate them "
            'by commas, under a header such as "path,label,split".'
        )
    return [
        Row(number, list(matches[number].group("path", "label")) if number in matches else [line])
        for number, line in lines.items()
    ]
