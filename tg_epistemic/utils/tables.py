"""Reading delimited text files as users save them, and formatting Markdown tables."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from tg_epistemic.utils.storage import PathLike

QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
NULL_MARKERS = frozenset({"NULL", "(null)", "\\N", "NaN", "<NA>", "#N/A"})  # As databases and pandas export them.
_COMMENT = re.compile(r"\s*(#(\s|#|$)|```|[-+|: ]*---[-+|: ]*$)")  # A name may start with "#", as "#2 pencil" does.
_MAX_TITLE_ROWS = 10
_DELIMITER_SAMPLE_LINES = 100


class Row(NamedTuple):
    """The cells of a row, and the 1-based number of the line on which it starts."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        """Returns the cell at index `column`, or an empty string if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    """The data rows, and the column titles after `normalize_header`. `titles` is empty if there is no header."""

    titles: list[str]
    rows: list[Row]


def read_text(path: PathLike) -> str:
    r"""Reads a UTF-8 file, which may be gzipped. The byte-order mark is removed, and every line ends with `\n`."""
    open_file = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8. ({error})") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged or truncated: {error}") from error


def read_content_lines(path: PathLike) -> dict[int, str]:
    """Returns the normalised lines by line number, without comments and without lines that have only delimiters."""
    lines = enumerate(map(normalize_text, read_text(path).split("\n")), start=1)
    return {number: line for number, line in lines if line.strip(' \t,;"') and not is_comment(line)}


def normalize_text(text: str) -> str:
    """Composes accents (NFC), replaces no-break spaces and strips surrounding whitespace."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def normalize_header(title: str) -> str:
    """Removes letter case and separators, so that `Parent name` and `parent_name` are equal."""
    return re.sub(r"[\W_]", "", title.casefold())


def is_comment(line: str) -> bool:
    """Returns whether the line starts with `#` and then whitespace or `#`, or is a Markdown fence or rule."""
    return _COMMENT.match(line) is not None


def read_table(path: PathLike, is_header: Callable[[list[str]], bool]) -> Table:
    """Reads a CSV or TSV file, without its comments, its empty rows and the title lines above its header.

    Args:
        path: The file, which may be gzipped. The delimiter is a tab, a semicolon, a comma or `|`.
        is_header: Receives the normalised cells of one of the first rows, and returns whether they are the header.
    """
    lines = read_text(path).split("\n")
    rows = [row for row in _parse_rows(lines, path) if any(row.cells)]
    data_rows = [row for row in rows if not is_comment(lines[row.line - 1])]
    for candidate in rows[:_MAX_TITLE_ROWS]:  # A header may be written as a comment.
        titles = [normalize_header(cell) for cell in candidate.cells]
        if is_header(titles):
            rows_above = [row for row in data_rows[:_MAX_TITLE_ROWS] if row.line < candidate.line and row.cell(1)]
            rows_below = [row for row in data_rows if row.line > candidate.line and row.cells != candidate.cells]
            cells_above = {cell for row in rows_above for cell in row.cells if cell}
            # If they share a value, the rows above are data and so is this row: classes can be named "label".
            if not cells_above or all(cells_above.isdisjoint(row.cells) for row in rows_below):
                return Table(titles, rows_below)
    return Table([], data_rows)


def _parse_rows(lines: list[str], path: PathLike) -> Iterator[Row]:
    delimiter = _detect_delimiter(lines)
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _has_literal_quotes(lines) else csv.QUOTE_MINIMAL
    terminated_lines = ((line.replace('"', "") if is_comment(line) else line) + "\n" for line in lines)
    reader = csv.reader(terminated_lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    previous_limit = csv.field_size_limit(2**31 - 1)
    line_number = 1
    try:
        for cells in reader:
            yield Row(line_number, list(map(normalize_text, cells)))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line_number}: a quote must be closed at the end of its cell. ({error})"
        ) from error
    finally:
        csv.field_size_limit(previous_limit)


def _detect_delimiter(lines: list[str]) -> str:
    content_lines = (line for line in lines if not is_comment(line))
    sample = [QUOTED_CELL.sub("", line) for line in islice(content_lines, _DELIMITER_SAMPLE_LINES)]
    return max("\t;,|", key=lambda delimiter: sum(delimiter in line for line in sample))


def _has_literal_quotes(lines: list[str]) -> bool:
    """Returns whether a TSV file is unquoted: it has a constant column count, and a cell that is invalid as quoted."""
    content_lines = (line for line in lines if line.strip() and not is_comment(line))
    table_lines = list(dropwhile(lambda line: "\t" not in line, content_lines))
    if len({line.count("\t") for line in table_lines}) != 1:
        return False
    cells = (cell for line in table_lines if '"' in line for cell in line.split("\t"))
    return any('"' in cell and not QUOTED_CELL.fullmatch(cell.strip()) for cell in cells)


def extract_pairs(
    path: PathLike, table: Table, columns: Sequence[int], header: str, multiline: bool = False
) -> list[Row]:
    """Returns each row with the cells of two columns only. The second cell may be empty.

    Args:
        path: The file, for error messages.
        table: The file's table.
        columns: The indices of the two columns.
        header: The expected header, for error messages.
        multiline: Whether the second cell may span several lines.
    """
    pairs = []
    for row in table.rows:
        first, second = map(row.cell, columns)
        if "\n" in first or ("\n" in second and not multiline):
            raise ValueError(f"{path}, line {row.line}: a quote is not closed on this line.")
        if not first or any(row.cells[len(table.titles) or 2 :]):
            raise ValueError(
                f'{path}, line {row.line}: expected the columns "{header}" (got {row.cells}). Put quotes around a '
                "cell that contains the delimiter. If there are further columns, name them all in a header."
            )
        pairs.append(Row(row.line, [first, second]))
    if not any(pair.cells[1] for pair in pairs):
        raise ValueError(f'{path} has no rows with the columns "{header}", separated by a comma, semicolon or tab.')
    return pairs


def read_pairs(path: PathLike, accepted_titles: Sequence[Sequence[str]], multiline: bool = False) -> list[Row]:
    """Reads two columns of a CSV or TSV file. Without a header, the file must have exactly two.

    Args:
        path: The file.
        accepted_titles: The normalised titles that identify each of the two columns, in order of preference.
        multiline: Whether the second cell may span several lines.
    """

    def find_columns(titles: list[str]) -> list[int]:
        matches = ([titles.index(title) for title in accepted if title in titles] for accepted in accepted_titles)
        return [indices[0] for indices in matches if indices]

    table = read_table(path, lambda titles: len(find_columns(titles)) == 2)
    header = ",".join(accepted[0] for accepted in accepted_titles)
    return extract_pairs(path, table, find_columns(table.titles) or [0, 1], header, multiline)


def format_markdown(rows: Sequence[Sequence[str]]) -> str:
    """Formats a Markdown table whose columns are also aligned in a terminal. The first row is the header."""
    header, *body = ([" ".join(cell.splitlines()).replace("|", "\\|") for cell in row] for row in rows)
    return tabulate(body, header, tablefmt="github", disable_numparse=True)
