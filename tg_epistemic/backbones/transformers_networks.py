"""Models of the transformers library as networks from images to features."""

from typing import Any

from torch import Tensor, nn


class TransformersViT(nn.Module):
    """Returns the class token of a ViT or DINOv2."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.forward_kwargs = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
        self.unused_names = {name for name, _ in model.named_parameters() if "mask_token" in name or "pooler" in name}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in self.unused_names)  # DDP refuses trainable parameters that are unused.

    def forward_features(self, images: Tensor) -> Tensor:
        return self.model(images, **self.forward_kwargs).last_hidden_state

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_features(images)[:, 0]

    def forward_with_attention(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the last layer's tokens and attention weights."""
        self.model.set_attn_implementation("eager")  # Fused attention does not return its weights.
        try:
            out = self.model(images, output_attentions=True, **self.forward_kwargs)
        finally:
            self.model.set_attn_implementation("sdpa")
        return out.last_hidden_state, out.attentions[-1]


class ImageTower(nn.Module):
    """The image tower of a CLIP or SigLIP. Its output equals that of `get_image_features`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_model = model.vision_model
        self.visual_projection = getattr(model, "visual_projection", nn.Identity())

    def forward(self, images: Tensor) -> Tensor:
        return self.visual_projection(self.vision_model(images, interpolate_pos_encoding=True).pooler_output)
