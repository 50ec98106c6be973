"""The transitive closure of a hierarchy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from tg_epistemic.transforms.data_edges import get_edges, update_edges

MAX_CLOSURE_PAIRS = 30_000_000


def build_parent_matrix(edge_index: Tensor, num_nodes: int) -> Any:
    """Returns the adjacency of children by parents, as a SciPy CSR array."""
    from scipy import sparse

    children, parents = edge_index.cpu().numpy()
    return sparse.csr_array((np.ones(len(children), bool), (children, parents)), shape=(num_nodes, num_nodes))


def find_cycle(edge_index: Tensor, num_nodes: int) -> list[int]:
    """Returns the nodes of one cycle, or an empty list."""
    from scipy.sparse.csgraph import connected_components

    loops = edge_index[0, edge_index[0] == edge_index[1]]
    if len(loops):
        return loops[:1].tolist()
    count, component = connected_components(build_parent_matrix(edge_index, num_nodes), connection="strong")
    return [] if count == num_nodes else np.flatnonzero(component == np.bincount(component).argmax()).tolist()


def compute_ancestor_closure(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    """Returns every (node, ancestor) pair of a DAG with (child, parent) edges, and its shortest distance.

    Each node is its own ancestor at distance 0. The pairs are sorted by node.
    """
    parents = build_parent_matrix(edge_index, num_nodes)
    parent_counts = np.diff(parents.indptr)
    frontier = build_parent_matrix(torch.arange(num_nodes, device="cpu").expand(2, -1), num_nodes)
    starts = np.arange(num_nodes)
    levels: list[np.ndarray] = []
    total = 0
    while frontier.nnz:
        lengths = np.diff(frontier.indptr)
        levels.append(np.repeat(starts, lengths) * num_nodes + frontier.indices)
        total += frontier.nnz
        if total + parent_counts[frontier.indices].sum() > MAX_CLOSURE_PAIRS:
            raise ValueError(
                f"The hierarchy has more than {MAX_CLOSURE_PAIRS:,} (node, ancestor) pairs, which is the limit. "
                "Use a shallower one, or SGCN, which needs only the plain edges."
            )
        starts = starts[lengths > 0]
        frontier = frontier[lengths > 0] @ parents
    distances = np.repeat(np.arange(len(levels)), [len(level) for level in levels])
    pairs, first = np.unique(np.concatenate(levels), return_index=True)
    index = torch.from_numpy(np.stack(np.divmod(pairs, num_nodes)))
    return index.to(edge_index.device), torch.from_numpy(distances[first]).to(edge_index.device)


class DenseHierarchy(BaseTransform):
    """Connects each node of a hierarchy to all its ancestors and descendants, as DGP needs.

    It reads `data.edge_index` or `data.adj_t`, whose edges lead from child to parent, and adds:

    - `descendant_edge_index`: messages flow to each node from its descendants and itself;
    - `ancestor_edge_index`: the same edges reversed;
    - `edge_distance`: the length of the shortest path, for both.
    """

    def forward(self, data: Data) -> Data:
        edge_index, _ = get_edges(data)
        if edge_index is None:
            raise ValueError(f"`data` must have `edge_index` or `adj_t` (got the keys {data.keys()}).")
        if cycle := find_cycle(edge_index, data.num_nodes):
            raise ValueError(f"A hierarchy has no cycles, but these nodes are on one: {cycle[:10]}.")
        closure, distances = compute_ancestor_closure(edge_index, data.num_nodes)
        return update_edges(
            data, {"descendant_edge_index": closure, "ancestor_edge_index": closure.flip(0), "edge_distance": distances}
        )
