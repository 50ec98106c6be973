"""The standard GNNs, on an adjacency matrix that is normalised once and stored in CSR layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg_nn

HIDDEN_CHANNELS = 64
DROPOUT = 0.5


class _SymmetricProduct(torch.autograd.Function):
    """`adj_t @ x` for a constant symmetric `adj_t`. PyTorch's backward would transpose it, at 20 times the cost."""

    @staticmethod
    def forward(ctx: Any, adj_t: Tensor, x: Tensor) -> Tensor:
        ctx.adj_t = adj_t
        return adj_t @ x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.adj_t @ gradient


class _SymmetricGCNConv(pyg_nn.GCNConv):
    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return _SymmetricProduct.apply(adj_t, x)


class PageRank(pyg_nn.APPNP):
    """PyG's `APPNP` propagation, over a symmetrically normalised `adj_t`."""

    def __init__(self, steps: int = 10, teleport_probability: float = 0.1) -> None:
        super().__init__(steps, teleport_probability, normalize=False)

    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return _SymmetricProduct.apply(adj_t, x)


def build_mlp(in_channels: int, out_channels: int) -> nn.Module:
    """Builds a perceptron with one hidden layer."""
    return pyg_nn.MLP([in_channels, HIDDEN_CHANNELS, out_channels], dropout=DROPOUT, norm=None)


class GCNModel(pyg_nn.GCN):
    """Two `GCNConv` layers over a symmetrically normalised `adj_t`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, HIDDEN_CHANNELS, 2, out_channels, DROPOUT)

    def init_conv(self, in_channels: int, out_channels: int) -> nn.Module:
        return _SymmetricGCNConv(in_channels, out_channels, normalize=False)


class APPNPModel(nn.Module):
    """An MLP whose logits are propagated by personalised PageRank, over a symmetrically normalised `adj_t`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.mlp = build_mlp(in_channels, out_channels)
        self.propagation = PageRank()

    def forward(self, x: Tensor, adj_t: Tensor) -> Tensor:
        return self.propagation(self.mlp(x), adj_t)


class SAGEModel(nn.Module):
    """Two layers that equal `SAGEConv` over a row-normalised `adj_t`, but project before they aggregate."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        sizes = (in_channels, HIDDEN_CHANNELS), (HIDDEN_CHANNELS, out_channels)
        self.convs = nn.ModuleList(pyg_nn.GCNConv(*size, normalize=False) for size in sizes)
        self.roots = nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes)

    def forward(self, x: Tensor, adj_t: Tensor) -> Tensor:
        x = self.convs[0](x, adj_t) + self.roots[0](x)
        x = F.dropout(x.relu(), DROPOUT, self.training)
        return self.convs[1](x, adj_t) + self.roots[1](x)
