"""Testing the zero-shot methods at one seed."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.data.duplicates import count_duplicates, find_duplicate_groups
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import FitResult, Problem, Requirement, Scorer
from tg_epistemic.methods.taxonomy import ZeroShot
from tg_epistemic.tasks.datasets import Samples
from tg_epistemic.tasks.execution import compute_logits, fit_method, get_method_features
from tg_epistemic.tasks.metrics import compute_class_accuracies, compute_ranks
from tg_epistemic.tasks.shots import append_shots
from tg_epistemic.tasks.zero_shot import classifiers
from tg_epistemic.tasks.zero_shot.calibration import SeenMargins, compute_generalized_metrics, find_best_offset
from tg_epistemic.tasks.zero_shot.classes import ClassPartition, SeenSamples
from tg_epistemic.utils.seeding import create_generator, sample_permutation
from tg_epistemic.utils.storage import compute_digest, write_tensors
from tg_epistemic.utils.weights import to_checkpoint_format

HIT_RANKS = (1, 2, 5, 10, 20)
CALIBRATED_METRICS = ("seen_accuracy", "unseen_accuracy", "h_score")
_CALIBRATION_FOLDS = 5
_LOGITS_PER_BATCH = 2**24
FeatureLoader = Callable[[Samples], Tensor]


@dataclass
class Trial:
    """Evaluates methods at one seed. Logits list the seen classes, then the unseen classes.

    A transductive method receives the unseen classes alone, since all its unlabelled samples belong to those.
    """

    classes: ClassPartition
    unseen: Samples
    seen: SeenSamples | None
    seed: int
    steps: int
    lr: float
    finetune_steps: int | None
    config: dict[str, Any]
    seen_data: list[str]

    def __post_init__(self) -> None:
        classes = self.classes
        self.inputs = classes.inputs
        if self.seen is not None:
            self.seen = SeenSamples(*(part.with_classes(classes.seen) for part in self.seen))
        self.load_taxonomy = None
        if classes.has_classifier:
            training = self.seen.training if self.seen else None
            self.load_taxonomy = classes.create_taxonomy_loader(training, self.steps, self.lr, self.seed)
        self.x = self.inputs.load_features(self.unseen)
        self.generalized_problem = self._create_problem(classes.seen, classes.unseen, self.load_taxonomy)
        self.unseen_problem = self._create_problem([], classes.unseen, self.load_taxonomy)

    def run(self, method: Method, shots: int, max_shots: int) -> None:
        """Records the method's results. All positive `shots` share a test set, which excludes `max_shots` a class."""
        problem = self.unseen_problem if method.transductive else self.generalized_problem
        num_seen = problem.num_seen
        test_mask = torch.ones(len(self.x), dtype=torch.bool)
        duplicate_count = self.config["duplicates"]
        if shots:
            ranks = sample_class_ranks(self.unseen.labels, create_generator(self.seed), self._unseen_groups)
            test_mask = ranks >= max_shots
            example_mask = (ranks < shots) & (self._unseen_groups == torch.arange(len(ranks)))
            duplicate_count += count_duplicates(self._unseen_groups)
            x = torch.cat([problem.x, self.x[example_mask]])
            y = torch.cat([problem.y, self.unseen.labels[example_mask] + num_seen])
            problem = replace(problem, x=x, y=y, shared={})
        elif self.finetune_steps and self.seen and not method.uses_labels and not method.transductive:
            finetuning = self.inputs.create_finetuning(self.seen.training, self.finetune_steps)
            problem = replace(problem, finetuning=finetuning)
        fitted = fit_method(method, problem, self.x[test_mask])
        self._save_artifacts(method, fitted)

        def load_features(samples: Samples) -> Tensor:
            return get_method_features(fitted, problem, self.inputs.load_features(samples), samples)

        x = load_features(self.unseen)[test_mask]
        y = self.unseen.labels[test_mask] + num_seen
        protocol: dict[str, Any] = {"most shots": max_shots} if shots else {}
        config = self.config | {"shots": shots, "selection": "last step", "protocol": protocol} | dict(fitted.config)
        config["duplicates"] = duplicate_count
        records = {"unseen": (_compute_hit_metrics(fitted, problem, x, y, first_class=num_seen), config)}
        has_seen_classifier = num_seen and (self.seen or Requirement.LABELS not in method.requirements)
        if has_seen_classifier and compute_logits(fitted, x[:1], problem)[:, :num_seen].isfinite().any():
            metrics = _compute_hit_metrics(fitted, problem, x, y)
            seen_protocol = {
                "seen classes": compute_digest(sorted(self.classes.seen))[:16],
                "seen data": self.seen_data,
            }
            config = config | {"protocol": protocol | seen_protocol}
            if self.seen and not shots:
                offset = self._calibrate_offset(method, load_features)
                test_x = torch.cat([load_features(self.seen.test), x])
                test_y = torch.cat([self.seen.test.labels, y])
                metrics |= compute_generalized_metrics(_compute_margins(fitted, problem, test_x, test_y), offset)
                config |= {"offset": offset, "calibrated_metrics": list(CALIBRATED_METRICS)}
                config["selection"] = "last step; the offset by cross-validation over the seen classes"
            records["generalized"] = metrics, config
        for setting, (metrics, config) in records.items():
            self.inputs.experiment.record(method, append_shots(setting, shots or None), self.seed, metrics, config)

    @cached_property
    def _unseen_groups(self) -> Tensor:
        return find_duplicate_groups(self.x, self.unseen.labels)

    def _create_problem(
        self, seen: Sequence[str], unseen: Sequence[str], load_taxonomy: Callable[[bool], ZeroShot] | None
    ) -> Problem:
        classes = [*seen, *unseen]
        template = self.inputs.create_problem(classes, seed=self.seed, num_seen=len(seen), load_taxonomy=load_taxonomy)
        if not (self.seen and seen):
            return replace(template, x=self.x[:0])
        training = self.seen.training.with_classes(seen)
        return replace(template, x=self.inputs.load_features(training), y=training.labels)

    @cached_property
    def _calibration_folds(self) -> list[tuple[Problem, Samples]]:
        """Problems with their test sets. Each seen class with samples is treated as unseen in exactly one."""
        assert self.seen is not None
        names = self.classes.seen
        present = self.seen.training.labels.unique()
        shuffled = present[sample_permutation(len(present), self.seed)]
        folds = []
        for fold_classes in shuffled.tensor_split(min(_CALIBRATION_FOLDS, len(present))):
            is_hidden = torch.isin(torch.arange(len(names)), fold_classes)
            seen = list(compress(names, (~is_hidden).tolist()))
            hidden = list(compress(names, is_hidden.tolist()))
            load_taxonomy = cache(partial(self._hide_classes, is_hidden)) if self.load_taxonomy else None
            samples = self.seen.calibration.with_classes(seen + hidden)
            folds.append((self._create_problem(seen, hidden, load_taxonomy), samples))
        return folds

    def _hide_classes(self, is_hidden: Tensor, edges: bool) -> ZeroShot:
        assert self.load_taxonomy is not None
        return self.load_taxonomy(edges).without(is_hidden)

    def _calibrate_offset(self, method: Method, load_features: FeatureLoader) -> float:
        """Returns the offset with the best harmonic mean on the pooled calibration folds."""
        folds = []
        for problem, samples in self._calibration_folds:
            x = load_features(samples)
            folds.append(_compute_margins(fit_method(method, problem, x), problem, x, samples.labels))
        return find_best_offset(SeenMargins.concatenate(folds))

    def _save_artifacts(self, method: Method, fitted: FitResult) -> None:
        """Saves a predicted classifier and a trained backbone, and collects the distance weights to plot."""
        experiment = self.inputs.experiment
        stem = re.sub(r"[^\w+-]", "_", method.name) + f"-seed{self.seed}"
        classifier = fitted.artifacts.get("classifier")
        if classifier and (path := experiment.get_output_path(f"{stem}.safetensors")):
            classifiers.save_classifier(path, classifier, [*self.classes.seen, *self.classes.unseen])
        if fitted.backbone is not None and (path := experiment.get_output_path(f"{stem}-backbone.safetensors")):
            network = fitted.backbone.network
            write_tensors(
                path,
                to_checkpoint_format(network, network.state_dict()),
                format_version=str(classifiers.FORMAT_VERSION),
            )
        if weights := fitted.artifacts.get("distance_weights"):
            weights_by_seed = experiment.artifacts.setdefault("distance_weights_by_seed", [])
            weights_by_seed.append(weights)
            experiment.artifacts["distance_weights"] = torch.tensor(weights_by_seed).mean(0).tolist()


def _iterate_logits(scorer: Scorer, problem: Problem, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    batch_size = max(1, _LOGITS_PER_BATCH // problem.num_classes)
    for batch, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
        yield compute_logits(scorer, batch, problem), labels


def _compute_margins(scorer: Scorer, problem: Problem, x: Tensor, y: Tensor) -> SeenMargins:
    batches = _iterate_logits(scorer, problem, x, y)
    parts = [SeenMargins.from_logits(logits, labels, problem.num_seen) for logits, labels in batches]
    return SeenMargins.concatenate(parts)


def _compute_hit_metrics(
    scorer: Scorer, problem: Problem, x: Tensor, y: Tensor, first_class: int = 0
) -> dict[str, float]:
    """Returns hit@k over all samples and the mean class accuracy, among the classes from `first_class` on."""
    batches = _iterate_logits(scorer, problem, x, y)
    ranks = torch.cat([compute_ranks(logits[:, first_class:], labels - first_class) for logits, labels in batches])
    hits = {f"hit@{k}": 100 * float((ranks <= k).float().mean()) for k in HIT_RANKS}
    return hits | {"accuracy": float(compute_class_accuracies(ranks == 1, y).mean())}
