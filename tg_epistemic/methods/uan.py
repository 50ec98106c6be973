"""The Universal Adaptation Network (You et al. 2019), with any head."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.methods.heads import HeadFactory
from tg_epistemic.methods.problem import FitResult, Problem
from tg_epistemic.training.classification import load_batch
from tg_epistemic.training.heads import compute_head_loss
from tg_epistemic.training.loop import Objective, Schedule, Step, train
from tg_epistemic.utils.seeding import fork_seeded_rng

BOTTLENECK_CHANNELS = 256
SCHEDULE = Schedule(steps=600, lr=0.01, batch_size=36, optimizer="nesterov", decay="inverse")
_SOURCE_TEMPERATURE = 10.0


class Standardize(nn.Module):
    """Subtracts the source features' mean and divides by their overall scale, so that one learning rate applies."""

    center: Tensor
    scale: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", x.mean(0))
        self.register_buffer("scale", (x - x.mean(0)).square().mean().sqrt().clamp(min=1e-30) * 2)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.center) / self.scale


def _build_discriminator() -> nn.Module:
    hidden = [[nn.Linear(width, 1024), nn.ReLU(), nn.Dropout(0.5)] for width in (BOTTLENECK_CHANNELS, 1024)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(1024, 1), nn.Flatten(0))


def compute_normalized_entropy(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.float().softmax(1)).sum(1) / math.log(logits.size(1))


def normalize_batch_weights(scores: Tensor) -> Tensor:
    """Min-max scales `scores` within the batch, then rescales them to a mean of 1. Equal scores get equal weights."""
    shifted = scores.detach() - scores.detach().min()
    return (shifted / shifted.mean()).nan_to_num(1.0)


def reverse_gradient(x: Tensor, strength: float) -> Tensor:
    return x.detach() - strength * (x - x.detach())


class UAN(Objective):
    """Aligns the domains adversarially, weighting each image by how likely its class is shared.

    Args:
        head: Takes `BOTTLENECK` channels.
        source: Features, or images if there is a `backbone`.
        labels: The source labels.
        target: As `source`.
        standardize: Made from the source's frozen features.
        backbone: Trained at a tenth of the learning rate.
    """

    def __init__(
        self,
        head: nn.Module,
        source: Tensor | DecodedImageDataset,
        labels: Tensor,
        target: Tensor | DecodedImageDataset,
        standardize: Standardize,
        backbone: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone or nn.Identity()
        self.bottleneck = nn.Sequential(standardize, nn.Linear(len(standardize.center), BOTTLENECK_CHANNELS))
        self.head = head
        self.adversarial_discriminator = _build_discriminator()
        self.domain_discriminator = _build_discriminator()
        self.source = source
        self.labels = labels
        self.target = target

    def get_lr_multipliers(self) -> dict[str, float]:
        return {"backbone.": 0.1}

    def forward(self, step: Step) -> Tensor:
        index = step.sample_batch(len(self.source))
        unlabelled = step.sample_batch(len(self.target), stream=1)
        batches = load_batch(self.source, index, step, 0.5), load_batch(self.target, unlabelled, step, 0.5)
        x = self.bottleneck(self.backbone(torch.cat(batches)))
        n = len(index)
        logits = self.head(x[:n])
        with torch.no_grad():
            target_logits = self.head(x[n:])
        domain_logits = self.domain_discriminator(x.detach()).float()
        source_probability = domain_logits.sigmoid()
        weights = torch.cat(
            [
                normalize_batch_weights(
                    compute_normalized_entropy(logits / _SOURCE_TEMPERATURE) - source_probability[:n]
                ),
                normalize_batch_weights(source_probability[n:] - compute_normalized_entropy(target_logits)),
            ]
        )
        adversarial_logits = self.adversarial_discriminator(
            reverse_gradient(x, 2 / (1 + math.exp(-10 * step.progress)) - 1)
        ).float()
        domain = (torch.arange(len(x), device=x.device) < n).float()
        losses = weights * F.binary_cross_entropy_with_logits(adversarial_logits, domain, reduction="none")
        losses = losses + F.binary_cross_entropy_with_logits(domain_logits, domain, reduction="none")
        return (
            compute_head_loss(self.head, logits, self.labels[index].to(x.device), x[:n])
            + losses[:n].mean()
            + losses[n:].mean()
        )

    @torch.no_grad()
    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and UAN's own score, which is low for images of unknown classes."""
        parts = []
        for batch in features.split(2 * SCHEDULE.batch_size):
            x = self.bottleneck(batch.to(next(self.parameters()).device))
            logits = self.head(x)
            parts.append(
                (logits.cpu(), (self.domain_discriminator(x).sigmoid() - compute_normalized_entropy(logits)).cpu())
            )
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def fit_uan(factory: HeadFactory, problem: Problem) -> FitResult:
    """Trains UAN with that head. With the option `threshold` it rejects by its own score, as its paper does."""
    assert problem.unlabelled is not None
    x = problem.x
    y = problem.y
    seed = problem.seed
    finetuning = problem.finetuning
    head = factory.build(BOTTLENECK_CHANNELS, problem, projected=True)
    schedule = replace(SCHEDULE, steps=problem.options.get("steps") or SCHEDULE.steps)
    backbone = None
    checkpoint = None
    inputs: tuple[Tensor | DecodedImageDataset, Tensor | DecodedImageDataset] = x, problem.unlabelled
    if finetuning is not None:
        backbone = finetuning.backbone.copy_for_training()
        schedule = finetuning.create_schedule(schedule)
        inputs = finetuning.load_images(finetuning.labelled), finetuning.load_images(finetuning.unlabelled)
        knowledge = problem.knowledge if factory.uses_knowledge else None
        checkpoint = finetuning.checkpoint(
            "uan", factory.get_checkpoint_key(head), seed, schedule, x, y, problem.unlabelled, knowledge
        )
    with fork_seeded_rng(seed):
        network = UAN(head, inputs[0], y, inputs[1], Standardize(x), backbone)
    train(network, schedule, seed, None, checkpoint, f"uan-{factory.name}")
    fitted = FitResult(lambda batch: network.predict(batch)[0], backbone=backbone, config={"steps": schedule.steps})
    if (threshold := problem.options.get("threshold")) is None:
        return fitted
    config = {"steps": schedule.steps, "selection": f"last step; threshold {threshold}"}
    return replace(fitted, margins=lambda _, batch: network.predict(batch)[1] - threshold, config=config)
