"""Reads a graph from tables of nodes, edges and classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.tables import Row, Table, normalize_header, read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# The accepted titles of each column, after `normalize_header` and in order of preference.
_ID_TITLES = ("id", "nodeid", "node", "paperid", "key")
_LABEL_TITLES = ("label", "class", "category", "labelid", "classid", "y", "intent", "topic", "target")
_TEXT_TITLES = ("title", "text", "abstract", "description", "content", "body", "sentence", "question")
_SOURCE_TITLES = ("source", "src", "from", "sourceid", "id1", "node1")
_TARGET_TITLES = ("target", "dst", "to", "targetid", "destination", "id2", "node2")
_WEIGHT_TITLES = ("weight", "edgeweight")
_NAME_TITLES = ("name", "classname", "labelname", "class", "category", "label")
_CLASS_ID_TITLES = ("label", "id", "labelid", "classid", "index", "class")
_MISSING_LABELS = ("", "-1", "nan", "na", "n/a", "#n/a", "null", "\\n")
_SPLIT_MASKS = {
    **dict.fromkeys(("train", "training"), "train_mask"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val_mask"),
    **dict.fromkeys(("test", "testing"), "test_mask"),
}
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # "1,234" is ambiguous.
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)[.,]0+")


class ClassRow(NamedTuple):
    """A row of the class table. Columns that the table lacks are empty."""

    label: str
    name: str
    description: str = ""
    parent: str = ""
    path: str = ""


@dataclass(frozen=True)
class GraphTables:
    """The contents of a graph's tables. A node has either a text or numeric features.

    Attributes:
        node_ids: The nodes' ids, in the order of the table.
        texts: The nodes' texts, or `None`.
        x: The numeric features, `[num_nodes, num_channels]`, or `None`.
        y: Indices into `classes`, `[num_nodes]`; -1 for an unlabelled node.
        masks: `train_mask`, `val_mask` and `test_mask`, if the nodes have a `split` column.
        edge_index: The directed edges, `[2, num_edges]`.
        edge_weight: `[num_edges]`, or `None`.
        classes: The classes.
    """

    node_ids: list[str]
    texts: list[str] | None
    x: Tensor | None
    y: Tensor
    masks: dict[str, Tensor]
    edge_index: Tensor
    edge_weight: Tensor | None
    classes: list[ClassRow]


def is_table_file(path: PathLike) -> bool:
    """Returns whether `path` is a file named like a CSV or TSV table, which may be gzipped."""
    return Path(path).is_file() and Path(path).name.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES)


def find_table(directory: PathLike, stem: str) -> Path | None:
    """Returns the table in `directory` that is named `stem`, in any letter case and with any table suffix."""
    files = sorted(file for file in Path(directory).glob(f"{stem}.*", case_sensitive=False) if is_table_file(file))
    files = [file for file in files if file.name.lower().removesuffix(".gz").count(".") == 1]
    if len(files) > 1:
        raise ValueError(f"{directory} must hold one {stem} table (got {format_items(file.name for file in files)}).")
    return files[0] if files else None


def has_graph_tables(path: PathLike) -> bool:
    """Returns whether `path` is a table of nodes, or a directory that holds one."""
    return is_table_file(path) or (Path(path).is_dir() and find_table(path, "nodes") is not None)


def read_graph_tables(path: PathLike, class_names: Sequence[str] = ()) -> GraphTables:
    """Reads a directory with the table `nodes` and optionally `edges` and `classes`, or a single table of nodes.

    Args:
        path: The directory or the file.
        class_names: Further classes, which need no labelled node.
    """
    is_directory = Path(path).is_dir()
    nodes_path = find_table(path, "nodes") if is_directory else Path(path)
    if nodes_path is None:
        raise FileNotFoundError(f"{path} has no table of nodes, such as nodes.csv or nodes.tsv.gz.")
    edges_path = find_table(path, "edges") if is_directory else None
    classes_path = find_table(path, "classes") if is_directory else None

    nodes = _read_with_header(nodes_path, (*_ID_TITLES, *_LABEL_TITLES, *_TEXT_TITLES), "id, label, text")
    index_by_id = _index_nodes(nodes_path, nodes)
    labels = _get_column(nodes, _LABEL_TITLES) or [""] * len(nodes.rows)
    classes = _read_classes(classes_path) if classes_path else _infer_classes(labels)
    known_names = {normalize_name(row.name) for row in classes}
    classes += [ClassRow(name, name) for name in class_names if normalize_name(name) not in known_names]
    texts = _join_texts(nodes_path, nodes)
    edge_index, edge_weight = _read_edges(edges_path, index_by_id) if edges_path else (torch.empty(2, 0).long(), None)
    return GraphTables(
        node_ids=list(index_by_id),
        texts=texts,
        x=_parse_features(nodes_path, nodes) if texts is None else None,
        y=_parse_labels(nodes_path, nodes.rows, labels, classes),
        masks=_parse_split(nodes_path, nodes),
        edge_index=edge_index,
        edge_weight=edge_weight,
        classes=classes,
    )


def _read_with_header(path: Path, known_titles: Sequence[str], expected: str) -> Table:
    table = read_table(path, lambda titles: not set(titles).isdisjoint(known_titles))
    if not table.titles or not table.rows:
        raise ValueError(f'{path} must have a header with columns such as "{expected}", and at least one row.')
    _check_row_lengths(path, table.rows, len(table.titles))
    return table


def _check_row_lengths(path: Path, rows: Sequence[Row], column_count: int) -> None:
    for row in rows:
        if any(row.cells[column_count:]):
            raise ValueError(
                f"{path}, line {row.line}: expected {column_count} cells (got {len(row.cells)}). Put quotes around a "
                "cell that contains the delimiter."
            )


def _find_column(titles: Sequence[str], accepted_titles: Sequence[str]) -> int | None:
    return next((titles.index(title) for title in accepted_titles if title in titles), None)


def _get_column(table: Table, accepted_titles: Sequence[str]) -> list[str] | None:
    column = _find_column(table.titles, accepted_titles)
    return None if column is None else [row.cell(column) for row in table.rows]


def _normalize_id(cell: str) -> str:
    """Rewrites `3.0` as `3`: pandas saves a column of integers that has a missing value as floats."""
    match = _INTEGRAL_FLOAT.fullmatch(cell)
    return match[1] if match else cell


def _normalize_label(cell: str) -> str:
    """Ignores letter case and separators in a name, but not the sign or the decimal point of a number."""
    return normalize_name(cell) if any(map(str.isalpha, cell)) else _normalize_id(cell)


def _index_nodes(path: Path, nodes: Table) -> dict[str, int]:
    """Returns each id's row index. Without an id column, the ids are pandas' untitled index, or the row indices."""
    ids = _get_column(nodes, _ID_TITLES)
    if ids is None and nodes.titles[0] == "" and any(row.cell(0) for row in nodes.rows):
        ids = [row.cell(0) for row in nodes.rows]
    index_by_id: dict[str, int] = {}
    for index, node_id in enumerate(ids or map(str, range(len(nodes.rows)))):
        line = nodes.rows[index].line
        if not node_id:
            raise ValueError(f"{path}, line {line}: the node has no id.")
        if node_id in index_by_id:
            first_line = nodes.rows[index_by_id[node_id]].line
            raise ValueError(f"{path}, line {line}: the id {node_id!r} is a duplicate of line {first_line}.")
        index_by_id[node_id] = index
    return index_by_id


def _join_texts(path: Path, nodes: Table) -> list[str] | None:
    columns = [column for column, title in enumerate(nodes.titles) if title in _TEXT_TITLES]
    if not columns:
        return None
    columns.sort(key=lambda column: _TEXT_TITLES.index(nodes.titles[column]))
    for row in nodes.rows:
        if len(row.cells) == 1 and columns[0] > 0:
            raise ValueError(f"{path}, line {row.line}: expected {len(nodes.titles)} cells (got {row.cells}).")
    texts = [" ".join(" ".join(map(row.cell, columns)).split()) for row in nodes.rows]
    if not any(texts):
        raise ValueError(f"{path} must have a text for some node (the column {nodes.titles[columns[0]]!r} is empty).")
    return texts


def _parse_number(path: Path, row: Row, column: int, constraint: str) -> float:
    cell = row.cell(column)
    try:
        number = float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        number = torch.nan
    if not abs(number) < torch.finfo(torch.float32).max:
        raise ValueError(f"{path}, line {row.line}: {constraint} (got {cell!r}).")
    return number


def _parse_features(path: Path, nodes: Table) -> Tensor:
    reserved = [_find_column(nodes.titles, titles) for titles in (_ID_TITLES, _LABEL_TITLES, ("split",))]
    columns = [column for column, title in enumerate(nodes.titles) if title and column not in reserved]
    if not columns:
        raise ValueError(f'{path} must have a column "text", or numeric feature columns (got {nodes.titles}).')
    constraint = 'without a column "text", each feature must be a finite number'
    return torch.tensor([[_parse_number(path, row, column, constraint) for column in columns] for row in nodes.rows])


def _parse_split(path: Path, nodes: Table) -> dict[str, Tensor]:
    splits = _get_column(nodes, ("split",))
    if splits is None:
        return {}
    for row, split in zip(nodes.rows, splits, strict=True):
        if split.lower() not in (*_SPLIT_MASKS, *_MISSING_LABELS):
            raise ValueError(f"{path}, line {row.line}: the split must be train, val, test or empty (got {split!r}).")
    mask_names = [_SPLIT_MASKS.get(split.lower()) for split in splits]
    return {mask: torch.tensor([name == mask for name in mask_names]) for mask in dict.fromkeys(_SPLIT_MASKS.values())}


def _infer_classes(labels: Sequence[str]) -> list[ClassRow]:
    """Returns a class for each distinct label, ignoring letter case and separators. Integers sort numerically."""
    names: dict[str, str] = {}
    for label in map(_normalize_id, dict.fromkeys(labels)):
        if label.lower() not in _MISSING_LABELS:
            names.setdefault(_normalize_label(label), label)
    ordered = sorted(names.values(), key=lambda name: (int(name) if name.isdecimal() else 0, name.casefold()))
    return [ClassRow(name, name) for name in ordered]


def _read_classes(path: Path) -> list[ClassRow]:
    table = _read_with_header(path, _NAME_TITLES, "label, name")
    empty = [""] * len(table.rows)
    names = _get_column(table, _NAME_TITLES) or empty
    labels = _get_column(table, _CLASS_ID_TITLES) or names
    optional_titles = ("description", "definition"), ("parent", "parentname", "parentid"), ("path",)
    optional_columns = [_get_column(table, titles) or empty for titles in optional_titles]
    classes: dict[str, ClassRow] = {}
    for row, label, name, *others in zip(table.rows, map(_normalize_id, labels), names, *optional_columns, strict=True):
        if not label or not name:
            raise ValueError(f"{path}, line {row.line}: a class must have a label and a name (got {row.cells}).")
        if label in classes:
            raise ValueError(f"{path}, line {row.line}: the label {label!r} is a duplicate.")
        description, parent, class_path = (" ".join(cell.split()) for cell in others)
        classes[label] = ClassRow(label, name, description, _normalize_id(parent), class_path)
    return list(classes.values())


def _parse_labels(path: Path, rows: Sequence[Row], labels: Sequence[str], classes: Sequence[ClassRow]) -> Tensor:
    """Matches each label to a class's label, or else to the one class with that name."""
    index_by_label = {row.label: index for index, row in enumerate(classes)}
    for label in set(labels) - index_by_label.keys():
        key = _normalize_label(label)
        matches = [index for index, row in enumerate(classes) if _normalize_label(row.label) == key]
        matches = matches or [index for index, row in enumerate(classes) if _normalize_label(row.name) == key]
        if label and len(matches) == 1:
            index_by_label[label] = matches[0]
        elif _normalize_id(label).lower() in _MISSING_LABELS:
            index_by_label[label] = -1
    for row, label in zip(rows, labels, strict=True):
        if label not in index_by_label:
            raise ValueError(
                f"{path}, line {row.line}: the label must be empty, -1, or identify one class of the class table, "
                f"such as {format_items((known.label for known in classes), 5)} (got {label!r})."
            )
    return torch.tensor([index_by_label[label] for label in labels])


def _read_edges(path: Path, index_by_id: Mapping[str, int]) -> tuple[Tensor, Tensor | None]:
    """Without a header, the columns are the source, the target and optionally the weight."""

    def find_endpoint_columns(titles: Sequence[str]) -> list[int]:
        columns = (_find_column(titles, accepted) for accepted in (_SOURCE_TITLES, _TARGET_TITLES))
        return [column for column in columns if column is not None]

    table = read_table(path, lambda titles: len(find_endpoint_columns(titles)) == 2)
    if not table.titles and not table.rows:
        raise ValueError(f'{path} is empty. A graph without edges has the header "source,target", or no such file.')
    _check_row_lengths(path, table.rows, len(table.titles) or 3)
    lookup = {_normalize_id(node_id): index for node_id, index in index_by_id.items()} | dict(index_by_id)

    def find_node(row: Row, column: int) -> int:
        index = lookup.get(_normalize_id(row.cell(column)))
        if index is None:
            is_unknown_header = not table.titles and row is table.rows[0] and normalize_header(row.cell(0)).isalpha()
            hint = ' A header must name the columns "source" and "target".' if is_unknown_header else ""
            raise ValueError(f"{path}, line {row.line}: the node table has no id {row.cell(column)!r}.{hint}")
        return index

    endpoints = [
        [lookup[cell] if (cell := row.cell(column)) in lookup else find_node(row, column) for row in table.rows]
        for column in find_endpoint_columns(table.titles) or (0, 1)
    ]
    edge_index = torch.tensor(endpoints, dtype=torch.long)
    weight_column = _find_column(table.titles, _WEIGHT_TITLES)
    if not table.titles and any(row.cell(2) for row in table.rows):
        weight_column = 2
    if weight_column is None:
        return edge_index, None
    constraint = "the weight must be a finite number >= 0"
    weights = [_parse_number(path, row, weight_column, constraint) for row in table.rows]
    for row, weight in zip(table.rows, weights, strict=True):
        if weight < 0:
            raise ValueError(f"{path}, line {row.line}: {constraint} (got {weight}).")
    return edge_index, torch.tensor(weights)
