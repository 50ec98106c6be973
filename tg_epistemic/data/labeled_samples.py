"""The base class of labelled images and labelled features."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike


class LabeledSamples:
    """Samples whose `labels` index `classes`."""

    labels: Tensor
    classes: list[str]

    def subset(self, index: Tensor) -> Self:
        """Returns the samples that the mask or the indices `index` select."""
        raise NotImplementedError

    def replace_labels(self, labels: Tensor, classes: list[str]) -> Self:
        """Returns the same samples with other labels and classes."""
        raise NotImplementedError

    def with_classes(self, classes: Sequence[str]) -> Self:
        """Returns the samples of `classes`, with labels that index that list."""
        index_by_name = {name: i for i, name in enumerate(classes)}
        labels = torch.tensor([index_by_name.get(name, -1) for name in self.classes], device="cpu")[self.labels]
        mask = labels >= 0
        return (self if mask.all() else self.subset(mask)).replace_labels(labels[mask], list(classes))

    def find_small_classes(self, count: int) -> list[str]:
        """Returns the classes with fewer than `count` samples."""
        counts = self.labels.bincount(minlength=len(self.classes)).tolist()
        return [name for name, size in zip(self.classes, counts, strict=True) if size < count]

    def require_samples(self, count: int, source: PathLike) -> None:
        """Raises a `ValueError` that names `source` if a class has fewer than `count` samples."""
        if small_classes := self.find_small_classes(count):
            raise ValueError(
                f"These classes of {source} have fewer than the {count} images needed: {format_items(small_classes)}."
            )

    def get_present_classes(self) -> list[str]:
        """Returns the classes that have at least one sample."""
        return [self.classes[label] for label in self.labels.unique().tolist()]
