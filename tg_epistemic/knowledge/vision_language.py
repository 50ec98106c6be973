"""Loading a vision-language model from open_clip or transformers, and running its text tower."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.utils.devices import get_default_device
from tg_epistemic.utils.hub import load_with_offline_fallback, read_cached_file
from tg_epistemic.utils.messages import check_choice, format_items
from tg_epistemic.utils.weights import load_weights

OPEN_CLIP = "open_clip/"
MODEL_TYPES = ("clip", "siglip")  # The supported `model_type` values of transformers.
# A config may come from a saved model. It could otherwise name code, or an attention kernel, to download and run.
_NO_REMOTE_CODE = {"trust_remote_code": False, "attn_implementation": "sdpa"}

SentenceEncoder = Callable[[list[str]], Tensor]


def is_vision_language(name: str) -> bool:
    """Returns whether the model of that name, or in that directory, has an image tower and a text tower."""
    from huggingface_hub import hf_hub_download

    if name.startswith(OPEN_CLIP):
        return True
    with suppress(Exception):  # The exception types differ between client releases. Loading the model reports them.
        if read_cached_file(name, "config.json") is None and not os.path.isdir(name):
            load_with_offline_fallback(lambda: hf_hub_download(name, "config.json"), name)
        config = json.loads(read_cached_file(name, "config.json") or "{}")
        return "vision_config" in config or config.get("model_type") in MODEL_TYPES
    return False


def _split_open_clip_name(name: str) -> tuple[str, str]:
    """Returns the architecture and the tag of the weights. A name such as `hf-hub:owner/model` has no tag."""
    name = name.removeprefix(OPEN_CLIP)
    if ":" in name:
        return name, ""
    architecture, _, tag = name.partition("/")
    return architecture, tag


def load_open_clip(name: str, pretrained: bool, image_size: int | None = None) -> Any:
    """Returns the open_clip model `open_clip/<architecture>/<weights>`, in eval mode."""
    import open_clip

    architecture, tag = _split_open_clip_name(name)
    config = open_clip.get_pretrained_cfg(architecture, tag)
    if ":" not in architecture:
        if architecture not in open_clip.list_models():
            raise ValueError(f"open_clip has no architecture {architecture!r}. See open_clip.list_pretrained().")
        if not config and (tag or pretrained):
            tags = format_items(open_clip.list_pretrained_tags_by_model(architecture), limit=30)
            raise ValueError(f"Name the model as {OPEN_CLIP}{architecture}/<weights>, with one of the weights {tags}.")
    model = open_clip.create_model(
        architecture,
        tag if tag and pretrained else None,
        load_weights=pretrained,
        require_pretrained=pretrained,
        pretrained_text=False,
        force_quick_gelu=config.get("quick_gelu", False),  # OpenAI's weights need it, whatever the architecture's name.
        force_image_size=image_size,
        force_preprocess_cfg=config,
    )
    check_choice("kind of open_clip model", type(model).__name__, ("CLIP", "CustomTextCLIP"))
    return model.eval()


def load_transformers_config(name: str) -> Any:
    """Returns the config of a transformers model, without running code from its repository."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def build_transformers_model(auto_class: Any, name: str, config: Any, pretrained: bool) -> Any:
    """Returns a float32 model of a transformers `Auto` class, in eval mode."""
    if pretrained:
        return auto_class.from_pretrained(name, **_NO_REMOTE_CODE).float().eval()
    return auto_class.from_config(config, **_NO_REMOTE_CODE).float().eval()


def load_transformers(name: str, pretrained: bool) -> Any:
    """Returns a CLIP or SigLIP of transformers."""
    from transformers import AutoModel

    config = load_transformers_config(name)
    check_choice("kind of vision-language model", config.model_type, MODEL_TYPES)
    return build_transformers_model(AutoModel, name, config, pretrained)


def load_sentence_encoder(name: str, weights: str | None) -> SentenceEncoder:
    """Returns a function from sentences to the model's text features. The image tower is discarded."""
    is_open_clip = name.startswith(OPEN_CLIP)
    model = (load_open_clip if is_open_clip else load_transformers)(name, pretrained=weights is None)
    if weights is not None:
        load_weights(model, weights)
    delattr(model, "visual" if is_open_clip else "vision_model")
    create_encoder = _create_open_clip_encoder if is_open_clip else _create_transformers_encoder
    return create_encoder(name, model.to(get_default_device()))


def _create_open_clip_encoder(name: str, model: Any) -> SentenceEncoder:
    import open_clip

    tokenizer = open_clip.get_tokenizer(_split_open_clip_name(name)[0])

    def encode(sentences: list[str]) -> Tensor:
        tokens = tokenizer(sentences).to(get_default_device())
        if getattr(model, "attn_mask", None) is None or model.text_pool_type != "argmax":
            return model.encode_text(tokens)
        # With causal attention, the padding after the end token has no effect. It is most of the 77 tokens.
        length = int(tokens.argmax(1).max()) + 1
        truncated_tensors = {
            "positional_embedding": model.positional_embedding[:length],
            "attn_mask": model.attn_mask[:length, :length],
        }
        return torch.func.functional_call(model, truncated_tensors, (None, tokens[:, :length]))[1]

    return encode


def _create_transformers_encoder(name: str, model: Any) -> SentenceEncoder:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    max_length = model.config.text_config.max_position_embeddings
    # SigLIP pools its last position, and was trained on lower-case text with full padding and no attention mask.
    padding = "max_length" if model.config.model_type == "siglip" else "longest"
    projection = getattr(model, "text_projection", torch.nn.Identity())

    def encode(sentences: list[str]) -> Tensor:
        sentences = [sentence.lower() for sentence in sentences]
        tokens = tokenizer(sentences, padding=padding, truncation=True, max_length=max_length, return_tensors="pt")
        return projection(model.text_model(tokens.input_ids.to(get_default_device())).pooler_output)

    return encode
