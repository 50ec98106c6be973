"""Tensor operations that the layer's parts share."""

import torch
from torch import Tensor


def to_full_precision(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.dtype == torch.float64 else x.float()


def normalize_rows(x: Tensor) -> Tensor:
    """Rows of length 1, in at least float32. Zero rows stay zero, and pass no gradient."""
    x = to_full_precision(x)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / length.masked_fill(length == 0, torch.inf)


def rsqrt_or_zero(squares: Tensor) -> Tensor:
    """`1 / sqrt(squares)`, and 0 where `squares` is not positive. No epsilon ties the result to a scale."""
    return squares.masked_fill(squares <= 0, torch.inf).rsqrt()


def divide_or_zero(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, and 0 where `b` is not positive."""
    return a / b.masked_fill(b <= 0, torch.inf)


def average_rows(values: Tensor, weights: Tensor) -> Tensor:
    """The mean of those rows of `values` whose entry in `weights` is 1 and not 0, and 0 if there are none."""
    if values.size(0) != weights.size(0):
        values = values[: weights.size(0)]
    return weights @ values / weights.sum().clamp(min=1)


def sqrt_or_zero(squares: Tensor) -> Tensor:
    """`sqrt(squares)`, with a finite gradient at 0."""
    return squares * rsqrt_or_zero(squares)
