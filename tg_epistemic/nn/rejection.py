"""Rejection of unknown classes: a confidence, and thresholds that hold under any scale and offset of the logits."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from tg_epistemic.nn.neighborhood import SEARCHED_CLASS_COUNT, average_over_neighbors, find_mutual_neighbors

UNKNOWN_RATE = 0.05
MIN_THRESHOLD = 1e-12


def confidence(logits: Tensor, x: Tensor | None = None) -> Tensor:
    """Returns each row's largest logit minus its mean logit. Samples of unknown classes score low.

    Args:
        logits: `[samples, classes]`.
        x: The samples' features, `[samples, channels]`. If given, the confidence is averaged over each sample's
            nearest neighbours among them, which is transductive.
    """
    values = logits.amax(1) - logits.mean(1)
    if x is None or not len(x):
        return values
    x = x.to(values)
    candidates = logits.topk(min(SEARCHED_CLASS_COUNT, logits.size(1))).indices
    return average_over_neighbors(values, *find_mutual_neighbors(x - x.mean(0), candidates))


@torch.no_grad()
def rejection_threshold(
    head: Callable[[Tensor], Tensor], x: Tensor, y: Tensor | None = None, rate: float = UNKNOWN_RATE
) -> float:
    """Returns the `confidence` below which a sample is unknown.

    Args:
        head: Maps features to logits.
        x: Features of known classes that the head was not trained on, `[samples, channels]`.
        y: Their class indices. The threshold does not depend on them.
        rate: The fraction of such samples to call unknown. A rate of 5% needs 19 samples, and fewer cause a warning.
    """
    threshold = compute_conformal_threshold(confidence(head(x)), rate)
    if rate < compute_min_rate(len(x)):
        message = f"With {len(x)} samples, `rate` cannot be below {compute_min_rate(len(x)):.1%} (got {rate:.1%})."
        warnings.warn(message, stacklevel=2)
    return threshold


def compute_min_rate(sample_count: int) -> float:
    """Returns the probability that a new sample scores below all of `sample_count` exchangeable ones."""
    return 1 / (sample_count + 1)


def compute_conformal_threshold(confidences: Tensor, rate: float) -> float:
    """Returns the split-conformal threshold: on average, at most `rate` of exchangeable samples fall below it.

    If there are too few `confidences` for that, it is the lowest one.
    """
    if rate is None or not 0 < rate < 1:
        raise ValueError(f"`rate` must lie between 0 and 1 (got {rate}).")
    finite_count = int(confidences.isfinite().sum())
    if not finite_count or finite_count < len(confidences):
        raise ValueError(
            f"A threshold needs at least one sample, and finite logits (got {len(confidences)} samples, of which "
            f"{finite_count} are finite)."
        )
    rank = int(rate * (len(confidences) + 1) + 1e-9)
    return max(float(confidences.kthvalue(min(max(rank, 1), len(confidences))).values), MIN_THRESHOLD)
