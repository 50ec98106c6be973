"""Extracting features, with a disk cache."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tg_epistemic.backbones import Backbone
from tg_epistemic.data.images import read_pixels
from tg_epistemic.utils.cache import load_cached_rows
from tg_epistemic.utils.devices import get_default_device, resolve_precision, use_precision
from tg_epistemic.utils.distributed import compute_rows_distributed, gather_objects, join_process_group
from tg_epistemic.utils.messages import format_items, track_progress
from tg_epistemic.utils.storage import compute_digest, get_cache_directory, get_file_identity

_CACHE_VERSION = 2  # Raise it when reading or preprocessing images changes.
_IMAGES_PER_SHARD = 1024
_IMAGES_PER_READ = 128


@torch.no_grad()
def encode_pixels(network: torch.nn.Module, pixels: Tensor, precision: str = "auto") -> Tensor:
    """Runs a network that is in eval mode over byte images, and gives float32 features on the CPU."""
    device = next(network.parameters(), pixels).device
    dtype = resolve_precision(precision)
    # On a CPU, small batches keep the activations in the cache.
    images_at_224 = 256 if device.type != "cpu" else max(4, torch.get_num_threads()) * 4 // dtype.itemsize
    if device.type == "cpu" and torch.get_num_threads() == 1 and dtype == torch.float32:
        images_at_224 = 16  # With one thread, torch gives smaller batches a slower 1x1 convolution.
    batch_size = max(1, images_at_224 * 224**2 // pixels.shape[-2:].numel())
    with use_precision(device, precision):
        return torch.cat([network(batch.to(device)).float() for batch in pixels.split(batch_size)]).cpu()


def _extract_shards(backbone: Backbone, paths: Sequence[str], precision: str) -> Iterator[Tensor]:
    """Yields the features, one shard at a time."""
    network = backbone.copy_for_inference().to(get_default_device())
    with track_progress(None, "Extracting features", total=len(paths), unit="image") as progress_bar:
        for start in range(0, len(paths), _IMAGES_PER_SHARD):
            shard = paths[start : start + _IMAGES_PER_SHARD]
            parts = []
            for offset in range(0, len(shard), _IMAGES_PER_READ):
                pixels = read_pixels(shard[offset : offset + _IMAGES_PER_READ], backbone.preprocessing)
                parts.append(encode_pixels(network, pixels, precision))
                progress_bar.update(len(pixels))
            features = torch.cat(parts)
            if invalid_paths := [shard[i] for i in (~features.isfinite().all(1)).nonzero().flatten().tolist()]:
                raise ValueError(
                    f"{backbone.name} gave NaN or infinite features for {format_items(invalid_paths, limit=3)}."
                )
            yield features


def extract_features(
    backbone: Backbone, paths: Sequence[str], precision: str = "auto", cache: bool = True, shared: bool = False
) -> Tensor:
    """Returns the features of image files, `[len(paths), backbone.num_features]` in float32.

    The cache is keyed by the weights, the preprocessing, the precision and each file, so only new or changed
    images are read. Several runs can share it.

    Args:
        backbone: From `load_backbone`.
        paths: Image files.
        precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it.
        cache: Whether to read and write the cache.
        shared: Under a launcher, each process reads its share of the images, and all get every feature. Every
            process must then make this call.
    """
    if shared and join_process_group(get_default_device())[1] > 1:
        # Machines may keep the same images under different paths. Processes with different inputs do not share.
        files = [(Path(path).parts[-2:], os.path.isfile(path) and os.path.getsize(path)) for path in paths]
        digest = compute_digest(backbone.compute_weights_digest(), backbone.preprocessing, precision, files)
        if len(set(gather_objects(digest))) == 1:
            return compute_rows_distributed(lambda rows: extract_features(backbone, paths[rows], precision, cache))
    if not paths:
        return torch.empty(0, backbone.num_features, device="cpu")
    if not cache:
        return torch.cat(list(_extract_shards(backbone, paths, precision)))
    setup = (
        _CACHE_VERSION,
        backbone.name,
        backbone.network,  # Its repr distinguishes custom networks that have no weights.
        backbone.compute_weights_digest(),
        backbone.preprocessing,
        resolve_precision(precision),
    )
    directory = get_cache_directory("features", compute_digest(*setup))
    keys = [compute_digest(get_file_identity(path)) for path in paths]
    return load_cached_rows(directory, paths, keys, lambda missing: _extract_shards(backbone, missing, precision))
