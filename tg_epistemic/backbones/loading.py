"""Loading backbones by name."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tg_epistemic.backbones import libraries
from tg_epistemic.backbones.backbone import Backbone
from tg_epistemic.backbones.convnets import Conv4, ResNet12
from tg_epistemic.backbones.libraries import BackboneComponents
from tg_epistemic.backbones.preprocessing import Preprocessing
from tg_epistemic.backbones.transformers_networks import TransformersViT
from tg_epistemic.knowledge import TextTower
from tg_epistemic.knowledge.vision_language import OPEN_CLIP
from tg_epistemic.utils.hub import load_with_offline_fallback, read_cached_file
from tg_epistemic.utils.seeding import fork_seeded_rng
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.utils.weights import load_weights

DEFAULT_BACKBONE = "resnet50.tv_in1k"
_BUILTIN_NETWORKS = {"conv4": (Conv4, 84), "resnet12": (ResNet12, 80)}
_CONFIG_FILE_NAMES = ("config.json", "preprocessor_config.json", "processor_config.json", "open_clip_config.json")
_MIN_IMAGE_SIZE = 16


def load_backbone(
    name: str | Backbone = DEFAULT_BACKBONE,
    image_size: int | None = None,
    pretrained: bool = True,
    seed: int = 0,
    weights: PathLike | None = None,
) -> Backbone:
    """Builds a backbone, and downloads its weights on first use.

    Args:
        name: A timm model (`resnet50.tv_in1k`); `torchvision/<model>`; `open_clip/<architecture>/<weights>`; a ViT,
            DINOv2, CLIP or SigLIP on Hugging Face (`facebook/dinov2-small`) or in a directory; `conv4`; or
            `resnet12`. A `Backbone` is returned unchanged.
        image_size: The side of the input. The default is the model's own.
        pretrained: `False` gives random weights, as `conv4` and `resnet12` always have.
        seed: The seed of random weights.
        weights: A safetensors or PyTorch file with weights for that network. For a vision-language model it must
            have both towers.
    """
    if isinstance(name, Backbone):
        if weights is not None or image_size not in (None, name.preprocessing.size):
            raise ValueError(
                f"{name.name} is already built, so `weights` and `image_size` cannot change it. "
                "Pass the backbone's name with them, or set them where you build it."
            )
        return name
    if image_size is not None and image_size < _MIN_IMAGE_SIZE:
        raise ValueError(f"`image_size` must be >= {_MIN_IMAGE_SIZE} (got {image_size}).")
    name = os.path.abspath(name) if os.path.isfile(os.path.join(name, "config.json")) else os.fspath(name)
    pretrained = pretrained and name not in _BUILTIN_NETWORKS and weights is None
    repository = _get_repository(name)
    build = partial(_build_components, name, pretrained, image_size, seed)
    uses_hub = repository is not None or (pretrained and _get_library(name) != "torchvision")
    try:
        components = load_with_offline_fallback(build, name) if uses_hub else build()
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not load the backbone {name!r}. Check the name; the first use needs a network. ({error})"
        ) from error
    network, preprocessing, classifier, vision_language_model = components
    if weights is not None and isinstance(network, TransformersViT):
        load_weights(network.model, weights, network.unused_names)
    elif weights is not None:
        load_weights(network if vision_language_model is None else vision_language_model, weights)
    preprocessing = replace(preprocessing, size=image_size or preprocessing.size)
    backbone = Backbone(name, network, preprocessing, classifier if pretrained else None, pretrained)
    if vision_language_model is not None and (pretrained or weights is not None):
        backbone.text_tower = TextTower(name, weights=None if weights is None else os.path.abspath(weights))
        backbone.zero_shot_scale = round(vision_language_model.get_parameter("logit_scale").exp().item(), 3)
    if repository is not None:
        texts = {file_name: read_cached_file(repository, file_name) for file_name in _CONFIG_FILE_NAMES}
        backbone.config_files = {file_name: text for file_name, text in texts.items() if text is not None}
    return backbone


def build_from_config_files(name: str, config_files: Mapping[str, str], image_size: int | None) -> Backbone:
    """Builds the backbone `name` with random weights from its `config_files`, without the Hub or its directory."""
    prefix = {"transformers": "", "timm": "local-dir:", "open_clip": f"{OPEN_CLIP}local-dir:"}[_get_library(name)]
    with TemporaryDirectory() as directory:
        for file_name in config_files.keys() & set(_CONFIG_FILE_NAMES):
            Path(directory, file_name).write_text(config_files[file_name], "utf-8")
        backbone = load_backbone(prefix + directory, image_size, pretrained=False)
    backbone.name = name
    return backbone


def _get_library(name: str) -> str:
    namespace = name.rpartition("/")[0]
    if name in _BUILTIN_NETWORKS:
        return "builtin"
    if name.startswith(OPEN_CLIP):
        return "open_clip"
    if namespace == "torchvision":
        return "torchvision"
    return "timm" if not os.path.isabs(name) and (namespace in ("", "timm") or ":" in name) else "transformers"


def _get_repository(name: str) -> str | None:
    """Returns the Hub repository or the directory that defines the architecture, or `None` if a library does."""
    return name if _get_library(name) == "transformers" else name.partition(":")[2] or None


def _build_components(name: str, pretrained: bool, image_size: int | None, seed: int) -> BackboneComponents:
    with fork_seeded_rng(seed):
        match _get_library(name):
            case "builtin":
                network_class, size = _BUILTIN_NETWORKS[name]
                return BackboneComponents(network_class(), Preprocessing(size, crop_fraction=1.0))
            case "open_clip":
                return libraries.from_open_clip(name, pretrained, image_size)
            case "torchvision":
                return libraries.from_torchvision(name.removeprefix("torchvision/"), pretrained, image_size)
            case "timm":
                return libraries.from_timm(name.removeprefix("timm/"), pretrained, image_size)
            case _:
                return libraries.from_transformers(name, pretrained)
