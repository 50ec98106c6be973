"""Recognising the columns of a hierarchy table from its header, as `normalize_header` returns it."""

import re
from typing import NamedTuple

from tg_epistemic.utils.storage import PathLike

HEADER_HINT = 'Make the first line "child,parent", or "parent,child" if the parents come first.'
PATH_TITLE = re.compile("(full|category|taxonomy)?(path|breadcrumbs?|lineage)")

_NOUN = "(class(es)?|categor(y|ies)|group|label|node|concept|type|term)"
_ID = "(id|wnid|code|index|key)"
# From the most specific to the most general title. The more general of two columns is the parent.
_TITLE_PATTERNS = [
    re.compile(f"({pattern})(name|title|{_ID})?s?")
    for pattern in (
        f"(child(ren)?|hyponym|narrower|fine){_NOUN}?|sub{_NOUN}",
        f"class|name|displayname|title|node|label|concept|term|{_ID}",
        "category|group",
        f"(parent|hypernym|broader|coarse){_NOUN}?|super{_NOUN}|parent.+{_ID}",
    )
]
_NUMBERED_LEVEL = re.compile(rf"{_NOUN}?(level|lvl|l|tier)?(?P<depth>\d+)(name|{_NOUN})?")
_NESTED_LEVEL = re.compile(f"(?P<prefixes>(sub)*){_NOUN}(name)?")


class HierarchyColumns(NamedTuple):
    """Column indices. `child` and `parent` hold names if the table has any, and otherwise ids."""

    child: int
    parent: int
    parent_id: int | None  # The parents' ids, if their names are in `parent`.
    id_candidates: list[int]  # The columns that may hold the children's ids, the most likely first.
    child_id: int | None  # The candidate that the header itself assigns to the child.


def is_id_title(title: str) -> bool:
    """Returns whether the title ends with `id`, `code` or a synonym."""
    return re.search(f"{_ID}s?$", title) is not None


def is_edge_header(titles: list[str]) -> bool:
    """Returns whether at least two titles can name a child or a parent."""
    return sum(_get_generality(title) is not None for title in titles) >= 2


def find_level_columns(titles: list[str]) -> list[int]:
    """Returns the columns of `level1,level2,...` or `category,subcategory,subsubcategory`, from the root down."""
    numbered = {}
    nested = {}
    for column, title in enumerate(titles):
        if not title.isdecimal() and (match := _NUMBERED_LEVEL.fullmatch(title)):
            numbered[column] = int(match["depth"])
        elif match := _NESTED_LEVEL.fullmatch(title):
            nested[column] = match["prefixes"].count("sub")
    # The two columns of "node1,node2" or "category,subcategory" are an edge list.
    has_level_title = any(re.search(r"level|lvl|tier|^l\d", titles[column]) for column in numbered)
    for depths, min_count in ((numbered, 2 if has_level_title else 3), (nested, 3)):
        if len(set(depths.values())) == len(depths) >= min_count:
            return sorted(depths, key=depths.__getitem__)
    return []


def find_edge_columns(titles: list[str], file: PathLike) -> HierarchyColumns:
    """Assigns the columns of a header for which `is_edge_header` is true. An ambiguous one is an error."""
    groups = [
        group
        for generality in range(len(_TITLE_PATTERNS))
        if (group := [column for column, title in enumerate(titles) if _get_generality(title) == generality])
    ]
    if len(groups) > 2:  # A column that only numbers the rows is not a level of the hierarchy.
        groups = [group for group in groups if not all(re.fullmatch(_ID, titles[column]) for column in group)]
    main_columns = [_select_main_columns(group, titles) for group in groups]
    if list(map(len, main_columns)) != [1, 1]:
        raise ValueError(
            f"The header of {file} does not tell one column of children from one of parents. {HEADER_HINT}"
        )
    (child,), (parent,) = main_columns
    id_columns = [column for column, title in enumerate(titles) if is_id_title(title)]
    child_id = next((column for column in id_columns if column in groups[0] and titles[column] != "index"), None)
    parent_id = next((column for column in id_columns if column in groups[1] and column != parent), None)
    if parent_id is not None and is_id_title(titles[child]):  # Only ids can link children that have no names.
        return HierarchyColumns(child, parent_id, None, [], None)
    candidates = sorted(set(id_columns) - {*groups[1], child}, key=lambda column: (column != child_id, column))
    return HierarchyColumns(child, parent, parent_id, candidates, None if child_id == child else child_id)


def _get_generality(title: str) -> int | None:
    return next((index for index, pattern in enumerate(_TITLE_PATTERNS) if pattern.fullmatch(title)), None)


def _select_main_columns(group: list[int], titles: list[str]) -> list[int]:
    """Prefers the title `name` to other names, names to ids, and ids to pandas' `index`."""
    return (
        [column for column in group if titles[column] == "name"]
        or [column for column in group if not is_id_title(titles[column])]
        or [column for column in group if titles[column] != "index"]
        or group
    )
