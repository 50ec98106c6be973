"""The trade-off between seen and unseen accuracy, as an offset is subtracted from the seen classes' logits."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.tasks.metrics import compute_harmonic_mean


class SeenMargins(NamedTuple):
    """All that the accuracies at any offset depend on. Each field has the shape `[num_samples]`."""

    margin: Tensor  # The best seen logit minus the best unseen logit.
    is_correct: Tensor  # Whether the true class is the best of its own group, seen or unseen.
    is_seen: Tensor
    y: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, y: Tensor, num_seen: int) -> Self:
        seen = logits[:, :num_seen].max(1)
        unseen = logits[:, num_seen:].max(1)
        is_seen = y < num_seen
        is_correct = torch.where(is_seen, seen.indices, unseen.indices + num_seen) == y
        return cls((seen.values - unseen.values).nan_to_num(), is_correct, is_seen, y)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def compute_seen_unseen_curve(margins: SeenMargins) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the `n` distinct margins in ascending order, and the seen and the unseen mean class accuracies.

    Entry `i` of the `n + 1` accuracies holds for an offset that is at least margin `i - 1`, and below margin `i`.
    """
    thresholds, threshold_index = margins.margin.double().unique(return_inverse=True)

    def accumulate_accuracy(mask: Tensor) -> Tensor:
        _, y, class_sizes = margins.y[mask].unique(return_inverse=True, return_counts=True)
        weights = 100 * margins.is_correct[mask].double() / (class_sizes[y] * len(class_sizes))
        return F.pad(threshold_index[mask].bincount(weights, len(thresholds)).cumsum(0), (1, 0))

    lost_seen_accuracy = accumulate_accuracy(margins.is_seen)
    return thresholds, lost_seen_accuracy[-1] - lost_seen_accuracy, accumulate_accuracy(~margins.is_seen)


def find_best_offset(margins: SeenMargins) -> float:
    """Returns the offset with the best harmonic mean of seen and unseen accuracy; the median one if several tie."""
    thresholds, seen, unseen = compute_seen_unseen_curve(margins)
    if len(thresholds) == 1:
        return 0.0
    offsets = (thresholds[1:] + thresholds[:-1]) / 2
    quality = (seen * unseen / (seen + unseen)).nan_to_num()[1:-1]
    return float(offsets[quality == quality.max()].median())


def compute_generalized_metrics(margins: SeenMargins, offset: float) -> dict[str, float]:
    """Returns the seen and unseen accuracy and their harmonic mean, at `offset` and at 0, and the curve's area."""
    thresholds, seen, unseen = compute_seen_unseen_curve(margins)
    metrics = {}
    for prefix, value in (("", offset), ("uncalibrated_", 0.0)):
        index = int((thresholds <= value).sum())
        metrics[f"{prefix}seen_accuracy"] = float(seen[index])
        metrics[f"{prefix}unseen_accuracy"] = float(unseen[index])
        metrics[f"{prefix}h_score"] = compute_harmonic_mean(float(seen[index]), float(unseen[index]))
    return metrics | {"ausuc": float(torch.trapezoid(seen, unseen)) / 100}
