"""The few-shot methods' training objectives."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tg_epistemic.backbones import Backbone
from tg_epistemic.data.episodes import EpisodeSampler
from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.methods.few_shot.matching import compute_episode_logits
from tg_epistemic.training.classification import load_batch
from tg_epistemic.training.heads import compute_head_loss
from tg_epistemic.training.loop import Objective, Step
from tg_epistemic.utils.devices import disable_mixed_precision

_INITIAL_SCALE = 10.0
_KNOWLEDGE_WEIGHT = 2.0


class BaseClasses(NamedTuple):
    """The training images, with the minimum area of their random crops."""

    pixels: DecodedImageDataset
    labels: Tensor
    classes: list[str]
    smallest_area: float


class JointHead(nn.Module):
    """A knowledge head that is trained jointly with a linear head."""

    def __init__(self, head: nn.Module, linear: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x)

    def loss(self, logits: Tensor, y: Tensor, features: Tensor) -> Tensor:
        return _KNOWLEDGE_WEIGHT * compute_head_loss(self.head, logits, y, features) + F.cross_entropy(
            self.linear(features), y
        )


class Learner(Objective):
    """Classifier-Baseline: the head's loss on the base classes. The other methods build on it."""

    metric = "cosine"

    def __init__(self, backbone: Backbone, head: nn.Module | None, base: BaseClasses) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.base = base

    def forward(self, step: Step) -> Tensor:
        index = step.sample_batch(len(self.base.labels))
        return self.compute_head_loss(self.backbone(self.load_images(index, step)), index)

    def load_images(self, index: Tensor, step: Step) -> Tensor:
        return load_batch(self.base.pixels, index, step, self.base.smallest_area)

    def compute_head_loss(self, features: Tensor, index: Tensor) -> Tensor:
        if self.head is None:
            return features.new_zeros(())
        return compute_head_loss(self.head, self.head(features), self.base.labels[index].to(features.device), features)

    def get_scale(self) -> Tensor:
        return torch.ones(())

    def extract_features(self, pixels: DecodedImageDataset, precision: str, index: Tensor | None = None) -> Tensor:
        """The features that episodes compare."""
        return pixels.encode(self.backbone, precision, index)


class EpisodicLearner(Learner):
    """The loss on episodes, with a learned scale. A head is trained on the same images, by their base classes."""

    def __init__(
        self, backbone: Backbone, head: nn.Module | None, base: BaseClasses, sampler: EpisodeSampler, metric: str
    ) -> None:
        super().__init__(backbone, head, base)
        self.sampler = sampler
        self.metric = metric
        self.log_scale = nn.Parameter(torch.zeros(()))

    def get_scale(self) -> Tensor:
        return _INITIAL_SCALE * self.log_scale.exp()

    def forward(self, step: Step) -> Tensor:
        ways = self.sampler.ways
        shots = self.sampler.shots
        queries = self.sampler.queries
        episodes = self.sampler.sample(max(1, step.schedule.batch_size // (ways * (shots + queries) * step.world_size)))
        index = torch.cat([episodes.support, episodes.query], 2)
        features = self.backbone(self.load_images(index.flatten(), step))
        support, query = features.float().unflatten(0, index.shape).split([shots, queries], 2)
        with disable_mixed_precision(features):
            logits = compute_episode_logits(support, query.flatten(1, 2), self.metric, self.get_scale())
        targets = torch.arange(ways, device=step.device).repeat_interleave(queries).repeat(len(index))
        return F.cross_entropy(logits.flatten(0, 1), targets) + self.compute_head_loss(features, index.flatten())
