"""Making a model from transformers, which computes its own loss, train its `EGLayer`."""

import inspect
from dataclasses import asdict, replace
from typing import Any

import torch.nn.functional as F
from torch import nn

from tg_epistemic.nn.checks import IGNORED_LABEL
from tg_epistemic.nn.eg_layer import EGLayer


def has_labels(model: nn.Module) -> bool:
    """Whether this is a model from transformers, whose config names its classes."""
    return hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "id2label")


def attach_head(model: Any, head: EGLayer) -> None:
    """From now on the model's labels are the head's classes, and its loss is the head's."""
    model.config.eg_options = asdict(head.options)
    if model.config.problem_type == "regression":  # Left from a classifier with one output.
        model.config.problem_type = None
    hooks = _ModelHooks(head)
    set_label_names(model, head)
    model.register_forward_pre_hook(hooks.update_label_names)
    model.register_forward_hook(hooks.replace_loss, with_kwargs=True)


def set_label_names(model: Any, head: EGLayer) -> None:
    """Writes the head's classes into the model's config."""
    model.config.id2label = dict(enumerate(head.names))
    model.config.label2id = {name: index for index, name in enumerate(head.names)}
    model.num_labels = len(head.names)


class _ModelHooks:
    """Methods and not closures, so that a copy of the model gets hooks that use the copy's head."""

    def __init__(self, head: EGLayer) -> None:
        self.head = head

    def update_label_names(self, model: Any, *_: Any) -> None:
        if len(model.config.id2label) != len(self.head.names):  # Classes were added.
            set_label_names(model, self.head)

    def replace_loss(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        # The class's own forward, since accelerate wraps the instance's.
        names = list(inspect.signature(type(model).forward).parameters)[1:] if len(args) > 1 else []
        labels = dict(zip(names, args, strict=False), **kwargs).get("labels")
        if labels is None:
            return output
        logits = output[1] if isinstance(output, tuple) else output.logits
        labels = labels.to(logits.device)
        if model.config.problem_type == "multi_label_classification":
            loss = self.head.loss(logits, labels, criterion=F.binary_cross_entropy_with_logits)
        else:
            loss = self.head.loss(logits, labels.squeeze(1) if logits.dim() == labels.dim() == 2 else labels)
        if (
            item_count := kwargs.get("num_items_in_batch")
        ) is not None:  # Trainer then adds up the batches of one step.
            loss = loss * (labels != IGNORED_LABEL).sum() / item_count
        return (loss, *output[1:]) if isinstance(output, tuple) else replace(output, loss=loss)
