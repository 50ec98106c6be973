"""The k-nearest-neighbour graph of a point set, for any finite coordinates."""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from tg_epistemic.transforms.kernel import compute_squared_norms, find_nearest_neighbors, select_largest
from tg_epistemic.utils.devices import to_float64

_MIN_SYMMETRIC_CHANNELS = 96  # With fewer, selecting in both directions costs more than the saved products.
_MIN_TILE_SIZE = 512
_MAX_TILE_SIZE = 2560
_VALUES_PER_BLOCK = 2**22
_MIN_DISTANCE_IN_ULPS = 1000  # A smaller squared distance, relative to the squared norm, has too few correct digits.
_HNSW_LINK_COUNT = 24
_HNSW_MIN_SEARCH_DEPTH = 64


def search_neighbors(x: Tensor, k: int, approximate: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the squared distances and the indices of each row's `k` nearest other rows, both `[len(x), k]`.

    The search uses matrix products. Rows for which those overflow or cancel are searched again in float64, by
    differences. The distances are float64, and differentiable.

    Args:
        x: Finite points, `[points, channels]`.
        k: The number of neighbours, below `len(x)`.
        approximate: Whether to search an HNSW index of Faiss, whose cost is not quadratic.
    """
    points = x.detach()
    # A median, unlike a mean, is not moved by an outlier. A sample of the rows is enough to estimate it.
    points = points - points[:: math.ceil(len(x) / 64)].median(0).values
    if approximate:
        distances, indices = _search_hnsw(points, k)
    elif x.size(1) >= _MIN_SYMMETRIC_CHANNELS and min(len(x) / 2, _MAX_TILE_SIZE) > max(_MIN_TILE_SIZE, 4 * k):
        distances, indices = _search_symmetric(points, k)
    else:
        distances, indices = find_nearest_neighbors(points, k, center=False)
    limits = torch.finfo(x.dtype)
    min_distances = _MIN_DISTANCE_IN_ULPS * (limits.eps * compute_squared_norms(points) + limits.tiny)
    is_reliable = distances.isfinite().all(1) & (approximate | (distances[:, -1] > min_distances))
    distances = to_float64(distances)
    indices = indices.to(distances.device)
    rows = (~is_reliable).nonzero().flatten().to(indices.device)
    if len(rows):
        distances[rows], indices[rows] = _search_by_differences(to_float64(x.detach()), k, rows)
    if x.requires_grad and torch.is_grad_enabled():
        distances = (to_float64(x).unsqueeze(1) - to_float64(x)[indices]).square().sum(2)
    return distances, indices.to(x.device)


def _search_symmetric(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Computes each tile of the distance matrix once, and selects from both its rows and its columns."""
    tile_count = max(math.ceil(len(x) / _MAX_TILE_SIZE), min(4, len(x) // _MIN_TILE_SIZE))
    tiles = torch.arange(len(x), device=x.device).tensor_split(tile_count)
    # With two further channels, the product of `left` and `right` is the negative squared distance.
    norms = compute_squared_norms(x).unsqueeze(1)
    left = torch.cat([2 * x, -norms, -torch.ones_like(norms)], dim=1).tensor_split(tile_count)
    right = torch.cat([x, torch.ones_like(norms), norms], dim=1).tensor_split(tile_count)
    values = [x.new_empty(len(tile), 0) for tile in tiles]
    indices = [tile.new_empty(len(tile), 0) for tile in tiles]
    buffer = x.new_empty(len(tiles[0]) ** 2)

    def merge_candidates(target: int, source: int, scores: Tensor) -> None:
        new_values, columns = select_largest(scores, k)
        values[target], order = torch.cat([values[target], new_values], dim=1).topk(k)
        indices[target] = torch.cat([indices[target], tiles[source][columns]], dim=1).gather(1, order)

    for i, j in combinations_with_replacement(range(tile_count), 2):
        scores = buffer[: len(tiles[i]) * len(tiles[j])].view(len(tiles[i]), -1)
        torch.mm(left[i], right[j].T, out=scores)
        if i == j:
            scores.fill_diagonal_(-torch.inf)
        else:
            merge_candidates(j, i, scores.T)
        merge_candidates(i, j, scores)
    return torch.cat(values).neg_().relu_(), torch.cat(indices)


def _search_by_differences(x: Tensor, k: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    blocks = []
    for block in rows.split(max(1, _VALUES_PER_BLOCK // len(x))):
        distances = torch.cdist(x[block], x, compute_mode="donot_use_mm_for_euclid_dist").square_()
        blocks.append(distances.scatter_(1, block.unsqueeze(1), torch.inf).topk(k, largest=False))
    distances, indices = map(torch.cat, zip(*blocks, strict=True))
    return distances, indices


def _search_hnsw(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A neighbour that the index does not find has an infinite distance."""
    try:
        import faiss
    except ImportError as error:
        raise ImportError("`approximate=True` needs Faiss. Install it with `pip install faiss-cpu`.") from error

    points = x.float().cpu().contiguous().numpy()
    index = faiss.IndexHNSWFlat(x.size(1), _HNSW_LINK_COUNT)
    index.hnsw.efSearch = max(_HNSW_MIN_SEARCH_DEPTH, 2 * k)
    index.add(points)
    distances, indices = (torch.from_numpy(array).to(x.device) for array in index.search(points, k + 1))
    is_excluded = (indices < 0) | (indices == torch.arange(len(x), device=x.device).unsqueeze(1))
    nearest = distances.to(x.dtype).masked_fill(is_excluded, torch.inf).topk(k, largest=False)
    return nearest.values, indices.gather(1, nearest.indices)
