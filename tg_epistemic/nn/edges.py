"""The edges of the layer's graphs, in one representation for complete and sparse graphs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from tg_epistemic.transforms.gaussian_edges import dense_to_edge_list, neighbors_to_edge_list


class Edges(NamedTuple):
    """A row of incoming edges for each target node.

    In a complete graph `weight` is the matrix `adj_t`. In a sparse graph `sources` has the source of each weight,
    and among classes the first column is each class's self-loop.
    """

    weight: Tensor
    sources: Tensor | None = None

    def gather_sources(self, values: Tensor) -> Tensor:
        """The value at each edge's source, in a shape that broadcasts against `weight`."""
        return values if self.sources is None else values[self.sources]

    def with_weight(self, weight: Tensor) -> "Edges":
        return Edges(weight, self.sources)

    def with_loops(self, loops: Tensor) -> "Edges":
        """These edges among classes, with other weights on the self-loops."""
        columns = torch.arange(self.weight.size(1), device=loops.device)
        is_loop = columns == (columns.unsqueeze(1) if self.sources is None else 0)
        return self.with_weight(torch.where(is_loop, loops.unsqueeze(1), self.weight))

    def with_data(self, graph: Data) -> "Edges":
        """These edges among classes, with the weights that `graph` gives them."""
        class_count = self.weight.size(0)
        weight = self.weight.new_ones(graph.num_edges) if graph.edge_weight is None else graph.edge_weight
        mask = (graph.edge_index < class_count).all(0)
        columns, targets = graph.edge_index[:, mask]
        if self.sources is not None:
            is_match = self.sources[targets] == columns.unsqueeze(1)
            if not is_match.any(1).all():
                raise ValueError("A sparse layer cannot take edges beyond its neighbour lists. Pass `neighbors=0`.")
            columns = is_match.byte().argmax(1)
        zeros = torch.zeros_like(self.weight)
        return self.with_weight(zeros.index_put((targets, columns), weight[mask].to(zeros), accumulate=True))

    def to_conv_arguments(self) -> tuple[Tensor, Tensor | None]:
        """A conv's arguments `edge_index` and `edge_weight`."""
        if self.sources is None:
            return self.weight, None
        return to_edge_index(self.sources), self.weight.flatten()

    def to_edge_list(self, first_target: int = 0) -> tuple[Tensor, Tensor]:
        """`edge_index` and `edge_weight` without the zero weights. The targets count from `first_target`."""
        if self.sources is None:
            (sources, targets), weight = dense_to_edge_list(self.weight)
        else:
            (sources, targets), weight = neighbors_to_edge_list(self.sources, self.weight)
        return torch.stack([sources, targets + first_target]), weight


def to_edge_index(sources: Tensor) -> Tensor:
    """From the sources of each target's edges, `[targets, k]`."""
    targets = torch.arange(sources.size(0), device=sources.device).unsqueeze(1).expand_as(sources)
    return torch.stack([sources.flatten(), targets.flatten()])


def join_edge_lists(x: Tensor, *edge_lists: tuple[Tensor, Tensor]) -> Data:
    """A PyG graph from several lists of edges. The weights of repeated edges add up."""
    indices, weights = zip(*edge_lists, strict=True)
    edge_index, edge_weight = coalesce(torch.cat(indices, 1), torch.cat(weights), len(x))
    return Data(x=x, edge_index=edge_index, edge_weight=edge_weight)
