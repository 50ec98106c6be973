"""Classifying an episode's queries by its support set, for many episodes at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.data.episodes import Episodes
from tg_epistemic.transforms.kernel import compute_squared_norms
from tg_epistemic.utils.messages import check_choice

METRICS = ("cosine", "euclidean", "attention")
_VALUES_PER_BLOCK = 2**19  # Gathered features then stay in the processor's cache.


def compute_episode_logits(
    support: Tensor, query: Tensor, metric: str = "cosine", scale: Tensor | float = 1.0
) -> Tensor:
    """Logits `[episodes, queries, ways]`, up to a constant for each query.

    Args:
        support: `[episodes, ways, shots, channels]`.
        query: `[episodes, queries, channels]`.
        metric: `cosine` or `euclidean` to the class means (Eq. 21-23), or `attention` over the support
            images by their cosines (Eq. 20).
        scale: The factor on the cosines, or on the squared distances' mean over the channels.
    """
    check_choice("metric", metric, METRICS)
    if metric == "euclidean":
        means = support.mean(2)
        return (2 * query @ means.mT - compute_squared_norms(means).unsqueeze(1)) * (scale / query.size(2))
    keys = support.flatten(1, 2) if metric == "attention" else support.mean(2)
    logits = query @ F.normalize(keys, dim=2).mT * (scale / query.norm(dim=2, keepdim=True).clamp(min=1e-12))
    return logits.unflatten(2, support.shape[1:3]).logsumexp(3) if metric == "attention" else logits


@torch.no_grad()
def compute_episode_accuracies(
    features: Tensor, episodes: Episodes, metric: str = "cosine", scale: float = 1.0, priors: Tensor | None = None
) -> Tensor:
    """Each episode's accuracy in percent. A row of `priors` joins its class's support set, as one more example."""
    _, ways, queries = episodes.query.shape
    targets = torch.arange(ways).repeat_interleave(queries)
    block = max(1, _VALUES_PER_BLOCK // (ways * queries * features.size(1)))
    accuracies = []
    for classes, support, query in zip(*(part.split(block) for part in episodes), strict=True):
        examples = F.embedding(support, features)
        if priors is not None:
            examples = torch.cat([priors[classes].unsqueeze(2), examples], 2)
        logits = compute_episode_logits(examples, F.embedding(query.flatten(1), features), metric, scale)
        accuracies.append((logits.argmax(2) == targets).sum(1))
    return torch.cat(accuracies) * (100 / len(targets))


def compute_confidence_interval(values: Tensor) -> float:
    """Half the width of the 95% confidence interval of the mean."""
    return float(1.96 * values.std() / len(values) ** 0.5) if len(values) > 1 else 0.0
