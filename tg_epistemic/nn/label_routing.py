"""Which rows of the head's input belong to which labels, so that no wrong pair reaches the memory.

The labels are sent backwards through autograd, from the logits that the loss got to the output of the head.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.nn.checks import IGNORED_LABEL
from tg_epistemic.utils.seeding import create_generator

MAX_PASSES = 8
_TOLERANCE = 0.02  # The relative error of a gradient after a few steps in bfloat16.
_HINT = (
    "Pass the head's input for these labels: head.loss(logits, y, features=...). For a validation loss, call "
    "`head.eval()` or use `torch.no_grad()` instead."
)


class ForwardPass(NamedTuple):
    features: Tensor
    output: Tensor


class PassLog:
    """The forward passes in train mode that no loss has used yet. Copies of it are empty."""

    def __init__(self) -> None:
        self.passes: tuple[ForwardPass, ...] = ()
        self.pass_without_grad: ForwardPass | None = None  # A reentrant checkpoint gives it a gradient later.
        self.has_seen_backward = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PassLog, ()

    def record(self, features: Tensor, output: Tensor) -> None:
        if torch.is_grad_enabled():
            self.passes = (*self.passes[-MAX_PASSES:], ForwardPass(features, output))
            if torch.compiler.is_compiling():
                self.has_seen_backward = True
            elif output.requires_grad:
                output.register_hook(partial(_record_backward, weakref.ref(self)))
        else:
            self.pass_without_grad = ForwardPass(features, output)

    def end_step(self) -> bool:
        """Discards the passes. Returns whether they belong to a training loop, and were not only predictions."""
        is_training = self.last_features is not None and (self.has_seen_backward or not self.passes)
        self.has_seen_backward = False
        self.clear()
        return is_training

    @property
    def last_features(self) -> Tensor | None:
        if self.passes:
            return self.passes[-1].features
        late = self.pass_without_grad
        return late.features if late is not None and late.output.requires_grad else None

    def clear(self) -> None:
        self.passes = ()
        self.pass_without_grad = None

    def route_labels(self, given: Tensor, logits: Tensor, y: Tensor, is_classifier: bool) -> tuple[Tensor, Tensor]:
        """The features behind the `given` logits, and their labels. The passes up to the last used one expire.

        `logits` are the same as rows. `is_classifier` says whether the columns of the head's output are its classes,
        which a middle layer's are not.
        """
        passes = self.passes
        if (late := self.pass_without_grad) and (late.output.requires_grad or not passes):
            passes = (*passes, late)
        if not passes:
            raise RuntimeError(f"The head has had no pass in train mode since its last loss. {_HINT}")
        if given is passes[-1].output and given.dim() == 2:
            self.clear()
            return passes[-1].features, y

        tracer = _Tracer(logits, passes)
        weights = y if y.is_floating_point() else y.unsqueeze(1) == torch.arange(logits.size(1), device=y.device)
        routed: tuple[Tensor | slice, Tensor] | None
        try:
            trace = tracer.trace_labels if is_classifier else tracer.trace_row_indices
            routed = trace(weights.float())
        except RuntimeError:  # There is no path, or it leads through a compiled or a checkpointed region.
            tracer.used_indices = [len(passes) - 1]
            routed = (slice(None), y) if is_classifier and _is_rescaled(logits, passes[-1].output) else None
        if routed is None:
            raise RuntimeError(f"These logits cannot be traced to the rows of the head's training passes. {_HINT}")
        if len(tracer.used_indices) > MAX_PASSES:
            raise RuntimeError(f"The labels of one loss can be traced to at most {MAX_PASSES} passes. {_HINT}")

        self.passes = self.passes[tracer.used_indices[-1] + 1 :]
        self.pass_without_grad = None
        rows, labels = routed
        return _join_rows([passes[index].features.detach() for index in tracer.used_indices])[rows], labels


def _record_backward(reference: weakref.ref[PassLog], gradient: Tensor) -> None:
    if (log := reference()) is not None:  # A strong reference would close a cycle through the autograd graph.
        log.has_seen_backward = True


def mask_untrained_labels(y: Tensor, gradient: Tensor) -> Tensor:
    """`y` without the labels whose logits have no `gradient` `[rows, classes]`."""
    if y.is_floating_point():
        return y.masked_fill(gradient == 0, 0)
    return y.masked_fill(~gradient.any(1), IGNORED_LABEL)


class _Tracer:
    """Sends probes from the logits back to the outputs of some passes, whose rows it joins."""

    def __init__(self, logits: Tensor, passes: Sequence[ForwardPass]) -> None:
        self.logits = logits
        self.outputs = [forward_pass.output for forward_pass in passes]
        self.used_indices: list[int] = []

    def backpropagate(self, probe: Tensor) -> Tensor:
        """What arrives at the head's outputs when `probe` is the gradient of the logits."""
        gradients = torch.autograd.grad(
            self.logits, self.outputs, probe.to(self.logits), retain_graph=True, allow_unused=True
        )
        self.used_indices = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if not self.used_indices:
            raise RuntimeError("The logits do not depend on the head's output.")
        return _join_rows([gradients[index] for index in self.used_indices]).float()

    def trace_labels(self, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """The rows that the class weights `labels` came from, and their labels among the head's classes."""
        class_count = labels.size(1)
        totals = labels.sum(1, keepdim=True)
        # A probe whose rows sum to 0 passes a log_softmax unchanged. Several labels per sample meet no softmax.
        offset = (totals.max() < 1 + _TOLERANCE) * ((class_count > 1) / class_count)
        received = self.backpropagate(labels - offset * totals)
        is_positive = received > 0
        counts = [is_positive, is_positive.any(1), received.any(1), labels, totals, labels.frac()]
        entry_count, row_count, reached_count, label_count, labelled_count, soft_count = torch.stack(
            [tensor.count_nonzero() for tensor in counts]
        ).tolist()  # The one wait for a GPU.
        if not label_count:
            return totals.new_zeros(0, dtype=torch.long), totals.new_zeros(0, dtype=torch.long)

        if not soft_count and 0 < entry_count <= label_count and reached_count <= labelled_count:
            # The rows were selected and not mixed, so a label's sign shows its origin, whatever has scaled it.
            rows = torch.nonzero_static(is_positive.any(1), size=row_count).squeeze(1)
            if entry_count > row_count:
                return rows, is_positive[rows].float()
            values, classes = received[rows].max(1)
            if entry_count == label_count:
                return rows, classes
            repeats = (values * label_count / values.sum()).round().long().clamp(min=1)
            return rows.repeat_interleave(repeats), classes.repeat_interleave(repeats)

        if received.size(1) != class_count or (shares := self._trace_row_weights(totals, class_count)) is None:
            return None
        rows = shares.squeeze(1).gt(0).nonzero().squeeze(1)
        shares = shares[rows]
        weights = (received[rows] + offset * shares).relu()
        weights = weights * (labels.any(0) | (weights > _TOLERANCE * shares))  # Rounding must not fill a class.
        return rows, weights * (totals.sum() / shares.sum())

    def _trace_row_weights(self, totals: Tensor, class_count: int) -> Tensor | None:
        """How much label each row receives, if the logits are sums of whole rows with positive weights."""
        probe = torch.randperm(class_count, generator=create_generator(0), device="cpu").to(totals) % 16
        probe = F.normalize(probe - probe.mean() if class_count > 1 else probe + 1, dim=0)
        received = self.backpropagate(totals * probe)
        shares = received @ probe.unsqueeze(1)
        errors = (received - shares * probe).norm(dim=1, keepdim=True)
        return shares if (errors <= _TOLERANCE * shares).all() and shares.any() else None

    def trace_row_indices(self, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """For a middle layer: sends each row's index back, one bit at a time, as the sign of a random probe."""
        probe = torch.randn(labels.shape, generator=create_generator(0), device="cpu").to(labels)
        indices = torch.arange(len(labels), device=labels.device)
        reference = self.backpropagate(probe)
        rows = reference.any(1).nonzero().squeeze(1)
        reference = reference[rows]
        origins = torch.zeros_like(rows)
        for bit in range((len(labels) - 1).bit_length()):
            signs = (indices >> bit & 1) * 2 - 1
            agreement = (reference * self.backpropagate(probe * signs.unsqueeze(1))[rows]).sum(1)
            if (agreement.abs() < reference.square().sum(1) / 2).any():  # Rows were mixed, by more than a batch norm.
                return None
            origins += (agreement > 0) * 2**bit
        if not len(rows) or origins.max() >= len(labels) or len(origins.unique()) < len(rows):
            return None
        if labels.frac().any() or (labels.sum(1) > 1).any():
            return rows, labels[origins]
        values, classes = labels[origins].max(1)
        return rows, classes.masked_fill(values == 0, IGNORED_LABEL)


def _join_rows(tensors: Sequence[Tensor]) -> Tensor:
    matrices = [tensor.reshape(-1, tensor.size(-1)) for tensor in tensors]
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


@torch.no_grad()
def _is_rescaled(logits: Tensor, output: Tensor) -> bool:
    """Whether `logits` are `output` up to a temperature and a log_softmax, by their values."""
    eps = max(torch.finfo(dtype).eps for dtype in (logits.dtype, output.dtype, torch.float32))
    pair = logits.float(), _join_rows([output]).float()
    if pair[0].shape != pair[1].shape:
        return False
    a, b = (rows - rows.mean(1, keepdim=True) for rows in pair)
    rounding = eps * (pair[0].norm(dim=1) / a.norm() + pair[1].norm(dim=1) / b.norm())
    a, b = a / a.norm(), b / b.norm()
    errors = (a - b).norm(dim=1)
    # A permutation of nearly equal rows would change little, so the errors must be small beside their spread too.
    is_identifiable = len(b) == 1 or errors.max() < 0.1 * (b - b.mean(0)).norm(dim=1).median()
    return bool(is_identifiable and (errors <= 16 * rounding).all())
