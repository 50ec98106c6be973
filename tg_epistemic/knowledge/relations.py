"""Weighted edges between classes, from graphs, labels and hierarchies."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, cumsum, degree, remove_self_loops

from tg_epistemic.knowledge.hierarchy import Hierarchy
from tg_epistemic.transforms.data_edges import get_edges
from tg_epistemic.transforms.dense_hierarchy import build_parent_matrix, compute_ancestor_closure
from tg_epistemic.transforms.gaussian_edges import dense_to_edge_list, neighbors_to_edge_list
from tg_epistemic.utils.devices import disable_mixed_precision
from tg_epistemic.utils.seeding import create_generator

if TYPE_CHECKING:
    import networkx as nx

_MAX_ORTHOGONAL_CHANNELS = 1024
_MAX_RELATIVES = 128
_ROWS_PER_BLOCK = 512


def normalize_edges(data: Data, num_nodes: int) -> tuple[Tensor, Tensor] | None:
    """Returns the edges of `data`, if any, without self-loops or duplicates, and with a largest weight of 1."""
    edge_index, edge_weight = get_edges(data)
    if edge_index is None:
        return None
    if edge_weight is None:
        edge_weight = torch.ones(edge_index.size(1), device=edge_index.device)
    if edge_index.numel() and not 0 <= edge_index.min() <= edge_index.max() < num_nodes:
        raise ValueError(
            f"The edges must connect nodes from 0 to {num_nodes - 1} "
            f"(got {int(edge_index.min())} to {int(edge_index.max())})."
        )
    is_valid = edge_weight.isfinite() & (edge_weight >= 0)
    if not is_valid.all():
        raise ValueError(f"Edge weights must be finite and not negative (got {edge_weight[~is_valid][0].item()}).")
    edge_weight = edge_weight.detach().to(torch.promote_types(edge_weight.dtype, torch.float32))
    edge_index, edge_weight = remove_self_loops(edge_index[:, edge_weight > 0], edge_weight[edge_weight > 0])
    edge_index, edge_weight = coalesce(edge_index, edge_weight, num_nodes, reduce="max")
    return edge_index, edge_weight / edge_weight.max() if len(edge_weight) else edge_weight


def create_orthogonal_vectors(count: int) -> Tensor:
    """Returns `count` orthogonal unit vectors, or nearly orthogonal random ones if there are very many."""
    if count <= _MAX_ORTHOGONAL_CHANNELS:
        return torch.eye(count, device="cpu")
    return F.normalize(torch.randn(count, _MAX_ORTHOGONAL_CHANNELS, generator=create_generator(0), device="cpu"))


def compute_structural_vectors(edge_index: Tensor, edge_weight: Tensor, num_nodes: int) -> Tensor:
    """Returns each node's own orthogonal vector plus half of its neighbours' mean, so that no two are equal."""
    x = create_orthogonal_vectors(num_nodes).to(edge_weight)
    adj_t = torch.sparse_coo_tensor(
        edge_index.flip(0), edge_weight, (num_nodes, num_nodes), device=x.device, check_invariants=False
    )
    with disable_mixed_precision(x):
        return x + adj_t @ x / (2 * (adj_t @ torch.ones_like(x[:, :1])).clamp(min=1))


def build_cooccurrence_graph(labels: Tensor) -> Data:
    """Returns the graph of conditional frequencies of multi-label targets, `[samples, classes]`."""
    if labels.dim() != 2 or not ((labels == 0) | (labels == 1)).all():
        raise ValueError(
            f"`labels` must be a [samples, classes] matrix of 0 and 1 (got the shape {list(labels.shape)})."
        )
    with disable_mixed_precision(labels):
        counts = labels.T.float() @ labels.float()
    edge_index, edge_weight = dense_to_edge_list(counts / counts.diagonal().clamp(min=1).unsqueeze(1))
    return Data(edge_index=edge_index, edge_weight=edge_weight, num_nodes=labels.size(1))


def compute_ancestor_similarity(hierarchy: Hierarchy, index: Tensor) -> tuple[Tensor, Tensor]:
    """Returns edges from each class's closest relatives, weighted by the Jaccard similarity of their ancestors."""
    closure, _ = compute_ancestor_closure(hierarchy.edge_index, len(hierarchy))
    ancestors = build_parent_matrix(closure, len(hierarchy))[index.numpy()].astype("float32")
    counts = torch.from_numpy(ancestors.sum(1))
    blocks = []
    for rows in torch.arange(len(index), device="cpu").split(_ROWS_PER_BLOCK):
        intersection = torch.from_numpy((ancestors[rows.numpy()] @ ancestors.T).toarray())
        union = counts[rows].unsqueeze(1) + counts - intersection
        similarity = (intersection / union).scatter_(1, rows.unsqueeze(1), 0)
        blocks.append(similarity.topk(min(_MAX_RELATIVES, len(index))))
    weights, sources = map(torch.cat, zip(*blocks, strict=True))
    return neighbors_to_edge_list(sources, weights)


def select_strongest_edges(edge_index: Tensor, edge_weight: Tensor, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Returns the sources and weights of each node's strongest incoming edges, `[n, k]`, padded with zero weights."""
    order = edge_weight.argsort(descending=True, stable=True)
    order = order[edge_index[1, order].argsort(stable=True)]
    targets = edge_index[1, order]
    ranks = torch.arange(len(order), device=order.device) - cumsum(degree(targets, n, torch.long))[targets]
    mask = ranks < k
    slots = (targets[mask], ranks[mask])
    sources = edge_index.new_zeros(n, k).index_put_(slots, edge_index[0, order[mask]])
    return sources, edge_weight.new_zeros(n, k).index_put(slots, edge_weight[order[mask]])


def to_networkx(data: Data, names: Sequence[str]) -> "nx.DiGraph":
    """Converts a graph to networkx, with the node attribute `x`, the edge attribute `weight`, and no self-loops.

    Args:
        data: A graph with `x`, `edge_index` and `edge_weight`.
        names: The name of each node.
    """
    import networkx as nx

    graph = nx.DiGraph()
    graph.add_nodes_from((name, {"x": x}) for name, x in zip(names, data.x.tolist(), strict=True))
    edges = zip(*data.edge_index.tolist(), data.edge_weight.tolist(), strict=True)
    graph.add_weighted_edges_from((names[j], names[i], weight) for j, i, weight in edges if i != j)
    return graph
