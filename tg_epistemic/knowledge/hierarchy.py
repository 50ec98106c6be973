"""A directed acyclic graph of classes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch_geometric.data import Data

from tg_epistemic.knowledge import wordnet
from tg_epistemic.knowledge.hierarchy_files import read_hierarchy_records, read_wordnet_ids
from tg_epistemic.knowledge.names import (
    NameIndex,
    check_unique,
    find_collisions,
    select_descriptions,
    to_name,
    to_name_list,
)
from tg_epistemic.knowledge.vectors import Vectors, class_vectors
from tg_epistemic.transforms.dense_hierarchy import find_cycle
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike

if TYPE_CHECKING:
    import networkx as nx

_MIN_CONNECTED_FRACTION = 0.9  # A list of WordNet ids is a whole graph if this many have a parent in it.


class Hierarchy:
    """Classes in a directed acyclic graph. A class may have several parents, and there may be several roots.

    Create one with a `from_` method.

    Args:
        names: The nodes, in the order of every tensor that has a row for each.
        edge_index: The edges from child to parent, `[2, edges]`.
        wnids: By name, the WordNet ids of nodes that are not named by their id.
    """

    def __init__(self, names: Sequence[str], edge_index: Tensor, wnids: Mapping[str, str] | None = None) -> None:
        self.names = [name for name in map(to_name, names) if name is not None]
        if not self.names or len(self.names) < len(names):
            raise ValueError(f"`names` must list at least one class and no missing value (got {format_items(names)}).")
        self.edge_index = edge_index
        self.wnids = dict(wnids or {})
        check_unique(self.names)
        if cycle := find_cycle(edge_index, len(self)):
            raise ValueError(f"The hierarchy has a cycle through {format_items(self.names[i] for i in cycle)}.")
        self._name_index = NameIndex(self.names)
        self._index_by_wnid = {wnid: self._name_index.get(name) for name, wnid in self.wnids.items()}

    @classmethod
    def from_edges(cls, pairs: Iterable[Sequence[str]], names: Sequence[str] = ()) -> Self:
        """Creates a hierarchy from `(child, parent)` pairs.

        Args:
            pairs: The edges. A parent that is `None` or NaN marks a root, as in the rows of a data frame.
            names: The first nodes. The others follow in the order in which they first appear.
        """
        indices = {name: index for index, name in enumerate(dict.fromkeys(to_name_list(names) if len(names) else ()))}
        edges: dict[tuple[int, int], None] = {}
        for pair in pairs:
            is_pair = not isinstance(pair, str | Mapping) and hasattr(pair, "__len__") and len(pair) == 2
            child, parent = map(to_name, pair) if is_pair else (None, None)
            if not child:
                raise ValueError(f"Each of `pairs` must be a (child, parent) pair with a named child (got {pair!r}).")
            indices.setdefault(child, len(indices))
            if parent:
                edges[indices[child], indices.setdefault(parent, len(indices))] = None
        return cls(list(indices), torch.tensor(list(edges), dtype=torch.long, device="cpu").view(-1, 2).T.contiguous())

    @classmethod
    def from_networkx(cls, graph: "nx.DiGraph") -> Self:
        """Creates a hierarchy from a networkx graph.

        Args:
            graph: A directed graph whose edges lead from child to parent. Use `graph.reverse()` if they do not.
        """
        if not graph.is_directed():
            raise ValueError(f"`graph` must be directed, from child to parent (got a {type(graph).__name__}).")
        names = [name for name in map(to_name, graph) if name is not None]
        check_unique(names)
        return cls.from_edges(graph.edges(), names)

    @classmethod
    def from_wordnet(cls, classes: Iterable[str], ancestors: bool = True) -> Self:
        """Creates a hierarchy from WordNet 3.0's hypernyms.

        Args:
            classes: The first nodes: ids (`n02084071`), sense names (`mouse.n.04`) or nouns that have one sense.
            ancestors: Whether to append all their ancestors.
        """
        names = to_name_list(classes)
        ids = [wordnet.resolve_id(name) for name in names]
        if collisions := find_collisions(names, ids):
            raise ValueError(f"These classes are the same WordNet noun: {format_items(collisions)}.")
        wnids = {name: wnid for name, wnid in zip(names, ids, strict=True) if name != wnid}
        # DGP's graph starts with ImageNet-1k, and as published it has no instance edges for ImageNet's classes.
        is_dgp_graph = len(ids) > 1000 and tuple(ids[:1000]) == wordnet.get_imagenet_ids()
        ids_without_instance_edges = set(wordnet.get_imagenet_ids(21841) if is_dgp_graph else ())
        visited = set(ids)
        pairs = []
        for wnid in ids:  # The list grows as ancestors are found.
            for parent in wordnet.get_hypernyms(wnid, instances=wnid not in ids_without_instance_edges):
                if ancestors and parent not in visited:
                    visited.add(parent)
                    ids.append(parent)
                if parent in visited:
                    pairs.append((wnid, parent))
        return cls(names + ids[len(names) :], cls.from_edges(pairs, ids).edge_index, wnids)

    @classmethod
    def imagenet(cls, extra: Iterable[str] = ()) -> Self:
        """Returns ImageNet-1k in classifier order, then the rest of ImageNet-22k, `extra`, and all ancestors.

        Args:
            extra: Further WordNet ids.
        """
        return cls.from_wordnet(dict.fromkeys((*wordnet.get_imagenet_ids(), *wordnet.get_imagenet_ids(21841), *extra)))

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """Reads a hierarchy from a file. One that can be read in two ways is an error.

        Where ids or paths distinguish classes of the same name, each gets its parent's name appended, as in
        `Kids (Boots)` and `Kids (Coats)`.

        Args:
            path: A table of children and parents or of levels, as CSV, TSV or JSON; a path such as `Garden > Tools`
                on each line; an OBO ontology; or a WordNet id on each line. The ids' ancestors are added, unless 90%
                already have a parent in the list, as in the DGP paper's.
        """
        if ids := read_wordnet_ids(path):
            hierarchy = cls.from_wordnet(ids, ancestors=False)
            is_whole_graph = len(hierarchy.edge_index[0].unique()) >= _MIN_CONNECTED_FRACTION * len(ids)
            return hierarchy if is_whole_graph else cls.from_wordnet(ids)
        records = read_hierarchy_records(path)
        names = records.create_unique_names()
        check_unique(list(names.values()))
        return cls.from_edges(((names[child], names[parent]) for child, parent in records.edges), list(names.values()))

    def index(self, names: Iterable[str]) -> Tensor:
        """Returns the node indices of some classes.

        Args:
            names: The classes. Letter case and separators may differ from the hierarchy's, if that is unambiguous.
        """
        names = to_name_list(names) if isinstance(names, str) else list(names)
        indices = [self._find_index(name) for name in names]
        if unknown := [name for name, index in zip(names, indices, strict=True) if index is None]:
            homonyms = [name for name in self.names if name.startswith(f"{unknown[0]} (")]
            hint = f" It has {format_items(homonyms)}." if homonyms else ""
            raise ValueError(f"The hierarchy has no class {format_items(unknown)}.{hint}")
        return torch.tensor(indices, dtype=torch.long, device="cpu")

    def _find_index(self, value: object) -> int | None:
        name = to_name(value)
        if name is None:
            return None
        index = self._name_index.get(name)
        return self._index_by_wnid.get(name) if index is None else index

    def leaves(self) -> list[str]:
        """Returns the names of the nodes that have no children."""
        parents = set(self.edge_index[1].tolist())
        return [name for index, name in enumerate(self.names) if index not in parents]

    def vectors(
        self,
        vectors: Vectors = None,
        descriptions: Mapping[str, str] | None = None,
        required: Iterable[str] | None = None,
    ) -> Tensor:
        """Returns a class vector for each node, `[nodes, channels]`.

        Args:
            vectors: A word-vector file or an encoder, as in `class_vectors`.
            descriptions: By class name, a text or a WordNet id to encode instead of the name.
            required: The classes that must have a vector; by default the leaves. Others that a word-vector file
                lacks get zeros, and a warning counts them.
        """
        required_indices = self.index(self.leaves() if required is None else required).tolist()
        optional = set(self.names).difference(self.names[index] for index in required_indices)
        descriptions = self.wnids | select_descriptions(self.names, descriptions)
        return class_vectors(self.names, vectors, descriptions, optional).values

    def to_data(self) -> Data:
        """Returns PyG `Data` with edges from child to parent."""
        return Data(edge_index=self.edge_index, num_nodes=len(self))

    def __getstate__(self) -> dict[str, Any]:
        return {"names": self.names, "edge_index": self.edge_index, "wnids": self.wnids}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Hierarchy.__init__(self, state["names"], state["edge_index"], state["wnids"])

    def __contains__(self, name: str) -> bool:
        return self._find_index(name) is not None

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Hierarchy({len(self)} classes, {self.edge_index.size(1)} edges)"
