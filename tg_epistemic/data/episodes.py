"""Seeded N-way K-shot episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tg_epistemic.data.duplicates import resolve_groups
from tg_epistemic.utils.messages import check_positive, format_items


class Episodes(NamedTuple):
    """Sample indices. Row `k` of an episode's `support` and `query` belongs to its `k`-th class."""

    classes: Tensor  # [episodes, ways]
    support: Tensor  # [episodes, ways, shots]
    query: Tensor  # [episodes, ways, queries]


class MixedEpisodes(NamedTuple):
    """Episodes whose queries are shuffled, so that a query's index does not reveal its class."""

    classes: Tensor  # [episodes, ways]
    support: Tensor  # [episodes, ways, shots]
    query: Tensor  # [episodes, queries of all classes]
    truth: Tensor  # The same shape: the index of each query's class in `classes`.


def shuffle_queries(episodes: Episodes, counts: Tensor, generator: torch.Generator) -> MixedEpisodes:
    """Keeps the first `counts[episode, k]` queries of each class, and shuffles them. All rows must have one sum."""
    mask = torch.arange(episodes.query.size(2), device="cpu") < counts.unsqueeze(2)
    query = episodes.query[mask].view(len(counts), -1)
    truth = mask.nonzero()[:, 1].view(len(counts), -1)
    order = torch.rand(query.shape, generator=generator, device="cpu").argsort(1)
    return MixedEpisodes(episodes.classes, episodes.support, query.gather(1, order), truth.gather(1, order))


def sample_dirichlet_counts(episodes: int, ways: int, total: int, concentration: float, seed: int) -> Tensor:
    """Divides `total` queries among each episode's classes, in proportions from a symmetric Dirichlet distribution."""
    proportions = torch.from_numpy(np.random.default_rng(seed).dirichlet([concentration] * ways, episodes))
    bounds = (total * proportions.cumsum(1)).round().long()
    return bounds.diff(dim=1, prepend=bounds.new_zeros(episodes, 1))


class EpisodeSampler:
    """Samples episodes from labelled data.

    Args:
        labels: The class indices, `[samples]`.
        classes: The class names, for error messages.
        ways: The number of classes in an episode.
        shots: The number of support samples of each class.
        queries: The number of query samples of each class.
        groups: The samples' features or group ids. Only the first sample of a group of duplicates is drawn, so that
            no query duplicates a support sample.
    """

    def __init__(
        self,
        labels: Tensor,
        classes: Sequence[str],
        ways: int,
        shots: int,
        queries: int = 15,
        groups: Tensor | None = None,
    ) -> None:
        check_positive(queries=queries)
        if ways < 2 or shots < 0:
            raise ValueError(f"`ways` must be >= 2 and `shots` must be >= 0 (got {ways} and {shots}).")
        if ways > len(classes):
            raise ValueError(
                f"{ways}-way episodes need more classes than these {len(classes)}: {format_items(classes)}."
            )
        indices = resolve_groups(groups, labels).unique()
        labels = labels.cpu()[indices]
        self.counts = labels.bincount(minlength=len(classes))
        counts_by_name = zip(classes, self.counts.tolist(), strict=True)
        if small_classes := [name for name, count in counts_by_name if count < shots + queries]:
            raise ValueError(
                f"{shots} shots and {queries} queries need {shots + queries} images per class, "
                f"but these have fewer: {format_items(small_classes)}."
            )
        self.order = indices[labels.argsort(stable=True)]
        self.starts = self.counts.cumsum(0) - self.counts
        self.ways = ways
        self.shots = shots
        self.queries = queries

    def sample(self, episodes: int, generator: torch.Generator | None = None) -> Episodes:
        """Samples a batch of episodes, on the CPU.

        Args:
            episodes: The number of episodes.
            generator: A CPU generator. Given equal seeds, samplers that differ only in `shots` draw the same
                classes and queries.
        """
        classes = sample_without_replacement(self.counts.new_full((episodes,), len(self.counts)), self.ways, generator)
        offsets = sample_without_replacement(self.counts[classes].flatten(), self.queries + self.shots, generator)
        indices = self.order[self.starts[classes].unsqueeze(2) + offsets.view(episodes, self.ways, -1)]
        return Episodes(classes, indices[..., self.queries :], indices[..., : self.queries])


def sample_without_replacement(sizes: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Samples `count` distinct integers below each of `sizes`, in random order. The cost is independent of the size."""
    draws = torch.stack(
        [(torch.rand(len(sizes), generator=generator, device="cpu") * (sizes - k)).long() for k in range(count)]
    )
    # Draw k is a rank among the integers that the earlier draws left, as in a Lehmer code.
    for k in reversed(range(count - 1)):
        draws[k + 1 :] += draws[k + 1 :] >= draws[k]
    return draws.T
