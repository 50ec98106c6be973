"""The supervised stage of SMKD (Lin et al. 2023), with a class head on its bottleneck."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tg_epistemic.backbones import Backbone
from tg_epistemic.backbones.tokens import read_tokens
from tg_epistemic.data.episodes import EpisodeSampler
from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.methods.few_shot.learners import BaseClasses, Learner
from tg_epistemic.training.loop import Step

BOTTLENECK_CHANNELS = 256
_HIDDEN_CHANNELS = 2048
_OUTPUT_CHANNELS = 8192
_BACKBONE_LR_MULTIPLIER = 0.02  # Only the backbone starts from trained weights.
_MASK_RATIO = 0.3
_PATCH_WEIGHT = 0.45
_STUDENT_TEMPERATURE = 0.1
_TEACHER_TEMPERATURE = 0.04
_MIN_LOGIT_STD = 4.0  # The minimum standard deviation of the teacher's logits.
_CENTER_MOMENTUM = 0.9
_TEACHER_WINDOW_FRACTION = 0.1  # The teacher averages over about this fraction of the run, but at most over 250 steps.


class ProjectedViT(nn.Module):
    """A ViT and its projection. `forward` joins the class token and the attention-weighted patches."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        layers = (
            nn.Linear(backbone.num_features, _HIDDEN_CHANNELS),
            nn.GELU(),
            nn.Linear(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS),
            nn.GELU(),
        )
        self.bottleneck = nn.Sequential(*layers, nn.Linear(_HIDDEN_CHANNELS, BOTTLENECK_CHANNELS))
        for parameter in self.bottleneck.parameters():
            (nn.init.orthogonal_ if parameter.dim() == 2 else nn.init.zeros_)(parameter)
        self.outputs = nn.Parameter(torch.randn(_OUTPUT_CHANNELS, BOTTLENECK_CHANNELS) / BOTTLENECK_CHANNELS**0.5)

    def project(self, bottleneck: Tensor) -> Tensor:
        return (F.normalize(bottleneck, dim=-1) @ F.normalize(self.outputs).T).float()

    def forward(self, pixels: Tensor) -> Tensor:
        cls, patches, attention = read_tokens(self.backbone, pixels, attention=True)
        assert attention is not None
        pooled = (attention.unsqueeze(1) @ patches).squeeze(1)
        return torch.cat([F.normalize(cls.float()), F.normalize(pooled.float())], 1)


class SMKD(Learner):
    """A student with masked patches learns the teacher's view of another image of the same class.

    The teacher is the student's moving average, and is the model that is evaluated.
    """

    centers: Tensor  # Running means of the teacher's outputs, for class tokens and for patches.

    def __init__(self, backbone: Backbone, head: nn.Module | None, base: BaseClasses) -> None:
        super().__init__(backbone, head, base)
        self.student = ProjectedViT(backbone)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.mask_token = nn.Parameter(torch.zeros(backbone.num_features))
        self.register_buffer("centers", torch.zeros(2, _OUTPUT_CHANNELS))
        self.pairs = EpisodeSampler(base.labels, base.classes, ways=2, shots=1, queries=1)

    def get_lr_multipliers(self) -> dict[str, float]:
        return {"backbone.": _BACKBONE_LR_MULTIPLIER}

    def forward(self, step: Step) -> Tensor:
        episodes = self.pairs.sample(max(1, step.schedule.batch_size // (4 * step.world_size)))
        index = torch.cat([episodes.support.flatten(), episodes.query.flatten()])
        images = self.load_images(index, step)
        cls, patches, _ = read_tokens(self.student.backbone, images, self.mask_token, _MASK_RATIO)
        with torch.no_grad():
            paired_images = images.roll(len(index) // 2, 0)
            teacher_cls, teacher_patches, _ = read_tokens(self.teacher.eval().backbone, paired_images)
            match = (F.normalize(teacher_patches, dim=2) @ F.normalize(patches, dim=2).mT).argmax(2, keepdim=True)
        bottleneck = self.student.bottleneck(cls)
        matched = self.student.bottleneck(patches.gather(1, match.expand_as(patches)))
        patch_loss = self._distil(matched.flatten(0, 1), teacher_patches.flatten(0, 1), 1, step)
        return (
            self._distil(bottleneck, teacher_cls, 0, step)
            + _PATCH_WEIGHT * patch_loss
            + self.compute_head_loss(bottleneck, index)
        )

    def _distil(self, bottleneck: Tensor, teacher_tokens: Tensor, center_index: int, step: Step) -> Tensor:
        with torch.no_grad():
            outputs = self.teacher.project(self.teacher.bottleneck(teacher_tokens))
            mean = outputs.mean(0) / step.world_size
            if step.world_size > 1:
                torch.distributed.all_reduce(mean)
            self.centers[center_index].lerp_(mean, 1 - _CENTER_MOMENTUM if step.number else 1)
            outputs = outputs - self.centers[center_index]
            # A new projection's outputs are nearly equal, and distilling flat targets would collapse the backbone.
            temperature = (outputs.std(1, keepdim=True) / _MIN_LOGIT_STD).clamp(1e-6, _TEACHER_TEMPERATURE)
            target = (outputs / temperature).softmax(1)
        return F.cross_entropy(self.student.project(bottleneck) / _STUDENT_TEMPERATURE, target)

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        rate = (
            min(1, max(1 / 250, 1 / (_TEACHER_WINDOW_FRACTION * step.schedule.steps)))
            * (1 + math.cos(math.pi * step.progress))
            / 2
        )
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.student.parameters()), rate)

    def extract_features(self, pixels: DecodedImageDataset, precision: str, index: Tensor | None = None) -> Tensor:
        return pixels.encode(self.teacher, precision, index)
