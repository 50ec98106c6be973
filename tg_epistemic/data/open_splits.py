"""Which classes two domains share, and which each has to itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tg_epistemic.knowledge.names import find_collisions, normalize_name
from tg_epistemic.utils.messages import format_items

_OFFICE31_SHARED = "back_pack bike calculator headphones keyboard laptop_computer monitor mouse mug projector"
_OFFICE_HOME_SHARED = "Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles"
# By name: the shared classes, how many of the rest by alphabet are the source's, and the number of classes.
_STANDARD_SPLITS = {"office31": (_OFFICE31_SHARED.split(), 10, 31), "officehome": (_OFFICE_HOME_SHARED.split(), 5, 65)}


@dataclass(frozen=True)
class OpenSplit:
    """The classes of both domains, of the source only, and of the target only."""

    shared: list[str]
    source_private: list[str]
    target_private: list[str]

    @classmethod
    def from_lists(
        cls,
        classes: Sequence[str],
        shared: Sequence[str],
        source_private: Sequence[str] = (),
        target_private: Sequence[str] | None = None,
    ) -> Self:
        """The lists may spell the classes otherwise. By default all that they leave are the target's."""
        name_by_key = {normalize_name(name): name for name in classes}
        listed = [*shared, *source_private, *(target_private or ())]
        if unknown := [name for name in listed if normalize_name(name) not in name_by_key]:
            raise ValueError(f"The data have no class {format_items(unknown)}.")
        if collisions := find_collisions(listed, map(normalize_name, listed)):
            raise ValueError(f"These classes are in the split twice: {format_items(group[0] for group in collisions)}.")
        parts = [
            [name_by_key[normalize_name(name)] for name in part]
            for part in (shared, source_private, target_private or ())
        ]
        if target_private is None:
            parts[2] = [name for name in classes if name not in parts[0] + parts[1]]
        if not parts[0] or len(parts[0] + parts[1]) < 2:
            raise ValueError("A split needs a shared class, and two classes in the source.")
        return cls(*parts)

    @classmethod
    def from_name(cls, classes: Sequence[str], name: str | None = None) -> Self:
        """`office31`, `office-home`, or counts by alphabet such as `10/10/11`. By default it is inferred."""
        ordered = sorted(classes, key=str.casefold)
        keys = set(map(normalize_name, classes))
        if name and (counts := re.fullmatch(r"(\d+)[/,](\d+)[/,](\d+)", name)):
            a, b, c = map(int, counts.groups())
            if a + b + c > len(classes):
                raise ValueError(f"The split {name} needs {a + b + c} classes, but there are {len(classes)}.")
            return cls.from_lists(classes, ordered[:a], ordered[a : a + b], ordered[a + b : a + b + c])
        for standard, (shared, private, total) in _STANDARD_SPLITS.items():
            shared_keys = set(map(normalize_name, shared))
            if normalize_name(name or standard) == standard and len(classes) == total and shared_keys <= keys:
                return cls.from_lists(
                    classes, shared, [c for c in ordered if normalize_name(c) not in shared_keys][:private]
                )
        raise ValueError(
            f"These {len(classes)} classes are not those of {name or 'office31 or office-home'}. "
            "Pass `split` with counts, such as 10/10/11, or list the classes in `shared`."
        )

    @property
    def source(self) -> list[str]:
        return self.shared + self.source_private

    @property
    def target(self) -> list[str]:
        return self.shared + self.target_private

    @property
    def commonality(self) -> float:
        """Eq. 16."""
        return len(self.shared) / (len(self.source) + len(self.target_private))

    def __str__(self) -> str:
        return (
            f"{len(self.shared)} shared, {len(self.source_private)} source-private and {len(self.target_private)} "
            f"target-private classes; commonality {self.commonality:.2f}"
        )
