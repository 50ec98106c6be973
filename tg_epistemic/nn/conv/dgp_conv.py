from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.utils import scatter

from tg_epistemic.nn.checks import check_condition
from tg_epistemic.nn.conv.adjacency import Adjacency, Features, Size
from tg_epistemic.nn.conv.weighted_sum import WeightedSum


class DGPConv(WeightedSum):
    r"""The distance-weighted convolution of Dense Graph Propagation (Kampffmeyer et al. 2019).

    $$\mathbf{x}'_i = \sum_k \alpha_k \operatorname{mean}_{j \in \mathcal{N}_k(i)} (\mathbf{W x}_j + \mathbf{b})$$

    $\mathcal{N}_k(i)$ are the nodes that reach $i$ by an edge of distance $k$; the last group
    takes all longer ones. $\alpha$ is a learned softmax. An empty group gives zero. No self-loops are
    added: `DenseHierarchy` makes them, at distance 0.

    Args:
        in_channels: The width of the sources' features, or `-1` to take it from the first input.
        out_channels: The width of the output.
        num_groups: The number of distance groups. With 1 the conv takes one mean over all neighbours.
        normalize: Whether to divide by each group's total edge weight, which makes the sum a mean.
        bias: Whether to add a learned bias before aggregation.
        **kwargs: Arguments of `MessagePassing`, such as `flow`.

    Shapes:
        - `x`: `[nodes, in_channels]`, or a pair for sources and targets.
        - `edge_index`: `[2, edges]` or an `EdgeIndex`, with an optional `edge_weight` `[edges]`; or a
          dense or `torch.sparse` matrix `adj_t`, `[targets, sources]`.
        - `edge_distance`: `[edges]`, for a sparse matrix in row-major order; for a dense one, its shape.
        - output: `[targets, out_channels]`.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        num_groups: int = 5,
        normalize: bool = True,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if num_groups < 1:
            raise ValueError(f"`num_groups` must be >= 1 (got {num_groups}).")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.num_groups = num_groups
        self.normalize = normalize
        source_channels = in_channels if isinstance(in_channels, int) else in_channels[0]
        self.lin = Linear(source_channels, out_channels, bias=False, weight_initializer="glorot")
        self.bias = torch.nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.distance_logits = torch.nn.Parameter(torch.zeros(num_groups)) if num_groups > 1 else None

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        for parameter in (self.bias, self.distance_logits):
            if parameter is not None:
                torch.nn.init.zeros_(parameter)

    @property
    def distance_weights(self) -> Tensor:
        r"""$\alpha$, `[num_groups]`."""
        if self.distance_logits is None:
            return self.lin.weight.new_ones(1)
        return self.distance_logits.softmax(0)

    def forward(
        self,
        x: Features,
        edge_index: Tensor,
        edge_distance: Tensor | None = None,
        edge_weight: Tensor | None = None,
        size: Size = None,
    ) -> Tensor:
        source, _, graph = self.parse_inputs(x, edge_index, edge_weight, size)
        graph = Adjacency(self._compute_coefficients(graph, edge_distance), *graph[1:])
        if self._is_cheaper_to_map_last(graph, source.size(1)):
            out = self.lin(self.sum_messages(source, graph))
            return out if self.bias is None else out.addcmul(graph.compute_in_degree().to(out), self.bias.to(out))
        return self.sum_messages(self.lin(source) if self.bias is None else self.lin(source) + self.bias, graph)

    def _is_cheaper_to_map_last(self, graph: Adjacency, in_channels: int) -> bool:
        """Aggregation commutes with the linear map, so map the side that has fewer rows, or sum narrower rows."""
        is_narrower = graph.target_count == graph.source_count and in_channels <= self.out_channels
        return self.is_plain_sum() and (graph.target_count < graph.source_count or is_narrower)

    def _compute_coefficients(self, graph: Adjacency, distance: Tensor | None) -> Tensor:
        weight, edge_index = graph.weight, graph.edge_index
        if edge_index is None:
            slot = torch.arange(graph.target_count, device=weight.device).unsqueeze(1).expand_as(weight)
        else:
            slot = edge_index[1]
        out = weight
        if self.num_groups > 1:
            if distance is None or distance.shape != weight.shape:
                raise ValueError(f"With distance groups, `edge_distance` must have the shape {list(weight.shape)}.")
            check_condition((distance >= 0) | (weight == 0), "`edge_distance` must not be negative.")
            group = distance.clamp(0, self.num_groups - 1).long()
            slot = slot * self.num_groups + group
            out = out * self.distance_weights.to(out).index_select(0, group.flatten()).view_as(weight)
        if self.normalize:
            total = scatter(weight.flatten(), slot.flatten(), dim_size=graph.target_count * self.num_groups)
            out = out / torch.where(total > 0, total, 1)[slot]
        return out
