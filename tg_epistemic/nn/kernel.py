"""A kernel with the prototypes as its second argument (Eq. 7-8), and the neighbour lists of a sparse graph."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.checks import check_condition
from tg_epistemic.nn.conv.sparse_products import multiply_endpoints
from tg_epistemic.nn.edges import Edges, to_edge_index
from tg_epistemic.nn.functional import average_rows
from tg_epistemic.nn.memory import MemoryState
from tg_epistemic.transforms.kernel import GaussianKernel, apply_gaussian, compute_squared_norms, find_nearest_neighbors

Kernel = Callable[[Tensor, Tensor], Tensor]
_ROWS_PER_BLOCK = 256


class BoundKernel(NamedTuple):
    """`kernel(x, prototypes)` for any callable. Classes without samples have no edges, and it never sees them."""

    kernel: Kernel
    prototypes: Tensor
    is_present: Tensor

    def __call__(self, x: Tensor, sources: Tensor | None = None) -> Tensor:
        """The weights from all prototypes to each row of `x`, or only from its `sources`."""
        weights = x.new_zeros(len(x), len(self.is_present))
        columns = self.is_present.nonzero().squeeze(1)
        if len(x) and len(columns):
            result = self.kernel(x, self.prototypes[columns])
            if result.shape != (len(x), len(columns)):
                raise ValueError(f"`kernel` must give weights {[len(x), len(columns)]} (got {list(result.shape)}).")
            check_condition(~(result < 0), "`kernel` gave a negative weight. Clamp its result at 0.")
            weights = weights.index_copy(1, columns, result.to(weights).nan_to_num())
        return weights if sources is None else weights.gather(1, sources)


class BoundGaussian(NamedTuple):
    """`BoundKernel` for a `GaussianKernel`, with all that depends on the prototypes computed once."""

    center: Tensor  # Of the prototypes. A common offset would use up the precision of the distances.
    centered: Tensor
    squared_norms: Tensor  # Of `centered`, and inf for a class without samples.
    width: Tensor | float

    def __call__(self, x: Tensor, sources: Tensor | None = None) -> Tensor:
        x = x - self.center
        if sources is None:
            distances = torch.addmm(self.squared_norms, x, self.centered.T, alpha=-2)
        else:
            products = multiply_endpoints(x, self.centered, *to_edge_index(sources)).view_as(sources)
            distances = self.squared_norms[sources] - 2 * products
        norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return apply_gaussian(torch.addcmul(distances, norms, norms).relu(), self.width)


def build_local_edges(kernel: Kernel, memory: MemoryState) -> tuple[BoundKernel | BoundGaussian, Edges]:
    """The kernel on the prototypes, and its edges among them (Eq. 7)."""
    class_count, neighbor_count = memory.neighbors.shape
    prototypes = memory.prototypes[:class_count]
    is_present = memory.is_present
    loops = is_present.to(prototypes)
    sources = None
    if neighbor_count:
        classes = torch.arange(class_count, device=loops.device).unsqueeze(1)
        is_unused = (memory.neighbors == classes) | ~is_present.unsqueeze(1)
        distances = torch.cat([loops.unsqueeze(1), memory.neighbor_distances.masked_fill(is_unused, torch.inf)], 1)
        sources = torch.cat([classes, memory.neighbors], 1)

    if type(kernel) is not GaussianKernel:
        bound = BoundKernel(kernel, prototypes, is_present)
        if neighbor_count:
            return bound, Edges(distances.neg().exp(), sources).with_loops(loops)
        return bound, Edges(bound(prototypes) * loops.unsqueeze(1))

    center = average_rows(prototypes, loops)
    centered = prototypes - center
    norms = compute_squared_norms(centered).masked_fill(~is_present, torch.inf)
    if not neighbor_count:
        distances = (norms.unsqueeze(1) + norms - 2 * centered @ centered.T).relu()
    nearest = Edges(distances, sources).with_loops(torch.full_like(loops, torch.inf)).weight.amin(1)
    width = kernel.width(nearest, norms.nan_to_num(posinf=0) + compute_squared_norms(center), prototypes.size(1))
    edges = Edges(apply_gaussian(distances, width), sources).with_loops(loops)
    return BoundGaussian(center, centered, norms, width), edges


def find_strongest_neighbors(kernel: BoundKernel, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The weights and the sources of the `k` strongest edges into the classes `rows`, without self-loops."""
    blocks = [
        kernel(kernel.prototypes[block]).scatter(1, block.unsqueeze(1), 0).topk(k)
        for block in rows.split(_ROWS_PER_BLOCK)
    ]
    return torch.cat([block.values for block in blocks]), torch.cat([block.indices for block in blocks])


class NeighborLists(StatefulModule):
    """Each prototype's `k` nearest others, for a sparse local graph.

    Attributes:
        sources: `[classes, k]`. An unused entry is the class itself.
        distances: The squared distances, or `-log(weight)` for a kernel that is not a `GaussianKernel`.
    """

    resizable = ("sources", "distances")
    sources: Tensor
    distances: Tensor

    def __init__(self, class_count: int, k: int) -> None:
        super().__init__()
        self.register_buffer("sources", torch.arange(class_count).unsqueeze(1).repeat(1, k))
        self.register_buffer("distances", torch.zeros(class_count, k))

    def reset_parameters(self) -> None:
        self.sources = torch.arange(len(self.sources)).to(self.sources).unsqueeze(1).repeat(1, self.sources.size(1))
        self.distances = torch.zeros_like(self.distances)

    @torch.no_grad()
    def update(self, kernel: Kernel, prototypes: Tensor, counts: Tensor, rows: Tensor) -> None:
        """Searches again for the neighbours of the classes in `rows`."""
        class_count, k = self.sources.shape
        if not k or not len(rows):
            return
        prototypes = prototypes[:class_count]
        is_present = counts[:class_count] > 0
        if type(kernel) is GaussianKernel:
            distances, sources = find_nearest_neighbors(prototypes, k, rows, is_present)
        else:
            weights, sources = find_strongest_neighbors(BoundKernel(kernel, prototypes, is_present), rows, k)
            distances = -weights.log()
        is_found = distances.isfinite()
        self.sources = self.sources.index_copy(0, rows, torch.where(is_found, sources, rows.unsqueeze(1)))
        self.distances = self.distances.index_copy(0, rows, torch.where(is_found, distances, 0))
