"""Adds the prediction "unknown" to any method."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.data.splits import sample_holdout_mask
from tg_epistemic.methods.problem import FitResult, Problem, Scorer
from tg_epistemic.nn.rejection import confidence
from tg_epistemic.training.calibration import HOLDOUT_FRACTION
from tg_epistemic.training.open_set import compute_halfway_threshold, find_density_minimum
from tg_epistemic.utils.seeding import create_generator


def add_rejection(fitted: FitResult, threshold: float, source_x: Tensor) -> FitResult:
    """Returns `fitted` with margins that are negative below the confidence `threshold`.

    A linear classifier's confidence grows with a sample's norm, which varies between images and domains whatever
    their class. So each sample is first rescaled to the median norm of `source_x`.
    """
    source_norm = source_x.norm(dim=1).median()

    @torch.no_grad()
    def compute_margins(_logits: Tensor, x: Tensor) -> Tensor:
        return confidence(_compute_cpu_logits(fitted, source_norm * F.normalize(x))) - threshold

    return replace(fitted, margins=compute_margins, threshold=threshold)


def add_transductive_rejection(fitted: FitResult, threshold: float) -> FitResult:
    """Returns `fitted` with margins from neighbour-smoothed confidences, and a threshold at their density minimum."""

    def compute_margins(logits: Tensor, x: Tensor) -> Tensor:
        confidences = confidence(logits, x)
        return confidences - find_density_minimum(confidences, threshold)

    return replace(fitted, margins=compute_margins, threshold=threshold)


def fit_with_threshold(fit: Callable[[Problem], Scorer], problem: Problem) -> FitResult:
    """Fits on a training split, and calibrates the threshold on the held-out split unless `fit` returns margins."""
    is_held_out = sample_holdout_mask(problem.y, HOLDOUT_FRACTION, create_generator(problem.seed), problem.x)
    fitted = FitResult.from_scorer(fit(replace(problem.subset(~is_held_out), may_be_unknown=False)))
    if fitted.margins is not None:
        return fitted
    holdout = problem.subset(is_held_out)
    x = holdout.x
    if fitted.backbone is not None and holdout.finetuning is not None:
        x = holdout.finetuning.extract_features(fitted.backbone, holdout.finetuning.labelled)
    return add_rejection(fitted, compute_halfway_threshold(partial(_compute_cpu_logits, fitted), x, holdout.y), x)


def _compute_cpu_logits(scorer: Scorer, x: Tensor) -> Tensor:
    return torch.as_tensor(scorer(x)).float().cpu()
