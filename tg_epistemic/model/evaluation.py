"""The accuracy of predictions, against labels taken from the images' directories."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.utils.storage import PathLike


class Evaluation(NamedTuple):
    """Accuracy on labelled images.

    Attributes:
        accuracy: The percentage of correct predictions.
        images: The number of images.
        confusions: The number of errors for each (label, prediction), the most frequent first.
    """

    accuracy: float
    images: int
    confusions: dict[tuple[str, str], int]

    @classmethod
    def from_predictions(cls, labels: Iterable[str | None], predictions: Iterable[str]) -> Self | None:
        """Compares class names. Images whose label is `None` are skipped; if all are, the result is `None`."""
        pairs = [(label, name) for label, name in zip(labels, predictions, strict=True) if label is not None]
        if not pairs:
            return None
        errors = Counter((label, name) for label, name in pairs if label != name)
        return cls(100 * (1 - errors.total() / len(pairs)), len(pairs), dict(errors.most_common()))


def infer_directory_labels(paths: Iterable[str], roots: Iterable[PathLike], classes: Sequence[str]) -> list[str | None]:
    """Returns the class that each image's innermost directory at or below one of `roots` is named after, if any."""
    class_by_key = {normalize_name(name): name for name in classes} | {name: name for name in classes}
    root_directories = {Path(os.path.abspath(root)) for root in roots if os.path.isdir(root)}

    def infer_label(path: str) -> str | None:
        parents = Path(os.path.abspath(path)).parents
        depth = next((depth for depth, parent in enumerate(parents, start=1) if parent in root_directories), 0)
        keys = (key for parent in parents[:depth] for key in (parent.name, normalize_name(parent.name)))
        return next((class_by_key[key] for key in keys if key in class_by_key), None)

    return list(map(infer_label, paths))
