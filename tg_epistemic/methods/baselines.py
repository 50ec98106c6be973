"""Baselines that use no class knowledge. They never predict a class that has no labels."""

from dataclasses import replace

import torch
from torch import Tensor

from tg_epistemic.methods.heads import LINEAR, get_training_samples
from tg_epistemic.methods.problem import FitResult, Problem, Scorer, get_transductive_features
from tg_epistemic.nn import Adaptation
from tg_epistemic.training.linear import compute_class_means, fit_nearest_class_mean, to_linear
from tg_epistemic.training.name_prior import shift_along_prior

_MIN_SHRINKAGE = 1e-3  # Keeps the covariance invertible where the estimate is 0, as with one residual.


def expand_scorer(classes: Tensor, num_classes: int, scorer: Scorer) -> Scorer:
    """Expands a scorer of `classes` to `num_classes` columns. The other columns are `-inf`."""
    if len(classes) == num_classes:
        return scorer

    def score_all_classes(x: Tensor) -> Tensor:
        scores = scorer(x)
        return scores.new_full((len(x), num_classes), -torch.inf).index_copy(1, classes, scores)

    return score_all_classes


def fit_nearest_mean(problem: Problem, with_prior: bool = False) -> FitResult:
    """Fits the nearest class mean by cosine, after shifting the samples along the name prior if `with_prior`."""
    x, y, prior = get_training_samples(problem, problem.prior if with_prior else None)
    present, compact_y = y.unique(return_inverse=True)
    head = fit_nearest_class_mean(x if prior is None else shift_along_prior(prior, x, y), compact_y, len(present))
    return FitResult(expand_scorer(present, problem.num_classes, head), config={"name_prior": with_prior})


def fit_self_trained(problem: Problem) -> FitResult:
    """Fits the linear head, then the `Adaptation` that `EGLayer.adapt` uses."""
    source = LINEAR(problem)
    head = source.head
    present, compact_y = problem.y.unique(return_inverse=True)
    assert isinstance(head, torch.nn.Linear)
    linear = to_linear(head.weight[present], head.bias[present])
    labelled, unlabelled = get_transductive_features(source, problem)
    adaptation = Adaptation()
    if len(present) > 1:
        adaptation.fit(unlabelled, linear, compute_class_means(labelled, compact_y, len(present)))
    return replace(
        source, logits=expand_scorer(present, problem.num_classes, lambda x: adaptation(x, linear(x)).detach())
    )


def fit_lda(problem: Problem) -> FitResult:
    """Fits linear discriminant analysis with equal class priors and Ledoit-Wolf shrinkage (2004).

    With one label per class the within-class covariance is zero, so the total covariance is used.
    """
    present, y = problem.y.unique(return_inverse=True)
    means = compute_class_means(problem.x, y, len(present))
    center = means.mean(0)
    residuals = compute_helmert_contrasts(problem.x - center, y if len(y) > len(present) else torch.zeros_like(y))
    rows, shrinkage = solve_ledoit_wolf(residuals, means - center)
    bias = -(rows * (means - center)).sum(1) / 2
    scorer = expand_scorer(present, problem.num_classes, lambda x: torch.addmm(bias, x - center, rows.T))
    return FitResult(scorer, config={"shrinkage": round(shrinkage, 4)})


def compute_helmert_contrasts(x: Tensor, y: Tensor) -> Tensor:
    """Returns each sample minus the mean of its class's preceding samples, scaled to the class variance.

    The contrasts have the scatter of the residuals about the class means, but are uncorrelated, as the Ledoit-Wolf
    estimate assumes.
    """
    contrasts = []
    for class_rows in x[y.argsort(stable=True)].split(y.unique(return_counts=True)[1].tolist()):
        counts = torch.arange(1, len(class_rows), dtype=x.dtype).unsqueeze(1)
        contrasts.append((class_rows[1:] - class_rows.cumsum(0)[:-1] / counts) * (counts / (counts + 1)).sqrt())
    return torch.cat(contrasts)


def solve_ledoit_wolf(residuals: Tensor, rows: Tensor) -> tuple[Tensor, float]:
    """Returns `rows` times the inverse Ledoit-Wolf covariance of `residuals`, and the shrinkage coefficient."""
    n, d = residuals.shape
    is_wide = len(residuals) < residuals.size(1)
    if not residuals.any():
        return rows, 1.0
    scale = residuals.square().mean().sqrt()
    r = residuals / scale  # The mean variance is now 1.
    targets = rows.double()
    gram = (r @ r.T if is_wide else r.T @ r).double() / n
    squared_norm = gram.square().sum()
    noise = (r.square().sum(1).double().square().mean() - squared_norm) / n
    shrinkage = float((noise / (squared_norm - d).clamp(min=1e-12)).clamp(_MIN_SHRINKAGE, 1))
    system = (1 - shrinkage) * gram + shrinkage * torch.eye(len(gram))
    if is_wide:  # Woodbury's identity reduces the d x d system to an n x n system.
        r = r.double()
        solved = (targets - (1 - shrinkage) / n * torch.linalg.solve(system, r @ targets.T).T @ r) / shrinkage
    else:
        solved = torch.linalg.solve(system, targets.T).T
    return (solved / scale.square()).to(rows.dtype), shrinkage
