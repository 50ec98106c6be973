"""Rows of text as LaTeX or CSV. The first row holds the titles, and every cell stays text."""

import csv
import io
import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")

_LATEX_ESCAPES = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]"},  # After a line break, a bracket would open an argument.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "->": r"$\rightarrow$",
    "±": r"$\pm$",
    "*": "$^*$",
    "†": r"$^\dagger$",
    "\N{MINUS SIGN}": "$-$",
    "\n": " ",
}
_LATEX_PATTERN = re.compile("|".join(map(re.escape, _LATEX_ESCAPES)))


def _pad_columns(rows: Rows) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]


def format_latex(*blocks: Rows) -> str:
    """A `tabular` for the package `booktabs`, with a rule between the blocks of rows."""
    rows = [
        [_LATEX_PATTERN.sub(lambda symbol: _LATEX_ESCAPES[symbol[0]], cell) for cell in row]
        for block in blocks
        for row in block
    ]
    lines = iter(_pad_columns(rows))
    body = []
    for block in filter(None, blocks):
        body.append("".join(f"{' & '.join(next(lines))} \\\\\n" for _ in block))
    columns = "l" + "r" * (len(rows[0]) - 1)
    return f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n" + "\\midrule\n".join(body) + "\\bottomrule\n\\end{tabular}"


def format_csv(rows: Sequence[Sequence[object]]) -> str:
    """Formats CSV. Text that a spreadsheet would evaluate, such as `=1+1`, is prefixed with an apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().removesuffix("\n")


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
