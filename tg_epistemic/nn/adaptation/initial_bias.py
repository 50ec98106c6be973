"""The bias that adaptation starts from."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tg_epistemic.nn.adaptation.constants import CONSTANTS
from tg_epistemic.nn.adaptation.graph import subsample_rows
from tg_epistemic.nn.functional import divide_or_zero


def estimate_initial_bias(x: Tensor, head: Callable[[Tensor], Tensor], prototypes: Tensor) -> Tensor:
    """Returns zeros, or the bias that removes the mean of the target domain from the head's logits.

    If most samples get one label, either they are of that class, or a large shift has moved all classes towards it.
    The hypothesis wins under which the samples' logits are more like those of their classes' prototypes.
    """
    logits = head(subsample_rows(x))
    prototype_logits = head(subsample_rows(prototypes))
    bias = prototype_logits.mean(0) - logits.mean(0)
    rank = _compute_effective_rank(_double_center(subsample_rows(prototype_logits, 256)))

    def compute_description_length(labels: Tensor) -> Tensor:
        """In nats per sample: for the labels, and for Gaussian residuals about a common offset."""
        classes, inverse = labels.unique(return_inverse=True)
        variance = _double_center(logits - head(prototypes[classes])[inverse]).square().mean()
        return _compute_entropy(labels) + rank / 2 * variance.log()

    centered_labels = (logits + bias).argmax(1)
    saving = compute_description_length(logits.argmax(1)) - compute_description_length(centered_labels)
    # Centring assumes that all classes are about equally common, so its labels must confirm that.
    imbalance = math.log(len(bias)) - _compute_entropy(centered_labels)
    chance = len(bias) / len(logits)
    margin = CONSTANTS.centering_margin
    return bias * ((saving > margin + chance) & (imbalance < margin / 2 + chance))


def _compute_entropy(labels: Tensor) -> Tensor:
    return torch.special.entr(labels.bincount() / len(labels)).sum()


def _double_center(logits: Tensor) -> Tensor:
    return logits - logits.mean(0) - logits.mean(1, keepdim=True) + logits.mean()


def _compute_effective_rank(x: Tensor) -> Tensor:
    x = divide_or_zero(x, x.norm())
    return divide_or_zero(x.new_ones(()), (x @ x.T).square().sum())
