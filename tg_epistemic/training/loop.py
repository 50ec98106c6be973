"""The training loop. It runs on a CPU, a GPU, or under `accelerate launch` and `torchrun`.

It creates no `Accelerator`, because all of those in a process share their settings, and the caller may have one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from tg_epistemic.training.checkpoints import TrainingState, read_checkpoint
from tg_epistemic.utils.devices import disable_tf32, get_default_device, use_precision
from tg_epistemic.utils.distributed import join_process_group
from tg_epistemic.utils.messages import check_choice, check_positive, track_progress
from tg_epistemic.utils.seeding import fork_seeded_rng, sample_permutation

_sample_permutation_cached = lru_cache(maxsize=8)(sample_permutation)
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: min(1, progress / 0.03 + 0.01) * (1 + math.cos(math.pi * progress)) / 2,
    "inverse": lambda progress: (1 + 10 * progress) ** -0.75,
    "step": lambda progress: 1 if progress < 0.9 else 0.1,
    "constant": lambda progress: 1,
}


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of a training run.

    Attributes:
        steps: The number of optimiser steps.
        lr: The peak learning rate.
        batch_size: The total over all processes.
        optimizer: `sgd` or `nesterov`, with momentum 0.9, or `adamw`.
        weight_decay: As the optimiser defines it.
        decay: `cosine` after a short warm-up, UAN's `inverse`, a tenth for the last `step`, or `constant`.
        precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it.
        check_every: The steps between validations and checkpoints.
    """

    steps: int
    lr: float
    batch_size: int = 128
    optimizer: str = "sgd"
    weight_decay: float = 5e-4
    decay: str = "cosine"
    precision: str = "float32"
    check_every: int = 250

    def __post_init__(self) -> None:
        check_positive(steps=self.steps, lr=self.lr, batch_size=self.batch_size, check_every=self.check_every)
        check_choice("optimizer", self.optimizer, ("sgd", "nesterov", "adamw"))
        check_choice("decay", self.decay, _DECAYS)


@dataclass(frozen=True)
class Step:
    """One step of one process. Its batch and its random numbers depend on nothing else, so a run can resume."""

    number: int
    schedule: Schedule
    seed: int
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def progress(self) -> float:
        """The completed fraction of the schedule."""
        return self.number / self.schedule.steps

    def sample_batch(self, size: int, stream: int = 0) -> Tensor:
        """Returns this process's part of the next indices of shuffled epochs over `size` samples."""
        count = max(min(self.schedule.batch_size, size), self.world_size)
        epoch, start = divmod(self.number * count, size)
        epochs = range(epoch, epoch + math.ceil((start + count) / size))
        orders = [_sample_permutation_cached(size, self.seed, stream, number) for number in epochs]
        return torch.cat([orders[0][start:], *orders[1:]])[self.rank : count : self.world_size]


class Objective(nn.Module):
    """Holds the models and the data. `forward(step)` draws a batch and returns its loss.

    Attributes:
        distributed: Whether a launcher's processes share each batch. Otherwise each one trains alone.
    """

    distributed = True

    def get_lr_multipliers(self) -> dict[str, float]:
        """Returns learning-rate multipliers by prefix of the parameters' names. The longest matching prefix applies."""
        return {}

    def after_step(self, step: Step) -> None:
        """Runs after the optimiser has updated the weights."""


def train(
    objective: Objective,
    schedule: Schedule,
    seed: int = 0,
    validate: Callable[[], float] | None = None,
    checkpoint: Path | None = None,
    description: str = "Training",
) -> tuple[int, list[float]]:
    """Trains `objective` and leaves it in eval mode on the device.

    Args:
        objective: The models and their loss.
        schedule: The hyperparameters.
        seed: The seed of the batches and of every other random draw.
        validate: Returns a score. If given, the weights of the step with the highest score are kept.
        checkpoint: A file to save to. If it exists, training resumes, to the same result as without interruption.
        description: The label of the progress bar.

    Returns:
        The step whose weights were kept, which may be 0, and the validation scores.
    """
    device = get_default_device()
    rank, world_size = join_process_group(device) if objective.distributed else (0, 1)
    optimizer = _create_optimizer(objective.to(device), schedule)
    state = TrainingState(objective, optimizer)
    if saved := checkpoint and read_checkpoint(checkpoint, broadcast=world_size > 1):
        state.restore(saved)
    elif validate:
        objective.eval()
        state.record_score(validate())
    first_step = state.step
    scheduler = LambdaLR(optimizer, lambda count: _DECAYS[schedule.decay]((first_step + count) / schedule.steps))
    model: nn.Module = objective.train()
    if world_size > 1:
        model = nn.parallel.DistributedDataParallel(objective)
    for number in track_progress(range(first_step, schedule.steps), description, unit="step"):
        step = Step(number, schedule, seed, device, rank, world_size)
        with fork_seeded_rng(seed, number, rank), torch.enable_grad(), disable_tf32(device.type):
            with use_precision(device, schedule.precision):
                loss = model(step)
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        scheduler.step()
        objective.after_step(step)
        state.step = number + 1
        if state.step % schedule.check_every == 0 or state.step == schedule.steps:
            loss = loss.detach()
            if world_size > 1:
                _sync_loss_and_buffers(objective, loss)
            if not loss.isfinite():
                raise ValueError(
                    f"{description}: the loss is not finite at step {state.step}. Lower the learning rate."
                )
            if validate:
                objective.eval()
                state.record_score(validate())
            if checkpoint and rank == 0:
                state.save(checkpoint)
            objective.load_state_dict(objective.state_dict())  # Drops cached values, which a resumed run lacks too.
            objective.train()
    optimizer.zero_grad()
    objective.eval()
    state.restore_best()
    return state.step, state.scores


def _create_optimizer(objective: Objective, schedule: Schedule) -> torch.optim.Optimizer:
    multipliers = objective.get_lr_multipliers()
    parameters_by_lr: dict[float, list[Tensor]] = {}
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            multiplier = multipliers.get(max(filter(name.startswith, multipliers), key=len, default=""), 1.0)
            parameters_by_lr.setdefault(schedule.lr * multiplier, []).append(parameter)
    groups = [{"params": params, "lr": lr} for lr, params in parameters_by_lr.items()]
    if schedule.optimizer == "adamw":
        return torch.optim.AdamW(groups, weight_decay=schedule.weight_decay, fused=True)
    nesterov = schedule.optimizer == "nesterov"
    return torch.optim.SGD(groups, momentum=0.9, weight_decay=schedule.weight_decay, nesterov=nesterov, fused=True)


def _sync_loss_and_buffers(objective: Objective, loss: Tensor) -> None:
    """Makes the loss and the batch-norm statistics equal in all processes, so that they take the same branches."""
    dist.all_reduce(loss)
    for buffer in objective.buffers():
        dist.broadcast(buffer, 0)
