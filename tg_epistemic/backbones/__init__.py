"""Image networks that turn pixels into features."""

from tg_epistemic.backbones.backbone import Backbone, Classifier
from tg_epistemic.backbones.convnets import Conv4, ResNet12
from tg_epistemic.backbones.loading import DEFAULT_BACKBONE, load_backbone
from tg_epistemic.backbones.preprocessing import Preprocessing
from tg_epistemic.backbones.pretraining import find_pretraining_overlap

__all__ = [
    "DEFAULT_BACKBONE",
    "Backbone",
    "Classifier",
    "Conv4",
    "Preprocessing",
    "ResNet12",
    "find_pretraining_overlap",
    "load_backbone",
]
