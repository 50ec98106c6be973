"""The model of the target domain: the classes' means and priors."""

from typing import NamedTuple

import torch
from torch import Tensor

from tg_epistemic.nn.adaptation.constants import CONSTANTS
from tg_epistemic.nn.adaptation.graph import TargetGraph, subsample_rows
from tg_epistemic.nn.functional import divide_or_zero, rsqrt_or_zero
from tg_epistemic.transforms.kernel import compute_squared_norms


class ClassStatistics(NamedTuple):
    """For each class, the number of samples and their mean, by soft labels."""

    counts: Tensor
    means: Tensor

    @staticmethod
    def from_labels(graph: TargetGraph, labels: Tensor) -> "ClassStatistics":
        return ClassStatistics(graph.count_labels(labels), graph.average_features(labels))

    def merge(self, other: "ClassStatistics") -> "ClassStatistics":
        counts = self.counts + other.counts
        return ClassStatistics(counts, self.means.lerp(other.means, divide_or_zero(other.counts, counts).unsqueeze(1)))


class ClassMeans(NamedTuple):
    means: Tensor
    sample_weight: Tensor  # The weight of one sample in its class's mean.
    relative_shift: Tensor  # The squared distance from the prototypes over the variance between them.
    reliability: Tensor  # From 0 to 1: whether every class has enough samples to estimate its shift.


class Mixture(NamedTuple):
    """The adapted logits are `(1 - weight) * logits + scale * cosines + bias`, for the cosines with the `means`."""

    means: Tensor
    weight: Tensor
    scale: Tensor
    bias: Tensor
    labels: Tensor


def fit_mixture(
    graph: TargetGraph,
    logits: Tensor,
    prototypes: Tensor,
    known: Tensor,
    history: ClassStatistics,
    prior_weight: float,
    min_shift: float,
) -> Mixture:
    """Alternates between labelling the samples and estimating the classes, as expectation-maximisation does.

    A sample is labelled by means that leave it out, so that no label confirms itself.

    Args:
        graph: The whitened samples.
        logits: The source head's, for each sample's candidates.
        prototypes: The classes' means in the source domain.
        known: Each sample's probability of being of one of the classes, `[samples, 1]`.
        history: The statistics of earlier samples that have left the graph.
        prior_weight: The factor on the estimated log-priors in the resulting bias.
        min_shift: The relative shift below which the mixture gets no weight. At twice that it gets all of its weight.
    """

    def compute_labels(evidence: Tensor, log_priors: Tensor) -> Tensor:
        return (evidence + log_priors[graph.candidates]).softmax(1) * known

    logit_scale = estimate_logit_scale(logits)
    squared_norms = compute_squared_norms(graph.x).unsqueeze(1)
    labels = (logit_scale * logits).softmax(1) * known
    log_priors = logits.new_zeros(graph.class_count)
    expected_dispersion = 0 if prior_weight else CONSTANTS.head_dispersion
    for _ in range(CONSTANTS.iterations):
        smoothed = graph.smooth_labels(labels, CONSTANTS.smoothing_steps) * known
        means, sample_weight, shift, reliability = estimate_means(graph, smoothed, squared_norms, prototypes, history)
        cosines = compute_left_out_cosines(graph, squared_norms, means, smoothed * sample_weight[graph.candidates])
        max_weight = CONSTANTS.max_mixture_weight * reliability * _compute_angular_fraction(means, graph.candidates)
        weight = max_weight * (shift / (2 * min_shift)).clamp(max=1)
        cosine_scale = estimate_logit_scale(cosines, top_count=cosines.size(1))
        evidence = torch.lerp(logit_scale * logits, cosine_scale * cosines, weight)
        counts = graph.count_labels(compute_labels(evidence, log_priors))
        log_priors = estimate_log_priors(counts + history.counts, expected_dispersion)
        labels = compute_labels(evidence, log_priors)

    # Wrong labels alone produce a small shift, which is no reason to depart from the source logits.
    weight = max_weight * (shift / min_shift - 1).clamp(0, 1)
    evidence = torch.lerp(logit_scale * logits, cosine_scale * cosines, weight)
    # The source logits and the cosines share their errors, so their combination needs its own temperature.
    evidence_scale = estimate_logit_scale(evidence)
    for _ in range(CONSTANTS.iterations if prior_weight else 0):  # Saerens et al. (2002).
        counts = graph.count_labels(compute_labels(evidence_scale * evidence, log_priors))
        log_priors = estimate_log_priors(counts, expected_dispersion)
    bias = divide_or_zero(prior_weight * log_priors, logit_scale * evidence_scale)
    return Mixture(means, weight, divide_or_zero(weight * cosine_scale, logit_scale), bias, smoothed)


def estimate_logit_scale(scores: Tensor, top_count: int = 3) -> Tensor:
    """Returns the factor that turns `scores` on any scale into log-likelihoods. It needs no labels.

    If the correct class's score is higher by `gap`, and all have Gaussian noise, that factor is `gap / variance`. Only
    each row's `top_count` largest scores are used, since a head's other logits can be arbitrarily low.
    """
    count = min(top_count, scores.size(1))
    scores = scores.topk(count).values
    centered = scores - scores.mean(1, keepdim=True)
    gap = centered[:, 0].mean() * count / (count - 1)
    variance = centered.square().mean() * count / (count - 1) - gap.square() / count
    return CONSTANTS.logit_tempering * divide_or_zero(gap, variance.clamp(min=1e-3 * gap.square()))


def estimate_means(
    graph: TargetGraph, labels: Tensor, squared_norms: Tensor, prototypes: Tensor, history: ClassStatistics
) -> ClassMeans:
    """Returns the posterior of `mean = prototype + the domain's shift + the class's own offset`."""
    current = ClassStatistics.from_labels(graph, labels)
    degrees_of_freedom = divide_or_zero(graph.count_labels(labels.square()), current.counts)  # Used by each mean.
    scatter = (labels * squared_norms).sum() - current.counts @ compute_squared_norms(current.means)
    noise = divide_or_zero(scatter, labels.sum() - degrees_of_freedom.sum())
    counts, means = current.merge(history)
    class_weights = counts / (counts + 2)  # At most 1, so that one large class's offset is not taken for the domain's.

    def estimate_variance(offsets: Tensor) -> Tensor:
        """The offsets' variance beyond sampling noise, in units of one sample's noise."""
        excess = counts * divide_or_zero(compute_squared_norms(offsets), noise) - degrees_of_freedom
        return divide_or_zero(class_weights @ excess, class_weights @ counts).clamp(1e-6, 1e6)

    def compute_shrinkage_weight(variance: Tensor) -> Tensor:
        return counts * variance / (counts * variance + 1)

    shifted = prototypes + class_weights @ (means - prototypes) / (class_weights.sum() + 1)
    shrinkage_weight = compute_shrinkage_weight(estimate_variance(means - shifted))
    shift_variance = estimate_variance(means - prototypes)
    # A rare class's samples may be errors, and following them would give it a cluster of a common class.
    balance = divide_or_zero(counts, counts.mean()).clamp(max=1)
    return ClassMeans(
        shifted.lerp(means, shrinkage_weight.unsqueeze(1)),
        divide_or_zero(shrinkage_weight, counts),
        divide_or_zero(shift_variance * noise, prototypes.var(0).sum()),
        (compute_shrinkage_weight(shift_variance) * balance).mean(),
    )


def compute_left_out_cosines(graph: TargetGraph, squared_norms: Tensor, means: Tensor, weights: Tensor) -> Tensor:
    """Returns each sample's cosines, about the centre, with its candidates' `means` less its own `weights` in them."""
    center = means.mean(0)
    means = means - center
    squared_norms = squared_norms - 2 * (graph.x @ center).unsqueeze(1) + center @ center
    products = graph.multiply_candidates(means) - (means @ center)[graph.candidates]
    mean_norms = compute_squared_norms(means)[graph.candidates] - 2 * weights * products + weights**2 * squared_norms
    cosines = (products - weights * squared_norms) * rsqrt_or_zero(mean_norms) * rsqrt_or_zero(squared_norms)
    return cosines.clamp(-1, 1)


def fit_prototypes(directions: Tensor, graph: TargetGraph, logits: Tensor) -> Tensor:
    """Centres and scales class vectors with another origin and length, by least squares on the head's own labels."""
    counts, means = ClassStatistics.from_labels(graph, (estimate_logit_scale(logits) * logits).softmax(1))
    directions = directions - counts @ directions / counts.sum()
    slope = divide_or_zero(counts @ (means * directions).sum(1), counts @ compute_squared_norms(directions))
    return directions * slope.relu()


def estimate_log_priors(counts: Tensor, expected_dispersion: float) -> Tensor:
    """Returns log-priors relative to equal ones, shrunk as far as sampling and the head's bias explain the `counts`."""
    relative_priors = divide_or_zero(counts, counts.mean())
    shrinkage_weight = (1 - (expected_dispersion + 1 / counts.mean()) / relative_priors.var()).relu()
    # All large classes get one prior. Otherwise the largest could absorb a class of which the head is less sure.
    relative_priors = relative_priors.clamp(max=max(CONSTANTS.max_prior * len(counts), 1.5))
    floor = CONSTANTS.min_relative_prior
    return shrinkage_weight * torch.log((relative_priors + floor) / (1 + floor))


def _compute_angular_fraction(means: Tensor, candidates: Tensor) -> Tensor:
    """Returns how well cosines separate competing classes: near 1 usually, near 0 for classes along one line."""
    first, second = (means - means.mean(0))[subsample_rows(candidates[:, :2]).T]
    radial = divide_or_zero((first.norm(dim=1) - second.norm(dim=1)).square(), compute_squared_norms(first - second))
    return (1 - radial.mean()).relu().square()
