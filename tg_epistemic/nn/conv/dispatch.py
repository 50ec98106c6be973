"""Building and calling any PyG conv inside the layer."""

import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import GINConv, GINEConv, MessagePassing
from torch_geometric.utils import remove_self_loops

from tg_epistemic.knowledge.relations import select_strongest_edges
from tg_epistemic.nn.conv.epistemic_conv import EpistemicConv
from tg_epistemic.transforms.gaussian_edges import neighbors_to_edge_list

Convs = nn.Module | Sequence[nn.Module] | Callable[[int, int], nn.Module] | None
MAX_UNWEIGHTED_NEIGHBORS = 5


def build_convs(conv: Convs, in_channels: int, out_channels: int, layer_count: int) -> list[Any]:
    """From instances, or from a class. All but the last conv of a class keep the input's width."""
    if isinstance(conv, nn.Module | Sequence):
        convs = list(conv) if isinstance(conv, Sequence | nn.ModuleList) else [conv]
        if layer_count not in (1, len(convs)):
            raise ValueError(
                f"`layers={layer_count}` needs as many convs (got {len(convs)}). Pass a list of convs, or a class such "
                "as GCNConv."
            )
    elif isinstance(conv, type) and issubclass(conv, GINConv | GINEConv):
        raise ValueError(
            f"{conv.__name__} is built from a network and not from two widths, so pass an instance, such as "
            f"{conv.__name__}(torch.nn.Linear({in_channels}, {out_channels}))."
        )
    else:
        hidden_channels = in_channels if in_channels > 0 else out_channels
        widths = [in_channels, *[hidden_channels] * (layer_count - 1), out_channels]
        convs = [(conv or EpistemicConv)(*pair) for pair in pairwise(widths)]
    if any(getattr(layer, "cached", False) for layer in convs):
        raise ValueError("The graph changes with every batch, so a conv must not have `cached=True`.")
    return convs


def accepts_blocks(conv: nn.Module) -> bool:
    """Whether `conv` takes bipartite blocks of a matrix, with the degrees of the whole graph."""
    if not isinstance(conv, EpistemicConv) or type(conv).forward is not EpistemicConv.forward:
        return False
    return conv.lin_target is None and conv.flow == "source_to_target"


def apply_conv(conv: Any, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None, class_count: int) -> Tensor:
    """Calls any conv on an edge list, and passes the weights in the way that it takes them."""
    dtype = get_parameter_dtype(conv, x)
    features = x.to(dtype)
    weight = features.new_ones(edge_index.size(1)) if edge_weight is None else edge_weight.to(dtype)
    arguments = inspect.signature(conv.forward).parameters
    if "edge_weight" in arguments or isinstance(conv, EpistemicConv):
        return conv(features, edge_index, edge_weight=weight).to(x.dtype)
    if "edge_attr" in arguments and getattr(conv, "edge_dim", None):
        return conv(features, edge_index, edge_attr=weight.unsqueeze(1).expand(-1, conv.edge_dim)).to(x.dtype)

    # The conv does not scale its messages by the weights, so on a complete graph every node would get the same ones.
    k = max(1, min(MAX_UNWEIGHTED_NEIGHBORS, class_count // 3))
    edge_index, weight = remove_self_loops(edge_index, weight)
    edge_index, weight = neighbors_to_edge_list(*select_strongest_edges(edge_index, weight, len(x), k))
    if isinstance(conv, GINEConv):
        edge_channels = x.size(1) if conv.lin is None else conv.lin.in_channels
        return conv(features, edge_index, weight.unsqueeze(1).expand(-1, edge_channels)).to(x.dtype)
    return conv(features, edge_index).to(x.dtype)


def resize_conv(conv: nn.Module, out_channels: int) -> None:
    """Gives an `EpistemicConv` the width of saved weights. Its parameter stays the same object."""
    if isinstance(conv, EpistemicConv) and conv.out_channels not in (None, out_channels):
        conv.out_channels = conv.lin.out_channels = out_channels
        if not is_lazy(weight := conv.lin.weight):
            weight.data = weight.new_zeros(out_channels, weight.size(1))
            weight.grad = None


class InnerConv(nn.Module):
    """A view of a conv's parameters, buffers and hooks that is not a `MessagePassing`."""


def hide_message_passing(module: nn.Module) -> nn.Module:
    if not isinstance(module, MessagePassing):
        return module
    view = InnerConv.__new__(InnerConv)
    object.__setattr__(view, "__dict__", vars(module))
    return view


def list_modules(module: nn.Module) -> list[nn.Module]:
    """As `module.modules()`, but with the convs of an `EGLayer` themselves."""
    modules = [module]
    for parent in modules:
        modules.extend(parent.children())
    return modules


def get_parameter_dtype(module: nn.Module, default: Tensor) -> torch.dtype:
    return next(module.parameters(), default).dtype
