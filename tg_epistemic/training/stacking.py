"""Fitting the terms of an `EGLayer`'s logits, and weighing them on held-out samples.

The prototypes and a logistic regression are each fitted alone, and their logits are added. The default weights suit
most features, and carry over to other domains better than fitted ones. Where the most probable weights make fewer
errors on held-out samples, the weights move towards those as far as is needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.nn import EGLayer
from tg_epistemic.nn.functional import divide_or_zero
from tg_epistemic.nn.scores import anchor_untrained_classes
from tg_epistemic.training.folds import Fold, select_folds
from tg_epistemic.training.logistic import DesignMatrix, fit_coefficients


@dataclass(frozen=True)
class StackingConstants:
    penalties: tuple[float, ...] = (1.0, 0.1, 0.01, 1e-3, 1e-4, 1e-5)  # For centred features of length 1.
    default_penalty: float = 0.1
    aligned_penalty: float = 0.01  # The residual has to overcome the zero-shot classifier's large logits.
    error_tolerance: float = 0.007  # The fraction of held-out samples by which other weights must be better.
    min_loss_decrease: float = 0.002  # Per held-out sample, for a smaller penalty to be tried.
    log_weight_std: float = 1.5  # Of the prior on the weights' logarithms.


CONSTANTS = StackingConstants()


class StackingWeights(NamedTuple):
    """A penalty for the residual, weights for the terms, and how they do on the held-out samples."""

    penalty: float
    weights: Tensor  # Of the graph's terms, the zero-shot classifier and the residual.
    loss: float = 0  # The negative log posterior.
    error_count: float = 0


class _Candidate(NamedTuple):
    fitted: StackingWeights
    terms: Tensor  # The held-out logits of each term, `[3, samples, classes]`.
    coefficients: Tensor  # Of the first fold's residual.


class HeldOutLogits(NamedTuple):
    """What copies of a head gave the samples that they were not fitted on."""

    rows: Tensor
    logits: Tensor


@torch.no_grad()
def fit_scores(
    head: EGLayer, x: Tensor, y: Tensor, shifted: Tensor, fit_graph: Callable[[Tensor, Tensor, bool], None], seed: int
) -> HeldOutLogits:
    """Sets the residual and the terms' weights of a new head.

    `fit_graph(x, y, with_convs)` fits its other parts. `shifted` is `x` as a name prior has moved it, which would leak
    the labels into held-out rows.
    """
    classes, labels = y.unique(return_inverse=True)
    held_out = HeldOutLogits(y[:0], x.new_zeros(0, len(head.names)))
    if len(classes) < 2:
        fit_graph(x, y, True)
        return held_out
    knowledge = head.trained_knowledge
    design = DesignMatrix(head.prepare(x))
    initial = head.get_term_weights()
    scale = initial.embedding + initial.prototype
    prior = design.x.new_zeros(len(classes), design.x.size(1))
    if knowledge.aligned:
        prior = design.to_coefficients(initial.zero_shot * head.prepare(knowledge.embeddings.to(x)[classes]))
    is_scale_fixed = head.options.scale is not None
    # A cosine between unrelated samples is about 1 / sqrt(rank), so this scale gives all features the same noise.
    default_scale = scale if is_scale_fixed or knowledge.aligned else 2 * math.sqrt(design.effective_rank)
    penalty = CONSTANTS.aligned_penalty if knowledge.aligned else CONSTANTS.default_penalty
    best = StackingWeights(penalty, prior.new_tensor([default_scale, 1, 1]))
    start = torch.zeros_like(prior)

    if folds := select_folds(x, labels, seed):
        fold_terms = []
        for fold in folds:
            with_convs = head.options.similarity is not None  # By default Eq. 3's term is too small to matter here.
            fit_graph(x[fold.train], y[fold.train], with_convs)
            terms = head.compute_terms(x[fold.held_out])
            graph_term = terms.prototype + with_convs * terms.embedding
            fold_terms.append(torch.stack([graph_term / scale, terms.zero_shot]).to(prior))
        shared = torch.cat(fold_terms, 1)
        best, candidate = _select_weights(best, is_scale_fixed, shared[:, :, classes], design, labels, prior, folds)
        start = candidate.coefficients
        common = torch.tensordot(best.weights[:2], shared, 1)
        logits = common.index_add(1, classes, best.weights[2] * candidate.terms[2])
        is_trained = torch.zeros_like(common[0], dtype=torch.bool).index_fill(0, classes, True)
        rows = torch.cat([fold.held_out for fold in folds])
        held_out = HeldOutLogits(rows, anchor_untrained_classes(logits, common, is_trained))

    fit_graph(x, y, True)
    if not folds and not knowledge.aligned:  # A single sample says less about its class than the posterior does.
        offsets = head.estimate_prototypes()[classes] - design.center
        design = DesignMatrix(design.center + offsets * divide_or_zero(design.scale, offsets.norm(dim=1).mean()))
        labels = labels.unique()
    elif shifted is not x and not knowledge.aligned:
        design = DesignMatrix(head.prepare(shifted))
    graph_weight, zero_shot_factor, residual_weight = best.weights.tolist()
    head.set_term_weights(
        embedding=initial.embedding * graph_weight / scale,
        prototype=initial.prototype * graph_weight / scale,
        zero_shot=initial.zero_shot * zero_shot_factor,
    )
    coefficients = residual_weight * fit_coefficients(design, design.x, labels, prior, best.penalty, start)
    head.set_residual(classes, *design.to_weight_and_bias(coefficients))
    return held_out


def _select_weights(
    default: StackingWeights,
    is_scale_fixed: bool,
    shared_terms: Tensor,
    design: DesignMatrix,
    y: Tensor,
    prior: Tensor,
    folds: list[Fold],
) -> tuple[StackingWeights, _Candidate]:
    """The weights to use, and their penalty's candidate. The penalty falls for as long as the held-out loss does."""
    labels = torch.cat([y[fold.held_out] for fold in folds])
    each_weight = torch.diag(default.weights.new_tensor([not is_scale_fixed, 1, 1]))
    temperature = default.weights.new_full((1, 3), not is_scale_fixed)
    error_margin = max(CONSTANTS.error_tolerance * len(labels), 1)
    training_sets = [(design.x[fold.train], y[fold.train]) for fold in folds]
    coefficients = [torch.zeros_like(prior)] * len(folds)
    candidates: dict[float, _Candidate] = {}
    for penalty in CONSTANTS.penalties:
        for index, samples in enumerate(training_sets):
            coefficients[index] = fit_coefficients(design, *samples, prior, penalty, coefficients[index])
        residual = torch.cat([design.x[fold.held_out] @ own.T for fold, own in zip(folds, coefficients, strict=True)])
        terms = torch.cat([shared_terms, residual.unsqueeze(0)])
        fitted = _fit_map_weights(default._replace(penalty=penalty), each_weight, terms, labels)
        decrease = min((candidate.fitted.loss for candidate in candidates.values()), default=0) - fitted.loss
        candidates[penalty] = _Candidate(fitted, terms, coefficients[0])
        if penalty == default.penalty:
            calibrated = _fit_map_weights(default, temperature, terms, labels)
        if penalty <= default.penalty and (
            calibrated.error_count <= error_margin or decrease < CONSTANTS.min_loss_decrease * len(labels)
        ):
            break

    most_probable = min((candidate.fitted for candidate in candidates.values()), key=lambda fitted: fitted.loss)
    max_errors = most_probable.error_count + error_margin
    if calibrated.error_count <= max_errors:
        return calibrated, candidates[default.penalty]
    acceptable = [candidate for candidate in candidates.values() if candidate.fitted.error_count <= max_errors]
    nearest = min(acceptable, key=lambda candidate: abs(math.log(candidate.fitted.penalty / default.penalty)))
    for fraction in (0.0, 0.25, 0.5, 0.75):
        weights = default.weights.log().lerp(nearest.fitted.weights.log(), fraction).exp()
        between = _fit_map_weights(nearest.fitted._replace(weights=weights), temperature, nearest.terms, labels)
        if between.error_count <= max_errors:
            return between, nearest
    return nearest.fitted, nearest


@torch.enable_grad()
def _fit_map_weights(default: StackingWeights, directions: Tensor, terms: Tensor, y: Tensor) -> StackingWeights:
    """The most probable weights whose logarithms differ from the default ones only along `directions`."""
    steps = directions.new_zeros(len(directions), requires_grad=True)
    optimizer = torch.optim.LBFGS([steps], max_iter=30, tolerance_change=1e-2, line_search_fn="strong_wolfe")

    def compute_weights() -> Tensor:
        return default.weights * (steps @ directions).clamp(-20, 20).exp()

    def compute_loss() -> Tensor:
        loss = F.cross_entropy(torch.tensordot(compute_weights(), terms, 1), y, reduction="sum")
        loss = loss + (steps / CONSTANTS.log_weight_std).square().sum() / 2
        (steps.grad,) = torch.autograd.grad(loss, steps)
        return loss.detach()

    optimizer.step(compute_loss)
    weights = compute_weights().detach()
    error_count = (torch.tensordot(weights, terms, 1).argmax(1) != y).sum()
    return StackingWeights(default.penalty, weights, float(compute_loss()), float(error_count))
