"""Closed-form regression."""

import torch
from torch import Tensor

from tg_epistemic.transforms.kernel import (
    apply_gaussian,
    compute_median_width,
    compute_squared_distances,
    compute_squared_norms,
)
from tg_epistemic.utils.devices import to_float64

KERNEL_PENALTY = 0.1
MAX_ANCHORS = 4096


def fit_ridge(x: Tensor, target: Tensor) -> Tensor:
    """The weight `[outputs, inputs]` of a linear map. The penalty is the inputs' variance, so it has no scale."""
    penalty = (x.var(0, correction=0).sum() + 1e-4 * compute_squared_norms(x).mean()).clamp(min=1e-30)
    is_dual = len(x) < x.size(1)
    gram = to_float64(x @ x.T if is_dual else x.T @ x)
    gram.diagonal().add_(to_float64(penalty))
    solution = torch.linalg.solve(gram, to_float64(target if is_dual else x.T @ target)).to(x)
    return (x.T @ solution if is_dual else solution).T


def predict_kernel_ridge(known: Tensor, values: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Regresses `values` on the vectors `known` with Eq. 7's kernel.

    Returns the predictions for `queries`, and for the known vectors each with itself left out. Of very many
    known vectors, only the `MAX_ANCHORS` that `select_anchors` picks should be passed.
    """
    distances = compute_squared_distances(known, known).fill_diagonal_(torch.inf)
    width = compute_median_width(distances.amin(1), compute_squared_norms(known))
    kernel = apply_gaussian(distances, width).fill_diagonal_(1 + KERNEL_PENALTY)
    inverse = torch.linalg.inv(to_float64(kernel)).to(values)
    weights = inverse @ values
    # Only directions are used, so each row may be scaled: far from every known vector it would underflow.
    query_kernel = (compute_squared_distances(queries, known) / -width).softmax(1)
    return query_kernel.to(values) @ weights, values - weights / inverse.diagonal().unsqueeze(1)


def select_anchors(known: Tensor, queries: Tensor) -> Tensor:
    """The indices of the known vectors nearest to the queries, as many as `predict_kernel_ridge` can take."""
    if len(known) <= MAX_ANCHORS:
        return torch.arange(len(known), device=known.device)
    nearest = torch.stack([compute_squared_distances(block, known).amin(0) for block in queries.split(1024)]).amin(0)
    return nearest.topk(MAX_ANCHORS, largest=False).indices
