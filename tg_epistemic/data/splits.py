"""Stratified hold-out splits that keep duplicates on one side.

Every function takes `groups`: the samples' features, in which duplicates are then searched, or a 1-dimensional
integer tensor of group ids. To split the same samples several times, pass the result of `find_duplicate_groups`.
"""

import torch
from torch import Tensor

from tg_epistemic.data.duplicates import resolve_groups


def sample_class_ranks(labels: Tensor, generator: torch.Generator, groups: Tensor | None = None) -> Tensor:
    """Returns each sample's rank in a random order of its class, so `ranks < k` selects `k` shots.

    Args:
        labels: The class indices, `[samples]`.
        generator: A CPU generator.
        groups: Features or group ids. The samples of a group share one rank, in the class of the first of them.
    """
    return _sample_groups(labels, generator, groups)[0].to(labels.device)


def sample_holdout_mask(
    labels: Tensor, share: float, generator: torch.Generator, groups: Tensor | None = None
) -> Tensor:
    """Marks a random share of each class's groups, rounded up. Every class keeps a sample that is not marked.

    Args:
        labels: The class indices, `[samples]`.
        share: The fraction to hold out, from 0 to 1.
        generator: A CPU generator.
        groups: Features or group ids. A group is marked whole or not at all.
    """
    if not 0 <= share <= 1:
        raise ValueError(f"`share` must be between 0 and 1 (got {share}).")
    ranks, _, group_counts = _sample_groups(labels, generator, groups)
    return (ranks < (share * group_counts).ceil().minimum(group_counts - 1)).to(labels.device)


def sample_folds(labels: Tensor, fold_count: int, generator: torch.Generator, groups: Tensor | None = None) -> Tensor:
    """Returns each sample's cross-validation fold, or -1 if holding it out would leave a class without samples.

    Args:
        labels: The class indices, `[samples]`.
        fold_count: The number of folds, at least 2.
        generator: A CPU generator.
        groups: Features or group ids. The samples of a group share one fold.
    """
    if fold_count < 2:
        raise ValueError(f"`fold_count` must be >= 2 (got {fold_count}).")
    ranks, group_labels, group_counts = _sample_groups(labels, generator, groups)
    # Each class starts at another fold, so that small classes do not all fill the first folds.
    return torch.where(group_counts > 1, (ranks + group_labels) % fold_count, -1).to(labels.device)


def _sample_groups(labels: Tensor, generator: torch.Generator, groups: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns, for each sample, its group's random rank, its group's class, and the number of groups in that class.

    The number is 1 for a group that must not be held out, because it has the only samples of another class.
    """
    labels = labels.cpu()
    first_indices, group_indices = resolve_groups(groups, labels).unique(return_inverse=True)
    group_labels = labels[first_indices]
    counts = group_labels.bincount(minlength=len(labels.bincount()))
    order = torch.randperm(len(group_labels), generator=generator, device="cpu")
    order = order[group_labels[order].argsort(stable=True)]
    class_starts = counts.cumsum(0) - counts
    ranks = order.argsort() - class_starts[group_labels]
    group_counts = counts[group_labels].index_fill(0, group_indices[counts[labels] == 0], 1)
    return ranks[group_indices], group_labels[group_indices], group_counts[group_indices]
