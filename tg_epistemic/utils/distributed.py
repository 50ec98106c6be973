"""Distributing work among the processes of a launcher such as torchrun."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def join_process_group(device: torch.device) -> tuple[int, int]:
    """Initialises the process group under a launcher, and returns the rank and the world size."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(dist.get_default_backend_for_device(device))
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gather_objects(value: Any) -> list[Any]:
    """Returns the `value` of every process, ordered by rank."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def compute_rows_distributed(compute: Callable[[slice], Tensor]) -> Tensor:
    """Calls `compute` with this process's slice of the rows, and returns all rows. No shared disk is required."""
    world_size = dist.get_world_size()
    try:
        local_result: Tensor | Exception = compute(slice(dist.get_rank(), None, world_size))
    except (OSError, ValueError) as error:  # Raising here would leave the other processes blocked in the gather.
        local_result = error
    results = gather_objects(local_result)
    for result in results:
        if isinstance(result, Exception):
            raise result
    rows = results[0].new_empty(sum(map(len, results)), results[0].size(1))
    for rank, result in enumerate(results):
        rows[rank::world_size] = result
    return rows
