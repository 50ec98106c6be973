"""Models that predict a classifier for every class of a hierarchy from the class vectors."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.utils import add_self_loops, degree, index_to_mask, to_undirected

from tg_epistemic.knowledge import Hierarchy
from tg_epistemic.nn.conv.dgp_conv import DGPConv
from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.nn.losses import classifier_loss
from tg_epistemic.transforms import DenseHierarchy

Index = Tensor | Sequence[int] | None


class _Block(NamedTuple):
    """A layer's edges between the rows that are needed."""

    edge_index: Tensor
    edge_ids: Tensor  # In the whole graph.
    target_count: int


class Propagation(nn.Module):
    """A stack of `DGPConv` over fixed graphs that computes only the rows it is asked for.

    Subclass it for a new zero-shot model: pass the widths and an `edge_index`, and override `edges` if
    the layers use different graphs.

    Args:
        widths: The input's width, then each layer's.
        hierarchy: The classes.
        edge_index: The graph, self-loops included.
        edge_distance: Each edge's distance, for five learned distance groups.
        edge_weight: Each edge's coefficient. By default a layer takes the mean.
        dropout: The rate before each layer.

    Shapes:
        - `x`: `[nodes, widths[0]]`
        - output: `[nodes, widths[-1]]`, or a row for each entry of `index`.
    """

    edge_index: Tensor
    edge_distance: Tensor | None
    edge_weight: Tensor | None

    def __init__(
        self,
        widths: Sequence[int],
        hierarchy: Hierarchy,
        edge_index: Tensor,
        edge_distance: Tensor | None = None,
        edge_weight: Tensor | None = None,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.hierarchy = hierarchy
        self.dropout = dropout
        groups = 1 if edge_distance is None else 5
        self.convs = nn.ModuleList(DGPConv(*pair, groups, normalize=edge_weight is None) for pair in pairwise(widths))
        self.register_buffer("edge_index", edge_index, persistent=False)
        self.register_buffer("edge_distance", edge_distance, persistent=False)
        self.register_buffer("edge_weight", edge_weight, persistent=False)

    def reset_parameters(self) -> None:
        """Initialises the convs again."""
        for conv in self.convs:
            conv.reset_parameters()  # type: ignore[operator]

    def edges(self, layer: int) -> tuple[Tensor, Tensor]:
        """The sources and the targets of a layer's edges."""
        return self.edge_index[0], self.edge_index[1]

    def forward(self, x: Tensor, index: Index = None) -> Tensor:
        """Unit classifier rows for all nodes, or for `index`. `x` has a vector of any length for each node."""
        node_count = len(self.hierarchy)
        width = self.convs[0].in_channels
        if x.dim() != 2 or len(x) != node_count or width not in (-1, x.size(1)):
            raise ValueError(f"`x` must have a vector for each node, [{node_count}, {width}] (got {list(x.shape)}).")
        rows = self._resolve_index(index, x.device)
        output_mask = index_to_mask(rows, node_count)
        input_mask, blocks = self._select_blocks(output_mask)
        x = F.normalize(x if input_mask.all() else x[input_mask])
        for layer, (conv, block) in enumerate(zip(self.convs, blocks, strict=True)):
            if layer:
                x = F.leaky_relu(x, 0.2)
            x = F.dropout(x, self.dropout, self.training)
            distance = None if self.edge_distance is None else self.edge_distance[block.edge_ids]
            weight = None if self.edge_weight is None else self.edge_weight[block.edge_ids]
            x = conv((x, None), block.edge_index, distance, weight, size=(len(x), block.target_count))
        return F.normalize(x).index_select(0, output_mask.cumsum(0)[rows] - 1)

    def _select_blocks(self, target_mask: Tensor) -> tuple[Tensor, list[_Block]]:
        """The input rows and each layer's edges that the output rows in `target_mask` depend on."""
        blocks: list[_Block] = []
        for layer in reversed(range(len(self.convs))):
            sources, targets = self.edges(layer)
            edge_ids = target_mask[targets].nonzero().squeeze(1)
            source_mask = index_to_mask(sources[edge_ids], len(target_mask))
            ends = [source_mask.cumsum(0)[sources[edge_ids]], target_mask.cumsum(0)[targets[edge_ids]]]
            blocks.insert(0, _Block(torch.stack(ends) - 1, edge_ids, int(target_mask.sum())))
            target_mask = source_mask
        return target_mask, blocks

    def _resolve_index(self, index: Index, device: torch.device) -> Tensor:
        nodes = torch.arange(len(self.hierarchy), device=device)
        if index is None:
            return nodes
        index = torch.as_tensor(index, device=device).flatten()
        if index.dtype != torch.bool and len(index) and not -len(nodes) <= index.min() <= index.max() < len(nodes):
            raise ValueError(f"`index` is out of range: the hierarchy has {len(nodes)} nodes.")
        return nodes[index if index.dtype == torch.bool else index.long()]


class DGP(Propagation):
    """Dense Graph Propagation (Kampffmeyer et al. 2019): each node averages its descendants, then its ancestors.

    `model(x, index=None)` gives unit classifier rows for all nodes, or only for `index`.

    Args:
        in_channels: The width of the class vectors.
        out_channels: The width of a classifier row.
        hierarchy: The classes.
        hidden_channels: The width between the two layers.
        weighted: Whether to learn a weight for each distance, or take one mean over all relatives.
        dropout: The rate before each layer.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hierarchy: Hierarchy,
        hidden_channels: int = 2048,
        weighted: bool = True,
        dropout: float = 0.5,
    ) -> None:
        dense = DenseHierarchy()(hierarchy.to_data())
        widths = (in_channels, hidden_channels, out_channels)
        distance = dense.edge_distance if weighted else None
        super().__init__(widths, hierarchy, dense.descendant_edge_index, distance, dropout=dropout)

    def edges(self, layer: int) -> tuple[Tensor, Tensor]:
        descendants, ancestors = self.edge_index
        return (descendants, ancestors) if layer == 0 else (ancestors, descendants)


def _build_undirected_edges(hierarchy: Hierarchy) -> Tensor:
    edge_index = to_undirected(hierarchy.edge_index, num_nodes=len(hierarchy))
    return add_self_loops(edge_index, num_nodes=len(hierarchy))[0]


class SGCN(Propagation):
    """Two layers that average each node with its parents and children.

    Args:
        in_channels: The width of the class vectors.
        out_channels: The width of a classifier row.
        hierarchy: The classes.
        hidden_channels: The width between the two layers.
        dropout: The rate before each layer.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hierarchy: Hierarchy,
        hidden_channels: int = 2048,
        dropout: float = 0.5,
    ) -> None:
        widths = in_channels, hidden_channels, out_channels
        super().__init__(widths, hierarchy, _build_undirected_edges(hierarchy), dropout=dropout)


class GCNZ(Propagation):
    """Six symmetrically normalised layers on the plain edges (Wang et al. 2018).

    Args:
        in_channels: The width of the class vectors.
        out_channels: The width of a classifier row.
        hierarchy: The classes.
        hidden_channels: The hidden widths are this times 1, 1, 1/2, 1/2 and 1/4.
        dropout: The rate before each layer.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hierarchy: Hierarchy,
        hidden_channels: int = 2048,
        dropout: float = 0.5,
    ) -> None:
        widths = in_channels, *(max(1, hidden_channels // part) for part in (1, 1, 2, 2, 4)), out_channels
        edge_index = _build_undirected_edges(hierarchy)
        weight = degree(edge_index[1], len(hierarchy), torch.float64)[edge_index].prod(0).rsqrt()
        super().__init__(widths, hierarchy, edge_index, edge_weight=weight, dropout=dropout)


def regress_rows(
    model: Propagation,
    x: Tensor,
    index: Tensor,
    rows: Tensor,
    steps: int = 300,
    lr: float = 1e-3,
    watch: Callable[[range], Iterable[int]] = iter,
) -> None:
    """DGP's first stage: trains `model(x, index)` towards the directions of `rows`, then sets eval mode.

    Args:
        model: The model to train, in place.
        x: The class vectors, `[nodes, channels]`.
        index: The nodes of the seen classes.
        rows: Their classifier rows, `[len(index), out_channels]`.
        steps: The number of full-batch steps, with the paper's Adam and weight decay.
        lr: The learning rate.
        watch: Wraps the range of steps, as `tqdm` does.
    """
    target = normalize_rows(rows.detach())
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, weight_decay=5e-4, fused=True)
    for _ in watch(range(steps)):
        optimizer.zero_grad()
        with torch.enable_grad():
            classifier_loss(model.train()(x, index), target).backward()
        optimizer.step()
    model.eval()
