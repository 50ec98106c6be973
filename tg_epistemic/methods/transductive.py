"""Published transductive few-shot classifiers. Their tensors may have leading dimensions, one entry per episode."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.methods.baselines import expand_scorer
from tg_epistemic.methods.problem import Problem, Scorer

EpisodeRule = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From `support [..., n, channels]`, its labels `[n]` and `query [..., q, channels]` to logits."""

# LaplacianShot's settings are easyfsl's, whose three nearest neighbours include the query itself.
_NUM_NEIGHBORS = 2
_SMOOTHING = 0.7
_NUM_ITERATIONS = 20


def _compute_cosines(x: Tensor, prototypes: Tensor) -> Tensor:
    return F.normalize(x, dim=-1) @ F.normalize(prototypes, dim=-1).mT


def rectify_prototypes(support: Tensor, y: Tensor, query: Tensor) -> Tensor:
    """Returns each class's weighted mean of its support and of the recentred queries that are nearest to it."""
    labels = F.one_hot(y).to(support)
    samples = torch.cat([support, query + support.mean(-2, keepdim=True) - query.mean(-2, keepdim=True)], -2)
    cosines = _compute_cosines(samples, labels.T @ support)
    members = F.one_hot(cosines.argmax(-1), labels.size(1)).to(support)
    members[..., : len(y), :] = labels
    weights = members * cosines.exp()
    return (weights / weights.sum(-2, keepdim=True)).mT @ samples


def predict_bd_cspn(support: Tensor, y: Tensor, query: Tensor) -> Tensor:
    """BD-CSPN (Liu et al. 2020), on unit features: the cosine with the rectified prototypes."""
    support = F.normalize(support, dim=-1)
    query = F.normalize(query, dim=-1)
    return _compute_cosines(query, rectify_prototypes(support, y, query))


def predict_laplacian_shot(support: Tensor, y: Tensor, query: Tensor) -> Tensor:
    """LaplacianShot (Ziko et al. 2020), on unit features: the nearest rectified prototype, and neighbours' votes."""
    support = F.normalize(support, dim=-1)
    query = F.normalize(query, dim=-1)
    similarities = -torch.cdist(query, rectify_prototypes(support, y, query)).square()
    count = min(_NUM_NEIGHBORS + 1, query.size(-2))
    neighbors = torch.cat([(part @ query.mT).topk(count).indices[..., 1:] for part in query.split(1024, -2)], -2)
    logits = similarities
    for _ in range(_NUM_ITERATIONS):
        probabilities = logits.softmax(-1)
        votes = sum(probabilities.take_along_dim(column, -2) for column in neighbors.split(1, -1) if column.size(-1))
        logits = similarities + _SMOOTHING * votes
    return logits


def fit_rule(rule: EpisodeRule, problem: Problem) -> Scorer:
    present, y = problem.y.unique(return_inverse=True)
    return expand_scorer(present, problem.num_classes, lambda x: rule(problem.x, y, x))
