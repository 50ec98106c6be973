"""The head's part of a saved model: its options, its state and its knowledge."""

import json
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph, TextTower
from tg_epistemic.nn import EGLayer
from tg_epistemic.nn.conv.dispatch import list_modules
from tg_epistemic.nn.migration import migrate_options
from tg_epistemic.training.heads import predict_logits
from tg_epistemic.utils.seeding import create_generator, fork_seeded_rng


def describe_head(head: EGLayer, in_channels: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What `restore_head` needs. A head that would not be restored as it is is refused."""
    knowledge, hierarchy = head.trained_knowledge, head.trained_knowledge.hierarchy
    tensors = {"embeddings": knowledge.embeddings, **head.state_dict(prefix="head.")}
    if knowledge.edges is not None:
        tensors["edge_index"], tensors["edge_weight"] = knowledge.edges
    if hierarchy is not None:
        tensors["hierarchy_edges"] = hierarchy.edge_index
        tensors["hierarchy_embeddings"] = knowledge.hierarchy_embeddings
    vectors = knowledge.vectors if isinstance(knowledge.vectors, str | TextTower) else None
    description = {
        "classes": knowledge.names,
        "added_classes": head.names[len(knowledge) :],
        "vectors": asdict(vectors) if isinstance(vectors, TextTower) else vectors,
        "aligned": knowledge.aligned,
        "zero_shot_scale": knowledge.zero_shot_scale,
        "notes": knowledge.notes,
        "hierarchy": hierarchy and {"names": hierarchy.names, "wnids": hierarchy.wnids},
        "layer": asdict(head.options),
    }
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    if not _check_round_trip(head, json.loads(json.dumps(description)), tensors, in_channels):
        raise ValueError(
            "A model directory cannot describe a head with parts of your own, such as another conv, kernel or memory. "
            "Save the head's state_dict instead."
        )
    return description, tensors


def _check_round_trip(head: EGLayer, description: dict[str, Any], tensors: dict[str, Tensor], in_channels: int) -> bool:
    try:
        rebuilt = restore_head(description, tensors, in_channels)
    except (RuntimeError, TypeError, ValueError):
        return False
    if _describe_parts(rebuilt) != _describe_parts(head):
        return False
    # The same types of parts may still have other settings.
    prototypes = rebuilt.prototypes[:64]
    x = prototypes + (prototypes.std() + 1e-3) * torch.randn(prototypes.shape, generator=create_generator(0))
    expected = predict_logits(head, x.to(head.prototypes.dtype)).float()
    return torch.allclose(predict_logits(rebuilt, x), expected, rtol=1e-3, atol=1e-3)


def _describe_parts(head: EGLayer) -> list[object]:
    """The types of its parts, and the settings of two whose effect on the logits can be slight or come later."""
    return [*map(type, list_modules(head)), type(head.amendment), head.kernel, getattr(head.memory, "beta", None)]


def restore_head(saved: dict[str, Any], tensors: dict[str, Tensor], in_channels: int) -> EGLayer:
    knowledge = KnowledgeGraph(
        saved["classes"],
        tensors["embeddings"],
        (tensors["edge_index"], tensors["edge_weight"]) if "edge_index" in tensors else None,
        TextTower(**saved["vectors"]) if isinstance(saved["vectors"], dict) else saved["vectors"],
        saved["hierarchy"] and Hierarchy(edge_index=tensors["hierarchy_edges"], **saved["hierarchy"]),
        tensors.get("hierarchy_embeddings"),
        saved["notes"],
        saved["aligned"],
        saved.get("zero_shot_scale", KnowledgeGraph.zero_shot_scale),
    )
    with fork_seeded_rng(0):
        head = EGLayer(in_channels, knowledge, **migrate_options(saved["layer"]))
    head.load_state_dict(filter_by_prefix("head.", tensors))
    return head.eval()


def filter_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
