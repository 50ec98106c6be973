"""Reproducible random numbers that leave the caller's random state unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def _combine_seeds(seeds: tuple[int, ...]) -> int:
    for seed in seeds:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"`seed` must be an integer >= 0 (got {seed!r}).")
    return int(np.random.SeedSequence([len(seeds), *seeds]).generate_state(1)[0])


def create_generator(*seeds: int) -> torch.Generator:
    """Returns a CPU generator with an independent stream for each tuple of seeds.

    Pass `device="cpu"` with it, so that the call also works under `torch.set_default_device`.
    """
    return torch.Generator().manual_seed(_combine_seeds(seeds))


def sample_permutation(count: int, *seeds: int) -> torch.Tensor:
    """Returns a seeded permutation of `range(count)`, on the CPU whatever the default device is."""
    return torch.randperm(count, generator=create_generator(*seeds), device="cpu")


@contextmanager
def fork_seeded_rng(*seeds: int) -> Iterator[None]:
    """Seeds the global generators, which initialisers and dropout use, and restores their state on exit."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"):
        (torch if accelerator else torch.default_generator).manual_seed(_combine_seeds(seeds))
        yield
