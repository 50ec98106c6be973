"""Edges among samples: those that the user gives, and those between mutual nearest neighbours."""

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter, to_edge_index, to_undirected

from tg_epistemic.nn.functional import divide_or_zero, normalize_rows

NEIGHBOR_COUNT = 10
SEARCHED_CLASS_COUNT = 3
_MAX_HOMOPHILY = 0.9
_MAX_EXACT_SEARCH_SIZE = 4096
_BLOCK_SIZE = 1024
_AVERAGING_STEPS = 8


def to_undirected_edges(x: Tensor, edge_index: Tensor | None, edge_weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the edges among the rows of `x` in both directions, without self-loops or duplicates.

    Of duplicates, the largest weight is kept. The weights are then divided by their mean, so their unit is irrelevant.

    Args:
        x: The nodes' features, whose device and dtype the result takes, `[nodes, channels]`.
        edge_index: `[2, edges]`, a dense or sparse adjacency matrix, or `None` for no edges.
        edge_weight: For `[2, edges]`, optional non-negative weights, `[edges]`.
    """
    node_count = len(x)
    if edge_index is None or edge_index.shape == (0,):
        edge_index = torch.zeros(2, 0, dtype=torch.long, device=x.device)
    elif edge_index.layout != torch.strided or _is_dense_matrix(edge_index):
        if edge_index.shape != (node_count, node_count) or edge_weight is not None:
            raise ValueError(
                f"An adjacency matrix must have the shape [{node_count}, {node_count}] and no `edge_weight` (got "
                f"{list(edge_index.shape)}). An `edge_index` must hold integers."
            )
        edge_index, edge_weight = to_edge_index(edge_index.to_sparse_coo())
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(f"`edge_index` must have the shape [2, edges] (got {list(edge_index.shape)}).")
    edge_index = (edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index).to(x.device, torch.long)
    if len(invalid := edge_index[(edge_index < 0) | (edge_index >= node_count)]):
        raise ValueError(f"`edge_index` must hold indices from 0 to {node_count - 1} (got {int(invalid[0])}).")
    weight = x.new_ones(edge_index.size(1)) if edge_weight is None else edge_weight.flatten().to(x)
    if len(weight) != edge_index.size(1):
        raise ValueError(f"`edge_weight` must have {edge_index.size(1)} entries, one per edge (got {len(weight)}).")
    if len(invalid := weight[~weight.isfinite() | (weight < 0)]):
        raise ValueError(f"`edge_weight` must be finite and >= 0 (got {float(invalid[0])}).")
    is_kept = (edge_index[0] != edge_index[1]) & (weight > 0)
    edge_index, weight = to_undirected(edge_index[:, is_kept], weight[is_kept], node_count, reduce="max")
    return edge_index.flip(0), weight / weight.mean()  # Sorted by target, as the convs aggregate.


def _is_dense_matrix(graph: Tensor) -> bool:
    return graph.numel() > 0 and (graph.is_floating_point() or graph.dtype == torch.bool)


def estimate_homophily(labels: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
    """Returns the weighted fraction of edges within a class, rescaled so that chance is 0 (Platonov et al. 2023).

    Two standard errors are subtracted, so that a small graph's chance agreement gives 0. Edges go in both directions.
    """
    source_labels, target_labels = labels[edge_index]
    fractions = edge_weight / edge_weight.sum()
    chance = scatter(fractions, source_labels).square().sum()
    standard_error = (2 * fractions.square().sum() * chance * (1 - chance)).relu().sqrt()
    excess = fractions[source_labels == target_labels].sum() - chance - 2 * standard_error
    return divide_or_zero(excess.relu(), 1 - chance)


def build_sample_edges(x: Tensor, candidates: Tensor, edge_index: Tensor, edge_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rescales the given edges and, unless most of them join equal labels, adds those of `find_mutual_neighbors`.

    The given edges' mean weighted degree becomes the odds of the most probable labels' homophily.
    """
    homophily = estimate_homophily(candidates[:, 0], edge_index, edge_weight).clamp(max=_MAX_HOMOPHILY)
    edge_weight = homophily / (1 - homophily) * len(x) * edge_weight / edge_weight.sum()
    if homophily >= 0.5:
        return edge_index, edge_weight
    found_index, found_weight = find_mutual_neighbors(x, candidates)
    return torch.cat([edge_index, found_index], 1), torch.cat([edge_weight, found_weight])


def find_mutual_neighbors(x: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `edge_index` and `edge_weight`, the cosines, for pairs that are among each other's nearest neighbours.

    In a large set a sample is compared only with those that share one of its most probable classes, so time is linear
    in the number of samples.

    Args:
        x: Centred features, `[samples, channels]`.
        candidates: For each sample some class indices, the most probable first.
    """
    x = normalize_rows(x)
    k = min(NEIGHBOR_COUNT, len(x) - 1)
    samples = torch.arange(len(x), device=x.device)
    cosines = x.new_zeros(len(x), k)
    neighbors = samples.unsqueeze(1).repeat(1, k)
    is_exact = len(x) <= _MAX_EXACT_SEARCH_SIZE
    for block in [samples] if is_exact else _split_by_class(candidates[:, :SEARCHED_CLASS_COUNT]):
        nearest = (x[block] @ x[block].T).fill_diagonal_(0).topk(min(k, len(block)))
        found = block[nearest.indices]
        is_new = (found.unsqueeze(2) != neighbors[block].unsqueeze(1)).all(2)
        best = torch.cat([cosines[block], nearest.values * is_new], 1).topk(k)
        cosines[block] = best.values
        neighbors[block] = torch.cat([neighbors[block], found], 1).gather(1, best.indices)
    neighbors = torch.where(cosines > 0, neighbors, samples.unsqueeze(1))
    is_mutual = (neighbors[neighbors] == samples.view(-1, 1, 1)).any(2) & (cosines > 0)
    return torch.stack([neighbors[is_mutual], is_mutual.nonzero()[:, 0]]), cosines[is_mutual]


def average_over_neighbors(values: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
    """Returns the weighted mean of `values` `[samples]` over each sample and those within a few steps of it."""
    sources, targets = edge_index
    degree = torch.ones_like(values).index_add(0, targets, edge_weight)
    for _ in range(_AVERAGING_STEPS):
        values = values.index_add(0, targets, edge_weight * values[sources]) / degree
    return values


def _split_by_class(candidates: Tensor) -> list[Tensor]:
    """Lists every sample under each of its candidate classes, and splits that list into blocks."""
    samples = candidates.T.flatten().argsort(stable=True) % len(candidates)
    return [block.unique() for block in samples.split(_BLOCK_SIZE)]
