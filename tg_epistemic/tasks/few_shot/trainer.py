"""Training one few-shot method with one head."""

import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from tg_epistemic.backbones import Backbone
from tg_epistemic.data.episodes import EpisodeSampler
from tg_epistemic.methods.few_shot.learners import BaseClasses, JointHead, Learner
from tg_epistemic.methods.few_shot.recipes import Recipe, TrainingProcedure
from tg_epistemic.methods.heads import LINEAR, HeadFactory
from tg_epistemic.methods.problem import Problem
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.few_shot.evaluation import Validation
from tg_epistemic.training.loop import train
from tg_epistemic.utils.seeding import fork_seeded_rng

TrainedLearner = tuple[Learner, dict[str, Any]]


@dataclass
class Trainer:
    """Trains backbones. `overrides` holds the user's schedule fields, and `problem` the base classes' knowledge."""

    experiment: Experiment
    preset: str
    overrides: dict[str, Any]
    base: BaseClasses
    base_digest: str
    validation: Validation
    problem: Problem
    ways: int
    euclidean: bool
    _first_stage: dict[tuple[TrainingProcedure, HeadFactory | None, int], TrainedLearner] = field(default_factory=dict)

    def create_sampler(self, training: TrainingProcedure) -> EpisodeSampler:
        return EpisodeSampler(self.base.labels, self.base.classes, self.ways, *training.recipes[self.preset].episode)

    def train(self, training: TrainingProcedure, factory: HeadFactory | None, seed: int) -> TrainedLearner:
        """The learner at its best step on the validation classes, and a record of its training."""
        if (training, factory, seed) in self._first_stage:
            return self._first_stage[training, factory, seed]
        recipe = training.recipes[self.preset]
        overrides = self.overrides
        record: dict[str, Any] = {}
        backbone = self.experiment.load_backbone(seed).copy_for_training()
        head = None if factory is None else self._build_head(factory, training.head_channels, backbone, recipe, seed)
        if training.first_stage is not None:
            first, record["first_stage"] = self.train(training.first_stage, factory or LINEAR, seed)
            backbone = copy.deepcopy(first.backbone)
            head = None if head is None else copy.deepcopy(first.head)
            overrides = {"steps": overrides["steps"] and -(-overrides["steps"] // 4)}
        schedule = recipe.create_schedule(len(self.base.labels), precision=self.experiment.precision, **overrides)
        with fork_seeded_rng(seed):
            learner = self._build_learner(training, backbone, head)
        resolved_recipe = replace(recipe, schedule=schedule)
        name = factory.name if factory else "none"
        key = (
            training.name,
            factory.get_checkpoint_key(head) if factory and head else name,
            seed,
            resolved_recipe,
            record,
            self.ways,
            learner.metric,
        )
        knowledge = self.problem.knowledge if factory and factory.uses_knowledge else None
        checkpoint = self.experiment.get_checkpoint_path(
            *key, self.base_digest, self.validation.compute_digest(), knowledge
        )
        step, scores = train(
            learner,
            schedule,
            seed,
            lambda: self.validation.compute_best_accuracy(learner),
            checkpoint,
            f"{training.name}+{name}",
        )
        record |= asdict(resolved_recipe) | {"step": step, "validation": scores}
        if training.requires_head:  # Another training may start from it.
            self._first_stage = {(training, factory, seed): (learner, record)}
        return learner, record

    def _build_head(
        self, factory: HeadFactory, channels: int | None, backbone: Backbone, recipe: Recipe, seed: int
    ) -> nn.Module:
        layer = {**({} if factory.is_paper_variant else {"scale": recipe.scale}), **self.experiment.layer}
        problem = replace(self.problem, seed=seed, layer=layer)
        width = channels or backbone.num_features
        head = factory.build(width, problem, projected=channels is not None)
        if not factory.uses_knowledge or factory.is_paper_variant or not recipe.with_linear_head:
            return head
        return JointHead(head, LINEAR.build(width, problem))

    def _build_learner(self, training: TrainingProcedure, backbone: Backbone, head: nn.Module | None) -> Learner:
        base = self.base._replace(smallest_area=training.recipes[self.preset].smallest_area)
        if training.metric is None:
            return training.learner(backbone, head, base)
        metric = "euclidean" if self.euclidean and training.supports_euclidean else training.metric
        return training.learner(backbone, head, base, self.create_sampler(training), metric)
