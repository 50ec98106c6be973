"""Extracting a network's pretrained classifier as one affine map of its features."""

from typing import Any

import torch
from torch import Tensor, nn

from tg_epistemic.backbones.backbone import Classifier
from tg_epistemic.nn.replace import find_final_linear

_RELATIVE_TOLERANCE = 1e-3


def to_classifier(layer: nn.Linear | nn.Conv2d, wnids: tuple[str, ...]) -> Classifier:
    """Converts a linear layer or a 1x1 convolution."""
    weight = layer.weight.detach().flatten(1)
    return Classifier(weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach(), wnids)


def remove_classifier(network: nn.Module, wnids: tuple[str, ...] = ()) -> Classifier:
    """Replaces the final linear layer of `network` with the identity, and returns it."""
    name, layer = find_final_linear(network)
    network.set_submodule(name, nn.Identity())
    return to_classifier(layer, wnids)


@torch.no_grad()
def remove_composite_classifier(network: Any, shape: tuple[int, ...], wnids: tuple[str, ...]) -> Classifier | None:
    """Removes a timm head that is not one `nn.Linear`: a 1x1 convolution, a norm and a linear layer, or two heads.

    Args:
        network: A timm model.
        shape: The height and the width of its input.
        wnids: The WordNet id of each logit.

    Returns:
        The classifier, or `None` if no affine map of the features gives the model's logits. That is the case for a
        distilled DeiT, whose two heads read different tokens.
    """
    image = torch.arange(3 * shape[0] * shape[1]).sin().view(1, 3, *shape)
    head = network.eval().get_classifier()
    expected = network(image)
    network.reset_classifier(0)
    features = network.eval()(image)
    classifier = to_classifier(head, wnids) if isinstance(head, nn.Conv2d) else _fit_affine_map(head, features, wnids)
    if classifier is None:
        return None
    error = features @ classifier.weight.T + classifier.bias - expected
    return classifier if error.norm() <= _RELATIVE_TOLERANCE * expected.norm() else None


def _fit_affine_map(head: Any, features: Tensor, wnids: tuple[str, ...]) -> Classifier | None:
    """Reads the bias at zero and the columns at the unit vectors. A distilled model's two heads are averaged."""
    heads = head if isinstance(head, tuple) else (head,)
    if not any(isinstance(module, nn.Linear) for module in nn.ModuleList(heads).modules()):
        return None
    points = torch.cat([torch.zeros_like(features), torch.eye(features.size(1))])
    try:
        logits = torch.stack([module(points) for module in heads]).mean(0)
    except (RuntimeError, ValueError, IndexError):  # The head reads feature maps or tokens, not pooled features.
        return None
    return Classifier((logits[1:] - logits[0]).T, logits[0], wnids)
