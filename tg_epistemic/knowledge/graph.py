"""The knowledge about a set of classes: their vectors and the edges between them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from tg_epistemic.knowledge import relations
from tg_epistemic.knowledge.hierarchy import Hierarchy
from tg_epistemic.knowledge.names import (
    DESCRIPTION_HINT,
    check_descriptions,
    check_unique,
    find_collisions,
    to_name_list,
)
from tg_epistemic.knowledge.text_tower import TextTower
from tg_epistemic.knowledge.vectors import Vectors, class_vectors, resolve_vector_source
from tg_epistemic.transforms.gaussian_edges import (
    MAX_DENSE_NODES,
    GaussianEdges,
    compute_gaussian_adjacency,
    find_gaussian_neighbors,
    neighbors_to_edge_list,
)
from tg_epistemic.transforms.kernel import sigma_to_width
from tg_epistemic.utils.messages import check_positive, format_items
from tg_epistemic.utils.seeding import sample_permutation

if TYPE_CHECKING:
    import networkx as nx

DEFAULT_ZERO_SHOT_SCALE = 100.0  # CLIP's.
_MAX_DENSE_REWIRED_CLASSES = 2048  # With more classes, only each one's strongest edges are rewired.
_REWIRED_NEIGHBOR_COUNT = 128


@dataclass(frozen=True, eq=False, repr=False)
class KnowledgeGraph:
    """What is known about the classes: the paper's global graph. Create one with a `from_` method.

    A pickled graph loads with `torch.load(weights_only=True)`. It keeps the name of its encoder, but not an encoder
    that was passed as an object.

    Attributes:
        names: The classes, in the order of the labels.
        embeddings: A vector for each class, `[classes, channels]`.
        edges: `edge_index` and `edge_weight` in [0, 1], if edges were given. Otherwise Eq. 7 computes them from the
            embeddings, on demand.
        vectors: The word-vector file or the encoder, for classes that are added later.
        hierarchy: The hierarchy that the classes belong to, if any.
        hierarchy_embeddings: A vector for each node of the hierarchy.
        notes: By class name, how its vector was derived if the name's own words had none.
        aligned: Whether the vectors lie in the features' space, as a vision-language model's text vectors do.
        zero_shot_scale: For aligned vectors, the factor from cosines to logits that their model was trained with.
    """

    names: list[str]
    embeddings: Tensor
    edges: tuple[Tensor, Tensor] | None = None
    vectors: Vectors = None
    hierarchy: Hierarchy | None = None
    hierarchy_embeddings: Tensor | None = None
    notes: dict[str, str] = field(default_factory=dict)
    aligned: bool = False
    zero_shot_scale: float = DEFAULT_ZERO_SHOT_SCALE

    def __post_init__(self) -> None:
        check_positive(zero_shot_scale=self.zero_shot_scale)
        z = self.embeddings
        if z.dim() != 2 or len(z) != len(self) or not z.numel():
            raise ValueError(f"Expected a vector for each of {len(self)} classes (got the shape {list(z.shape)}).")
        check_unique(self.names)
        is_invalid = ~z.isfinite().all(1) | ~z.any(1)
        if invalid_names := [self.names[index] for index in is_invalid.nonzero().flatten().tolist()]:
            raise ValueError(f"The vectors of {format_items(invalid_names)} are zero, NaN or infinite.")
        if collisions := find_collisions(self.names, (row.tobytes() for row in z.cpu().numpy())):
            raise ValueError(
                f"These classes have the same vector: {format_items(collisions)}. Names get one "
                "vector when they differ only in letter case, in separators, or in words or characters that the "
                f"source of the vectors does not know. {DESCRIPTION_HINT}"
            )

    @classmethod
    def from_names(
        cls, names: Iterable[str], vectors: Vectors = None, descriptions: Mapping[str, str] | None = None
    ) -> Self:
        """Creates a graph from class names or WordNet ids.

        Args:
            names: The classes, in the order of the labels.
            vectors: A GloVe, word2vec or fastText text file (plain, `.gz` or `.zip`), a sentence-transformers model,
                or a vision-language model. The default is `all-MiniLM-L6-v2`.
            descriptions: By class name, a text or a WordNet id to encode instead of the name.
        """
        names = to_name_list(names)
        check_descriptions(names, descriptions)
        source = resolve_vector_source(vectors)
        result = class_vectors(names, source, descriptions)
        return cls(names, result.values, vectors=source, notes=result.notes)

    @classmethod
    def from_embeddings(cls, z: Tensor, names: Iterable[str] | None = None, aligned: bool = False) -> Self:
        """Creates a graph from your own class vectors.

        Args:
            z: The vectors, `[classes, channels]`.
            names: The classes. By default they are named by their indices.
            aligned: Whether the vectors lie in the features' space, as a vision-language model's text vectors do.
                A head on aligned knowledge classifies and adapts without any labels.
        """
        z = z.detach() if isinstance(z, Tensor) else torch.as_tensor(z)
        names = to_name_list(map(str, range(len(z))) if names is None else names)
        return cls(names, z.to(torch.promote_types(z.dtype, torch.float32), copy=True), aligned=bool(aligned))

    @classmethod
    def from_data(cls, data: Data, names: Iterable[str] | None = None, vectors: Vectors = None) -> Self:
        """Creates a graph from PyG `Data`. Its edges are kept, and scaled so that the largest weight is 1.

        Args:
            data: The classes as nodes, with edges in `edge_index`, `adj_t` or `adj`. The class vectors are `data.x`.
                Without it they come from `vectors` if that is given, and otherwise from the edges.
            names: The classes. The default is `data.names`, or else their indices.
            vectors: A source of vectors for the names, as in `from_names`.
        """
        if not isinstance(data, Data):
            raise ValueError(f"`data` must be a homogeneous PyG Data object (got a {type(data).__name__}).")
        names = to_name_list(data.get("names", map(str, range(data.num_nodes or 0))) if names is None else names)
        edges = relations.normalize_edges(data, len(names))
        if data.x is not None:
            graph = cls.from_embeddings(data.x, names)
        elif vectors is not None or edges is None:
            graph = cls.from_names(names, vectors)
        else:
            graph = cls.from_embeddings(relations.compute_structural_vectors(*edges, len(names)), names)
        return replace(graph, edges=edges)

    @classmethod
    def from_networkx(cls, graph: "nx.Graph", names: Iterable[Any] | None = None, vectors: Vectors = None) -> Self:
        """Creates a graph from networkx, as `from_data` does.

        Args:
            graph: The classes as nodes, with the optional edge attribute `weight` and node attribute `x`.
            names: The nodes to use, in the order of the labels. The default is all, in the graph's order.
            vectors: A source of vectors for the names, as in `from_names`.
        """
        import networkx as nx

        nodes = list(graph if names is None else names)
        if unknown_nodes := [node for node in nodes if node not in graph]:
            raise ValueError(f"The graph has no node {format_items(unknown_nodes)}.")
        matrix = nx.to_scipy_sparse_array(graph, nodes, format="coo")
        edge_index = torch.from_numpy(np.stack([matrix.row, matrix.col])).long()
        data = Data(edge_index=edge_index, edge_weight=torch.from_numpy(matrix.data), num_nodes=len(nodes))
        if features := nx.get_node_attributes(graph, "x"):
            if featureless_nodes := [node for node in nodes if node not in features]:
                raise ValueError(f"Some nodes have a vector 'x', but not {format_items(featureless_nodes)}.")
            data.x = torch.stack([torch.as_tensor(features[node], device="cpu") for node in nodes])
        return cls.from_data(data, nodes, vectors)

    @classmethod
    def from_cooccurrence(cls, labels: Tensor, names: Iterable[str] | None = None, vectors: Vectors = None) -> Self:
        """Creates a graph in which the edge from class j to class i is the fraction of i's samples that also have j.

        Args:
            labels: Multi-label targets of 0 and 1, `[samples, classes]`.
            names: The classes. By default they are named by their indices.
            vectors: A source of vectors for the names. By default the vectors come from the edges.
        """
        return cls.from_data(relations.build_cooccurrence_graph(torch.as_tensor(labels)), names, vectors)

    @classmethod
    def from_hierarchy(
        cls,
        hierarchy: Hierarchy,
        names: Iterable[str] | None = None,
        vectors: Vectors = None,
        embeddings: Tensor | None = None,
        descriptions: Mapping[str, str] | None = None,
    ) -> Self:
        """Creates a graph whose edge weights are the Jaccard similarity of two classes' ancestors.

        Args:
            hierarchy: The hierarchy.
            names: The classes, in the order of the labels. The default is the hierarchy's leaves.
            vectors: A source of vectors for the names, as in `from_names`.
            embeddings: In place of `vectors`, a row for each node of the hierarchy.
            descriptions: By class name, a text or a WordNet id to encode instead of the name.
        """
        names = to_name_list(hierarchy.leaves() if names is None else names)
        index = hierarchy.index(names)
        check_descriptions([*names, *hierarchy.names], descriptions)
        source = resolve_vector_source(vectors) if embeddings is None else None
        z = hierarchy.vectors(source, descriptions, names) if embeddings is None else embeddings.detach()
        if len(z) != len(hierarchy):
            raise ValueError(f"`embeddings` must have a row for each of the {len(hierarchy)} nodes (got {len(z)}).")
        edges = relations.compute_ancestor_similarity(hierarchy, index)
        graph = cls.from_embeddings(z[index], names)
        return replace(graph, edges=edges, vectors=source, hierarchy=hierarchy, hierarchy_embeddings=z)

    def embed(self, names: Iterable[str], descriptions: Mapping[str, str] | None = None) -> Tensor:
        """Returns vectors for further classes from the source of the graph's own, `[len(names), channels]`.

        Args:
            names: The further classes.
            descriptions: By class name, a text or a WordNet id to encode instead of the name.
        """
        names = to_name_list(names)
        hierarchy = self.hierarchy
        node_vectors = self.hierarchy_embeddings
        if hierarchy and node_vectors is not None and not descriptions and all(name in hierarchy for name in names):
            return node_vectors[hierarchy.index(names)]
        if self.vectors is None:
            raise ValueError("This graph was not made from names, so pass embeddings= for the new classes.")
        return class_vectors(names, self.vectors, descriptions).values

    def adjacency(self, sigma: float | None = None) -> Tensor:
        """Returns the matrix A, targets by sources, with values in [0, 1] and ones on the diagonal.

        Args:
            sigma: The bandwidth of Eq. 7, which applies if no edges were given. By default it comes from the vectors.
        """
        if self.edges is None:
            return compute_gaussian_adjacency(self.embeddings, None if sigma is None else sigma_to_width(sigma))
        if len(self) > MAX_DENSE_NODES:
            raise ValueError(
                f"A matrix is limited to {MAX_DENSE_NODES:,} classes (got {len(self):,}). Use neighbors(k)."
            )
        (sources, targets), weight = self.edges
        identity = torch.eye(len(self), dtype=self.embeddings.dtype, device=weight.device)
        return identity.index_put_((targets, sources), weight.to(identity.dtype))

    def neighbors(self, k: int, sigma: float | None = None) -> tuple[Tensor, Tensor]:
        """Returns the sources and the weights of each class's strongest incoming edges, both `[classes, k]`.

        Args:
            k: The number of edges for each class. Missing ones have the weight 0.
            sigma: As in `adjacency`.
        """
        if self.edges is None:
            return find_gaussian_neighbors(self.embeddings, k, None if sigma is None else sigma_to_width(sigma))
        return relations.select_strongest_edges(*self.edges, len(self), min(k, len(self)))

    def shuffled(self, seed: int = 0) -> Self:
        """Returns a control in which the same vectors and edges are assigned to the classes at random.

        Args:
            seed: The seed of the permutation.
        """
        order = sample_permutation(len(self), seed)
        edges = self.edges and (order.argsort().to(self.edges[0].device)[self.edges[0]], self.edges[1])
        return replace(
            self, embeddings=self.embeddings[order], edges=edges, hierarchy=None, hierarchy_embeddings=None, notes={}
        )

    def rewired(self, seed: int = 0) -> Self:
        """Returns a control in which each class keeps its vector, and the edges are assigned at random.

        Args:
            seed: The seed of the permutation.
        """
        data = self.to_data(None if len(self) <= _MAX_DENSE_REWIRED_CLASSES else _REWIRED_NEIGHBOR_COUNT)
        order = sample_permutation(len(self), seed).to(data.edge_index.device)
        return replace(self, edges=(order[data.edge_index], data.edge_weight))

    def identity(self) -> Self:
        """Returns a control without any knowledge: orthogonal vectors and no edges."""
        z = relations.create_orthogonal_vectors(len(self))
        return type(self)(self.names, z, (z.new_empty(2, 0, dtype=torch.long), z.new_empty(0)))

    def to_data(self, k: int | None = None) -> Data:
        """Returns PyG `Data` with `x`, `edge_index` and `edge_weight`, without self-loops.

        Args:
            k: Keep only each class's `k` strongest incoming edges.
        """
        data = Data(x=self.embeddings)
        if self.edges is None:
            return GaussianEdges(k=k)(data)
        data.edge_index, data.edge_weight = self.edges if k is None else neighbors_to_edge_list(*self.neighbors(k))
        return data

    def to_networkx(self, k: int | None = None) -> "nx.DiGraph":
        """Returns a directed networkx graph with named nodes.

        Args:
            k: As in `to_data`.
        """
        return relations.to_networkx(self.to_data(k), self.names)

    def __getstate__(self) -> dict[str, Any]:
        vectors = self.vectors if isinstance(self.vectors, str | TextTower) else None
        return vars(self) | {"vectors": vectors, "zero_shot_scale": float(self.zero_shot_scale)}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # It is immutable, and may refer to a whole text encoder.

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"KnowledgeGraph({len(self)} classes, {self.embeddings.size(1)} channels)"


torch.serialization.add_safe_globals([KnowledgeGraph, Hierarchy, TextTower])
