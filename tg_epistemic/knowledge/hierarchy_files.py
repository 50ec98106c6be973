"""Reading a hierarchy from a table, JSON, a list of paths, an OBO ontology or a list of WordNet ids."""

import io
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from tg_epistemic.knowledge import wordnet
from tg_epistemic.knowledge.hierarchy_columns import PATH_TITLE, find_level_columns, is_edge_header, is_id_title
from tg_epistemic.knowledge.hierarchy_records import HierarchyRecords
from tg_epistemic.knowledge.hierarchy_tables import check_headerless_table, parse_edge_table
from tg_epistemic.knowledge.names import to_name
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.tables import (
    NULL_MARKERS,
    QUOTED_CELL,
    Row,
    Table,
    normalize_header,
    normalize_text,
    read_content_lines,
    read_table,
    read_text,
)

_PATH_SEPARATORS = (" > ", ">", "\N{RIGHT-POINTING DOUBLE ANGLE QUOTATION MARK}", "::", " / ", "/", "\\", "|")
_PATH_ID_PREFIX = re.compile(r"\d+ - |\S+://\S+\s+: ")  # As in Google's and Shopify's product taxonomies.
_OBO_STANZA = re.compile(r"\[(Term|Typedef|Instance)\]")


def read_wordnet_ids(path: PathLike) -> list[str]:
    """Returns the ids of a file with one WordNet id a line, or an empty list if it has another format."""
    lines = {number: line.strip(' \t,;"').lower() for number, line in read_content_lines(path).items()}
    ids = [line for line in lines.values() if wordnet.is_id(line)]
    if 2 * len(ids) < len(lines):
        return []
    first_id_line = next((number for number, line in lines.items() if wordnet.is_id(line)), 0)
    for number, line in lines.items():
        is_title = number < first_id_line and not re.match(r"n?\d{4}", line)
        if not wordnet.is_id(line) and not is_title:
            raise ValueError(f"{path}, line {number}: expected a WordNet id such as n02084071 (got {line!r}).")
    return list(dict.fromkeys(ids))


def read_hierarchy_records(path: PathLike) -> HierarchyRecords:
    """Reads a hierarchy in the format that the file's suffix or content shows."""
    lines = read_content_lines(path)
    if ".json" in Path(Path(path).name.lower()).suffixes:
        records = _parse_table(_read_json_table(path), path)
    elif any(map(_OBO_STANZA.fullmatch, lines.values())):
        records = _parse_obo(lines, path)
    else:
        records = _read_paths_or_table(lines, path)
    if not records.edges:
        raise ValueError(f"No class in {path} has a parent, so it is not a hierarchy.")
    return records


def _read_paths_or_table(lines: dict[int, str], path: PathLike) -> HierarchyRecords:
    cells = {number: _unquote(line) for number, line in lines.items()}
    for number in list(cells)[:3]:
        if PATH_TITLE.fullmatch(normalize_header(cells[number])):
            return _parse_paths({later: cell for later, cell in cells.items() if later > number}, path)
    table = read_table(path, _is_header)
    if table.titles:
        return _parse_table(table, path)
    if _are_paths(cells.values()):
        return _parse_paths(cells, path, may_have_title=True)
    if not any("\n" in cell for row in table.rows for cell in row.cells):  # An unclosed quote has its own error.
        check_headerless_table(table.rows, path)
    return parse_edge_table(table, path)


def _are_paths(texts: Collection[str]) -> bool:
    """Returns whether `texts` are paths and not edges: one is another's prefix, or most have a path separator."""
    separator = _find_path_separator(texts)
    paths = [text for text in texts if separator in text]
    if {text.rpartition(separator)[0].strip() for text in paths}.intersection(filter(None, texts)):
        return True
    # In "Tea, Coffee > Beans" the comma is part of a name. "AC/DC, band" and "cat|pet" are edges.
    is_clearly_path = ">" in separator or all(text.startswith(separator) for text in texts)
    delimiter = r"\t|[,;]\S" if is_clearly_path else r"[\t,;|]"
    return 2 * len(paths) >= len(texts) > 0 and not any(re.search(delimiter, text) for text in texts)


def _unquote(line: str) -> str:
    """Returns the only cell of a line that a spreadsheet has written. Any other line is unchanged."""
    line = line.rstrip(",;\t")
    return normalize_text(line[1:-1].replace('""', '"')) if QUOTED_CELL.fullmatch(line) else line


def _is_header(titles: list[str]) -> bool:
    return is_edge_header(titles) or bool(find_level_columns(titles)) or any(map(PATH_TITLE.fullmatch, titles))


def _parse_table(table: Table, path: PathLike) -> HierarchyRecords:
    for row in table.rows:
        if table.titles and any(row.cells[len(table.titles) :]):
            raise ValueError(
                f"{path}, line {row.line} has more cells than the header (got {row.cells}). "
                "Put quotes around a cell that contains the delimiter."
            )
    if level_columns := find_level_columns(table.titles):
        return HierarchyRecords.from_paths(((row.line, _get_levels(row, level_columns)) for row in table.rows), path)
    path_columns = [column for column, title in enumerate(table.titles) if PATH_TITLE.fullmatch(title)]
    text_columns = [column for column, title in enumerate(table.titles) if title and not is_id_title(title)]
    if len(text_columns) == 1 and any(" > " in row.cell(text_columns[0]) for row in table.rows):
        path_columns = text_columns
    if path_columns and not any(title.startswith("parent") for title in table.titles):
        return _parse_paths({row.line: row.cell(path_columns[0]) for row in table.rows}, path)
    return parse_edge_table(table, path)


def _get_levels(row: Row, columns: list[int]) -> list[str]:
    labels = ["" if row.cell(column) in NULL_MARKERS else row.cell(column) for column in columns]
    while labels and not labels[-1]:
        labels.pop()
    return labels


def _find_path_separator(paths: Iterable[str]) -> str:
    text = "\n".join(paths)
    return next((separator for separator in _PATH_SEPARATORS if separator in text), _PATH_SEPARATORS[0])


def _parse_paths(paths: dict[int, str], file: PathLike, may_have_title: bool = False) -> HierarchyRecords:
    if all(map(_PATH_ID_PREFIX.match, paths.values())):
        paths = {line: _PATH_ID_PREFIX.sub("", text, count=1) for line, text in paths.items()}
    separator = _find_path_separator(paths.values())
    labels = {
        line: [label.strip() for label in text.removeprefix(separator).removesuffix(separator).split(separator)]
        for line, text in paths.items()
    }
    if may_have_title:
        first_line, first_labels = next(iter(labels.items()))
        if len(first_labels) == 1 and not any(other[:1] == first_labels and other[1:] for other in labels.values()):
            raise ValueError(
                f"{file}, line {first_line}: {first_labels[0]!r} may be a title or a class without children. "
                'Write the header "path" on a line above the first class.'
            )
    return HierarchyRecords.from_paths(labels.items(), file)


def _parse_obo(lines: dict[int, str], path: PathLike) -> HierarchyRecords:
    """Returns the terms that are not obsolete, and their `is_a` relations."""
    import obonet

    # obonet ends a stanza at a blank line, and only there. It logs a warning if the header names no ontology.
    text = "".join(f"\n{line}\n" if _OBO_STANZA.fullmatch(line) else f"{line}\n" for line in lines.values())
    try:
        graph = obonet.read_obo(io.StringIO(f"ontology: hierarchy\n{text}"))
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a valid OBO file: {error!r}") from error
    edges = [(child, parent) for child, parent, relation in graph.edges(keys=True) if relation == "is_a"]
    endpoints = {key for edge in edges for key in edge}
    # The target of another relation may be a term of another ontology, which has no tags here.
    labels = {
        key: re.sub(r"\\(.)", r"\1", tags.get("name", key))
        for key, tags in graph.nodes(data=True)
        if tags or key in endpoints
    }
    return HierarchyRecords(labels, edges)


def _read_json_table(path: PathLike) -> Table:
    """Reads pairs, an object from children to parents, or the records or columns of a data frame."""
    try:
        # Objects become tuples of pairs, since a child with two parents repeats its key.
        content = json.loads(read_text(path), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    rows: list[Row] = []
    for number, entry in enumerate(_list_json_rows(content), start=1):
        # An object of lists could as well map parents to children, so it is refused.
        if not isinstance(entry, list | tuple) or any(isinstance(value, list | tuple) for value in entry):
            raise ValueError(
                f'{path} must hold [["child", "parent"], ...], {{"child": "parent", ...}} or '
                f'[{{"child": ..., "parent": ...}}, ...] (got {entry!r:.80}).'
            )
        rows.append(Row(number, [normalize_text(to_name(value) or "") for value in entry]))
    titles = [normalize_header(cell) for cell in rows[0].cells] if rows else []
    if _is_header(titles):
        return Table(titles, rows[1:])
    if isinstance(content, list) and content and isinstance(content[0], tuple):
        raise ValueError(f'The objects in {path} need the keys "child" and "parent" (got {rows[0].cells}).')
    return Table([], rows)


def _list_json_rows(content: Any) -> list[Any]:
    if isinstance(content, list) and content and all(isinstance(entry, tuple) for entry in content):
        records = [dict(entry) for entry in content]
        keys = list(dict.fromkeys(key for record in records for key in record))
        return [keys, *([record.get(key) for key in keys] for record in records)]
    if isinstance(content, tuple) and all(isinstance(column, tuple) for _, column in content):
        columns = {title: dict(column) for title, column in content}
        if _is_header([normalize_header(title) for title in columns]):
            indices = dict.fromkeys(index for column in columns.values() for index in column)
            return [list(columns), *([column.get(index) for column in columns.values()] for index in indices)]
    return list(content) if isinstance(content, list | tuple) else [content]
