"""An image network with its preprocessing, its pretrained classifier and its text tower."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from tg_epistemic.backbones.preprocessing import Preprocessing
from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph, TextTower
from tg_epistemic.knowledge.graph import DEFAULT_ZERO_SHOT_SCALE
from tg_epistemic.utils.storage import compute_digest

_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class Classifier:
    """The final linear layer that a backbone was trained with.

    Attributes:
        weight: `[classes, num_features]`.
        bias: `[classes]`.
        wnids: The WordNet id of each row, or an empty tuple if they are not known.
    """

    weight: Tensor
    bias: Tensor
    wnids: tuple[str, ...] = ()


class Backbone(nn.Module):
    """Maps `uint8` images to features.

    Args:
        name: The name from which `load_backbone` rebuilds it.
        network: A module from standardised images to features.
        preprocessing: How images are scaled, cropped and standardised.
        classifier: The final layer that was removed from the network, if it had one.
        pretrained: Whether `name` alone gives these weights.
        text_tower: The text encoder of a vision-language model, whose vectors lie in the features' space.
        zero_shot_scale: That model's factor from cosines to logits.

    Shapes:
        - input: `[images, 3, height, width]`
        - output: `[images, num_features]`
    """

    def __init__(
        self,
        name: str,
        network: nn.Module,
        preprocessing: Preprocessing,
        classifier: Classifier | None = None,
        pretrained: bool = False,
        text_tower: TextTower | None = None,
        zero_shot_scale: float = DEFAULT_ZERO_SHOT_SCALE,
    ) -> None:
        super().__init__()
        self.name = name
        self.network = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.preprocessing = preprocessing
        self.classifier = classifier
        self.pretrained = pretrained
        self.text_tower = text_tower
        self.zero_shot_scale = zero_shot_scale
        self.config_files: dict[str, str] = {}  # By file name, the JSON that builds the network without the Hub.
        self.freezes_batch_norm = False
        device = next(network.parameters(), torch.empty(0)).device
        try:
            with torch.no_grad():
                features = self.eval()(torch.zeros(1, 3, *preprocessing.shape, dtype=torch.uint8, device=device))
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"{name} does not take images of the size {preprocessing.size}: {error}") from error
        if not isinstance(features, Tensor) or features.dim() != 2:
            output = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"`network` must return one tensor of the shape [images, features] (got {output}).")
        self.num_features: int = features.size(1)

    @property
    def has_text_tower(self) -> bool:
        """Whether this is a vision-language model, for which `knowledge` is available."""
        return self.text_tower is not None

    def knowledge(
        self,
        names: Iterable[str],
        prompts: str | Iterable[str] | None = None,
        descriptions: Mapping[str, str] | None = None,
        hierarchy: Hierarchy | None = None,
    ) -> KnowledgeGraph:
        """Returns an aligned graph of the classes, with vectors from the backbone's text tower.

        Args:
            names: The class names or WordNet ids.
            prompts: Sentences with `{}` in place of the name, such as `"a {} texture"`. A class's vector is the mean
                over them. The default is a set of seven for photos of objects.
            descriptions: By class name, a text or a WordNet id to encode instead of the name.
            hierarchy: If given, the graph's edges come from it.
        """
        if self.text_tower is None:
            raise ValueError(
                f"{self.name} has no text tower. Use KnowledgeGraph.from_names, or a vision-language backbone such "
                "as open_clip/ViT-B-32-quickgelu/openai."
            )
        tower = self.text_tower.with_prompts(prompts)
        if hierarchy is None:
            graph = KnowledgeGraph.from_names(names, tower, descriptions)
        else:
            graph = KnowledgeGraph.from_hierarchy(hierarchy, names, tower, descriptions=descriptions)
        return replace(graph, aligned=True, zero_shot_scale=self.zero_shot_scale)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(self.preprocessing.standardize(pixels))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if self.freezes_batch_norm and isinstance(module, _BATCH_NORM_TYPES):
                module.eval()
        return self

    def copy_for_training(self) -> Self:
        """Returns a copy whose pretrained batch-norm statistics are frozen, since small batches would bias them."""
        backbone = copy.deepcopy(self)
        backbone.freezes_batch_norm = self.pretrained or self.freezes_batch_norm
        backbone.pretrained = False
        return backbone

    def copy_for_inference(self) -> Self:
        """Returns a copy in eval mode, with a ResNet's batch norms folded into its convolutions."""
        from timm.models import ResNet
        from torch.fx.experimental.optimization import fuse
        from torchvision.models import ResNet as TorchvisionResNet

        backbone = copy.deepcopy(self).eval()
        if isinstance(backbone.network, ResNet | TorchvisionResNet):
            backbone.network = fuse(backbone.network, inplace=True)
        return backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_weights_digest(self) -> str:
        """Returns a hash of the network's `state_dict`."""
        return compute_digest(*chain.from_iterable(self.network.state_dict().items()))
