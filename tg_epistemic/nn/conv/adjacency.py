"""One representation for all the ways to give a conv its graph."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter

from tg_epistemic.nn.checks import check_condition
from tg_epistemic.nn.functional import to_full_precision

Features = Tensor | tuple[Tensor, Tensor | None]
Size = tuple[int, int] | None


class Adjacency(NamedTuple):
    """A list of edges with a weight each or, without `edge_index`, a dense matrix of targets by sources."""

    weight: Tensor
    edge_index: Tensor | None
    source_count: int
    target_count: int

    def compute_in_degree(self) -> Tensor:
        """The weight that arrives at each target, `[targets, 1]`."""
        if self.edge_index is None:
            return self.weight.sum(1, keepdim=True)
        return scatter(self.weight, self.edge_index[1], dim_size=self.target_count).unsqueeze(1)


def parse_adjacency(
    source: Tensor, target_count: int | None, graph: Tensor, edge_weight: Tensor | None, reverse: bool
) -> Adjacency:
    """Checks and unifies a conv's arguments. Weights are in at least float32, so that degrees are accurate."""
    if source.dim() != 2:
        raise ValueError(f"`x` must have the shape [nodes, channels] (got {list(source.shape)}).")
    if graph.layout == torch.strided and not graph.is_floating_point():
        adjacency = _parse_edge_list(source, target_count, graph, edge_weight, reverse)
    elif edge_weight is not None:
        raise ValueError("A matrix holds its own weights, so `edge_weight` must be None.")
    elif reverse:
        raise ValueError("A matrix is always targets by sources. Transpose it instead of changing `flow`.")
    else:
        adjacency = _parse_matrix(source.size(0), graph.size(0) if target_count is None else target_count, graph)
    weight = to_full_precision(adjacency.weight)
    check_condition(weight == weight.clamp(0, 1e38), "Edge weights must be finite and not negative.")
    return Adjacency(weight, *adjacency[1:])


def _parse_matrix(source_count: int, target_count: int, adj_t: Tensor) -> Adjacency:
    if adj_t.shape != (target_count, source_count):
        raise ValueError(
            f"`adj_t` must have the shape [{target_count} targets, {source_count} sources] (got {list(adj_t.shape)})."
        )
    if adj_t.layout == torch.strided:
        return Adjacency(adj_t, None, source_count, target_count)
    entries = adj_t.to_sparse().coalesce()
    return Adjacency(entries.values(), entries.indices().flip(0), source_count, target_count)


def _parse_edge_list(
    source: Tensor, target_count: int | None, edge_index: Tensor, edge_weight: Tensor | None, reverse: bool
) -> Adjacency:
    if edge_index.dim() != 2 or edge_index.size(0) != 2 or edge_index.dtype == torch.bool:
        raise ValueError(
            "`edge_index` must be integers [2, edges] or a floating-point matrix "
            f"(got {edge_index.dtype} {list(edge_index.shape)})."
        )
    if isinstance(edge_index, EdgeIndex):
        if target_count is None:
            target_count = edge_index.sparse_size()[not reverse]
        edge_index = edge_index.as_tensor()
    if target_count is None:
        target_count = source.size(0)
    edge_index = (edge_index.flip(0) if reverse else edge_index).long()
    weight = source.new_ones(edge_index.size(1)) if edge_weight is None else edge_weight.flatten()
    if weight.size(0) != edge_index.size(1):
        raise ValueError(f"`edge_weight` must have {edge_index.size(1)} values, one per edge (got {weight.size(0)}).")
    sources, targets = edge_index
    is_inside = (sources >= 0) & (sources < source.size(0)) & (targets >= 0) & (targets < target_count)
    check_condition(is_inside, "`edge_index` names a node that `x` has no row for.")
    return Adjacency(weight, edge_index, source.size(0), target_count)
