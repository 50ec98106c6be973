"""Edges from the similarity of node features (Eq. 7)."""

import math

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import dense_to_sparse

from tg_epistemic.transforms.data_edges import find_edge_keys, update_edges
from tg_epistemic.transforms.kernel import (
    apply_gaussian,
    compute_median_width,
    compute_squared_distances,
    compute_squared_norms,
    find_nearest_neighbors,
    sigma_to_width,
)
from tg_epistemic.transforms.neighbor_search import search_neighbors
from tg_epistemic.utils.devices import disable_mixed_precision, to_float64

MAX_DENSE_NODES = 16_384


def dense_to_edge_list(adj_t: Tensor) -> tuple[Tensor, Tensor]:
    """Converts a matrix of targets by sources to `edge_index` and `edge_weight`."""
    return dense_to_sparse(adj_t.T)  # It reads rows as sources.


def neighbors_to_edge_list(sources: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Converts neighbour lists, `[targets, k]`, to `edge_index` and `edge_weight`. Zero weights are padding."""
    targets = torch.arange(len(sources), device=sources.device).unsqueeze(1).expand_as(sources)
    mask = weights > 0
    return torch.stack([sources[mask], targets[mask]]), weights[mask]


def compute_gaussian_adjacency(x: Tensor, width: float | None = None) -> Tensor:
    """Returns Eq. 7 for every pair of rows. By default the width comes from `x`."""
    if len(x) > MAX_DENSE_NODES:
        raise ValueError(f"A complete graph is limited to {MAX_DENSE_NODES:,} nodes (got {len(x):,}). Pass `k`.")
    diagonal = torch.eye(len(x), dtype=torch.bool, device=x.device)
    distances = compute_squared_distances(x, x).masked_fill(diagonal, 0)
    nearest = distances.detach().masked_fill(diagonal, torch.inf).amin(1)
    return _apply_kernel(distances, nearest, x, width)


def find_gaussian_neighbors(x: Tensor, k: int, width: float | None = None) -> tuple[Tensor, Tensor]:
    """Returns each row's `k` nearest other rows and their weights by Eq. 7, both `[len(x), k]`."""
    distances, sources = find_nearest_neighbors(x, min(k, len(x)))
    return sources, _apply_kernel(distances, distances[:, 0], x, width)


def _apply_kernel(distances: Tensor, nearest: Tensor, x: Tensor, width: float | None) -> Tensor:
    return apply_gaussian(distances, width or compute_median_width(nearest.detach(), compute_squared_norms(x.detach())))


class GaussianEdges(BaseTransform):
    r"""Connects nodes by the similarity of their features (Eq. 7).

    $$a_{ij} = \exp(-\lVert x_i - x_j \rVert^2 / 2 \sigma^2)$$

    It reads `data.x`, and sets `edge_index` and `edge_weight`, without self-loops. Earlier edges and their attributes
    are removed. The graphs of a `Batch` are not connected to each other.

    Args:
        sigma: The bandwidth. By default $2 \sigma^2$ is the median squared distance from a node to its nearest
            neighbour, so that the scale of the features does not matter.
        k: Give each node only the edges from its `k` nearest neighbours. It gets them even if their weights are 0.
        channel_mean: Whether to average the squared distance over the channels before dividing by a fixed `sigma`.
        approximate: With `k`, whether to search an HNSW index, which is faster for large graphs but misses some
            neighbours. It needs `faiss-cpu`.
    """

    def __init__(
        self, sigma: float | None = None, k: int | None = None, channel_mean: bool = False, approximate: bool = False
    ) -> None:
        if k is not None and k < 1:
            raise ValueError(f"`k` must be at least 1 (got {k}).")
        if approximate and k is None:
            raise ValueError("`approximate=True` needs `k` (got None).")
        self.sigma = sigma
        self.k = k
        self.channel_mean = channel_mean
        self.approximate = approximate

    def forward(self, data: Data) -> Data:
        x = data.x
        if x is None or x.dim() != 2 or not x.numel():
            raise ValueError(
                f"`data.x` must have the shape [nodes, channels] (got {x if x is None else list(x.shape)})."
            )
        x = x.to_dense().to(torch.promote_types(x.dtype, torch.float32))
        if not all(bound.isfinite() for bound in x.detach().aminmax()):
            raise ValueError("`data.x` must be finite (got NaN or inf).")
        with disable_mixed_precision(x):
            if data.batch is None:
                edge_index, edge_weight = self._compute_edges(x)
            else:
                graphs = data.batch.argsort(stable=True).split(data.batch.unique(return_counts=True)[1].tolist())
                edges = [self._compute_edges(x[nodes]) for nodes in graphs]
                edge_index = torch.cat([nodes[index] for nodes, (index, _) in zip(graphs, edges, strict=True)], dim=1)
                edge_weight = torch.cat([weight for _, weight in edges])
        return update_edges(data, {"edge_index": edge_index, "edge_weight": edge_weight}, find_edge_keys(data))

    def _compute_edges(self, x: Tensor) -> tuple[Tensor, Tensor]:
        width = None if self.sigma is None else sigma_to_width(self.sigma, x.size(1) if self.channel_mean else 1)
        if x.dtype == torch.float64:  # No wider dtype can hold its squares, so it is scaled by a power of 2.
            scale = 2.0 ** -max(math.frexp(x.detach().abs().max().item())[1], -1000)
            x = x * scale
            width = width and max(width * scale * scale, torch.finfo(x.dtype).tiny)
        if self.k is None or len(x) == 1:
            adj_t = compute_gaussian_adjacency(to_float64(x), width).to(x, copy=True)
            return dense_to_edge_list(adj_t.fill_diagonal_(0))
        distances, sources = search_neighbors(x, min(self.k, len(x) - 1), self.approximate)
        weights = _apply_kernel(distances, distances[:, 0], to_float64(x), width).to(x)
        targets = torch.arange(len(x), device=x.device).repeat_interleave(sources.size(1))
        return torch.stack([sources.flatten(), targets]), weights.flatten()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(sigma={self.sigma}, k={self.k})"
