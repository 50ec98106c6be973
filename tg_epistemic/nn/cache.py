"""When the part of a pass that does not depend on the queries may be reused. Copies of these caches are empty."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from torch_geometric.nn import Linear, SumAggregation

from tg_epistemic.nn.checks import can_inspect
from tg_epistemic.nn.conv.weighted_sum import WeightedSum

_MAX_COPIED_VALUES = 16_384
_SAMPLES_PER_SPARSE_CLASS = 4


class TrainingCache[State]:
    """Holds the class graph constant for some training steps. The prototypes are slow moving averages anyway.

    Attributes:
        state: What training passes use, or `None` if each builds its own.
        replay: Gives the state from before the last update, for a pass that activation checkpointing repeats.
        start_counts: The memory's counts at the last refresh.
    """

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TrainingCache, ()

    def clear(self) -> None:
        self.state: State | None = None
        self.replay: Callable[[], State] | None = None
        self.start_counts: Tensor | None = None
        self.step_count = 0
        self.row_count = 0

    def count_step(self, row_count: int, counts: Tensor) -> None:
        if self.start_counts is None:
            self.start_counts = counts.clone()
        self.step_count += 1
        self.row_count += row_count

    def is_expired(self, interval: int, sparse_class_count: int) -> bool:
        """A sparse graph's refresh costs about a pass over one row per class, so it also waits for enough rows."""
        has_enough_rows = self.row_count >= _SAMPLES_PER_SPARSE_CLASS * sparse_class_count
        return self.state is None or (self.step_count >= interval and has_enough_rows)

    def find_changed_classes(self, counts: Tensor, rank_count: int) -> Tensor:
        """The classes that have had rows since the last refresh. On a GPU, counting them would make the host wait."""
        assert self.start_counts is not None
        arrived = counts - self.start_counts[: len(counts)]
        changed_count = int(arrived.count_nonzero()) if can_inspect(counts) else self.row_count * rank_count
        return arrived.topk(min(changed_count, len(counts))).indices

    def restart(self, state: State | None) -> None:
        replay = self.replay
        self.clear()
        self.state = state
        self.replay = replay


class EvalCache[State]:
    """Keeps a value for as long as the modules that it was made from have the same values.

    A tensor's version counter misses fused optimisers and writes to `.data`, so the values themselves are read.
    """

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return EvalCache, ()

    def clear(self) -> None:
        self.state: State | None = None
        self._identity: object = None
        self._arrays: list[np.ndarray] = []
        self._fingerprints: list[bytes] = []

    def get_checked(self, modules: Iterable[nn.Module], settings: object, build: Callable[[], State]) -> State:
        """The value of `build()`, which is called again if `settings` or a CPU tensor of the `modules` has changed."""
        tensors = [
            tensor
            for module in modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
        identity = settings, [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
        state = self.state if identity == self._identity else None
        if state is None:
            # The arrays share the tensors' memory and keep it allocated, so no other tensor can get its address.
            self._arrays = [_view_as_array(tensor) for tensor in tensors]
        fingerprints = [_compute_fingerprint(array) for array in self._arrays]
        if state is None or fingerprints != self._fingerprints:
            state = build()
            self.state, self._identity, self._fingerprints = state, identity, fingerprints
        return state


def is_builtin(*parts: Any) -> bool:
    """Whether these are this library's own parts, unpatched and without hooks. Other code may do anything."""
    for part in parts:
        if not type(part).__module__.startswith("tg_epistemic.") and type(part) not in (
            Linear,
            SumAggregation,
            nn.Identity,
        ):
            return False
        if isinstance(part, nn.Module) and ("forward" in vars(part) or _has_hooks(part)):
            return False
    return True


def _has_hooks(module: nn.Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    if not isinstance(module, WeightedSum):
        return False
    has_propagate_hooks = module._propagate_forward_hooks or module._propagate_forward_pre_hooks
    return bool(has_propagate_hooks) or not module.is_plain_sum()


def _view_as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.view(torch.int16) if tensor.element_size() == 2 else tensor).numpy()


def _compute_fingerprint(array: np.ndarray) -> bytes:
    if array.size > _MAX_COPIED_VALUES and array.ndim == 2 and array.dtype.kind == "f":
        # It moves with any change to a row that is larger than rounding. BLAS's threads would compete with PyTorch's.
        array = np.einsum("ij,j->i", array, _get_direction(array.shape[1], array.dtype))
    return array.tobytes()


@cache
def _get_direction(channels: int, dtype: np.dtype) -> np.ndarray:
    return np.random.default_rng(0).normal(size=channels).astype(dtype)


def is_recomputing() -> bool:
    """Whether activation checkpointing is repeating a pass, inside backward."""
    return not torch.compiler.is_compiling() and _MODULE_TRACKER.is_bw


_MODULE_TRACKER = ModuleTracker()
