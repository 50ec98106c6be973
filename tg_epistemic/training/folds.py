"""The cross-validation folds on which `fit_head` chooses its settings."""

from typing import NamedTuple

from torch import Tensor

from tg_epistemic.data.duplicates import find_duplicate_groups
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.utils.seeding import create_generator, sample_permutation

FOLD_COUNT = 4
_SUFFICIENT_HELD_OUT = 400
_MAX_SAMPLES = 8192  # Unless there are very many classes.
_MIN_SAMPLES_PER_CLASS = 16
_MAX_LOGITS = 2**21


class Fold(NamedTuple):
    train: Tensor
    held_out: Tensor


def select_folds(x: Tensor, y: Tensor, seed: int) -> list[Fold]:
    """The row indices of as many folds as hold out enough samples. Duplicates stay together, and each class in `y`,
    which counts from 0 without gaps, keeps a training sample."""
    labels = y.cpu()
    ranks = sample_class_ranks(labels, create_generator(seed), find_duplicate_groups(x, y))
    counts = labels.bincount()
    is_used = ranks < (counts * min(1, _MAX_SAMPLES / len(y))).ceil().clamp(min=_MIN_SAMPLES_PER_CLASS)[labels]
    order = sample_permutation(len(y), seed)
    folds: list[Fold] = []
    for index in range(FOLD_COUNT):
        is_held_out = is_used & (ranks % FOLD_COUNT == index)
        is_held_out &= labels[is_used & ~is_held_out].bincount(minlength=len(counts))[labels] > 0
        if is_held_out.any() and sum(len(fold.held_out) for fold in folds) < _SUFFICIENT_HELD_OUT:
            held_out = order[is_held_out[order]][: max(_SUFFICIENT_HELD_OUT, _MAX_LOGITS // len(counts))]
            folds.append(Fold((is_used & ~is_held_out).nonzero().squeeze(1).to(y.device), held_out.to(y.device)))
    return folds
