"""The layer's two graphs: among the classes (Eq. 7 and 11), and with the queries (Eq. 8 and 12)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from tg_epistemic.nn.amendment import Amendment, GlobalGraph, amend_edges
from tg_epistemic.nn.conv.dispatch import apply_conv, get_parameter_dtype
from tg_epistemic.nn.edges import Edges, join_edge_lists
from tg_epistemic.nn.functional import average_rows
from tg_epistemic.nn.kernel import BoundGaussian, BoundKernel, Kernel, build_local_edges
from tg_epistemic.nn.memory import MemoryState
from tg_epistemic.transforms.kernel import select_largest


class ClassGraph(NamedTuple):
    """The graph among the classes. It does not depend on the queries."""

    memory: MemoryState
    kernel: BoundKernel | BoundGaussian
    prototypes: Tensor  # Of the graph's classes, which do not include added ones.
    local: Edges
    target: Edges  # The global graph.
    amended: Edges  # As the amendment gave it, for the loss.
    edges: Edges  # The same for aggregation: not negative, and only from classes that have samples.
    pair_mask: Tensor  # 1 for the edges between two classes that have samples.
    loop: Tensor  # The weight of the self-loop that Eq. 10 adds to every class.
    degree: Tensor  # With that loop, and without any edges from queries.

    def connect(self, x: Tensor, scores: Tensor | None = None) -> Edges:
        """Eq. 8. In a sparse graph a row has edges from its best classes by `scores`, or else by the kernel."""
        k = self.memory.neighbors.size(1)
        if not k:
            return Edges(self.kernel(x))
        if scores is None:
            return Edges(*self.kernel(x).topk(k, sorted=False))
        sources = select_largest(scores.detach(), k)[1]
        return Edges(self.kernel(x, sources), sources)

    def to_data(self, edges: Edges) -> Data:
        """All prototypes with `edges`. Added classes only receive messages, so they change no other class's logit."""
        prototypes = self.memory.prototypes
        class_count = len(self.prototypes)
        added = torch.arange(class_count, len(prototypes), device=prototypes.device)
        loops = added.expand(2, -1), edges.weight.new_ones(len(added))
        to_added = self.connect(prototypes[class_count:]).to_edge_list(first_target=class_count)
        return join_edge_lists(prototypes.clone(), edges.to_edge_list(), to_added, loops)


@dataclass(frozen=True)
class QueryGraph:
    """The graph of Eq. 12, whose nodes are the prototypes and then the queries. Queries only receive messages."""

    classes: ClassGraph
    queries: Tensor
    edges: Edges  # From the prototypes to the queries.
    has_reverse_edges: ClassVar[bool] = False

    @staticmethod
    def compute_loop_weight(in_degree: Tensor, is_present: Tensor) -> Tensor:
        """A node weighs as much as a class's neighbours together, or with many classes they would outweigh it."""
        return average_rows(in_degree, is_present.to(in_degree)).clamp(min=1)

    def get_class_degree(self) -> Tensor:
        return self.classes.degree

    def convolve_queries(self, conv: Any, prototypes: Tensor, queries: Tensor) -> Tensor:
        """The rows of Eq. 10 for the queries, which also have the identity block of Eq. 12."""
        arguments = self.edges.to_conv_arguments()
        degree = self.get_class_degree()
        return conv((prototypes, queries), *arguments, source_degree=degree, loop_weight=self.classes.loop + 1)

    def convolve_prototypes(self, conv: Any, prototypes: Tensor, queries: Tensor) -> Tensor:
        """The rows of Eq. 10 for the prototypes."""
        return conv(prototypes, *self.classes.edges.to_conv_arguments(), loop_weight=self.classes.loop)

    def convolve_blocks(self, convs: Sequence[Any], at_queries: bool) -> Tensor:
        """X', or else S'. Each `EpistemicConv` is called on the blocks of the matrix that are needed."""
        dtype = get_parameter_dtype(convs[0], self.queries)
        x = self.classes.prototypes.to(dtype), self.queries.to(dtype)
        for conv in convs[:-1]:
            x = self.convolve_prototypes(conv, *x).relu(), self.convolve_queries(conv, *x).relu()
        convolve = self.convolve_queries if at_queries else self.convolve_prototypes
        return convolve(convs[-1], *x).to(self.queries.dtype)

    def convolve_data(self, convs: Sequence[Any], data: Data, at_queries: bool) -> Tensor:
        """The same from any PyG convs, on this graph as `data`."""
        class_count = len(self.classes.prototypes)
        x = data.x
        for index, conv in enumerate(convs):
            x = apply_conv(conv, x.relu() if index else x, data.edge_index, data.edge_weight, class_count)
        return x[len(x) - len(self.queries) :] if at_queries else x[:class_count]

    def to_data(self) -> Data:
        """The same graph, for a conv that adds self-loops of weight 1."""
        classes = self.classes.to_data(self.classes.edges)
        x = torch.cat([classes.x, self.queries])
        nodes = torch.arange(len(x), device=x.device)
        loops = (nodes >= classes.num_nodes) + self.classes.loop - 1
        edge_index, weight = self.edges.to_edge_list(first_target=classes.num_nodes)
        edge_lists = [(classes.edge_index, classes.edge_weight), (edge_index, weight)]
        if self.has_reverse_edges:
            edge_lists.append((edge_index.flip(0), weight))
        return join_edge_lists(x, *edge_lists, (nodes[loops > 0].expand(2, -1), loops[loops > 0]))

    def find_strongest_messages(self, k: int) -> tuple[Tensor, Tensor]:
        """For each query, the `k` largest fractions of the weight that arrives at it, and their sources."""
        weight = self.edges.weight * self.edges.gather_sources(self.classes.degree.rsqrt())
        fractions, columns = (weight / weight.sum(1, keepdim=True)).nan_to_num().topk(min(k, weight.size(1)))
        return fractions, columns if self.edges.sources is None else self.edges.sources.gather(1, columns)


class SymmetricQueryGraph(QueryGraph):
    """The paper's Eq. 12, in which the queries also send messages to the prototypes."""

    has_reverse_edges = True

    @staticmethod
    def compute_loop_weight(in_degree: Tensor, is_present: Tensor) -> Tensor:
        return in_degree.new_ones(())

    def get_class_degree(self) -> Tensor:
        return self.classes.degree + self.edges.weight.sum(0)

    def convolve_prototypes(self, conv: Any, prototypes: Tensor, queries: Tensor) -> Tensor:
        loop = self.classes.loop
        adj_t = torch.cat([self.classes.edges.weight, self.edges.weight.T], 1)
        degree = torch.cat([self.get_class_degree(), self.edges.weight.sum(1) + loop + 1])
        return conv((torch.cat([prototypes, queries]), prototypes), adj_t, source_degree=degree, loop_weight=loop)


def build_class_graph(
    memory: MemoryState,
    kernel: Kernel,
    global_graph: GlobalGraph,
    amendment: Amendment,
    graph_type: type[QueryGraph],
    local_data: Data | None = None,
    enhanced_data: Data | None = None,
) -> ClassGraph:
    """Eq. 7 and 11. `local_data` and `enhanced_data` are a subclass's graphs, which replace the computed ones."""
    bound_kernel, local = build_local_edges(kernel, memory)
    local, target = global_graph(local)
    if local_data is not None:
        local = local.with_data(local_data)
    amended = amend_edges(amendment, local, target)
    if enhanced_data is not None:
        amended = amended.with_data(enhanced_data)

    is_present = memory.is_present
    from_present = amended.gather_sources(is_present)
    edges = amended.with_weight(amended.weight.relu() * from_present)
    pair_mask = (is_present.unsqueeze(1) & from_present).to(edges.weight)
    in_degree = edges.weight.sum(1)
    loop = graph_type.compute_loop_weight(in_degree, is_present)
    prototypes = memory.prototypes[: is_present.size(0)]
    return ClassGraph(
        memory, bound_kernel, prototypes, local, target, amended, edges, pair_mask, loop, in_degree + loop
    )


def build_query_graph(
    classes: ClassGraph, queries: Tensor, graph_type: type[QueryGraph], scores: Tensor | None, detach: bool = False
) -> QueryGraph:
    """Eq. 8 and 12. `scores` choose the neighbours in a sparse graph. With `detach`, the edges have no gradient."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
        return graph_type(classes, queries, classes.connect(queries, scores))
