"""The backbone's part of a saved model: its name if that reproduces it, and otherwise also its weights."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.backbones import Backbone, Preprocessing, load_backbone
from tg_epistemic.backbones.classifiers import remove_classifier
from tg_epistemic.backbones.loading import build_from_config_files
from tg_epistemic.data.features import encode_pixels
from tg_epistemic.knowledge import TextTower
from tg_epistemic.utils.weights import from_checkpoint_format, to_checkpoint_format

_RELATIVE_TOLERANCE = 0.02  # For the probe features, which other hardware rounds differently.


def compute_probe_features(backbone: Backbone) -> Tensor:
    """Returns the features of a fixed test image. Unlike a hash of the weights, they do not depend on key names."""
    rows, columns = map(torch.arange, backbone.preprocessing.shape)
    pattern = (rows.unsqueeze(1) * columns * torch.tensor([1, 2, 3]).view(1, 3, 1, 1)) % 256
    return encode_pixels(backbone.eval(), pattern.byte(), "float32")


def describe_backbone(backbone: Backbone, probe_features: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the backbone's JSON description, and the weights that must be saved with it.

    It runs `restore_backbone` and compares the result, so a network that was changed after loading is detected.
    """
    state = {name: value.cpu() for name, value in backbone.network.state_dict().items()}
    weights = to_checkpoint_format(backbone.network, state)
    description = {
        "name": backbone.name,
        "preprocessing": asdict(backbone.preprocessing),
        "text_tower": backbone.text_tower and asdict(backbone.text_tower),
        "zero_shot_scale": backbone.zero_shot_scale,
    }
    candidates: list[tuple[dict[str, Any], dict[str, Tensor]]] = []
    if type(backbone) is Backbone and type(backbone.preprocessing) is Preprocessing:
        if backbone.pretrained:
            candidates.append((description | {"source": "name"}, {}))
        candidates.append(
            (description | {"source": "name and weights", "config_files": backbone.config_files}, weights)
        )
    for candidate in candidates:
        try:
            restored = restore_backbone(*candidate, probe_features).network
        except (OSError, RuntimeError, TypeError, ValueError):
            continue
        if repr(restored) == repr(backbone.network) and _are_states_equal(restored.state_dict(), state):
            return candidate
    return description | {"source": "caller"}, weights


def _are_states_equal(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name].cpu(), second[name]) for name in first)


def restore_backbone(
    description: dict[str, Any], weights: dict[str, Tensor], probe_features: Tensor, template: Backbone | None = None
) -> Backbone:
    """Inverts `describe_backbone`. If `template` is given, a copy of it supplies the network."""
    backbone = _build_backbone(description, probe_features.size(1)) if template is None else copy.deepcopy(template)
    if type(backbone.preprocessing) is Preprocessing:
        backbone.preprocessing = Preprocessing(**description["preprocessing"])
    backbone.text_tower = description["text_tower"] and TextTower(**description["text_tower"])
    backbone.zero_shot_scale = description.get("zero_shot_scale", backbone.zero_shot_scale)
    try:
        if description["source"] != "name":
            backbone.network.load_state_dict(from_checkpoint_format(backbone.network, weights))
        features = compute_probe_features(backbone)
    except RuntimeError as error:
        raise ValueError(
            f"The network {backbone.name!r} is not the one that the model was fitted with: {error}"
        ) from error
    tolerance = _RELATIVE_TOLERANCE * probe_features.norm()
    if features.shape != probe_features.shape or not (features - probe_features).norm() <= tolerance:
        raise ValueError(f"The features of {backbone.name!r} are not those that the model was fitted with.")
    return backbone


def _build_backbone(description: dict[str, Any], num_features: int) -> Backbone:
    name = description["name"]
    if description["source"] == "caller":
        raise ValueError(
            f"The model's backbone, {name!r}, cannot be built from a name. Build it again, and pass it as in "
            "ImageClassifier.load(directory, backbone=...). Its weights are in the saved model."
        )
    size = description["preprocessing"]["size"]
    image_size = size if isinstance(size, int) else None
    if description.get("config_files"):
        backbone = build_from_config_files(name, description["config_files"], image_size)
    else:
        backbone = load_backbone(name, image_size, pretrained=description["source"] == "name")
    if backbone.num_features != num_features and "clip" in name:
        remove_classifier(backbone.network)  # Format 1 took the features of timm's CLIPs before the projection.
        backbone.num_features = num_features
    return backbone
