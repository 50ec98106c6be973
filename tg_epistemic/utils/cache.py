"""A disk cache of tensor rows that concurrent processes can share."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from tg_epistemic.utils.messages import track_progress
from tg_epistemic.utils.storage import compute_digest, get_cache_directory, write_tensors

_TEXTS_PER_SHARD = 2048


def load_cached_rows(
    directory: Path, items: Sequence[str], keys: Sequence[str], compute: Callable[[list[str]], Iterable[Tensor]]
) -> Tensor:
    """Returns one row for each item, and computes the rows that are not cached.

    Each shard is a separate file, so processes never write to the same one and an interruption loses one at most.

    Args:
        directory: The directory of the shards.
        items: The inputs of `compute`.
        keys: The cache key of each item.
        compute: Receives the items that are not cached, and yields their rows in shards.
    """
    rows_by_key = _read_shards(directory, set(keys))
    missing_items = {key: item for key, item in zip(keys, items, strict=True) if key not in rows_by_key}
    if missing_items:
        pending_keys = iter(missing_items)
        for rows in compute(list(missing_items.values())):
            shard = {next(pending_keys): row for row in rows}
            write_tensors(directory / f"{uuid.uuid4().hex}.safetensors", {"rows": rows}, keys=" ".join(shard))
            rows_by_key.update(shard)
    return torch.stack([rows_by_key[key] for key in keys])


def encode_texts_cached(
    model_digest: str,
    texts: Sequence[str],
    encode: Callable[[list[str]], Tensor],
    description: str = "Encoding class names",
) -> Tensor:
    """Returns one row for each text.

    Args:
        model_digest: Identifies `encode` in the cache.
        texts: The texts, which may repeat.
        encode: Maps texts that are not cached to their rows.
        description: The label of the progress bar.
    """

    def encode_shards(missing_texts: list[str]) -> Iterator[Tensor]:
        for start in track_progress(range(0, len(missing_texts), _TEXTS_PER_SHARD), description):
            yield encode(missing_texts[start : start + _TEXTS_PER_SHARD])

    sorted_texts = sorted(set(texts), key=lambda text: (len(text), text))  # Batches then need little padding.
    keys = [compute_digest(text) for text in sorted_texts]
    rows = load_cached_rows(get_cache_directory("texts", model_digest), sorted_texts, keys, encode_shards)
    index_by_text = {text: index for index, text in enumerate(sorted_texts)}
    return rows[[index_by_text[text] for text in texts]]


def _read_shards(directory: Path, required_keys: set[str]) -> dict[str, Tensor]:
    rows_by_key: dict[str, Tensor] = {}
    for path in sorted(directory.glob("[!.]*.safetensors")):
        try:
            with safetensors.safe_open(path, "pt") as file:
                keys = file.metadata()["keys"].split()
                if not required_keys.isdisjoint(keys):
                    rows_by_key.update(zip(keys, file.get_tensor("rows"), strict=True))
        except (safetensors.SafetensorError, FileNotFoundError):
            continue  # The rows of a corrupt or deleted shard are computed again.
    return rows_by_key
