"""The classes whose labels a backbone was pretrained on."""

import re
import warnings
from collections.abc import Sequence

from tg_epistemic.backbones.backbone import Backbone
from tg_epistemic.knowledge import wordnet
from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.utils.messages import format_items

_IMAGENET_CLASS_COUNTS = {"in1k": 1000, "in12k": 11821, "in21k": 21841, "in22k": 21841, "inw21k": 21841}
_SELF_SUPERVISED_METHODS = {"dino", "fcmae", "ijepa", "mae", "mim", "msn"}
_MIN_MATCHING_FRACTION = 0.9  # Libraries reword a few labels, such as the two cranes.


def find_supervised_datasets(tag: str) -> list[str]:
    """Returns the ImageNet variants whose labels were used, according to a timm tag such as `fcmae_ft_in22k_in1k`.

    `ft` separates the training stages, and a self-supervised stage uses no labels.
    """
    stages = (re.split(r"[\W_]+", stage) for stage in re.split(r"[_-]ft[_-]", tag.lower()))
    supervised_stages = filter(_SELF_SUPERVISED_METHODS.isdisjoint, stages)
    return [word for stage in supervised_stages for word in stage if word in _IMAGENET_CLASS_COUNTS]


def labels_to_wnids(labels: Sequence[str]) -> tuple[str, ...]:
    """Returns the WordNet ids of a classifier's labels if they are ImageNet's in its order, or else an empty tuple."""
    if labels and all(map(wordnet.is_id, labels)):
        return tuple(labels)
    wnids = wordnet.get_imagenet_ids(len(labels))
    match_count = sum(
        normalize_name(label.partition(",")[0]) in map(normalize_name, wordnet.get_imagenet_lemmas(wnid))
        for label, wnid in zip(labels, wnids, strict=False)
    )
    return wnids if match_count >= _MIN_MATCHING_FRACTION * len(labels) else ()


def find_pretraining_overlap(backbone: Backbone, classes: Sequence[str]) -> list[str]:
    """Returns the test classes whose labels the backbone may have been trained on, and warns if there are any.

    For a vision-language model, which was trained on captioned images from the web, those are all classes.

    Args:
        backbone: The backbone.
        classes: The test classes. They are matched by WordNet id or by synonym.
    """
    tag = (getattr(backbone.network, "pretrained_cfg", {}).get("tag") or backbone.name) if backbone.pretrained else ""
    if backbone.has_text_tower or (tag and re.search("clip|siglip", f"{backbone.name}.{tag}".lower())):
        warnings.warn(
            f"{backbone.name} was trained on captioned images from the web, so it may have seen any test class.",
            stacklevel=2,
        )
        return list(classes)
    # A tag such as augreg_in21k_ft_in1k names labels that the final classifier lacks. Google's ViTs have no tag.
    datasets = ["in21k"] if tag.startswith("google/vit-") else find_supervised_datasets(tag)
    wnids = {wnid for dataset in datasets for wnid in wordnet.get_imagenet_ids(_IMAGENET_CLASS_COUNTS[dataset])}
    wnids.update(backbone.classifier.wnids if backbone.classifier else ())
    pretraining_labels = wnids | {
        normalize_name(lemma) for wnid in wnids for lemma in wordnet.get_imagenet_lemmas(wnid)
    }
    overlap = [name for name in classes if normalize_name(name) in pretraining_labels]
    if overlap:
        warnings.warn(
            f"{backbone.name} was trained with labels for {len(overlap)} of the {len(classes)} test classes, so they "
            f"are not new to it: {format_items(overlap, limit=5)}.",
            stacklevel=2,
        )
    return overlap
