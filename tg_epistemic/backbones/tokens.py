"""A vision transformer's output tokens, which SMKD distils."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tg_epistemic.backbones.backbone import Backbone
from tg_epistemic.backbones.transformers_networks import TransformersViT


class Tokens(NamedTuple):
    cls: Tensor  # [images, channels]
    patches: Tensor  # [images, patches, channels]
    attention: Tensor | None  # [images, patches]: the class token's in the last layer, averaged over the heads.


def check_has_tokens(backbone: Backbone) -> None:
    """Raises a `ValueError` unless `backbone` is a ViT with a class token."""
    from timm.models import VisionTransformer

    network = backbone.network
    is_timm_vit = isinstance(network, VisionTransformer) and network.has_class_token
    if not is_timm_vit and not isinstance(network, TransformersViT):
        raise ValueError(
            "smkd needs a ViT with a class token, such as facebook/dinov2-small or vit_small_patch16_224.dino "
            f"(got {backbone.name})."
        )


def read_tokens(
    backbone: Backbone, pixels: Tensor, mask_token: Tensor | None = None, masked: float = 0.0, attention: bool = False
) -> Tokens:
    """Returns the last layer's tokens.

    Args:
        backbone: A ViT with a class token.
        pixels: Images, `[images, 3, height, width]`.
        mask_token: The embedding that replaces the masked patches, `[channels]`.
        masked: The probability that a patch is masked.
        attention: Whether to compute the class token's attention weights.
    """
    network: Any = backbone.network
    images = backbone.preprocessing.standardize(pixels)
    captured: dict[str, Any] = {}
    is_timm = not isinstance(network, TransformersViT)

    def mask_patches(_module: nn.Module, _inputs: object, patches: Tensor) -> Tensor:
        captured["patch_count"] = patches.shape[1:-1].numel()
        if mask_token is None:
            return patches
        mask = torch.rand_like(patches[..., :1]) < masked
        return torch.where(mask, mask_token.to(patches.dtype), patches)

    def capture_attention(_module: nn.Module, _inputs: object, qkv: Tensor) -> None:
        layer = network.blocks[-1].attn
        query, key, _ = qkv.unflatten(2, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
        captured["attention"] = (layer.q_norm(query[:, :, :1]) @ layer.k_norm(key).mT * layer.scale).softmax(3)

    with ExitStack() as hooks:
        embedding = network.patch_embed if is_timm else network.model.embeddings.patch_embeddings
        hooks.enter_context(embedding.register_forward_hook(mask_patches))
        if attention and is_timm:
            hooks.enter_context(network.blocks[-1].attn.qkv.register_forward_hook(capture_attention))
        if attention and not is_timm:
            tokens, captured["attention"] = network.forward_with_attention(images)
        else:
            tokens = network.forward_features(images)
    start = tokens.size(1) - captured["patch_count"]  # Register tokens are between the class token and the patches.
    weights = captured["attention"][:, :, 0, start:].mean(1) if attention else None
    return Tokens(tokens[:, 0], tokens[:, start:], weights)
