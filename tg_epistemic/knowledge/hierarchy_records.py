"""The nodes and edges that a hierarchy file lists, before they have unique names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from tg_epistemic.knowledge.names import find_collisions, normalize_name
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike


@dataclass
class HierarchyRecords:
    """Nodes are identified by a key: an id, a path or a name. Different nodes may have the same label.

    Attributes:
        labels: Each node's label, by key.
        edges: The keys of each child and its parent.
    """

    labels: dict[str, str] = field(default_factory=dict)
    edges: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def from_paths(cls, paths: Iterable[tuple[int, Sequence[str]]], file: PathLike) -> Self:
        """Converts line numbers and their labels from the root down. Each prefix of a path is a node."""
        records = cls()
        for line, labels in paths:
            if not labels or not all(labels):
                raise ValueError(f"{file}, line {line}: every level of a path needs a name (got {list(labels)}).")
            keys = [" > ".join(labels[:depth]) for depth in range(1, len(labels) + 1)]
            records.labels.update(zip(keys, labels, strict=True))
            records.edges.extend(zip(keys[1:], keys, strict=False))
        check_spellings(records.labels, file)
        return records

    def create_unique_names(self) -> dict[str, str]:
        """Returns each key's name: its label, with its parent's label or else its key appended if the label repeats."""
        parent_labels = {child: self.labels[parent] for child, parent in reversed(self.edges)}
        label_counts = Counter(self.labels.values())
        names = {
            key: label if label_counts[label] == 1 else f"{label} ({parent_labels.get(key, 'root')})"
            for key, label in self.labels.items()
        }
        name_counts = Counter(names.values())
        return {key: name if name_counts[name] == 1 else f"{self.labels[key]} ({key})" for key, name in names.items()}


def check_spellings(names: Iterable[str], file: PathLike) -> None:
    """Where names identify the nodes, two spellings of one name would split a node in two."""
    names = list(names)
    if collisions := find_collisions(names, map(normalize_name, names)):
        raise ValueError(f"{file} spells one class in several ways: {format_items(collisions)}.")
