"""Converting a table of children and parents to a hierarchy. A table with two possible readings is refused."""

import re
from collections import defaultdict
from decimal import Decimal
from functools import cached_property
from itertools import pairwise

from tg_epistemic.knowledge.hierarchy_columns import HEADER_HINT, HierarchyColumns, find_edge_columns, is_id_title
from tg_epistemic.knowledge.hierarchy_records import HierarchyRecords, check_spellings
from tg_epistemic.knowledge.names import find_collisions, normalize_name
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.tables import NULL_MARKERS, Row, Table, extract_pairs

# In lower case. These mean "no parent" in some files, but may also be the name or the id of a root.
_AMBIGUOUS_NULL_MARKERS = {"na", "nan", "none", "nil", "null", "n/a", "-", "-1"}
_FLOAT = re.compile(r"-?\d+(\.0+|(\.\d+)?[eE]\+\d\d)")
_DEFAULT_TITLES = ["child", "parent"]


def parse_edge_table(table: Table, file: PathLike) -> HierarchyRecords:
    """Converts a table with a row for each child and parent. Without a header, the child comes first."""
    table = Table(table.titles or _DEFAULT_TITLES, table.rows)
    columns = find_edge_columns(table.titles, file)
    pairs = extract_pairs(file, table, (columns.child, columns.parent), "child,parent")
    for pair in pairs:
        if pair.cells[0] in NULL_MARKERS:
            raise ValueError(f"{file}, line {pair.line}: the class has no name (got {pair.cells[0]!r}).")
    _check_one_class_per_cell(pairs, [table.titles[columns.child], table.titles[columns.parent]], file)
    if columns.parent < columns.child and columns.child_id is None:
        _check_no_merged_cells(pairs, file)
    return _EdgeTableParser(table, columns, file).parse()


def check_headerless_table(rows: list[Row], file: PathLike) -> None:
    """Refuses a file without a known header unless it is clearly a list of `child,parent` edges."""
    edge_rows = [row for row in rows if row.cell(1)]
    later_keys = {normalize_name(cell) for row in rows[1:] for cell in row.cells if cell}
    if edge_rows and later_keys and later_keys.isdisjoint(map(normalize_name, rows[0].cells)):
        raise ValueError(
            f"The first row of {file}, {format_items(filter(None, rows[0].cells))}, may be a header or an edge: its "
            f"names occur nowhere else. {HEADER_HINT}"
        )
    children = {row.cell(0) for row in edge_rows}
    parents = {row.cell(1) for row in edge_rows}
    for row in rows:
        if edge_rows and len(row.cells) == 1 and row.cell(0) not in parents - children:
            raise ValueError(
                f"{file}, line {row.line}: {row.cell(0)!r} has no delimiter and is not a root of the other lines, so "
                f"the file's format is not clear. {HEADER_HINT}"
            )
        if any(">" in cell for cell in row.cells):
            raise ValueError(
                f"{file}, line {row.line}: {row.cells} may be an edge or a path. Add a header, such as "
                '"child,parent", "path" or "id,path".'
            )


def _check_one_class_per_cell(pairs: list[Row], titles: list[str], file: PathLike) -> None:
    for column, title in enumerate(titles):
        is_plural = re.search("(children|[^s]s)$", title) is not None
        for pair in pairs:
            cell = pair.cells[column]
            is_python_list = re.fullmatch(r"\[('.*')?\]", cell) is not None
            if is_python_list or (is_plural and re.search("[,;|]", cell)):
                raise ValueError(
                    f"{file}, line {pair.line} lists several classes in one cell, {cell!r}. "
                    "Write a row for each child and parent."
                )


def _check_no_merged_cells(pairs: list[Row], file: PathLike) -> None:
    """A spreadsheet exports a merged parent cell in its first row only, so the other children would become roots."""
    parents = {pair.cells[1] for pair in pairs}
    for previous, pair in pairwise(pairs):
        child, parent = pair.cells
        if previous.cells[1] and not parent and child not in parents:
            raise ValueError(
                f"{file}, line {pair.line}: {child!r} has no parent and no children. If its parent is "
                f"{previous.cells[1]!r}, repeat that in every row. Otherwise move the row to the top."
            )


def _normalize_id(cell: str) -> str:
    """pandas writes the id 7 as 7.0 in a column that has a missing value, and a spreadsheet may write 7E+00."""
    if _FLOAT.fullmatch(cell) and Decimal(cell) == int(Decimal(cell)):
        return str(int(Decimal(cell)))
    return cell


class _EdgeTableParser:
    """Resolves each row's parent. If the children have ids, those identify the nodes; otherwise their names do."""

    def __init__(self, table: Table, columns: HierarchyColumns, file: PathLike) -> None:
        self.rows = table.rows
        self.columns = columns
        self.file = file
        self.child_title = table.titles[columns.child]
        self.parent_title = table.titles[columns.parent]
        # The ids in a column such as `category_id` may refer to another table.
        self.is_self_referential = self.parent_title.startswith(("parent", "hypernym", "broader"))
        referenced_column = self._find_referenced_column()
        self.parents_are_ids = referenced_column is not None and columns.parent_id is None
        self.id_column = columns.child_id if referenced_column is None else referenced_column
        self.labels: dict[str, str] = {}
        self.keys_by_label: dict[str, list[str]] = defaultdict(list)
        self.child_keys = [self._add_child(row) for row in self.rows]
        self.has_numeric_labels = any(_normalize_id(label).isdecimal() for label in self.keys_by_label)
        parents = {self._get_cell(row, columns.parent) for row in self.rows}
        self.root_markers = {name for name in parents if name not in self.keys_by_label and not self._find_key(name)}
        self.unlisted_labels: dict[str, str] = {}

    def parse(self) -> HierarchyRecords:
        records = HierarchyRecords()
        has_ids = self.id_column is not None or is_id_title(self.child_title)
        for row, child in zip(self.rows, self.child_keys, strict=True):
            parent = self._resolve_parent(row)
            records.labels[child] = self.labels[child]
            if parent is not None and not (has_ids and parent == child):  # In some databases a root is its own parent.
                records.labels[parent] = self.labels.get(parent) or self.unlisted_labels[parent]
                records.edges.append((child, parent))
        if not has_ids:
            check_spellings(records.labels, self.file)
            self._check_parent_ids()
        return records

    def _get_cell(self, row: Row, column: int | None) -> str:
        return "" if column is None or row.cell(column) in NULL_MARKERS else row.cell(column)

    def _create_error(self, row: Row, message: str) -> ValueError:
        return ValueError(f"{self.file}, line {row.line}: {message}")

    def _find_referenced_column(self) -> int | None:
        """Returns the id column in which most of the parents occur, if any do."""
        columns = self.columns
        if columns.parent_id is not None:
            references = {row.cell(columns.parent_id) for row in self.rows}
        elif self.is_self_referential:
            references = {row.cell(columns.parent) for row in self.rows}
            if not is_id_title(self.parent_title):
                references -= {row.cell(columns.child) for row in self.rows}
        else:
            return None
        references = set(map(_normalize_id, references)) - {""}
        match_counts = {
            column: len(references.intersection(_normalize_id(row.cell(column)) for row in self.rows))
            for column in columns.id_candidates
        }
        return max(match_counts, key=match_counts.__getitem__) if any(match_counts.values()) else None

    def _add_child(self, row: Row) -> str:
        label = row.cell(self.columns.child)
        key = label if self.id_column is None else self._get_cell(row, self.id_column)
        if not key:
            raise self._create_error(row, f"{label!r} has no id.")
        if key not in self.labels:
            self.labels[key] = label
            self.keys_by_label[label].append(key)
        elif self.labels[key] != label:
            raise self._create_error(row, f"the id {key!r} has two names, {self.labels[key]!r} and {label!r}.")
        return key

    def _find_key(self, reference: str) -> str | None:
        spellings = (reference, _normalize_id(reference), f"{reference}.0")
        return next((key for key in spellings if key in self.labels), None)

    def _resolve_parent(self, row: Row) -> str | None:
        name = self._get_cell(row, self.columns.parent)
        parent_id = self._get_cell(row, self.columns.parent_id)
        if self.parents_are_ids:
            return self._resolve_parent_id(row, name, "")
        if parent_id and self.id_column is not None:
            return self._resolve_parent_id(row, parent_id, name)
        return self._resolve_parent_name(row, name or parent_id)

    def _resolve_parent_id(self, row: Row, parent_id: str, name: str) -> str | None:
        key = self._find_key(parent_id)
        if key is not None and name in ("", self.labels[key]):
            return key
        if key is not None and self.is_self_referential:
            raise self._create_error(row, f"the id {key!r} has two names, {self.labels[key]!r} and {name!r}.")
        is_null = _normalize_id(parent_id).casefold() in {"", "0", *_AMBIGUOUS_NULL_MARKERS}
        if is_null and name.casefold() in {"", *_AMBIGUOUS_NULL_MARKERS}:
            return None
        if not name:
            raise self._create_error(row, f"the parent is given by id, but no row has the id {parent_id!r}.")
        return self._add_unlisted(f"{self.parent_title} {_normalize_id(parent_id)}: {name}", name)

    def _resolve_parent_name(self, row: Row, name: str) -> str | None:
        if not name:
            return None
        keys = self.keys_by_label.get(name, [])
        if len(keys) > 1:
            raise self._create_error(
                row, f'the parent {name!r} may be any of the ids {format_items(keys)}. Add a column "parent_id".'
            )
        if keys:
            return keys[0]
        if self.id_column is None and (key := self._find_key(name)):
            return key
        name = _normalize_id(name) if self.has_numeric_labels else name
        is_zero_id = _normalize_id(name) == "0" and (self.child_title == "id" or not self.has_numeric_labels)
        if is_zero_id or name.casefold() in _AMBIGUOUS_NULL_MARKERS:
            if len(self.root_markers) > 1:  # Other roots are written differently, so this may be a real name.
                raise self._create_error(
                    row, f"{name!r} may be a class or may mean that there is no parent. Give it a row, or remove it."
                )
            return None
        if _normalize_id(name).isdecimal() and not self.has_numeric_labels and self._are_all_parents_numeric:
            raise self._create_error(
                row, f'the parent is given by number ({name}). Write its name, or add a column "id" that it refers to.'
            )
        return self._add_unlisted(name if self.id_column is None else f"{self.parent_title}: {name}", name)

    @cached_property
    def _are_all_parents_numeric(self) -> bool:
        return all(_normalize_id(name).isdecimal() for name in self.root_markers - {""})

    def _add_unlisted(self, key: str, label: str) -> str:
        self.unlisted_labels[key] = label
        return key

    def _check_parent_ids(self) -> None:
        """Without the children's ids, two parents of one name cannot be told apart."""
        parents = {(self._get_cell(row, self.columns.parent_id), row.cell(self.columns.parent)) for row in self.rows}
        names = [name for parent_id, name in parents if parent_id and name]
        if collisions := find_collisions(names, names):
            raise ValueError(f'In {self.file}, the parent {collisions[0][0]!r} has several ids. Add a column "id".')
