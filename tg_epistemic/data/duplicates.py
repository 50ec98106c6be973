"""Finding exact and near duplicates among samples, from their features."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.transforms.kernel import find_nearest_neighbors
from tg_epistemic.utils.devices import disable_mixed_precision
from tg_epistemic.utils.seeding import create_generator

_MAX_NEIGHBOR_COUNT = 32
_DIMENSION_SAMPLE_SIZE = 256
_FALSE_POSITIVE_RATE = 0.05  # The upper bound on the expected number of chance matches for a sample.
_MAX_DISTANCE_RATIO = 0.45
_PROJECTED_CHANNELS = 256


def find_duplicate_groups(x: Tensor, y: Tensor | None = None) -> Tensor:
    r"""Returns a group id for each sample, which it shares with its exact and near duplicates.

    Equal rows are duplicates whatever their labels are. Two samples of one class are near duplicates, such as an
    image and a resized copy, if they are closer than independent samples would be by chance. With the distance $d_k$
    to the $k$-th neighbour in the class ($k$ is half the class, at most 32), and the effective dimension $D$ of the
    variation within classes, that is a distance below

    $$d_k \min\left(0.45, (0.05 / k)^{1/D}\right).$$

    The result does not depend on the features' scale. The cost is quadratic in the size of a class.

    Args:
        x: The samples, `[samples, ...]`, of any dtype.
        y: Their labels, `[samples]`. By default all samples are of one class.

    Returns:
        For each sample, the index of the first sample of its group, `[samples]`, on the CPU.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if y is not None and y.shape != x.shape[:1]:
        raise ValueError(f"`y` must have one label for each of the {len(x)} rows of `x` (got {list(y.shape)}).")
    indices = torch.arange(len(x), device="cpu")
    if not len(x):
        return indices
    x = x.detach().to_dense().reshape(len(x), -1).to(torch.promote_types(x.dtype, torch.float32))
    y = torch.zeros_like(indices) if y is None else y.cpu()
    first_copies = _find_first_copies(x)
    # Only one copy in each class is searched, so that exact copies do not fill the neighbour lists.
    distinct = indices[_get_first_indices(first_copies + len(x) * y) == indices]
    with disable_mixed_precision(x):
        pairs = torch.cat([torch.stack([indices, first_copies]), _find_near_pairs(x, y, distinct)], dim=1)
    graph = coo_array((np.ones(pairs.size(1)), pairs.numpy()), shape=(len(x), len(x)))
    return _get_first_indices(torch.from_numpy(connected_components(graph, directed=False)[1]))


def resolve_groups(groups: Tensor | None, labels: Tensor) -> Tensor:
    """Returns the index of the first sample of each sample's group, given features, group ids or `None`."""
    if groups is None:
        return torch.arange(len(labels), device="cpu")
    if len(groups) != len(labels):
        raise ValueError(f"`groups` must have one row for each of the {len(labels)} labels (got {len(groups)}).")
    if groups.dim() > 1 or groups.is_floating_point():
        return find_duplicate_groups(groups, labels)
    return _get_first_indices(groups.cpu())


def count_duplicates(groups: Tensor) -> int:
    """Returns the number of samples that repeat an earlier one, given the result of `find_duplicate_groups`."""
    return len(groups) - len(groups.unique())


def _get_first_indices(ids: Tensor) -> Tensor:
    _, first_indices, inverse = np.unique(ids.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first_indices[inverse])


def _find_first_copies(x: Tensor) -> Tensor:
    hashes = [hash((row + 0).tobytes()) for row in x.cpu().numpy()]  # Adding 0 turns -0.0 into 0.0.
    return _get_first_indices(torch.tensor(hashes, device="cpu"))


def _find_near_pairs(x: Tensor, y: Tensor, indices: Tensor) -> Tensor:
    """Returns the near duplicates among the rows `indices`, as `[2, pairs]`."""
    class_sizes = y[indices].unique(return_counts=True)[1].tolist()
    classes = [members for members in indices[y[indices].argsort(stable=True)].split(class_sizes) if len(members) > 2]
    pairs = [indices.new_empty(2, 0)]
    dimension = _estimate_dimension(x, classes) if classes else math.inf
    for members in classes:
        k = min(_MAX_NEIGHBOR_COUNT, (len(members) + 1) // 2)
        squared_distances, neighbors = find_nearest_neighbors(_reduce_channels(x[members]), k)
        distances = squared_distances.sqrt().cpu()
        neighbors = neighbors.cpu()
        radii = min(_MAX_DISTANCE_RATIO, (_FALSE_POSITIVE_RATE / k) ** (1 / dimension)) * distances[:, -1]
        rows, columns = (distances < radii.unsqueeze(1).minimum(radii[neighbors])).nonzero(as_tuple=True)
        pairs.append(torch.stack([members[rows], members[neighbors[rows, columns]]]))
    return torch.cat(pairs, dim=1)


def _reduce_channels(x: Tensor) -> Tensor:
    """Applies a random projection where that saves time. It changes each distance by about 4%."""
    if min(len(x) // 4, x.size(1)) <= _PROJECTED_CHANNELS:
        return x
    projection = torch.randn(x.size(1), _PROJECTED_CHANNELS, generator=create_generator(0), device="cpu")
    return (x - x.mean(0)) @ projection.to(x)


def _estimate_dimension(x: Tensor, classes: list[Tensor]) -> float:
    """Returns the effective dimension D of the samples' offsets from their class means.

    Two random directions in D dimensions have a mean squared cosine of 1 / D.
    """
    stride = math.ceil(sum(map(len, classes)) / _DIMENSION_SAMPLE_SIZE)
    residuals = torch.cat([x[members[::stride]] - x[members].mean(0) for members in classes[:_DIMENSION_SAMPLE_SIZE]])
    directions = F.normalize(residuals[:_DIMENSION_SAMPLE_SIZE], eps=torch.finfo(x.dtype).tiny)
    squared_cosines = (directions @ directions.T).square().fill_diagonal_(0)
    mean = float(squared_cosines.sum()) / max(1, len(directions) * (len(directions) - 1))
    return 1 / mean if mean > 0 else math.inf
