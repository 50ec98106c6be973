"""The papers' losses, as functions of tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.nn.checks import IGNORED_LABEL, check_condition, check_labels
from tg_epistemic.nn.functional import normalize_rows, to_full_precision
from tg_epistemic.utils.devices import disable_mixed_precision
from tg_epistemic.utils.messages import check_choice

ADJACENCY_LOSSES = ("bce", "l1", "l2")
DISTINCTNESS_LOSSES = ("l2", "l1")
Criterion = Callable[[Tensor, Tensor], Tensor] | None


def adjacency_loss(
    amended: Tensor, target: Tensor, kind: str = "bce", sigmoid: bool = False, weight: Tensor | None = None
) -> Tensor:
    """Eq. 13, 17 or 18: the mean mismatch between amended edge weights and the global graph's.

    Args:
        amended: The weights, in [0, 1] unless `sigmoid` is set.
        target: The global graph's weights, in [0, 1] and of the same shape.
        kind: `bce` (Eq. 13), `l1` (Eq. 17, with an absolute value) or `l2` (Eq. 18).
        sigmoid: Take a sigmoid of `amended` in Eq. 13, as the paper does.
        weight: A factor on each edge's loss.
    """
    check_choice("adjacency loss", kind, ADJACENCY_LOSSES)
    if kind != "bce":
        errors = (amended - target).abs() if kind == "l1" else (amended - target).square()
        return (errors if weight is None else errors * weight).mean()
    if sigmoid:
        return F.binary_cross_entropy_with_logits(amended, target, weight)
    with disable_mixed_precision(amended):
        probabilities = F.hardtanh(to_full_precision(amended), 1e-6, 1 - 1e-6)  # It bounds the gradient.
        return F.binary_cross_entropy(probabilities, target.to(probabilities.dtype), weight)


def distinctness_loss(embeddings: Tensor, kind: str = "l2", summed: bool = False) -> Tensor:
    """Eq. 14 or 19: how similar the classes' embeddings are, by their cosines.

    Args:
        embeddings: `[classes, channels]`. Rows of zeros do not count.
        kind: The root mean square (`l2`) or the mean absolute value (`l1`) over the pairs of different classes.
            Both lie in [0, 1] for any number of classes.
        summed: Give the paper's norm of the whole matrix instead, diagonal included.
    """
    check_choice("distinctness loss", kind, DISTINCTNESS_LOSSES)
    unit = normalize_rows(embeddings)
    if kind == "l1":
        total = (unit @ unit.T).abs().sum()
    else:  # Both Gram matrices have the same norm.
        total = (unit @ unit.T if unit.size(0) <= unit.size(1) else unit.T @ unit).square().sum()
    if not summed:
        row_count = embeddings.any(1).sum()
        total = (total - row_count) / (row_count * (row_count - 1)).clamp(min=1)
    return total.relu() if kind == "l1" else total.clamp(min=1e-12).sqrt()


def classifier_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """DGP's loss: the squared error, summed over the channels and divided by twice the number of classes.

    Args:
        predicted: Classifier rows, `[classes, channels]`.
        target: The same shape.
    """
    return F.mse_loss(predicted, target, reduction="sum") / (2 * len(target))


def compute_supervised_loss(logits: Tensor, y: Tensor, criterion: Criterion = None, **keywords: Any) -> Tensor:
    """`criterion(logits, y)`, or else cross-entropy with these keywords and with clear errors."""
    if criterion is not None:
        if keywords:
            raise ValueError(f"{', '.join(keywords)} would go to cross-entropy, which `criterion` replaces.")
        return criterion(logits, y)
    rows, labels = flatten_labels(logits, y, keywords.pop("ignore_index", IGNORED_LABEL))
    if rows.size(0) == 0:
        raise ValueError("The batch is empty, so it has no loss.")
    if labels.is_floating_point():
        check_labels(labels, *rows.shape)
        check_condition(
            (labels.sum(1) - 1).abs() < 0.02,
            "Cross-entropy needs labels that sum to 1 for each sample. For several labels per sample, "
            "pass criterion=torch.nn.BCEWithLogitsLoss().",
        )
    try:
        loss = F.cross_entropy(rows, labels, **keywords)
    except IndexError as error:
        raise ValueError(f"A label in `y` is out of range: it must be 0 to {rows.size(1) - 1}. {error}") from error
    if not loss.dim() or logits.dim() == 2:
        return loss
    return loss.view(y.shape[:-1] if labels.dim() == 2 else y.shape)


def get_loss_setting(criterion: Criterion, keywords: Mapping[str, Any], name: str, default: Any) -> Any:
    """A setting such as `ignore_index`, from the criterion or else from the keywords of cross-entropy."""
    return getattr(criterion, name, keywords.get(name, default))


def flatten_labels(logits: Tensor, y: Tensor, ignore_index: int = IGNORED_LABEL) -> tuple[Tensor, Tensor]:
    """Logits `[rows, classes]`, and either class indices, with -100 for no label, or a weight for each class."""
    if y.shape == logits.shape and logits.dim() > 1:
        return logits.flatten(0, -2), y.flatten(0, -2).to(y.dtype if y.is_floating_point() else logits.dtype)
    if y.shape == logits.shape and y.is_floating_point():  # One class, whose axis was squeezed out.
        return logits.reshape(-1, 1), y.reshape(-1, 1)
    if y.shape == (*logits.shape[:-1], 1):  # As OGB has them.
        y = y.squeeze(-1)
    if y.shape != logits.shape[:-1] and y.shape == logits.shape[:1] + logits.shape[2:]:
        logits = logits.movedim(1, -1)  # The layout of `F.cross_entropy`.
    if y.shape != logits.shape[:-1] or y.is_floating_point():
        raise ValueError(
            f"`y` must be integers {list(logits.shape[:-1])} or probabilities {list(logits.shape)} "
            f"(got {y.dtype} {list(y.shape)})."
        )
    y = y.flatten().long()
    rows = logits if logits.dim() == 2 else logits.reshape(-1, logits.size(-1))
    return rows, y if ignore_index == IGNORED_LABEL else y.masked_fill(y == ignore_index, IGNORED_LABEL)
