"""Kernels, which turn features into edge weights (Eq. 7-8)."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_VALUES_PER_BLOCK = 2**22
_MIN_ROWS_PER_BLOCK = 256  # With fewer, the matrix product is memory-bound.


@dataclass(frozen=True)
class GaussianKernel:
    r"""The paper's kernel. `kernel(a, b)` returns the weights `[len(a), len(b)]`.

    $$w_{ij} = \exp(-\lVert a_i - b_j \rVert^2 / 2 \sigma^2)$$

    Attributes:
        sigma: The bandwidth. By default $2 \sigma^2$ is the median squared distance from a row of `b` to the
            nearest other one, so that the scale of the features does not matter.
        channel_mean: Average the squared distance over the channels before dividing by a fixed `sigma`.
    """

    sigma: float | None = None
    channel_mean: bool = False

    def __post_init__(self) -> None:
        if self.sigma is not None:
            sigma_to_width(self.sigma)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        nearest = find_nearest_neighbors(b.detach(), 1)[0][:, 0]
        return apply_gaussian(
            compute_squared_distances(a, b), self.width(nearest, compute_squared_norms(b.detach()), b.size(1))
        )

    def width(self, nearest: Tensor, norms: Tensor, channels: int) -> Tensor | float:
        """Returns `2 sigma^2` for points with these squared distances to their nearest neighbours and squared norms."""
        if self.sigma is None:
            return compute_median_width(nearest, norms)
        return sigma_to_width(self.sigma, channels if self.channel_mean else 1)


@dataclass(frozen=True)
class CosineKernel:
    """Connects each row of `a` to its `k` nearest rows of `b` by cosine, after subtracting the mean of `b`.

    An edge's weight is that cosine, or 0 if it is negative.

    Attributes:
        k: The number of edges for each row of `a`.
    """

    k: int = 8

    def __post_init__(self) -> None:
        if self.k < 1:
            raise ValueError(f"`k` must be at least 1 (got {self.k}).")

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        cosines = (F.normalize(a - b.mean(0)) @ F.normalize(b - b.mean(0)).T).clamp(0, 1)
        nearest = cosines.topk(min(self.k, len(b)))
        return torch.zeros_like(cosines).scatter(1, nearest.indices, nearest.values)


def compute_squared_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).square()


def products_to_distances(products: Tensor, row_norms: Tensor, column_norms: Tensor) -> Tensor:
    """Returns squared distances from dot products and squared norms."""
    return (row_norms.unsqueeze(-1) + column_norms).sub_(products, alpha=2).relu_()


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Returns `[len(a), len(b)]`. Both sets are centred first, since a common offset would cause cancellation."""
    center = b.detach().mean(0)
    a = a - center
    b = b - center
    return products_to_distances(a @ b.T, compute_squared_norms(a), compute_squared_norms(b))


def apply_gaussian(distances: Tensor, width: Tensor | float) -> Tensor:
    """Returns Eq. 7 for squared `distances`, with `width = 2 sigma^2`."""
    return (distances / -width).exp_()


def sigma_to_width(sigma: float, channels: int = 1) -> float:
    """Returns `2 sigma^2`. With `channels`, the squared distance counts as a mean over that many."""
    if not 0 < sigma < float("inf"):
        raise ValueError(f"`sigma` must be a positive number (got {sigma}).")
    return 2 * sigma**2 * channels


def compute_median_width(nearest: Tensor, norms: Tensor) -> Tensor:
    """Returns the median of the squared distances `nearest`, from each point to its nearest neighbour.

    Points with no neighbour (an infinite distance) or with a duplicate are skipped. If none is left, the result is
    the largest of the squared `norms`.
    """
    is_finite = nearest.isfinite()
    # torch 2.11's older ONNX exporter cannot write sort().
    ordered = torch.where(is_finite, nearest, torch.inf).topk(len(nearest), largest=False).values
    last_index = (is_finite.sum() - 1).clamp(min=0)
    # Duplicates are recognised relative to the 90th percentile, since the maximum may be an outlier's.
    duplicate_count = (ordered <= 1e-5 * ordered.gather(0, (9 * last_index // 10).view(1))).sum()
    median = ordered.gather(0, ((duplicate_count + last_index) // 2).minimum(last_index).view(1)).squeeze(0)
    width = torch.where(duplicate_count <= last_index, median, norms.max())
    return torch.where(width > 0, width, 1.0)


def find_nearest_neighbors(
    x: Tensor, k: int, rows: Tensor | None = None, present: Tensor | None = None, center: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns the squared distances and indices of the `k` nearest other points, with no `n x n` tensor.

    Args:
        x: The points, `[n, channels]`.
        k: At most `n`. Where there are fewer neighbours, the distances are infinite.
        rows: The points to search for; by default all.
        present: Marks the points that may be found; by default all.
        center: Whether to subtract the mean first, which reduces cancellation.
    """
    rows = torch.arange(len(x), device=x.device) if rows is None else rows
    centered = x.detach() - x.detach().mean(0) if center else x.detach()
    norms = compute_squared_norms(centered)
    bias = -(norms if present is None else norms.masked_fill(~present, torch.inf))
    # Results that were allocated between the large blocks would keep the allocator from reusing them.
    distances = centered.new_empty(len(rows), k)
    indices = rows.new_empty(len(rows), k)
    step = max(_MIN_ROWS_PER_BLOCK, _VALUES_PER_BLOCK // len(x))
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        scores = torch.addmm(bias, centered[block], centered.T, alpha=2)  # A row's own norm changes no order.
        values, indices[start : start + step] = select_largest(scores.scatter_(1, block.unsqueeze(1), -torch.inf), k)
        distances[start : start + step] = (norms[block].unsqueeze(1) - values).relu_()
    if x.requires_grad and torch.is_grad_enabled():
        distances = torch.where(distances.isfinite(), (x[rows].unsqueeze(1) - x[indices]).square().sum(2), torch.inf)
    return distances, indices


def select_largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns `values.topk(k)`, faster: the k largest values lie in the k groups with the largest maxima."""
    rows, n = values.shape
    size = 0 if torch.compiler.is_compiling() else math.isqrt(n // k)
    if size < 4 or values.numel() < 2**14:
        return tuple(values.topk(k))  # type: ignore[return-value]
    groups = n // size  # Group g has the columns g, g + groups, and so on. The last few columns are in none.
    if values.stride(1) == 1:
        maxima = values[:, : size * groups].unflatten(1, (size, groups)).amax(1)
    else:  # The reduction is vectorised only if its output has the memory layout of its input.
        maxima = values.T[: size * groups].unflatten(0, (size, groups)).amax(0).T.contiguous()
    best = maxima.topk(k, sorted=False).indices
    members = best.unsqueeze(1) + groups * torch.arange(size, device=values.device).unsqueeze(1)
    remainder = torch.arange(size * groups, n, device=values.device).expand(rows, -1)
    candidates = torch.cat([members.flatten(1), remainder], 1)
    largest = values.gather(1, candidates).topk(k)
    return largest.values, candidates.gather(1, largest.indices)
