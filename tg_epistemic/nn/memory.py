"""The prototypes (Eq. 4-5), and the statistics of the samples behind them."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.checks import can_inspect, check_features, check_labels
from tg_epistemic.nn.conv.sparse_products import sum_neighbors
from tg_epistemic.nn.functional import divide_or_zero
from tg_epistemic.utils.devices import disable_mixed_precision
from tg_epistemic.utils.seeding import create_generator

_MAX_ONE_HOT_CLASSES = 64  # Above it, a sparse sum is faster than a product with one-hot labels.
_MAX_ROW_HASHES = 2**16
_MIN_VARIANCE_RATE = 0.1
_EXACT_SAMPLE_COUNT = 1e6


class PrototypeMemory(StatefulModule):
    r"""A moving average of each class's features (Eq. 4-5).

    $$S_k \leftarrow \beta S_k + (1 - \beta) \hat{S}_k$$

    A class's first batch sets its prototype, and classes absent from a batch stay as they are. Rows with NaN or
    inf are left out. An update makes new buffers, so it never writes to a tensor that the backward pass needs.

    Args:
        num_classes: The number of prototypes.
        channels: Their width.
        beta: The weight of the past.
        exact_start: Keep the exact mean of a class's samples until that would move more slowly than `beta`.

    Attributes:
        prototypes: `[num_classes, channels]`, in at least float32.
        counts: How many rows each class has had, repeated ones included.
        filled: 1 for each class that has had a row, and 0 for the others. A moving average of a model's weights
            starts from an empty memory, and shrinks `filled` and the other buffers by the same factor.
    """

    resizable = ("prototypes", "counts", "filled")
    prototypes: Tensor
    counts: Tensor
    filled: Tensor

    def __init__(self, num_classes: int, channels: int, beta: float = 0.9, exact_start: bool = True) -> None:
        super().__init__()
        if not 0 <= beta <= 1:
            raise ValueError(f"`beta` must be between 0 and 1 (got {beta}).")
        self.beta = beta
        self.exact_start = exact_start
        self.register_buffer("prototypes", torch.zeros(num_classes, channels))
        self.register_buffer("counts", torch.zeros(num_classes))
        self.register_buffer("filled", torch.zeros(num_classes))

    def reset_parameters(self) -> None:
        """Empties the memory."""
        for name in self.resizable:
            setattr(self, name, torch.zeros_like(getattr(self, name)))

    @torch.no_grad()
    def update(self, x: Tensor, y: Tensor, across_ranks: bool = True) -> None:
        """Moves each prototype towards the mean of its class in a batch.

        Args:
            x: Features, `[rows, channels]`.
            y: Class indices `[rows]`, with -100 for no label, or class weights `[rows, num_classes]`.
            across_ranks: In a process group, whether all ranks make this call and store the joined batch.
        """
        check_features(x, self.prototypes.size(1))
        check_labels(y, x.size(0), self.counts.size(0))
        with disable_mixed_precision(x):
            sums, arrived = _sum_by_class(x.to(self.prototypes), y.to(self.counts.device), self.counts.size(0))
        sum_over_ranks(across_ranks, sums, arrived)
        counts = self.counts + arrived
        tiny = torch.finfo(counts.dtype).tiny

        rate = (1 - self.beta) * arrived.clamp(max=1)  # A fraction of a soft label moves the prototype less.
        mean_rate = arrived / counts.clamp(min=tiny)
        rate = rate.maximum(mean_rate) if self.exact_start else torch.where(self.counts > 0, rate, mean_rate)
        old_weight = (1 - rate) / self.filled.masked_fill(self.filled == 0, 1)
        sums.mul_((rate / arrived.clamp(min=tiny)).unsqueeze(1))
        self.prototypes = torch.addcmul(sums, self.prototypes, old_weight.unsqueeze(1))
        self.counts = counts
        self.filled = counts.sign()

    def resize(self, class_count: int, new_prototypes: Tensor, count: float = 0) -> None:
        """Keeps the first `class_count` classes, and appends prototypes that weigh as much as `count` samples."""
        new_counts = self.counts.new_full((len(new_prototypes),), count)
        self.prototypes = torch.cat([self.prototypes[:class_count], new_prototypes.to(self.prototypes)])
        self.counts = torch.cat([self.counts[:class_count], new_counts])
        self.filled = torch.cat([self.filled[:class_count], new_counts.sign()])

    def extra_repr(self) -> str:
        return f"{self.prototypes.size(0)}, {self.prototypes.size(1)}, beta={self.beta}"


class SampleStatistics(StatefulModule):
    """How many distinct samples each class has had, and how they vary about their prototypes.

    Attributes:
        counts: The number of distinct samples of each class.
        variances: Each channel's variance within the classes, or zeros until a class has had two distinct samples.
    """

    resizable = ("counts", "variances")
    counts: Tensor
    variances: Tensor

    def __init__(self, class_count: int, channels: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.register_buffer("counts", torch.zeros(class_count))
        self.register_buffer("variances", torch.zeros(channels))
        self.row_hashes = torch.zeros(0, dtype=torch.long)

    def reset_parameters(self) -> None:
        self.counts = torch.zeros_like(self.counts)
        self.variances = torch.zeros_like(self.variances)
        self.row_hashes = self.row_hashes[:0]

    @torch.no_grad()
    def update(self, x: Tensor, y: Tensor, prototypes: Tensor, is_training_step: bool, across_ranks: bool) -> None:
        """Takes in a batch that `prototypes` already include.

        Fixed features identify their samples, so a row is new unless an equal one came before. A training loop returns
        to each sample with other features, so there only the distinct rows of one batch are known to be distinct.
        """
        is_finite = torch.linalg.vector_norm(x, dim=1) < torch.inf
        if y.is_floating_point():
            weights, labels = y.to(x).max(1)
        else:
            weights, labels = (y >= 0).to(x), y.long().clamp(min=0)
        weights = weights * is_finite

        hashes = _hash_rows(x, torch.where(weights > 0, labels, -1))
        is_new = _mark_first_occurrences(hashes)
        if not is_training_step:
            earlier = self.row_hashes.to(hashes.device)
            is_new &= ~torch.isin(hashes, earlier)
            self.row_hashes = torch.cat([earlier, hashes[is_new]])[-_MAX_ROW_HASHES:]
        new_counts = torch.zeros_like(self.counts).index_add_(0, labels, weights * is_new)
        sum_over_ranks(across_ranks, new_counts)
        self.counts = self.counts.maximum(new_counts) if is_training_step else self.counts + new_counts

        weights = weights * (labels < self.class_count)  # Added classes must not change the other classes' logits.
        squares = weights @ prototypes.index_select(0, labels).sub_(x).square_().nan_to_num_(0, 0, 0)
        # A prototype holds a part of each of its samples, which shortens their distances to it.
        degrees_of_freedom = weights @ (1 - 1 / self.counts.clamp(min=1))[labels]
        row_count = weights.sum()
        sum_over_ranks(across_ranks, squares, degrees_of_freedom, row_count)
        rate = divide_or_zero(row_count, self.counts[: self.class_count].sum()).clamp(_MIN_VARIANCE_RATE, 1)
        variances = self.variances.lerp(squares / degrees_of_freedom, rate.where(self.variances.any(), 1))
        self.variances = torch.where(degrees_of_freedom > 0.1, variances, self.variances)

    def mark_exact(self, classes: Tensor) -> None:
        """The prototypes of these classes have no sampling error."""
        self.counts = self.counts.index_fill(0, classes, _EXACT_SAMPLE_COUNT)

    def forget_classes(self, classes: Tensor) -> None:
        self.counts = self.counts.index_fill(0, classes, 0)
        self.row_hashes = self.row_hashes[~torch.isin(self.row_hashes >> 32, classes.to(self.row_hashes.device))]


class MemoryState(NamedTuple):
    """All that the layer has stored of its samples, at one moment. Updates never write to these tensors."""

    prototypes: Tensor
    counts: Tensor  # Of distinct samples.
    variances: Tensor
    neighbors: Tensor  # Of each prototype in a sparse graph, `[classes, k]`. An unused entry is the class itself.
    neighbor_distances: Tensor

    @property
    def is_present(self) -> Tensor:
        """Which of the graph's classes have had samples."""
        return self.counts[: self.neighbors.size(0)] > 0

    def undo_averaging(self, filled: Tensor) -> "MemoryState":
        """Divides by `PrototypeMemory.filled`, which is below 1 only in a moving average of the weights."""
        if can_inspect(filled) and not filled.frac().any():
            return self
        factor = torch.where(filled > 0, filled, 1)
        return self._replace(
            prototypes=self.prototypes / factor.unsqueeze(1),
            counts=self.counts / factor,
            variances=divide_or_zero(self.variances, filled.max()),
            neighbor_distances=self.neighbor_distances / factor[: self.neighbors.size(0)].unsqueeze(1),
        )


def read_memory(memory: Any, statistics: SampleStatistics, neighbors: Tensor, distances: Tensor) -> MemoryState:
    """The state of any `memory` that has `prototypes` and `counts`."""
    state = MemoryState(memory.prototypes, statistics.counts, statistics.variances, neighbors, distances)
    if isinstance(memory, PrototypeMemory):
        state = state.undo_averaging(memory.filled)
    # The statistics do not see every training batch, so they may lack a class that the memory has.
    return state._replace(counts=state.counts.clamp(min=1) * memory.counts.sign())


def get_rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def sum_over_ranks(across_ranks: bool, *tensors: Tensor) -> None:
    if across_ranks and get_rank_count() > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def _sum_by_class(x: Tensor, y: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """The sum of each class's finite rows, and their number."""
    is_finite = torch.linalg.vector_norm(x, dim=1, keepdim=True) < torch.inf
    if not y.is_floating_point() and class_count > _MAX_ONE_HOT_CLASSES:
        targets = torch.where(is_finite.squeeze(1) & (y >= 0), y.long(), class_count)  # The last one is discarded.
        ones = x.new_ones(len(x))
        sums = sum_neighbors(ones, x, torch.arange(len(x), device=x.device), targets, class_count + 1)
        return sums[:-1], x.new_zeros(class_count + 1).index_add_(0, targets, ones)[:-1]
    if not y.is_floating_point():
        y = y.unsqueeze(1) == torch.arange(class_count, device=y.device)
    weights = (y * is_finite).to(x.dtype)
    return weights.T @ x.nan_to_num(0, 0, 0), weights.sum(0)


def _hash_rows(x: Tensor, labels: Tensor) -> Tensor:
    """The label in the upper 32 bits, and a random projection of the row in the lower ones."""
    direction = torch.rand(x.size(1), generator=create_generator(0), device="cpu").to(x, non_blocking=True)
    # Unlike a matrix product, this sum rounds a row alike in any batch.
    projections = torch.cat([(block * direction).sum(1) for block in x.split(1024)])
    return (labels << 32) | (projections.float().view(torch.int32).long() & 0xFFFFFFFF)


def _mark_first_occurrences(values: Tensor) -> Tensor:
    ordered, order = values.sort(stable=True)
    is_first = ordered.diff(prepend=ordered[:1] - 1) != 0
    return torch.empty_like(is_first).scatter_(0, order, is_first)
