"""Running the few-shot methods, and recording how each does on the episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.data.duplicates import count_duplicates, find_duplicate_groups
from tg_epistemic.data.few_shot_sets import Split
from tg_epistemic.data.images import read_pixels
from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph, wordnet
from tg_epistemic.knowledge.names import select_descriptions
from tg_epistemic.methods.builtin import BUILTIN_METHODS
from tg_epistemic.methods.few_shot.learners import BaseClasses
from tg_epistemic.methods.few_shot.matching import compute_confidence_interval
from tg_epistemic.methods.few_shot.recipes import TrainingProcedure
from tg_epistemic.methods.heads import HeadFactory
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import Problem
from tg_epistemic.tasks.datasets import Samples
from tg_epistemic.tasks.execution import find_unmet_requirement
from tg_epistemic.tasks.few_shot.episodes import evaluate_method_on_episodes
from tg_epistemic.tasks.few_shot.evaluation import EpisodeScores, Evaluator, Protocol, Validation, sample_base_index
from tg_epistemic.tasks.few_shot.trainer import Trainer
from tg_epistemic.tasks.inputs import Inputs, create_requirement_check
from tg_epistemic.tasks.results import Result
from tg_epistemic.utils.messages import track_progress

_THUMBNAIL_SIZE = 16


def uses_knowledge(head: Method | None) -> bool:
    """Returns whether a head's module takes the class knowledge."""
    return head is not None and head.head is not None and head.head.uses_knowledge


@dataclass
class Comparison:
    """Evaluates a run's methods.

    Attributes:
        inputs: The run's inputs.
        splits: The training, validation and test splits.
        tests: The test sets, by the suffix of their settings.
        problems: A template problem for each test set.
        episode_methods: The methods that are fitted on each episode.
        protocol: The episodes' sizes.
        config: Recorded with each result.
    """

    inputs: Inputs
    splits: Mapping[str, Samples]
    tests: Mapping[str, Samples]
    problems: Mapping[str, Problem]
    episode_methods: Sequence[Method]
    protocol: Protocol
    config: dict[str, Any]

    def test_frozen(self) -> None:
        """Tests on frozen features, centred on the base classes unless they are aligned with the knowledge."""
        inputs = self.inputs
        base = None if inputs.aligned else self.splits.get("train")
        center = 0 if base is None else inputs.load_features(base.subset(sample_base_index(base.labels))).mean(0)
        config = {"centered": base is not None, "selection": "no test labels"}
        self.tests = {
            name: self._remove_duplicates(test, inputs.load_features(test)) for name, test in self.tests.items()
        }
        for test_name, test in self.tests.items():
            x = inputs.load_features(test) - center
            for seed in inputs.experiment.seed_list:
                self._test_episode_methods("", test_name, x, seed, config)

    def train_and_test(
        self,
        runs: Sequence[tuple[Method | None, TrainingProcedure]],
        preset: str,
        overrides: dict[str, Any],
        euclidean: bool,
    ) -> None:
        """Trains a backbone for each head and procedure of `runs`, and tests it. Checkpoints resume the training."""
        experiment = self.inputs.experiment
        backbone = experiment.load_backbone()
        trainer = self._create_trainer(preset, overrides, euclidean)
        baselines: dict[TrainingProcedure, str] = {}
        for head, training in runs:
            training.check(backbone)
            if training.metric:
                trainer.create_sampler(training)
            if not uses_knowledge(head):
                baselines.setdefault(training, _format_run_name(head, training))
        knowledge = None
        vectors = {}
        if any(uses_knowledge(head) for head, _ in runs):
            knowledge = self._with_wordnet(trainer.problem.knowledge)
            vectors = {name: problem.knowledge.embeddings for name, problem in self.problems.items()}
        self.tests = {name: self._remove_duplicate_images(test) for name, test in self.tests.items()}
        pixels = {name: DecodedImageDataset(part.paths, backbone.preprocessing) for name, part in self.tests.items()}
        for images in (trainer.base.pixels, trainer.validation.pixels, *pixels.values()):
            images.decode()

        for seed, (head, training) in track_progress(list(product(experiment.seed_list, runs)), "Runs"):
            method = replace(head or BUILTIN_METHODS[training.name], name=_format_run_name(head, training))
            with experiment.isolate_failure(method.name):
                learner, config = trainer.train(training, method.head, seed)
                evaluator = Evaluator(learner, _get_head_knowledge(method.head, knowledge, seed), trainer.validation)
                config = config | {"centered": evaluator.centered, "wordnet": bool(knowledge and knowledge.hierarchy)}
                config["selection"] = "the step and the centring on validation classes"
                for test_name, test in self.tests.items():
                    x = learner.extract_features(pixels[test_name], experiment.precision)
                    for scores in evaluator.test(test, x, vectors.get(test_name), self.protocol, seed):
                        baseline_setting = self.protocol.format_setting(scores.shots, test_name)
                        baseline = experiment.find_result(baselines.get(training, ""), baseline_setting, seed)
                        suffixes = ["+names" if scores.names and scores.shots else "", test_name]
                        self._record(method, scores, suffixes, seed, config, baseline if scores.shots else None)
                    centered_config = config | {"centered": True}
                    self._test_episode_methods(
                        f"{method.name}/", test_name, x - evaluator.center, seed, centered_config
                    )

    def _remove_duplicates(self, samples: Samples, x: Tensor) -> Samples:
        """Keeps one sample of each group of duplicates, so that no query repeats a support sample."""
        groups = find_duplicate_groups(x, samples.labels)
        self.config["duplicates"] = self.config.get("duplicates", 0) + count_duplicates(groups)
        return samples.subset(groups.unique())

    def _remove_duplicate_images(self, images: Samples) -> Samples:
        """Compares thumbnails, since the episodes must not depend on any of the trained backbones."""
        preprocessing = self.inputs.experiment.load_backbone().preprocessing
        batches = (read_pixels(paths, preprocessing).float() for paths in batched(images.paths, 1024))
        thumbnails = torch.cat([F.adaptive_avg_pool2d(batch, _THUMBNAIL_SIZE) for batch in batches])
        return self._remove_duplicates(images, thumbnails)

    def _create_trainer(self, preset: str, overrides: dict[str, Any], euclidean: bool) -> Trainer:
        experiment = self.inputs.experiment
        preprocessing = experiment.load_backbone().preprocessing
        train = _to_split(self.splits["train"])
        val = _to_split(self._remove_duplicate_images(self.splits["val"]))
        base = BaseClasses(DecodedImageDataset(train.images, preprocessing), train.labels, train.classes, 1.0)
        val_pixels = DecodedImageDataset(val.images, preprocessing)
        validation = Validation(val, val_pixels, self.protocol, experiment.precision)
        problem = self.inputs.create_problem(train.classes)
        ways = self.protocol.ways
        return Trainer(
            experiment, preset, overrides, base, train.compute_digest(), validation, problem, ways, euclidean
        )

    def _test_episode_methods(self, prefix: str, test_name: str, x: Tensor, seed: int, config: dict[str, Any]) -> None:
        experiment = self.inputs.experiment
        test = self.tests[test_name]
        problem = replace(self.problems[test_name], seed=seed)
        methods = [replace(method, name=prefix + method.name) for method in self.episode_methods]
        is_available = create_requirement_check(replace(problem, load_prior=lambda: None))
        zero_shot_methods = [m for m in methods if problem.aligned and not find_unmet_requirement(m, is_available)]
        imbalance_flags = (False, True) if self.protocol.imbalance else (False,)
        for imbalanced, shots in product(imbalance_flags, self.protocol.shots):
            suffixes = ["imbalanced" if imbalanced else "", test_name]
            setting = self.protocol.format_setting(shots, *suffixes)
            supported = methods if shots else zero_shot_methods
            pending = [method for method in supported if not experiment.find_result(method.name, setting, seed)]
            if not pending:
                continue
            episodes = self.protocol.sample_mixed_episodes(test, shots, imbalanced, seed)
            protocol = {"imbalance": self.protocol.imbalance} if imbalanced else {}
            for method in pending:
                with experiment.isolate_failure(method.name):
                    accuracies = evaluate_method_on_episodes(method, x, episodes, problem, test.classes)
                    scores = EpisodeScores(shots, False, accuracies)
                    self._record(method, scores, suffixes, seed, config | {"protocol": protocol})

    def _record(
        self,
        method: Method,
        scores: EpisodeScores,
        suffixes: Sequence[str],
        seed: int,
        config: dict[str, Any],
        baseline: Result | None = None,
    ) -> None:
        accuracies = scores.accuracies
        metrics = {"accuracy": float(accuracies.mean()), "interval": compute_confidence_interval(accuracies)}
        if scores.uncentered is not None:
            metrics["uncentered_accuracy"] = float(scores.uncentered.mean())
        if baseline is not None:
            gains = accuracies - accuracies.new_tensor(baseline.episodes)
            metrics |= {"gain": float(gains.mean()), "gain_interval": compute_confidence_interval(gains)}
        setting = self.protocol.format_setting(scores.shots, *suffixes)
        config = self.config | config | {"shots": scores.shots}
        self.inputs.experiment.record(method, setting, seed, metrics, config, accuracies.tolist())

    def _with_wordnet(self, knowledge: KnowledgeGraph) -> KnowledgeGraph:
        """For testing only: with the hierarchy of old and new classes, if they are named by their WordNet ids."""
        classes = [*knowledge.names, *(name for test in self.tests.values() for name in test.classes)]
        if self.inputs.given_knowledge is not None or (hierarchy := build_wordnet_hierarchy(classes)) is None:
            return knowledge
        descriptions = select_descriptions(hierarchy.names, self.inputs.experiment.descriptions)
        return replace(
            knowledge, hierarchy=hierarchy, hierarchy_embeddings=hierarchy.vectors(knowledge.vectors, descriptions)
        )


def build_wordnet_hierarchy(classes: Sequence[str]) -> Hierarchy | None:
    """`None` unless WordNet is installed and most classes are its ids. The others become nodes without edges."""
    classes = list(dict.fromkeys(classes))
    ids = list(filter(wordnet.is_id, classes))
    if 2 * len(ids) <= len(classes) or not wordnet.is_installed():
        return None
    known = Hierarchy.from_wordnet(ids)
    return Hierarchy([*known.names, *(name for name in classes if not wordnet.is_id(name))], known.edge_index)


def _format_run_name(head: Method | None, training: TrainingProcedure) -> str:
    return f"{training.name}+{head.head.name if head and head.head else 'none'}"


def _get_head_knowledge(head: HeadFactory | None, knowledge: KnowledgeGraph | None, seed: int) -> KnowledgeGraph | None:
    """Returns the knowledge from which the head predicts prototypes of new classes, if it can."""
    if head is None or knowledge is None:
        return knowledge
    return head.apply_control(knowledge, seed) if head.has_semantic_vectors else None


def _to_split(images: Samples) -> Split:
    return Split(images.paths, images.labels, images.classes)
