"""Published adapters that add labels to a vision-language model's zero-shot classifier.

`x` is a unit image feature, `T` the unit text vectors, and `S` and `Y` the labelled features and their one-hot labels.
Each adapter selects its hyperparameters from a grid, by validation accuracy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.data.splits import sample_holdout_mask
from tg_epistemic.methods.problem import FitResult, Problem, Scorer
from tg_epistemic.training.linear import compute_class_means
from tg_epistemic.utils.seeding import create_generator, sample_permutation

MAX_PROKER_SAMPLES = 20_000  # It factorises a matrix with a row and a column for each.
_HOLDOUT_FRACTION = 0.2


def _create_log_grid(low: float, high: float, count: int) -> list[float]:
    return [float(f"{low * (high / low) ** (i / (count - 1)):.4g}") for i in range(count)]


@dataclass(frozen=True)
class Adapter:
    """Computes the logits of unit features: `create_scorer` for one setting, `sweep` for each setting of the grid."""

    text: Tensor
    support: Tensor
    y: Tensor
    scale: float = 100.0

    def create_scorer(self, **settings: float) -> Scorer:
        raise NotImplementedError

    def sweep(self, x: Tensor) -> Iterator[tuple[dict[str, float], Tensor]]:
        raise NotImplementedError

    def compute_zero_shot(self, x: Tensor) -> Tensor:
        return self.scale * x @ self.text.T


class TipAdapter(Adapter):
    """Zhang et al. 2022: `100 x T' + alpha exp(beta (x S' - 1)) Y`."""

    BETAS = _create_log_grid(0.1, 50, 200)
    ALPHAS = _create_log_grid(0.1, 50, 20)

    def compute_cache_logits(self, cosines: Tensor, beta: float) -> Tensor:
        affinities = (beta * (cosines - 1)).exp_()
        return cosines.new_zeros(len(cosines), len(self.text)).index_add_(1, self.y, affinities)

    def create_scorer(self, **settings: float) -> Scorer:
        return lambda x: (
            self.compute_zero_shot(x)
            + settings["alpha"] * self.compute_cache_logits(x @ self.support.T, settings["beta"])
        )

    def sweep(self, x: Tensor) -> Iterator[tuple[dict[str, float], Tensor]]:
        zero_shot = self.compute_zero_shot(x)
        cosines = x @ self.support.T
        for beta in self.BETAS:
            cache_logits = self.compute_cache_logits(cosines, beta)
            for alpha in self.ALPHAS:
                yield {"alpha": alpha, "beta": beta}, zero_shot.add(cache_logits, alpha=alpha)


class GDA(Adapter):
    """Wang et al. 2024: `100 x T' + alpha (x P m - m P m / 2)`, with class means `m` and a shrunk precision `P`.

    A class without labels has no mean, so it gets the average of the other classes' second terms.
    """

    ALPHAS = _create_log_grid(1e-4, 100, 25)

    def fit_discriminant(self) -> Scorer:
        present, y = self.y.unique(return_inverse=True)
        n, d = self.support.shape
        means = compute_class_means(self.support, y, len(present))
        residuals = (self.support - means[y]).double()
        covariance = residuals.T @ residuals / max(n - 1, 1)
        precision = d * torch.linalg.pinv((n - 1) * covariance + covariance.trace() * torch.eye(d), hermitian=True)
        rows = means.double() @ precision
        terms = torch.cat([rows, -(rows * means).sum(1, keepdim=True) / 2], 1)
        terms = terms.new_zeros(len(self.text), d + 1).index_copy(0, present, terms - terms.mean(0)).to(means)
        return lambda x: F.linear(x, terms[:, :-1], terms[:, -1])

    def create_scorer(self, **settings: float) -> Scorer:
        discriminant = self.fit_discriminant()
        return lambda x: self.compute_zero_shot(x) + settings["alpha"] * discriminant(x)

    def sweep(self, x: Tensor) -> Iterator[tuple[dict[str, float], Tensor]]:
        zero_shot = self.compute_zero_shot(x)
        scores = self.fit_discriminant()(x)
        return (({"alpha": alpha}, zero_shot + alpha * scores) for alpha in self.ALPHAS)


class ProKeR(Adapter):
    """Bendou et al. 2025: `x T' + k(x, S) (k(S, S) / w + I)^-1 (Y - S T')`, with `k = exp(beta (cosine - 1))`."""

    BETAS = _create_log_grid(0.1, 30, 20)
    WEIGHTS = _create_log_grid(0.003, 10, 20)

    def compute_kernel(self, x: Tensor, beta: float) -> Tensor:
        if len(self.support) > MAX_PROKER_SAMPLES:
            raise ValueError(f"ProKeR is limited to {MAX_PROKER_SAMPLES:,} labelled samples, not {len(self.y):,}.")
        return (beta * (x @ self.support.T - 1)).exp_()

    def compute_residuals(self) -> Tensor:
        return F.one_hot(self.y, len(self.text)) - self.support @ self.text.T

    def create_scorer(self, **settings: float) -> Scorer:
        system = self.compute_kernel(self.support, settings["beta"]) / settings["w"]
        system.diagonal().add_(1)
        coefficients = torch.linalg.solve(system, self.compute_residuals())
        return lambda x: x @ self.text.T + self.compute_kernel(x, settings["beta"]) @ coefficients

    def sweep(self, x: Tensor) -> Iterator[tuple[dict[str, float], Tensor]]:
        zero_shot = x @ self.text.T
        residuals = self.compute_residuals()
        for beta in self.BETAS:
            values, vectors = torch.linalg.eigh(
                self.compute_kernel(self.support, beta)
            )  # One factorisation serves every w.
            left = self.compute_kernel(x, beta) @ vectors
            right = vectors.T @ residuals
            for w in self.WEIGHTS:
                yield {"beta": beta, "w": w}, zero_shot + left @ (right / (values.clamp(min=0) / w + 1).unsqueeze(1))


def fit_zero_shot(problem: Problem) -> Scorer:
    text = F.normalize(problem.knowledge.embeddings).to(problem.x)
    return lambda x: problem.knowledge.zero_shot_scale * F.normalize(x) @ text.T


def fit_adapter(adapter_type: type[Adapter], problem: Problem) -> FitResult:
    """Selects hyperparameters on `problem.tuning`, or else on a held-out fifth of the labels, then fits on all."""
    text = F.normalize(problem.knowledge.embeddings).to(problem.x)
    x = F.normalize(problem.x)
    y = problem.y
    is_support = _sample_tuning_support_mask(y, len(text), problem.seed)
    if problem.tuning is not None and len(problem.tuning[1]):
        validation_x = F.normalize(problem.tuning[0])
        labels = problem.tuning[1]
    else:
        is_held_out = sample_holdout_mask(y, _HOLDOUT_FRACTION, create_generator(problem.seed), x)
        is_support = is_support & ~is_held_out
        validation_x = x[is_held_out]
        labels = y[is_held_out]
    if not len(labels):
        raise ValueError("Tuning requires at least 2 labelled samples of one class (got 1 of each).")
    candidate = adapter_type(text, x[is_support], y[is_support], problem.knowledge.zero_shot_scale)
    candidates = [
        (settings, int((logits.argmax(1) == labels).sum())) for settings, logits in candidate.sweep(validation_x)
    ]
    settings = _select_settings(candidates)
    scorer = adapter_type(text, x, y, problem.knowledge.zero_shot_scale).create_scorer(**settings)
    config = {
        "settings": settings,
        "selection": f"the best of {len(candidates)} settings on {len(labels)} held-out samples",
    }
    return FitResult(lambda x: torch.cat([scorer(F.normalize(batch)) for batch in x.split(1024)]), config=config)


def _sample_tuning_support_mask(y: Tensor, num_classes: int, seed: int) -> Tensor:
    """Masks out the labels of some classes during tuning, in the proportion of classes that have no labels.

    Otherwise the validation accuracy would not reflect the classes that are known only by name.
    """
    present = y.unique()
    count = min(math.ceil(len(present) * (1 - len(present) / num_classes)), max(len(present) - 2, 0))
    return ~torch.isin(y, present[sample_permutation(len(present), seed, 3)[:count]])


def _select_settings(candidates: list[tuple[dict[str, float], int]]) -> dict[str, float]:
    """Returns the most central of the best settings; if all tie, the first, which is the closest to zero-shot."""
    max_correct = max(correct for _, correct in candidates)
    tied = [settings for settings, correct in candidates if correct == max_correct]
    if len(tied) == len(candidates):
        return tied[0]
    log_settings = torch.tensor([list(settings.values()) for settings in tied]).log()
    return tied[int((log_settings - log_settings.mean(0)).norm(dim=1).argmin())]
