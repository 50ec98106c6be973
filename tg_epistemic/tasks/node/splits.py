"""Splits a graph's labelled nodes into training, validation and test nodes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from tg_epistemic.data.duplicates import find_duplicate_groups
from tg_epistemic.data.graph_files import MASK_NAMES
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.utils.seeding import create_generator, sample_permutation

MAX_VALIDATION_NODES = 500
_VALIDATION_FRACTION = 0.2
_INDUCTIVE_TEST_FRACTION = 0.2
_MAX_COPIES = 10  # More nodes with equal features indicate categorical features, such as degrees, and not duplicates.


class NodeSplit(NamedTuple):
    """Disjoint masks, `[num_nodes]`, and the classes that have labels, `[num_classes]`."""

    train_mask: Tensor
    val_mask: Tensor
    test_mask: Tensor
    is_seen_class: Tensor


def find_duplicate_nodes(data: Data) -> Tensor:
    """Returns, for each node, the index of the first labelled node that its features duplicate; or its own index."""
    labelled_index = (data.y >= 0).nonzero().squeeze(1)
    labelled_groups = find_duplicate_groups(data.x[labelled_index], data.y[labelled_index])
    is_duplicate = labelled_groups.bincount()[labelled_groups] <= _MAX_COPIES
    groups = torch.arange(len(data.y))
    groups[labelled_index[is_duplicate]] = labelled_index[labelled_groups[is_duplicate]]
    return groups


def sample_seen_classes(y: Tensor, num_classes: int, seen_count: int, seed: int) -> Tensor:
    """Marks `seen_count` random classes of those that occur in `y`."""
    present = y[y >= 0].unique()
    return torch.isin(torch.arange(num_classes), present[sample_permutation(len(present), seed, 1)[:seen_count]])


def sample_node_split(
    y: Tensor, groups: Tensor, shots: int, is_seen_class: Tensor, inductive: bool, seed: int
) -> NodeSplit:
    """Samples a split. At one seed, all `shots` share the validation nodes, and smaller training sets are nested.

    The validation nodes are a fifth of the labelled nodes, at most 500. A class gives at most half of its nodes for
    training. The test nodes are the rest or, if `inductive`, a fifth that is drawn first. Duplicates of training and
    validation nodes are not test nodes. Classes that are not seen have neither training nor validation labels.
    """
    candidates = ((y >= 0) & (groups == torch.arange(len(y)))).nonzero().squeeze(1)
    class_sizes = y[candidates].bincount()
    shuffled = candidates[sample_permutation(len(candidates), seed, 2)]
    test_count = round(_INDUCTIVE_TEST_FRACTION * len(candidates)) if inductive else 0
    val_count = min(MAX_VALIDATION_NODES, round(_VALIDATION_FRACTION * len(candidates)))
    test_index, val_index, pool = shuffled.tensor_split([test_count, test_count + val_count])
    ranks = sample_class_ranks(y[pool], create_generator(seed))
    train_index = pool[ranks < (class_sizes // 2).clamp(max=shots)[y[pool]]]

    def to_mask(index: Tensor) -> Tensor:
        return torch.zeros_like(y, dtype=torch.bool).index_fill(0, index, True)

    is_seen = is_seen_class[y]
    train_mask = to_mask(train_index) & is_seen
    val_mask = to_mask(val_index)
    test_mask = to_mask(test_index) if inductive else (y >= 0) & ~train_mask & ~val_mask
    return NodeSplit(train_mask, val_mask & is_seen, test_mask[groups], is_seen_class)


def select_own_split(data: Data, is_seen_class: Tensor, seed: int) -> NodeSplit:
    """Returns the split in the graph's masks. Of masks with a column per split, seed `i` takes column `i`."""
    if "test_mask" not in data:
        raise ValueError("`masks=True` requires a graph with `train_mask` and `test_mask`, or a `split` column.")
    masks = []
    for name in MASK_NAMES:
        columns = data.get(name, torch.zeros_like(data.test_mask)).reshape(len(data.y), -1)
        masks.append(columns[:, seed % columns.size(1)] & (data.y >= 0))
    train_mask, val_mask, test_mask = masks
    if overlap := int((test_mask & (train_mask | val_mask)).sum()):
        raise ValueError(f"`test_mask` must be disjoint from `train_mask` and `val_mask` (got {overlap} shared nodes).")
    is_seen = is_seen_class[data.y]
    return NodeSplit(train_mask & is_seen, val_mask & is_seen, test_mask, is_seen_class)
