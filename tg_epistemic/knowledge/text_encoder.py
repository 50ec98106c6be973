"""Text vectors from a sentence-transformers model."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.knowledge.names import DESCRIPTION_HINT, to_phrase
from tg_epistemic.knowledge.wordnet import Concept
from tg_epistemic.utils.cache import encode_texts_cached
from tg_epistemic.utils.hub import load_with_offline_fallback
from tg_epistemic.utils.messages import check_positive, format_items
from tg_epistemic.utils.storage import compute_digest, get_directory_identity

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH_SIZE = 64


def format_sentence(concept: Concept) -> str:
    """Returns the lemmas and the gloss, as in `crane: large long-necked wading bird`, or else the name's words."""
    return f"{', '.join(concept.lemmas)}: {concept.gloss}" if concept.gloss else to_phrase(concept.lemmas[0])


def encode_texts(
    model: Any,
    texts: Sequence[str],
    max_tokens: int | None = None,
    description: str = "Encoding class names",
    strict: bool = True,
) -> Tensor:
    """Returns one float32 row for each text.

    Args:
        model: A `SentenceTransformer`, or its name or directory. A named model is loaded only for texts that are
            not in the cache.
        texts: The texts.
        max_tokens: Truncates each text to this many tokens, if that is below the model's own limit.
        description: The label of the progress bar.
        strict: Whether to refuse a text of which the model's vocabulary has no character.
    """
    check_positive(max_tokens=max_tokens)
    if not isinstance(model, str):
        return _encode(model, list(texts), max_tokens, strict)
    load_once = cache(_load_model)
    # A strict call must not find a row in the cache that it would have refused to compute.
    digest = compute_digest("encoder", model, get_directory_identity(model), max_tokens, strict)
    return encode_texts_cached(
        digest, texts, lambda shard: _encode(load_once(model), shard, max_tokens, strict), description
    )


def _load_model(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        return load_with_offline_fallback(lambda: SentenceTransformer(name), name)
    except (OSError, RuntimeError, ValueError) as error:
        raise OSError(
            f"Could not load the text encoder {name!r}. Its first use needs a network; without one, pass a "
            f"word-vector file or a model directory as `vectors`. ({error})"
        ) from error


def _encode(model: Any, texts: list[str], max_tokens: int | None, strict: bool) -> Tensor:
    if isinstance(model, torch.nn.Module) and any("Siglip" in type(module).__name__ for module in model.modules()):
        raise ValueError("sentence-transformers does not pad text as SigLIP needs. Pass the model's name as `vectors`.")
    if strict:
        _check_vocabulary(getattr(model, "tokenizer", None), texts)
    with ExitStack() as stack:
        if max_tokens is not None:
            stack.callback(setattr, model, "max_seq_length", model.max_seq_length)
            model.max_seq_length = min(max_tokens, model.max_seq_length or max_tokens)
        rows = model.encode(texts, batch_size=_BATCH_SIZE, show_progress_bar=False)
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def _check_vocabulary(tokenizer: Any, texts: list[str]) -> None:
    unknown_token = getattr(tokenizer, "unk_token", None)
    if unknown_token is None:
        return
    unknown_texts = [text for text in texts if not text.isascii() and set(tokenizer.tokenize(text)) <= {unknown_token}]
    if unknown_texts:
        raise ValueError(
            f"The text encoder's vocabulary has none of the characters of {format_items(unknown_texts)}. Pass a "
            "multilingual model as `vectors`, such as sentence-transformers/parato_phrase-multilingual-MiniLM-L12-v2. "
            f"Or else: {DESCRIPTION_HINT}"
        )
