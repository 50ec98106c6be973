from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import reset, zeros

from tg_epistemic.nn.conv.adjacency import Adjacency, Features, Size
from tg_epistemic.nn.conv.weighted_sum import WeightedSum


class EpistemicConv(WeightedSum):
    r"""The graph convolution of the Epistemic Graph Layer (Eq. 10).

    $$\mathbf{X}' = \tilde{\mathbf{D}}^{-1/2} (\mathbf{A} + \mathbf{I}) \tilde{\mathbf{D}}^{-1/2} \mathbf{X W}$$

    The identity is added to any diagonal that the graph has, in every input format. A node's degree is the
    weight that arrives at it. In a bipartite graph nothing arrives at the sources, so their degree is 1.

    Args:
        in_channels: The width of the input, or `-1` to take it from the first input. The sources and the targets
            of a bipartite graph get a linear map each if you give a pair, or if `-1` meets two different widths.
        out_channels: The width of the output. `None` leaves out the linear map.
        bias: Whether to add a learned bias after aggregation.
        **kwargs: Arguments of `MessagePassing`, such as `flow`.

    Shapes:
        - `x`: `[nodes, in_channels]`, or a pair for sources and targets.
        - `edge_index`: `[2, edges]` or an `EdgeIndex`, with an optional `edge_weight` `[edges]`; or a
          dense or `torch.sparse` matrix `adj_t`, `[targets, sources]`. Weights are not negative.
        - `source_degree`: `[sources]`, for a bipartite block of a larger graph in which they have that degree.
        - `loop_weight`: a scalar, the weight of the added self-loops if it is not 1.
        - output: `[targets, out_channels]`.
    """

    def __init__(
        self, in_channels: int | tuple[int, int], out_channels: int | None, bias: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.in_channels = in_channels
        self.out_channels = out_channels
        if isinstance(in_channels, int):
            self.lin = _make_linear(in_channels, out_channels)
            self.lin_target = None
        else:
            self.lin = _make_linear(in_channels[0], out_channels)
            self.lin_target = _make_linear(in_channels[1], out_channels)
        self.bias = nn.Parameter(torch.zeros(out_channels or 1)) if bias else None

    def reset_parameters(self) -> None:
        reset(self.lin)
        reset(self.lin_target)
        zeros(self.bias)

    def forward(
        self,
        x: Features,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        size: Size = None,
        source_degree: Tensor | None = None,
        loop_weight: Tensor | None = None,
    ) -> Tensor:
        source, target, graph = self.parse_inputs(x, edge_index, edge_weight, size)
        loop = 1.0 if loop_weight is None else loop_weight
        degree = graph.compute_in_degree() + loop
        if source_degree is None and isinstance(x, Tensor):
            source_degree = degree.squeeze(1)
        graph = _normalize_weights(graph, source_degree, degree)
        self_weight = (loop / degree).to(source.dtype)

        if target is None:
            out = self.sum_messages(self.lin(source), graph)
        elif isinstance(x, Tensor):
            mapped = self.lin(source)
            out = self.sum_messages(mapped, graph) + self_weight * mapped
        elif self.lin_target is not None:
            out = self.sum_messages(self.lin(source), graph) + self_weight * self.lin_target(target)
        elif self.in_channels == -1 and source.size(1) != target.size(1):  # The two maps share one weight matrix.
            out = self.lin(torch.cat([self.sum_messages(source, graph), self_weight * target], 1))
        elif self._is_cheaper_to_map_last(graph):
            out = self.lin(self.sum_messages(source, graph) + self_weight * target)
        else:
            out = self.sum_messages(self.lin(source), graph) + self_weight * self.lin(target)
        return out if self.bias is None else out + self.bias

    def _is_cheaper_to_map_last(self, graph: Adjacency) -> bool:
        """Aggregation commutes with the linear map, and is cheaper first if there are few edges for each source."""
        if torch.compiler.is_compiling():  # The number of edges would tie a compiled graph to the batch size.
            return False
        return graph.weight.numel() < graph.source_count * (self.out_channels or 0) // 4 and self.is_plain_sum()


def _make_linear(in_channels: int, out_channels: int | None) -> Any:
    if out_channels is None:
        return nn.Identity()
    return Linear(in_channels, out_channels, bias=False, weight_initializer="glorot")


def _normalize_weights(graph: Adjacency, source_degree: Tensor | None, target_degree: Tensor) -> Adjacency:
    """Divides each weight by the square roots of the degrees at its two ends."""
    target_scale = target_degree.rsqrt()
    if graph.edge_index is not None:
        target_scale = target_scale.squeeze(1).index_select(0, graph.edge_index[1])
    weight = graph.weight * target_scale
    if source_degree is not None:
        source_scale = source_degree.rsqrt()
        if graph.edge_index is not None:
            source_scale = source_scale.index_select(0, graph.edge_index[0])
        weight = weight * source_scale
    return Adjacency(weight, *graph[1:])
