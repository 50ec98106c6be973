"""Pure functions from the `state_dict` of an older release to the current format, with the same logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn.adaptation import Adaptation
from tg_epistemic.nn.buffers import decode_json, encode_json
from tg_epistemic.nn.class_order import ORDER_HINT, describe_classes
from tg_epistemic.nn.class_vectors import whiten_vectors
from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.nn.options import FORMULA_OPTIONS, EGOptions

FORMAT_VERSION = 3
State = dict[str, Tensor]

_GATE_OFFSET_CHANGE = 0.88 - 3.0  # From format 1 to format 2.
_LOG_SCALE_MULTIPLIER = 0.1  # Of format 2.
_FORMAT1_KEYS = {
    "class_graph.target": "global_graph.weight",
    "class_graph.target_sources": "global_graph.sources",
    "class_graph.neighbors": "neighbor_lists.sources",
    "class_graph.neighbor_distances": "neighbor_lists.distances",
    "classifier.class_vectors": "scores.classifier.class_vectors",
    "classifier.base_scale": "scores.classifier.base_scale",
    "similarity": "scores.similarity",
    "rehearsals": "scores.growth_statistics",
}


def replace_entries(state_dict: dict[str, Any], prefix: str, migrate: Callable[[State], State]) -> State:
    """Replaces the entries under `prefix` by their migrated ones, and returns those without the prefix."""
    saved = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
    migrated = migrate(saved)
    for name in saved:
        del state_dict[prefix + name]
    state_dict.update({prefix + name: value for name, value in migrated.items()})
    return migrated


def migrate_state(state: State, knowledge: KnowledgeGraph, options: EGOptions, has_scores: bool) -> State:
    """The state of an `EGLayer`. Older formats lack the `options`, so those are what the layer was built with."""
    if "class_graph.amendment" in state:
        state = _migrate_format1(state, knowledge, options)
    if _read_version(state) == 2:
        state = _migrate_format2(state, options)
        state = {name: value for name, value in state.items() if has_scores or not name.startswith("scores.")}
    return state


def migrate_lp_state(state: State, knowledge: KnowledgeGraph) -> State:
    """The state of an `LPLayer`. Format 1 lacks the description of the classes."""
    if _read_version(state) is not None or "classifier.class_vectors" not in state:
        return state
    _check_format1_class_order(state["classifier.class_vectors"], knowledge)
    return state | {"_extra_state": encode_json({"format_version": FORMAT_VERSION} | describe_classes(knowledge))}


def migrate_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword options of an `EGLayer`, as a saved model holds them."""
    migrated = dict(options)
    if migrated.pop("printed", False):
        migrated["variant"] = "paper"
    return migrated


def _read_version(state: State) -> int | None:
    if "_extra_state" not in state:
        return None
    version = decode_json(state["_extra_state"])["format_version"]
    if version > FORMAT_VERSION:
        raise ValueError(f"The state_dict has format {version}, so it needs a newer tg_epistemic.")
    return version


def _migrate_format1(old: State, knowledge: KnowledgeGraph, options: EGOptions) -> State:
    """To format 2. The terms that format 1 lacks become zero."""
    _check_format1_class_order(old["classifier.class_vectors"], knowledge)
    state = {_FORMAT1_KEYS.get(name, name): value for name, value in old.items()}
    channels = len(state["shift"])
    class_count = len(state["neighbor_lists.sources"])

    amendment = state.pop("class_graph.amendment")
    if amendment.dim() == 2:
        state["amendment.weight"] = amendment
    else:
        state["amendment.gates"] = amendment + _GATE_OFFSET_CHANGE
    if "classifier.log_scale" in state:
        state["scores.classifier.log_scale"] = state.pop("classifier.log_scale") / _LOG_SCALE_MULTIPLIER
    state["memory.variances"] = (state.pop("memory.spread") / channels).repeat(channels)
    state["memory.filled"] = state["memory.counts"].sign()
    distances = state["neighbor_lists.distances"]
    classes = torch.arange(class_count, device=distances.device).unsqueeze(1)
    state["neighbor_lists.sources"] = torch.where(distances.isfinite(), state["neighbor_lists.sources"], classes)
    state["neighbor_lists.distances"] = distances.nan_to_num(posinf=0)

    zeros = state["shift"].new_zeros
    if options.variant != "paper":
        state |= {"scores.weight": zeros(class_count, channels), "scores.bias": zeros(class_count)}
    state |= {
        "scores.unlabelled.bias": zeros(class_count),
        "scores.metric.channel_scale": zeros(channels) + 1,
        "scores.metric.axes": zeros(channels, 0),
        "scores.metric.damping": zeros(0),
        "scores.text_vectors": zeros(0, knowledge.embeddings.size(1)),
        "scores.zero_shot_scale": zeros(()),
    }
    added_names = state.pop("added_names")
    description: dict[str, Any] = describe_classes(knowledge) | {
        "format_version": 2,
        "added_classes": decode_json(added_names) if len(added_names) else [],
        "format1_options": {"sharing": False, "cosine": True},
    }
    return state | Adaptation().state_dict(prefix="adaptation.") | {"_extra_state": encode_json(description)}


def _migrate_format2(old: State, options: EGOptions) -> State:
    """To format 3."""
    state = dict(old)
    shift = state.pop("shift")
    was_shifted = len(state.pop("source_prototypes")) > 0  # By the adaptation of format 1.
    state["feature_offset"] = shift if was_shifted else shift[:0]
    state["statistics.counts"] = state["memory.counts"]
    state["statistics.variances"] = state.pop("memory.variances", torch.zeros_like(shift))

    if "scores.similarity" in state:
        similarity = state.pop("scores.similarity")
        log_scale = state.pop("scores.classifier.log_scale", torch.zeros_like(similarity))
        scale = state.pop("scores.classifier.base_scale") * (_LOG_SCALE_MULTIPLIER * log_scale).exp()
        embedding_weight = scale / (1 + similarity)
        zero_shot_weight = state.pop("scores.zero_shot_scale")
        prototype_weight = embedding_weight * similarity
        weights = [embedding_weight, prototype_weight, zero_shot_weight, torch.ones_like(scale), prototype_weight]
        state["scores.term_weights"] = torch.stack(weights)
        state["scores.trained_weights"] = torch.stack(weights)
        state["scores.class_vectors"] = state.pop("scores.classifier.class_vectors")
        state["scores.added_statistics"] = state.pop("scores.growth_statistics")
        unlabelled_bias = state.pop("scores.unlabelled.bias")
        if "scores.bias" in state:
            state["scores.bias"] = state["scores.bias"] - unlabelled_bias

    description = decode_json(state["_extra_state"])
    overrides = description.pop("format1_options")
    description["options"] = {name: overrides.get(name, getattr(options, name)) for name in FORMULA_OPTIONS}
    return state | {"_extra_state": encode_json(description | {"format_version": FORMAT_VERSION})}


def _check_format1_class_order(saved_vectors: Tensor, knowledge: KnowledgeGraph) -> None:
    """Format 1 has no class names, but the class vectors show whether the classes were permuted."""
    z = knowledge.embeddings
    if saved_vectors.shape != z.shape:
        return
    saved = saved_vectors.to(z)
    for own in (normalize_rows(z), normalize_rows(whiten_vectors(z))):
        moved = saved[(saved - own).norm(dim=1) > 1e-2][:16]
        if len(moved) and (torch.cdist(moved, own).amin(1) < 1e-2).all():
            raise ValueError(f"The state_dict has this head's classes in another order. {ORDER_HINT}")
