"""Fitting a head together with its threshold for "unknown" and its temperature."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tg_epistemic.data.splits import sample_folds, sample_holdout_mask
from tg_epistemic.nn import EGLayer
from tg_epistemic.nn.adaptation.graph import subsample_rows
from tg_epistemic.nn.rejection import UNKNOWN_RATE, compute_conformal_threshold, compute_min_rate, confidence
from tg_epistemic.training.fitting import fit_head
from tg_epistemic.training.heads import predict_logits
from tg_epistemic.training.open_set import compute_halfway_threshold
from tg_epistemic.utils.seeding import create_generator

FOLD_COUNT = 5
HOLDOUT_FRACTION = 1 / FOLD_COUNT
MAX_CONFIDENCE_COUNT = 999  # They fix a rate of 5% to within 0.7 points.
_CLASS_CONFIDENCE_MARGIN = 0.5  # Twice the standard deviation between classes of the log of zero-shot confidence.


class Calibration(NamedTuple):
    """The result of `fit_calibrated`.

    Attributes:
        threshold: The `confidence` of the head's logits below which a sample is unknown.
        temperature: Divides the logits before the softmax.
        confidences: Those of held-out samples, in ascending order.
    """

    threshold: float
    temperature: float
    confidences: tuple[float, ...] = ()

    @property
    def rate(self) -> float | None:
        """The fraction of known samples that `threshold` calls unknown, or `None` if none were held out."""
        return max(UNKNOWN_RATE, compute_min_rate(len(self.confidences))) if self.confidences else None

    def threshold_at(self, rate: float | None) -> float:
        """Returns the threshold that calls the fraction `rate` of known samples unknown, or `threshold` for `None`."""
        if rate is None:
            return self.threshold
        count = len(self.confidences)
        if not count:
            raise ValueError(
                f"`unknown_rate` needs scores of held-out samples, and this model has none (got {rate}). "
                "Fit it again, with at least two samples per class."
            )
        threshold = compute_conformal_threshold(torch.tensor(self.confidences), rate)
        if rate < compute_min_rate(count):
            raise ValueError(
                f"With {count} held-out samples, `unknown_rate` must be >= {compute_min_rate(count):.2g} (got {rate})."
            )
        return threshold


def fit_calibrated(head: nn.Module, x: Tensor, y: Tensor, seed: int = 0, prior: Tensor | None = None) -> Calibration:
    """Fits `head` on all of `x`, and calibrates it by cross-validation that keeps duplicates in one fold.

    If some classes are known by name alone, the threshold also holds for them: whole classes are then held out too.

    Args:
        head: As in `fit_head`.
        x: The features, `[samples, channels]`.
        y: Their class indices, `[samples]`.
        seed: The same seed gives the same result.
        prior: As in `fit_head`.
    """
    fit_head(head, x, y, seed, prior)
    fit_without = partial(_fit_without, head=head, x=x, y=y, seed=seed, prior=prior)
    masks = list(_iterate_fold_masks(sample_folds(y, FOLD_COUNT, create_generator(seed), x)))
    name_confidences = _cross_validate_names(head, x, y, fit_without)
    if not masks:
        threshold = _estimate_threshold_in_sample(head, x, y)
        if name_confidences is not None:
            threshold = min(threshold, compute_conformal_threshold(name_confidences, UNKNOWN_RATE))
        return Calibration(threshold, fit_temperature(predict_logits(head, x), y))
    logits = torch.cat([fit_without(mask)(x[mask]) for mask in masks])
    count = min(len(logits), MAX_CONFIDENCE_COUNT)
    confidences = select_quantiles(confidence(logits), count)
    if name_confidences is not None:
        confidences = confidences.minimum(select_quantiles(name_confidences, count))
    temperature = fit_temperature(logits, torch.cat([y[mask] for mask in masks]))
    return Calibration(compute_conformal_threshold(confidences, UNKNOWN_RATE), temperature, tuple(confidences.tolist()))


def fit_with_halfway_threshold(head: nn.Module, x: Tensor, y: Tensor, seed: int, prior: Tensor | None) -> float:
    """Fits `head` on all of `x`, and returns `compute_halfway_threshold` of a held-out split."""
    fit_head(head, x, y, seed, prior)
    is_held_out = sample_holdout_mask(y, HOLDOUT_FRACTION, create_generator(seed), x)
    if len(y[is_held_out].unique()) < 2:
        return _estimate_threshold_in_sample(head, x, y)
    return compute_halfway_threshold(_fit_without(is_held_out, head, x, y, seed, prior), x[is_held_out], y[is_held_out])


def fit_temperature(logits: Tensor, y: Tensor) -> float:
    """Returns the most likely temperature. As in Platt scaling, a small set without errors does not prove certainty."""
    candidates = logits.std().clamp(min=1e-12) * torch.logspace(-2, 1.5, 141, device=logits.device)
    losses = [F.cross_entropy(logits / value, y, label_smoothing=1 / (len(y) + 2)) for value in candidates]
    return float(candidates[torch.stack(losses).argmin()])


def match_temperature(logits: Tensor, reference: Tensor) -> Tensor:
    """Returns the temperature at which the mean top probability of `logits` equals that of the `reference` logits."""
    expected = reference.softmax(1).amax(1).mean()
    logits = subsample_rows(logits, 2048)
    lower, upper = logits.new_tensor([0.01, 100])
    for _ in range(12):
        middle = (lower * upper).sqrt()
        if (logits / middle).softmax(1).amax(1).mean() > expected:
            lower = middle
        else:
            upper = middle
    return middle


def select_quantiles(values: Tensor, count: int) -> Tensor:
    """Returns `count` evenly spaced order statistics in ascending order: all of them if `count == len(values)`."""
    ranks = torch.arange(1, count + 1, device=values.device) * len(values) // (count + 1)
    return values.sort().values[ranks]


def _iterate_fold_masks(folds: Tensor) -> Iterator[Tensor]:
    """Yields the mask of each fold that is not empty, until enough samples have been held out."""
    held_out_count = 0
    for fold in range(FOLD_COUNT):
        mask = folds == fold
        if held_out_count < MAX_CONFIDENCE_COUNT and mask.any():
            held_out_count += int(mask.sum())
            yield mask


def _cross_validate_names(
    head: nn.Module, x: Tensor, y: Tensor, fit_without: Callable[[Tensor], Callable[[Tensor], Tensor]]
) -> Tensor | None:
    """Returns a lower bound on the confidences of classes that are known by name alone, or `None` if there are none."""
    if not isinstance(head, EGLayer) or not head.trained_knowledge.aligned or head.memory.counts.all():
        return None
    masks = list(_iterate_fold_masks(y.unique(return_inverse=True)[1] % FOLD_COUNT))
    confidences = torch.cat([confidence(fit_without(mask)(x[mask])) for mask in masks])
    # The held-out classes are a small sample of classes, whose names may happen to be unusually informative.
    class_count = sum(len(y[mask].unique()) for mask in masks)
    return confidences * math.exp(-_CLASS_CONFIDENCE_MARGIN / math.sqrt(class_count))


def _fit_without(
    is_held_out: Tensor, head: nn.Module, x: Tensor, y: Tensor, seed: int, prior: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """Returns the logits function of a copy fitted without the held-out samples, on the scale of the fitted `head`."""
    x = x[~is_held_out]
    compute_logits = partial(predict_logits, fit_head(copy.deepcopy(head), x, y[~is_held_out], seed, prior))
    if not len(x):
        return compute_logits
    scale = (confidence(predict_logits(head, x)).mean() / confidence(compute_logits(x)).mean()).nan_to_num(1, 1)
    return lambda features: scale * compute_logits(features)


def _estimate_threshold_in_sample(head: nn.Module, x: Tensor, y: Tensor) -> float:
    """For when nothing can be held out. A new sample scores about half of what a training sample does."""
    if len(y.unique()) < 2:
        return 0.0
    return compute_halfway_threshold(partial(predict_logits, head), x, y) / 2
