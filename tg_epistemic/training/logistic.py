"""Logistic regression with a Gaussian prior on its weights, solved by L-BFGS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.nn.metric import compute_principal_axes

_PRECONDITIONED_AXES = 64
_PRECONDITIONING_SAMPLES = 2048
_LOGITS_PER_BLOCK = 2**22
_MAX_ITERATIONS = 100
_TOLERANCE = 3e-4  # An iteration that gains less than this fraction of the first loss is the last.


class DesignMatrix:
    """Features that are centred, have a mean length of 1, and end in a 1 for the bias.

    Args:
        x: The features, `[samples, channels]`.
        standardize: Also give all channels the same variance.

    Attributes:
        x: The samples in that form, `[samples, channels + 1]`.
        effective_rank: Along how many axes they vary (the participation ratio).
    """

    def __init__(self, x: Tensor, standardize: bool = False) -> None:
        self.center = x.mean(0)
        self.x = x.new_ones(len(x), x.size(1) + 1)
        centered = torch.sub(x, self.center, out=self.x[:, :-1])
        self.scale = x.new_ones(())
        if standardize:
            self.scale = x.std(0, correction=0).masked_fill((x == x[0]).all(0), 1)
            centered /= self.scale
        length = centered.norm(dim=1).mean().clamp(min=1e-30)
        centered /= length
        self.scale = self.scale * length

        sample = self.x[:: -(-len(x) // _PRECONDITIONING_SAMPLES)]
        self.eigenvalues, self.axes = compute_principal_axes(sample, _PRECONDITIONED_AXES)
        sample = sample[:: -(-len(sample) // 256), :-1]
        self.effective_rank = float((sample.square().sum().square() / (sample @ sample.T).square().sum()).nan_to_num(1))

    def to_coefficients(self, weight: Tensor) -> Tensor:
        """The coefficients that give `self.x` the logits that `weight` gives the original features."""
        return torch.cat([weight * self.scale, (weight @ self.center).unsqueeze(1)], 1)

    def to_weight_and_bias(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `to_coefficients`."""
        weight = coefficients[:, :-1] / self.scale
        return weight, coefficients[:, -1] - weight @ self.center


def fit_coefficients(
    design: DesignMatrix, x: Tensor, y: Tensor, prior: Tensor, penalty: float, start: Tensor
) -> Tensor:
    """The `r` that minimises the summed cross-entropy of `x @ (prior + r).T` plus `penalty * |r|^2 / 2`.

    `x` is some rows of `design.x`, and the search begins at `start`.
    """
    # The loss curves far more along the features' principal axes. Shorter steps there save most of the iterations.
    curvature = design.eigenvalues * len(x) / (10 * len(prior)) + penalty
    damping = 1 - (curvature.min() / curvature).sqrt()

    def precondition(coefficients: Tensor) -> Tensor:
        return coefficients - (coefficients @ design.axes * damping) @ design.axes.T

    def compute_objective(coefficients: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = _compute_cross_entropy(x, y, prior + coefficients)
        return loss + penalty * coefficients.square().sum() / 2, gradient + penalty * coefficients

    initial = compute_objective(start)
    loss_scale = initial[0].clamp(min=1e-3)
    step_scale = (loss_scale / curvature.min()).sqrt()
    step = torch.zeros_like(start)
    optimizer = torch.optim.LBFGS(
        [step],
        max_iter=_MAX_ITERATIONS,
        tolerance_grad=0,
        tolerance_change=_TOLERANCE,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    @torch.no_grad()
    def compute_relative_loss() -> Tensor:
        loss, gradient = initial if step.grad is None else compute_objective(start + step_scale * precondition(step))
        step.grad = precondition(gradient) * (step_scale / loss_scale)
        return loss / loss_scale

    optimizer.step(compute_relative_loss)
    return start + step_scale * precondition(step)


def _compute_cross_entropy(x: Tensor, y: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Its sum over the samples, and the gradient of that sum."""
    loss = x.new_zeros(())
    gradient = torch.zeros_like(coefficients)
    block_size = max(1, _LOGITS_PER_BLOCK // len(coefficients))
    for block, labels in zip(x.split(block_size), y.split(block_size), strict=True):
        log_probabilities = (block @ coefficients.T).log_softmax(1)
        loss += F.nll_loss(log_probabilities, labels, reduction="sum")
        errors = log_probabilities.clamp_(min=-30).exp_()  # Denormal numbers would be slow.
        errors.scatter_add_(1, labels.unsqueeze(1), errors.new_full((len(labels), 1), -1))
        gradient.addmm_(errors.T, block)
    return loss, gradient
