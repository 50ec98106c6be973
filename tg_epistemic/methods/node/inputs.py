"""Prepares a graph's features and adjacency once, for models that read them in every epoch."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

_MAX_SPARSE_DENSITY = 0.1


class FeatureScaler:
    """Makes one learning rate and weight decay suit any features.

    Bags of words get rows that sum to 1, as in the GCN paper. Dense features are centred, and scaled to a mean squared
    norm of 1.

    Args:
        x: The training graph's features, `[num_nodes, num_channels]`.
    """

    def __init__(self, x: Tensor) -> None:
        self.is_sparse = bool(x.count_nonzero() <= _MAX_SPARSE_DENSITY * x.numel())
        self.mean = x.mean(0)
        self.scale = x.var(0, correction=0).sum().sqrt().clamp(min=1e-30)

    def __call__(self, x: Tensor) -> Tensor:
        return F.normalize(x, p=1) if self.is_sparse else (x - self.mean) / self.scale


def to_csr(matrix: Tensor) -> Tensor:
    """Converts a dense or COO matrix to CSR, without PyTorch's notice that the layout is in beta."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return matrix.to_sparse_csr()


def build_gcn_adjacency(graph: Data, add_self_loops: bool = True) -> Tensor:
    """Returns the symmetrically normalised `adj_t`, in CSR layout."""
    edge_index, edge_weight = gcn_norm(
        graph.edge_index, graph.edge_weight, graph.num_nodes, add_self_loops=add_self_loops
    )
    return _build_adjacency(edge_index, edge_weight, graph.num_nodes)


def build_mean_adjacency(graph: Data) -> Tensor:
    """Returns the `adj_t` whose rows sum to 1, in CSR layout."""
    targets = graph.edge_index[1]
    weight = graph.x.new_ones(len(targets)) if graph.edge_weight is None else graph.edge_weight
    degree = scatter(weight, targets, dim_size=graph.num_nodes)
    return _build_adjacency(graph.edge_index, weight / degree[targets], graph.num_nodes)


def _build_adjacency(edge_index: Tensor, edge_weight: Tensor, num_nodes: int) -> Tensor:
    with torch.sparse.check_sparse_tensor_invariants(False):
        return to_csr(torch.sparse_coo_tensor(edge_index.flip(0), edge_weight, (num_nodes, num_nodes)).coalesce())
