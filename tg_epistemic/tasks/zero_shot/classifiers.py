"""Predicted classifiers on disk."""

import json
from collections.abc import Sequence

from torch import nn

from tg_epistemic.training.linear import to_linear
from tg_epistemic.utils.storage import PathLike, read_tensors, write_tensors

FORMAT_VERSION = 1


def save_classifier(path: PathLike, classifier: nn.Linear, classes: Sequence[str]) -> None:
    """A safetensors file of `weight` and `bias`, with the classes in its metadata."""
    write_tensors(path, classifier.state_dict(), classes=json.dumps(list(classes)), format_version=str(FORMAT_VERSION))


def load_classifier(path: PathLike) -> tuple[nn.Linear, list[str]]:
    """An ordinary `nn.Linear` on the backbone's features, and the class of each output."""
    tensors, metadata = read_tensors(path)
    if metadata.get("format_version") != str(FORMAT_VERSION) or "classes" not in metadata:
        raise ValueError(f"{path} is not a saved classifier of format {FORMAT_VERSION}. Is it from a newer release?")
    return to_linear(tensors["weight"], tensors["bias"]), json.loads(metadata["classes"])
