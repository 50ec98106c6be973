"""How much weight a graph's edges, the class names and a class hierarchy get, estimated without validation labels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.nn.adaptation.graph import subsample_rows
from tg_epistemic.nn.adaptation.mixture import estimate_logit_scale
from tg_epistemic.nn.conv import EpistemicConv
from tg_epistemic.nn.diffusion import GraphDiffusion
from tg_epistemic.nn.functional import normalize_rows, rsqrt_or_zero
from tg_epistemic.nn.neighborhood import estimate_homophily


@dataclass(frozen=True)
class EvidenceConstants:
    """The priors of the estimates."""

    diffusion_weights: tuple[float, ...] = (0.0, 0.2, 0.4, 0.55, 0.7, 0.8, 0.85, 0.9)
    homophily_scale: float = 0.05  # Predicted labels are noisy, so their homophily is far below the true one.
    weight_deviation: float = 0.25  # The prior's standard deviation.
    relation_weights: tuple[float, ...] = (0.0, 0.15, 0.3, 0.45)
    name_sample_count: float = 1.5  # How many labelled nodes an informative class vector counts as.
    zero_shot_weight: float = 1.5  # Of the zero-shot log-likelihoods, against the prototypes of a single label.
    max_labelled_count: int = 2048


CONSTANTS = EvidenceConstants()
_MIN_ZERO_SHOT_SCALE = 1e-3


class NameWeights(NamedTuple):
    """How much aligned class vectors count."""

    zero_shot_scale: float  # The factor from their cosines to logits.
    sample_count: float  # The number of labelled nodes that each counts as in its class's mean.


@torch.no_grad()
def estimate_diffusion_weight(
    diffusion: GraphDiffusion,
    x: Tensor,
    edge_index: Tensor,
    edge_weight: Tensor,
    y: Tensor,
    class_vectors: Tensor,
    is_featureless: bool = False,
) -> float:
    """Returns the most probable weight of `diffusion`.

    The prior grows with the homophily of labels that are predicted from each node's own features, so it needs no
    labels. The likelihood is that of the labelled nodes under a leave-one-out nearest-mean classifier.

    Args:
        diffusion: Supplies the conv and the number of steps.
        x: Centred features of length 1, `[nodes, channels]`.
        edge_index: Undirected edges, `[2, edges]`.
        edge_weight: Their weights, `[edges]`.
        y: Class indices, -1 for unlabelled nodes, `[nodes]`.
        class_vectors: Centred aligned vectors of length 1, or zeros, `[classes, channels]`.
        is_featureless: The features only identify the nodes. Only edges can then predict a label, so the prior
            assumes homophily.
    """
    if not edge_index.size(1):
        return 0.0
    index = _sample_labelled(y)
    y = y[index]
    name_sums = CONSTANTS.name_sample_count * class_vectors
    predicted = (x @ normalize_rows(name_sums.index_add(0, y, x[index])).T).argmax(1)
    homophily = estimate_homophily(predicted, edge_index, edge_weight)

    weights = x.new_tensor(CONSTANTS.diffusion_weights)
    prior_mean = 1 if is_featureless else 1 - torch.exp(-homophily / CONSTANTS.homophily_scale)
    costs = ((weights - prior_mean) / CONSTANTS.weight_deviation).square() / 2
    if len(index):
        hops = [x[index]]
        for _ in range(diffusion.steps):
            x = diffusion.conv(x, edge_index, edge_weight)
            hops.append(x[index])
        for position, weight in enumerate(CONSTANTS.diffusion_weights):
            diffused = hops[-1]
            for hop in reversed(hops[:-1]):  # The diffusion's polynomial, by Horner's rule.
                diffused = hop.lerp(diffused, weight)
            diffused = normalize_rows(diffused)
            losses = [_compute_leave_one_out_loss(diffused, y, sums) for sums in (name_sums, 0 * name_sums)]
            costs[position] += min(losses)
    return CONSTANTS.diffusion_weights[int(costs.argmin())]


@torch.no_grad()
def estimate_name_weights(x: Tensor, y: Tensor, class_vectors: Tensor) -> NameWeights:
    """Returns the weights of aligned class vectors. They are near 0 if the labels show that the names are useless.

    The weights for informative names need no labels. They are multiplied by the posterior probability of that
    hypothesis, against the one that the labels are independent of the zero-shot scores.

    Args:
        x: Centred features of length 1, `[nodes, channels]`.
        y: Class indices, -1 for unlabelled nodes, `[nodes]`.
        class_vectors: Centred vectors of length 1, `[classes, channels]`.
    """
    scale = float(estimate_logit_scale(subsample_rows(x, 4096) @ class_vectors.T, top_count=len(class_vectors)))
    probability = 1.0
    if (is_labelled := y >= 0).any():
        # Names may be informative though much less so than their cosines suggest, so several temperatures are averaged.
        logits = scale * x[is_labelled] @ class_vectors.T
        losses = [F.cross_entropy(factor * logits, y[is_labelled], reduction="sum") for factor in (0, 0.25, 0.5, 1)]
        probability = float((-torch.stack(losses)).softmax(0)[1:].sum())
    zero_shot_scale = max(probability * CONSTANTS.zero_shot_weight * scale, _MIN_ZERO_SHOT_SCALE)
    return NameWeights(zero_shot_scale, CONSTANTS.name_sample_count if probability > 0.5 else 0.0)


@torch.no_grad()
def smooth_class_vectors(
    x: Tensor, y: Tensor, class_vectors: Tensor, edge_index: Tensor, edge_weight: Tensor
) -> Tensor:
    """Mixes each class vector with those of related classes, by the weight that is most probable given the labels.

    Args:
        x: Centred features of length 1, `[nodes, channels]`.
        y: Class indices, -1 for unlabelled nodes, `[nodes]`.
        class_vectors: Centred vectors of length 1, `[classes, channels]`.
        edge_index: The edges between classes, such as a hierarchy's, `[2, edges]`.
        edge_weight: Their weights, `[edges]`.
    """
    messages = EpistemicConv(-1, None)(
        (class_vectors, None), edge_index, edge_weight**2, size=(len(class_vectors),) * 2
    )
    mixtures = [class_vectors + weight * normalize_rows(messages) for weight in CONSTANTS.relation_weights]
    candidates = normalize_rows(torch.stack(mixtures))
    index = _sample_labelled(y)
    losses = torch.stack([_compute_best_loss(x[index] @ vectors.T, y[index]) for vectors in candidates])
    return normalize_rows(torch.tensordot((-losses).softmax(0), candidates, 1))


def _sample_labelled(y: Tensor) -> Tensor:
    return subsample_rows((y >= 0).nonzero().squeeze(1), CONSTANTS.max_labelled_count)


def _compute_best_loss(cosines: Tensor, y: Tensor) -> Tensor:
    """The summed cross-entropy at the best temperature."""
    scales = torch.logspace(0, 2, 17, device=cosines.device)
    return torch.stack([F.cross_entropy(scale * cosines, y, reduction="sum") for scale in scales]).min()


def _compute_leave_one_out_loss(x: Tensor, y: Tensor, prior_sums: Tensor) -> Tensor:
    """The summed cross-entropy of cosines with class sums that omit the scored row, at the best temperature."""
    sums = prior_sums.index_add(0, y, x)
    others = sums[y] - x
    own_cosines = (x * others).sum(1, keepdim=True) * rsqrt_or_zero(others.square().sum(1, keepdim=True))
    cosines = (x @ normalize_rows(sums).T).scatter(1, y.unsqueeze(1), own_cosines)
    cosines = cosines * (y.bincount()[y].gt(1) | prior_sums[y].any(1)).unsqueeze(1)  # Else the class has no mean left.
    return _compute_best_loss(cosines, y)
