"""Building a network, its preprocessing and its classifier with each model library."""

from typing import Any, NamedTuple

from PIL import Image
from torch import nn

from tg_epistemic.backbones.backbone import Classifier
from tg_epistemic.backbones.classifiers import remove_classifier, remove_composite_classifier, to_classifier
from tg_epistemic.backbones.preprocessing import OPEN_CLIP_MODES, Preprocessing, compute_crop_fraction
from tg_epistemic.backbones.pretraining import find_supervised_datasets, labels_to_wnids
from tg_epistemic.backbones.transformers_networks import ImageTower, TransformersViT
from tg_epistemic.knowledge import vision_language
from tg_epistemic.knowledge.wordnet import get_imagenet_ids
from tg_epistemic.utils.messages import check_choice


class BackboneComponents(NamedTuple):
    network: nn.Module
    preprocessing: Preprocessing
    classifier: Classifier | None = None
    vision_language_model: nn.Module | None = None  # The model whose image tower `network` is.


def from_timm(name: str, pretrained: bool, image_size: int | None) -> BackboneComponents:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"Unknown backbone {name!r}: not conv4, resnet12 or one of timm.list_models().")
    network = timm.create_model(name, pretrained=pretrained)
    config = network.pretrained_cfg
    data_config = timm.data.resolve_model_data_config(network)
    shape = tuple(data_config["input_size"][1:])
    has_fixed_size = config.get("fixed_input_size") or hasattr(network, "set_input_size")
    if image_size and has_fixed_size and shape != (image_size, image_size):
        network = timm.create_model(name, pretrained=pretrained, img_size=image_size)
        shape = (image_size, image_size)
    preprocessing = Preprocessing(
        shape, *(data_config[key] for key in ("crop_pct", "interpolation", "mean", "std", "crop_mode"))
    )
    tag = config.get("tag") or ""
    is_supervised = bool(find_supervised_datasets(tag))
    if "clip" in f"{config['architecture']}.{tag}" and config["num_classes"] != 1000 and not is_supervised:
        return BackboneComponents(network, preprocessing)  # timm's "classifier" of a CLIP is its projection.
    # A fine-tuned model that a third party has published keeps the tag of the model that it started from.
    is_published_by_timm = ":" not in name or name.partition(":")[2].startswith("timm/")
    if is_published_by_timm and is_supervised:
        wnids = get_imagenet_ids(network.num_classes)
    else:
        wnids = labels_to_wnids(config.get("label_names") or ())
    if isinstance(network.get_classifier(), nn.Linear):
        return BackboneComponents(network, preprocessing, remove_classifier(network, wnids))
    return BackboneComponents(network, preprocessing, remove_composite_classifier(network, shape, wnids))


def from_torchvision(name: str, pretrained: bool, image_size: int | None) -> BackboneComponents:
    from torchvision import models
    from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings

    weights = models.get_model_weights(name).DEFAULT
    network = models.get_model(name, weights=weights if pretrained else None)
    if isinstance(network, VisionTransformer) and image_size not in (None, network.image_size):
        if image_size % network.patch_size:
            raise ValueError(f"`image_size` must be a multiple of {network.patch_size} for {name} (got {image_size}).")
        state = interpolate_embeddings(image_size, network.patch_size, network.state_dict())
        network = models.get_model(name, image_size=image_size)
        network.load_state_dict(state)
    transform = weights.transforms()
    size = transform.crop_size[0]
    crop_fraction = compute_crop_fraction(size, transform.resize_size[0])
    preprocessing = Preprocessing(size, crop_fraction, transform.interpolation.value, transform.mean, transform.std)
    classifier = remove_classifier(network, labels_to_wnids(weights.meta["categories"]))
    return BackboneComponents(network, preprocessing, classifier)


def from_open_clip(name: str, pretrained: bool, image_size: int | None) -> BackboneComponents:
    model = vision_language.load_open_clip(name, pretrained, image_size)
    config = model.visual.preprocess_cfg
    crop_mode = next(mode for mode, resize_mode in OPEN_CLIP_MODES.items() if resize_mode == config["resize_mode"])
    preprocessing = Preprocessing(
        config["size"], 1.0, config["interpolation"], config["mean"], config["std"], crop_mode, "open_clip"
    )
    return BackboneComponents(model.visual, preprocessing, vision_language_model=model)


def from_transformers(name: str, pretrained: bool) -> BackboneComponents:
    import transformers

    config = vision_language.load_transformers_config(name)
    check_choice("kind of Hugging Face backbone", config.model_type, ("vit", "dinov2", *vision_language.MODEL_TYPES))
    preprocessing = _to_preprocessing(transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False))
    if config.model_type in vision_language.MODEL_TYPES:
        model = vision_language.load_transformers(name, pretrained)
        return BackboneComponents(ImageTower(model), preprocessing, vision_language_model=model)
    has_classifier = "Classification" in "".join(config.architectures or ())
    auto_class = transformers.AutoModelForImageClassification if has_classifier else transformers.AutoModel
    model = vision_language.build_transformers_model(auto_class, name, config, pretrained)
    classifier = None
    if has_classifier and config.model_type == "vit":
        labels = [config.id2label[index] for index in range(config.num_labels)]
        classifier = to_classifier(model.classifier, labels_to_wnids(labels))
    return BackboneComponents(TransformersViT(model.base_model), preprocessing, classifier)


def _to_preprocessing(processor: Any) -> Preprocessing:
    config = processor.to_dict()
    resize_size = config["size"]
    crop_size = config["crop_size"] if config.get("do_center_crop") else resize_size
    if "height" not in crop_size or not config["do_resize"] or config["rescale_factor"] != 1 / 255:
        raise ValueError(f"{type(processor).__name__} must scale all images to one size, and their values by 1/255.")
    return Preprocessing(
        (crop_size["height"], crop_size["width"]),
        compute_crop_fraction(crop_size["height"], resize_size.get("shortest_edge") or resize_size["height"]),
        Image.Resampling(config["resample"]).name.lower(),
        config["image_mean"] if config["do_normalize"] else (0, 0, 0),
        config["image_std"] if config["do_normalize"] else (1, 1, 1),
        "center" if resize_size.get("shortest_edge") else "squash",
        "transformers",
    )
