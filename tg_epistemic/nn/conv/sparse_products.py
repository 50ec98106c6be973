"""The two products of a sparse matrix. Each is the other's derivative, so both have derivatives of any order.

`torch.sparse.mm` makes a dense gradient for the matrix's values, and `F.embedding_bag` has only a first derivative.
"""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.nn.checks import can_inspect

_MAX_GATHERED_VALUES = 2**17  # Up to here a copy of the rows costs less than setting up a sparse matrix.


def sum_neighbors(weight: Tensor, x: Tensor, sources: Tensor, targets: Tensor, target_count: int) -> Tensor:
    """`out[targets[e]] += weight[e] * x[sources[e]]` for each edge `e`, without a message for each edge."""
    return _NeighborSum.apply(weight, x, sources, targets, target_count)


def multiply_endpoints(x_target: Tensor, x_source: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """`x_target[targets[e]] @ x_source[sources[e]]` for each edge `e`."""
    if not can_inspect(sources) or len(sources) * x_source.size(1) <= _MAX_GATHERED_VALUES:
        return _multiply_gathered(x_target, x_source, sources, targets)
    max_entries = len(x_target) * len(x_source)  # Of one call to `sampled_addmm`. Repeated edges can exceed it.
    blocks = zip(sources.split(max_entries), targets.split(max_entries), strict=True)
    return torch.cat([_EndpointProduct.apply(x_target, x_source, *block) for block in blocks])


def _multiply_gathered(x_target: Tensor, x_source: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return (x_target[targets] * x_source[sources]).sum(-1)


def _compress_targets(targets: Tensor, target_count: int) -> tuple[Tensor | slice, Tensor]:
    """The order that sorts the edges by target, and the CSR row offsets in that order."""
    order: Tensor | slice = slice(None)
    if not targets.is_cpu or (targets[1:] < targets[:-1]).any():
        order = targets.argsort(stable=True)
    rows = torch.arange(target_count + 1, device=targets.device)
    return order, torch.searchsorted(targets[order].contiguous(), rows)


class _NeighborSum(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, x: Tensor, sources: Tensor, targets: Tensor, target_count: int) -> Tensor:
        order, offsets = _compress_targets(targets, target_count)
        weight = weight.detach()[order]  # Detached inputs take the kernel that saves nothing for backward.
        return F.embedding_bag(
            sources[order],
            x.detach().contiguous(),
            offsets,
            mode="sum",
            per_sample_weights=weight,
            include_last_offset=True,
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.target_count = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, sources, targets = ctx.saved_tensors
        weight_gradient = x_gradient = None
        if ctx.needs_input_grad[0]:
            weight_gradient = multiply_endpoints(gradient, x, sources, targets)
        if ctx.needs_input_grad[1]:
            x_gradient = sum_neighbors(weight, gradient, targets, sources, len(x))
        return weight_gradient, x_gradient, None, None, None

    @staticmethod
    def jvp(ctx: Any, weight_tangent: Tensor, x_tangent: Tensor, *_: Any) -> Tensor:
        weight, x, *edges = ctx.saved_tensors
        by_weight = _NeighborSum.apply(weight_tangent, x, *edges, ctx.target_count)
        return by_weight + _NeighborSum.apply(weight, x_tangent, *edges, ctx.target_count)


class _EndpointProduct(torch.autograd.Function):
    @staticmethod
    def forward(x_target: Tensor, x_source: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        order, offsets = _compress_targets(targets, len(x_target))
        products = x_target.new_zeros(len(sources))
        shape = len(x_target), len(x_source)
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that CSR tensors are in beta.
            pattern = torch.sparse_csr_tensor(offsets, sources[order], products, shape, check_invariants=False)
        products[order] = torch.sparse.sampled_addmm(pattern, x_target, x_source.T).values()
        return products

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_target, x_source, sources, targets = ctx.saved_tensors
        target_gradient = source_gradient = None
        if ctx.needs_input_grad[0]:
            target_gradient = sum_neighbors(gradient, x_source, sources, targets, len(x_target))
        if ctx.needs_input_grad[1]:
            source_gradient = sum_neighbors(gradient, x_target, targets, sources, len(x_source))
        return target_gradient, source_gradient, None, None

    @staticmethod
    def jvp(ctx: Any, target_tangent: Tensor, source_tangent: Tensor, *_: Any) -> Tensor:
        x_target, x_source, *edges = ctx.saved_tensors
        by_target = multiply_endpoints(target_tangent, x_source, *edges)
        return by_target + multiply_endpoints(x_target, source_tangent, *edges)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        return torch.vmap(_multiply_gathered, in_dims)(*inputs), 0
