"""The saved form of a `NodeClassifier`: `model.json` and the safetensors file that it names."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.model.files import read_model_files, report_damaged_model, write_model_files
from tg_epistemic.model.head_files import describe_head, restore_head
from tg_epistemic.nn import EGLayer
from tg_epistemic.utils.storage import PathLike

_KIND = "nodes"


def is_node_model(directory: PathLike) -> bool:
    """Returns whether `NodeClassifier.save` wrote the model in `directory`."""
    return read_model_files(directory)[0].get("kind") == _KIND


def write_node_model(
    directory: PathLike,
    knowledge: KnowledgeGraph,
    head: EGLayer,
    state: dict[str, Tensor],
    settings: dict[str, Any],
    overwrite: bool,
) -> None:
    """Writes the head, the uncentred class vectors, and the `state` and the JSON `settings` of the other parts."""
    description, tensors = describe_head(head, head.in_channels)
    description |= {"kind": _KIND, "in_channels": head.in_channels, "settings": settings}
    tensors |= {name: tensor.cpu() for name, tensor in state.items() if not name.startswith("head.")}
    tensors["class_vectors"] = knowledge.embeddings.cpu().clone()
    write_model_files(directory, description, tensors, overwrite)


def read_node_model(directory: PathLike) -> tuple[KnowledgeGraph, EGLayer, dict[str, Tensor], dict[str, Any]]:
    """Returns the arguments that `write_node_model` was given."""
    description, tensors = read_model_files(directory)
    if description.get("kind") != _KIND:
        raise ValueError(f"`directory` must hold a node classifier (got {directory}). Use `ImageClassifier.load`.")
    with report_damaged_model(directory):
        head = restore_head(description, tensors, description["in_channels"])
        knowledge = replace(head.knowledge, embeddings=tensors["class_vectors"])
        return knowledge, head, tensors, description["settings"]


def list_part_types(model: nn.Module) -> list[type]:
    """Returns the types of all submodules outside the head, which `describe_head` checks."""
    return [type(module) for name, module in model.named_modules() if name and name.split(".")[0] != "head"]
