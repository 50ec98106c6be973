"""Input checks that never make the host wait for a GPU, nor break a compiled graph."""

import torch
from torch import Tensor

IGNORED_LABEL = -100  # As in `F.cross_entropy`.


def is_transformed(x: Tensor) -> bool:
    """Whether `x` is inside a transform of `torch.func`, such as `grad` or `vmap`."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(x) is not x


def can_inspect(x: Tensor) -> bool:
    """Whether Python can branch on the values of `x` at no cost."""
    return x.is_cpu and not torch.compiler.is_compiling() and not is_transformed(x)


def check_condition(condition: Tensor, message: str) -> None:
    """Raises `ValueError` unless all of `condition` holds. On a GPU it is a device-side assertion."""
    if can_inspect(condition):
        if not condition.all():
            raise ValueError(message)
    elif not torch.compiler.is_exporting() and not is_transformed(condition):  # ONNX and vmap have no assertions.
        torch._assert_async(condition.all(), message)


def check_features(x: Tensor, channels: int) -> None:
    if x.dim() == 0 or x.size(-1) != channels:
        raise ValueError(f"`x` must have the shape [..., {channels}] (got {list(x.shape)}).")


def check_labels(y: Tensor, row_count: int, class_count: int) -> None:
    """Labels are class indices `[rows]`, or each class's weight `[rows, classes]`."""
    if y.shape != ((row_count, class_count) if y.is_floating_point() else (row_count,)):
        raise ValueError(
            f"`y` must be integers [{row_count}] or probabilities [{row_count}, {class_count}] "
            f"(got {y.dtype} {list(y.shape)})."
        )
    if y.is_floating_point():
        check_condition((y >= 0) & y.isfinite(), "Soft labels in `y` must be finite and not negative.")
    else:
        is_valid = (y == y.clamp(0, class_count - 1)) | (y.long() == IGNORED_LABEL)
        check_condition(is_valid, f"A label in `y` is out of range: it must be 0 to {class_count - 1}, or -100.")


def squeeze_label_column(y: Tensor) -> Tensor:
    """Class indices `[rows, 1]`, as OGB has them, become `[rows]`."""
    is_column = y.dim() == 2 and y.size(1) == 1 and not y.is_floating_point()
    return y.squeeze(1) if is_column else y


def select_labelled_rows(x: Tensor, y: Tensor, channels: int, class_count: int) -> tuple[Tensor, Tensor]:
    """The finite rows whose label is not -100, and their class indices. One-hot labels become indices."""
    y = squeeze_label_column(y).to(x.device)
    check_features(x, channels)
    check_labels(y, len(x), class_count)
    if y.is_floating_point():
        if not (((y == 1).sum(1) == 1) & (y.sum(1) == 1)).all():
            raise ValueError("`y` must be class indices, not soft labels. To train on those, use `head.loss`.")
        y = y.argmax(1)
    mask = (y != IGNORED_LABEL) & x.sum(1).isfinite()
    return (x, y.long()) if mask.all() else (x[mask], y[mask].long())
