"""Reading selected rows of a GloVe, word2vec or fastText text file."""

import gzip
import io
import re
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Container
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import IO

import numpy as np

from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.tables import is_comment

SUFFIXES = (".txt", ".vec", ".tsv", ".gz", ".zip", ".bin")
_SAMPLE_LINE_COUNT = 50
_MAX_TOKEN_LENGTH = 200


def normalize_token(token: str) -> str:
    """Returns a key that is equal for `Post-it`, `post_it` and `postit`, but not for `A-` and `A`, or `-1` and `1`."""
    token = unicodedata.normalize("NFC", token).lower().replace("_", "").replace(" ", "")
    return token[:1] + token[1:-1].replace("-", "") + token[1:][-1:]


def read_vectors(path: PathLike, keys: Container[str]) -> dict[str, dict[str, np.ndarray]]:
    """Returns the vectors of the tokens whose `normalize_token` is in `keys`, by key and then by token.

    Only those rows, and the first and last rows, are parsed and validated.
    """
    try:
        # word2vec truncates long tokens in the middle of a character.
        with io.TextIOWrapper(_open_binary(Path(path)), encoding="utf-8-sig", errors="replace") as file:
            return _scan_rows(file, keys, path)
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged or truncated: {error}") from error


def _open_binary(path: Path) -> IO[bytes]:
    if path.parent.suffix.lower() == ".zip" and path.parent.is_file():
        return zipfile.Path(path.parent, path.name).open("rb")
    if path.suffix.lower() == ".gz":
        return gzip.open(path)  # type: ignore[return-value]
    if path.suffix.lower() != ".zip":
        return path.open("rb")
    with zipfile.ZipFile(path) as archive:  # An open member keeps the file open.
        members = [name for name in archive.namelist() if name.lower().endswith((".txt", ".vec", ".tsv"))]
        members = [name for name in members if not name.lower().startswith(("__macosx", "readme", "license"))]
        if len(members) != 1:
            raise ValueError(
                f"{path} must hold one vector file (got [{format_items(members)}]). Name one: {path}/<file>."
            )
        return archive.open(members[0])


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _count_trailing_numbers(line: str) -> int:
    return len(list(takewhile(_is_number, reversed(line.split()[1:]))))


def _is_header(line: str, channels: int) -> bool:
    """Returns whether a leading line is word2vec's `count channels`, a data frame's header, a comment or a title."""
    fields = line.split()
    if len(fields) == 2 and fields[0].isdecimal() and fields[1] == str(channels):
        return True
    if channels > 3 and fields[-channels:] == [str(column) for column in range(channels)]:
        return True
    if _count_trailing_numbers(line) >= channels:
        return False
    return is_comment(line) or (
        len(fields) > 1 and not any(_is_number(field.replace(",", ".")) for field in fields[1:])
    )


def _parse_row(line_number: int, line: str, channels: int, path: PathLike) -> tuple[str, np.ndarray]:
    token, *values = line.strip(" \t\n").rsplit(None, channels)
    try:
        vector = np.array(values, dtype=np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    # A token may contain spaces, as in "windows 7", but a decimal fraction at its end is a surplus value.
    has_extra_value = re.search(r"\s-?\d*\.\d+$", token) is not None
    if len(vector) != channels or has_extra_value or not np.isfinite(vector).all():
        raise ValueError(
            f"{path}, line {line_number}: expected a word and {channels} finite numbers (got {line.strip()!r:.60}). "
            "Is the file truncated?"
        )
    return token, vector


def _scan_rows(file: IO[str], keys: Container[str], path: PathLike) -> dict[str, dict[str, np.ndarray]]:
    lines = ((number, line) for number, line in enumerate(file, start=1) if not line.isspace())
    first_lines = list(islice(lines, _SAMPLE_LINE_COUNT))
    counts = Counter(_count_trailing_numbers(line) for _, line in first_lines)
    channels = max(counts, key=lambda count: (count > 0, counts[count], count), default=0)
    first_rows = list(dropwhile(lambda row: _is_header(row[1], channels), first_lines))
    if channels == 0 or not first_rows or "\0" in first_lines[0][1]:
        raise ValueError(f"{path} is not a UTF-8 text file with a word and its numbers on each line.")
    _parse_row(*first_rows[0], channels, path)

    vectors: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for number, line in chain(first_rows, lines):
        if normalize_token("".join(line[:_MAX_TOKEN_LENGTH].split(None, 1)[:1])) in keys:
            token, vector = _parse_row(number, line, channels, path)
            if vector.any():
                vectors[normalize_token(token)].setdefault(token, vector)
    _parse_row(number, line, channels, path)  # A truncated last line means that words are missing.
    return dict(vectors)
