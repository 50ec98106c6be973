"""Finding a model's classifier, and putting an `EGLayer` in its place."""

import re
from functools import partial
from typing import Any

import torch_geometric.nn
from torch import Tensor, nn
from torch_geometric.nn.models.basic_gnn import BasicGNN

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn import transformers_loss
from tg_epistemic.nn.eg_layer import EGLayer
from tg_epistemic.utils.messages import format_items

_LAYERS = (nn.Linear, torch_geometric.nn.Linear, nn.Conv2d)
_OUTPUT_TRANSFORMS = (nn.Dropout, nn.Flatten, nn.LogSoftmax, nn.Sigmoid, nn.Softmax)
_CLASSIFIER_NAME = re.compile(r"fc\d*|classifier|heads?|(cls|class|classification)_(head|classifier)")
_AUXILIARY_NAME = re.compile(r"(^|[._])(aux|dist($|[._]|ill))", re.IGNORECASE)


class PointwiseHead(nn.Module):
    """A head that replaces a 1x1 convolution. It classifies each position of `[batch, channels, height, width]`."""

    def __init__(self, head: EGLayer) -> None:
        super().__init__()
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x.movedim(1, -1)).movedim(-1, 1)


def replace_classifier(model: nn.Module, knowledge: KnowledgeGraph, **options: Any) -> EGLayer:
    """Swaps a model's classifier for an `EGLayer`, and returns that layer.

    The classifier is the final linear layer or 1x1 convolution. A model that has none, or that has further ones for
    distillation or an auxiliary loss, is refused and stays as it was. The head takes the old layer's device, dtype
    and mode, and a model from transformers gets the classes as its labels and `EGLayer.loss` as its loss.

    PyG's `GCN`, `GraphSAGE`, `GAT` and `GIN` end in a conv unless they have `jk`. That conv stays, and the head reads
    its output as `model.lin`. Build such a model without `out_channels`, so that the head gets the hidden width.

    Args:
        model: The model to change, in place.
        knowledge: The classes.
        **options: Arguments of `EGLayer`.
    """
    if isinstance(model, BasicGNN) and not hasattr(model, "lin"):
        return _append_to_gnn(model, knowledge, options)
    name, old = _find_classifier(model)
    in_channels, classes = _get_widths(old)
    auxiliary = [
        other
        for other, layer in model.named_modules()
        if isinstance(layer, _LAYERS)
        and other != name
        and _AUXILIARY_NAME.search(other)
        and _get_widths(layer)[1] == classes
    ]
    if auxiliary:
        raise _build_ambiguity_error(model, [name, *auxiliary])
    head = EGLayer(in_channels, knowledge, **{"device": old.weight.device, "dtype": old.weight.dtype, **options})
    model.set_submodule(name, (PointwiseHead(head) if isinstance(old, nn.Conv2d) else head).train(old.training))
    for module in (model.get_submodule(".".join(name.split(".")[:depth])) for depth in range(name.count(".") + 1)):
        if isinstance(getattr(module, "num_classes", None), int):
            module.num_classes = len(knowledge)  # type: ignore[assignment]
        if isinstance(module, torch_geometric.nn.MLP):
            module.channel_list = [*module.channel_list[:-1], len(knowledge)]
        if isinstance(module, BasicGNN):
            module.out_channels = len(knowledge)
        if transformers_loss.has_labels(module):
            transformers_loss.attach_head(module, head)
    return head


def _append_to_gnn(model: BasicGNN, knowledge: KnowledgeGraph, options: dict[str, Any]) -> EGLayer:
    parameter = next(model.parameters())
    head = EGLayer(model.out_channels, knowledge, **{"device": parameter.device, "dtype": parameter.dtype, **options})
    model.lin = head.train(model.training)
    model.out_channels = len(knowledge)
    model.inference_per_layer = partial(_infer_layer, model)
    return head


def _infer_layer(model: BasicGNN, layer: int, *args: Any, **kwargs: Any) -> Tensor:
    """`forward` applies `model.lin` whenever it exists, but `inference` does so only with `jk`."""
    x = type(model).inference_per_layer(model, layer, *args, **kwargs)
    return model.lin(x) if layer == model.num_layers - 1 else x


def find_final_linear(model: nn.Module) -> tuple[str, nn.Linear]:
    """The name and the module of the classifier that gives a model's logits in eval mode."""
    name, layer = _find_classifier(model)
    if not isinstance(layer, nn.Linear):
        raise ValueError(f"{type(model).__name__} does not end in one nn.Linear, but in a {type(layer).__name__}.")
    return name, layer


def _find_classifier(model: nn.Module) -> tuple[str, Any]:
    names = {module: name for name, module in model.named_modules()}
    if any(isinstance(module, EGLayer) for module in names):
        raise ValueError("The model already has an EGLayer.")
    layers = _find_last_layers(model, is_head=True)
    if len(layers) > 1:
        raise _build_ambiguity_error(model, [names[layer] for layer in layers])
    if not layers or layers[0] is model or (isinstance(layers[0], nn.Conv2d) and not _is_pointwise(layers[0])):
        raise ValueError(
            f"{type(model).__name__} does not end in one nn.Linear or 1x1 convolution, so it has no classifier to "
            "replace. Put an EGLayer after its features yourself."
        )
    return names[layers[0]], layers[0]


def _find_last_layers(module: nn.Module, is_head: bool) -> list[nn.Module]:
    """The layers that give the module's output. The last layer of some block of a backbone is no classifier."""
    if isinstance(module, _LAYERS):
        return [module] if is_head else []
    if callable(get_classifier := getattr(module, "get_classifier", None)):  # timm's models say it themselves.
        heads = found if isinstance(found := get_classifier(), tuple) else (found,)
        return [layer for head in heads if head is not None for layer in _find_last_layers(head, True)]
    if isinstance(module, torch_geometric.nn.MLP) and is_head:
        return [module.lins[-1]] if module.plain_last else []
    if isinstance(module, BasicGNN):
        return [module.lin] if is_head and hasattr(module, "lin") else []
    if isinstance(module, nn.ModuleList) and is_head:  # Its layers may follow one another, or stand side by side.
        layers = [layer for part in module for layer in _find_last_layers(part, _is_layer_or_list(part))]
        return [layer for layer in layers if _get_widths(layer)[1] == _get_widths(layers[-1])[1]]
    if isinstance(module, nn.Sequential):
        steps = [step for step in module if not isinstance(step, _OUTPUT_TRANSFORMS)]
        return _find_last_layers(steps[-1], is_head and _is_layer_or_list(steps[-1])) if steps else []
    children = dict(module.named_children())
    if named := [child for name, child in children.items() if _CLASSIFIER_NAME.fullmatch(name)]:
        layers = _find_last_layers(named[-1], True)
        for later in list(children.values())[list(children.values()).index(named[-1]) + 1 :]:
            if layers and isinstance(later, _LAYERS) and _get_widths(later)[0] == _get_widths(layers[-1])[1]:
                layers.append(later)  # It may read that layer's output, so neither is surely the last.
        return layers
    weighted = [child for child in children.values() if next(child.parameters(), None) is not None]
    return _find_last_layers(weighted[-1], is_head and _is_layer_or_list(weighted[-1])) if weighted else []


def _is_layer_or_list(module: nn.Module) -> bool:
    return isinstance(module, (*_LAYERS, nn.Sequential, nn.ModuleList, torch_geometric.nn.MLP))


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == conv.stride == (1, 1) and conv.groups == 1 and conv.padding in ((0, 0), "same", "valid")


def _get_widths(layer: Any) -> tuple[int, int]:
    """Of the input, or -1 for a lazy layer, and of the output."""
    if isinstance(layer, nn.Linear):
        return layer.in_features or -1, layer.out_features
    return layer.in_channels or -1, layer.out_channels


def _build_ambiguity_error(model: nn.Module, names: list[str]) -> ValueError:
    return ValueError(
        f"{type(model).__name__} has several classifiers "
        f"({format_items(names, 5)}), and a head has one memory. Build the "
        "model without its distillation or auxiliary classifiers, or assign an EGLayer to each yourself."
    )
