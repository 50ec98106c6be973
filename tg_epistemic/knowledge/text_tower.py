"""Class vectors from the text tower of a vision-language model such as CLIP or SigLIP."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.knowledge.vision_language import SentenceEncoder, load_sentence_encoder
from tg_epistemic.utils.cache import encode_texts_cached
from tg_epistemic.utils.devices import get_default_device, use_precision
from tg_epistemic.utils.hub import load_with_offline_fallback
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.seeding import fork_seeded_rng
from tg_epistemic.utils.storage import compute_digest, get_directory_identity, get_file_identity

# The seven that CLIP's authors selected from their eighty on ImageNet's training set.
DEFAULT_PROMPTS = (
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)
_BATCH_SIZE = 64


@dataclass(frozen=True)
class TextTower:
    """The text encoder of a vision-language model, with the prompts that class names are put into.

    The network is loaded only for sentences that are not in the cache.

    Attributes:
        model: `open_clip/<architecture>/<weights>`, or a CLIP or SigLIP on Hugging Face or in a directory.
        prompts: Sentences with `{}` where a class's name goes.
        weights: A file with custom weights for the whole model.
    """

    model: str
    prompts: tuple[str, ...] = DEFAULT_PROMPTS
    weights: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompts", (self.prompts,) if isinstance(self.prompts, str) else tuple(self.prompts))
        invalid_prompts = [prompt for prompt in self.prompts if "{}" not in prompt]
        if invalid_prompts or not self.prompts:
            raise ValueError(
                f'Each of `prompts` needs {{}} where the name goes, as in "a {{}} texture" '
                f"(got [{format_items(invalid_prompts)}])."
            )

    def with_prompts(self, prompts: str | Iterable[str] | None) -> Self:
        """Returns a copy with other `prompts`, or this tower if there are none."""
        return replace(self, prompts=prompts) if prompts else self  # type: ignore[arg-type]

    def embed(self, phrases: Sequence[str]) -> Tensor:
        """Returns, for each of `phrases`, the normalised mean of its prompts' unit vectors, `[phrases, channels]`."""
        sentences = [prompt.replace("{}", phrase) for phrase in phrases for prompt in self.prompts]
        local_files = get_directory_identity(self.model.rpartition("local-dir:")[2])
        identity = compute_digest("tower", self.model, local_files, self.weights and get_file_identity(self.weights))

        @torch.no_grad()
        def encode(shard: list[str]) -> Tensor:
            encoder = _load_encoder(self.model, self.weights, identity)
            batches = (shard[start : start + _BATCH_SIZE] for start in range(0, len(shard), _BATCH_SIZE))
            with use_precision(get_default_device(), "float32"):
                return torch.cat([F.normalize(encoder(batch)).cpu() for batch in batches])

        return F.normalize(encode_texts_cached(identity, sentences, encode).unflatten(0, (len(phrases), -1)).mean(1))


@lru_cache(maxsize=1)
def _load_encoder(model: str, weights: str | None, _identity: str) -> SentenceEncoder:
    try:
        with fork_seeded_rng(0):  # The caller's random state must not depend on whether the cache was hit.
            return load_with_offline_fallback(lambda: load_sentence_encoder(model, weights), model)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not load the text tower of {model!r}. Its first use needs a network. ({error})"
        ) from error
