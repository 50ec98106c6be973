"""The aggregation that both convs share."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj
from torch_geometric.utils import dense_to_sparse

from tg_epistemic.nn.checks import is_transformed
from tg_epistemic.nn.conv.adjacency import Adjacency, Features, Size, parse_adjacency
from tg_epistemic.nn.conv.sparse_products import sum_neighbors


class WeightedSum(MessagePassing):
    """Sums weighted neighbours. It materialises the messages only if a hook, a mask or a subclass reads them."""

    SUPPORTS_FUSED_EDGE_INDEX = True

    def __init__(self, aggr: Any = "sum", **kwargs: Any) -> None:
        if aggr not in ("sum", "add"):
            raise ValueError(f"`aggr` must be 'sum', since the edge weights normalise the messages (got {aggr!r}).")
        super().__init__(aggr="sum", node_dim=0, **kwargs)

    def parse_inputs(
        self, x: Features, edge_index: Tensor, edge_weight: Tensor | None, size: Size
    ) -> tuple[Tensor, Tensor | None, Adjacency]:
        """The sources' features, the targets' features if there are any, and the graph, following `flow`."""
        reverse = self.flow == "target_to_source"
        source, target = (x, x) if isinstance(x, Tensor) else x
        if reverse:
            if target is None:
                raise ValueError("With flow='target_to_source', messages come from `x[1]`, which is None.")
            source, target = target, source
        target_count = None if size is None else size[1]
        if target is not None:
            target_count = target.size(0)
        return source, target, parse_adjacency(source, target_count, edge_index, edge_weight, reverse)

    def is_plain_sum(self) -> bool:
        """Whether nothing overrides, hooks or masks the messages, so that they commute with a linear map."""
        cls = type(self)
        is_overridden = (cls.message, cls.aggregate, cls.update) != _PLAIN_STEPS
        has_message_hooks = self._message_forward_pre_hooks or self._message_forward_hooks
        has_aggregate_hooks = self._aggregate_forward_pre_hooks or self._aggregate_forward_hooks
        return not (is_overridden or has_message_hooks or has_aggregate_hooks or self.explain)

    def sum_messages(self, x: Tensor, graph: Adjacency) -> Tensor:
        """The weighted sum of the rows of `x` that arrive at each target."""
        weight, edge_index = graph.weight, graph.edge_index
        is_plain = self.is_plain_sum()
        if edge_index is None:
            if is_plain:
                return weight.to(x.dtype) @ x
            if self.explain:
                raise ValueError("Explain masks need the graph as `edge_index`, not as a dense matrix.")
            edge_index, weight = dense_to_sparse(weight.T)

        size = graph.source_count, graph.target_count
        if self.flow == "target_to_source":
            edge_index, size = edge_index.flip(0), size[::-1]
        elif is_plain and not torch.compiler.is_compiling() and not is_transformed(edge_index):
            edge_index, weight = _sort_by_target(edge_index, weight, size)
        # In half precision, a sum over thousands of edges stops growing, in the backward pass too.
        dtype = torch.promote_types(x.dtype, torch.float32)
        features = x.to(dtype) if type(self).message is WeightedSum.message else x
        # propagate_type: (x: Tensor, edge_weight: Tensor)
        return self.propagate(edge_index, x=features, edge_weight=weight.to(dtype), size=size).to(x.dtype)

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight.unsqueeze(1) * x_j

    def message_and_aggregate(self, adj_t: Adj, x: Tensor, edge_weight: Tensor) -> Tensor:
        sources, targets = adj_t.as_tensor()
        return sum_neighbors(edge_weight, x, sources, targets, adj_t.sparse_size(1))


def _sort_by_target(edge_index: Tensor, weight: Tensor, size: tuple[int, int]) -> tuple[EdgeIndex, Tensor]:
    """`propagate` passes such an `EdgeIndex` to `message_and_aggregate`."""
    if not edge_index.is_cpu or (edge_index[1, 1:] < edge_index[1, :-1]).any():
        order = edge_index[1].argsort(stable=True)
        edge_index, weight = edge_index.index_select(1, order), weight.index_select(0, order)
    return EdgeIndex(edge_index.contiguous(), sparse_size=size, sort_order="col"), weight


_PLAIN_STEPS = WeightedSum.message, WeightedSum.aggregate, WeightedSum.update
