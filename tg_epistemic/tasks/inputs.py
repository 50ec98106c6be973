"""Loads a run's features and knowledge, from images or from feature sets."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tg_epistemic.backbones import Backbone
from tg_epistemic.data.feature_sets import FeatureSet, select_classes
from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.text_encoder import DEFAULT_ENCODER
from tg_epistemic.knowledge.vectors import get_vectors_name
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import Finetuning, Problem, Requirement
from tg_epistemic.tasks.datasets import Samples, get_dataset_name
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.training.name_prior import name_prior
from tg_epistemic.utils.devices import resolve_precision
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import compute_digest

Knowledge = KnowledgeGraph | Tensor | np.ndarray | None
_BACKBONE_KEYS = ("backbone", "weights", "weights_digest", "image_size", "precision")
_KNOWLEDGE_OPTIONS = ("vectors", "descriptions", "prompts")


class Inputs:
    """Makes the run's `Experiment`, and gives features and knowledge on demand. It holds no labels.

    Features that name their backbone get its text tower and its classifier, as the images would.

    Args:
        sets: All of the run's data.
        knowledge: The user's graph, or a vector for each of `classes`.
        options: The fields of `Experiment`.
        classes: By default those of the sets, as they first appear.
    """

    def __init__(
        self,
        sets: Iterable[Samples],
        knowledge: Knowledge,
        options: Mapping[str, Any],
        classes: Sequence[str] | None = None,
    ) -> None:
        sets = list(sets)
        options = {name: value for name, value in options.items() if value is not None}
        self.classes = list(classes or dict.fromkeys(name for part in sets for name in part.classes))
        self.has_images = not any(isinstance(part, FeatureSet) for part in sets)
        self.origin = {} if self.has_images else _get_common_origin(sets, options)
        has_explicit_backbone = not self.has_images and "backbone" in options
        if self.origin.get("pretrained"):
            options.setdefault("backbone", self.origin["backbone"])
        self.has_backbone = self.has_images or "backbone" in options
        knowledge_options = [name for name in _KNOWLEDGE_OPTIONS if name in options]
        if knowledge is not None and knowledge_options:
            raise ValueError(
                f"`knowledge` gives the class vectors, so {format_items(knowledge_options)} would have no effect."
            )
        self.given_knowledge = None if knowledge is None else to_knowledge_graph(knowledge, self.classes)
        if self.given_knowledge is None and not self.has_images and (stored := _merge_stored_knowledge(sets)):
            if knowledge_options and "vectors" not in options and not self.has_backbone:
                raise ValueError(
                    f"These features come with class vectors, which {format_items(knowledge_options)} cannot change."
                )
            self.given_knowledge = None if knowledge_options else stored
        self._is_stored = knowledge is None
        if self.given_knowledge is not None and not self.has_images:
            check_aligned(self.given_knowledge, sets[0].x.size(1))
        if not self.has_backbone:
            options.setdefault("vectors", DEFAULT_ENCODER)
        elif self.origin.get("prompts") and "vectors" not in options:
            options.setdefault("prompts", self.origin["prompts"])
        self.experiment = Experiment(**options)
        if has_explicit_backbone and (backbone := self.experiment.load_backbone()).num_features != sets[0].x.size(1):
            raise ValueError(f"{backbone.name} gives {backbone.num_features} channels, so it did not make {sets[0]}.")

    @property
    def backbone(self) -> Backbone | None:
        return self.experiment.load_backbone() if self.has_backbone else None

    @cached_property
    def aligned(self) -> bool:
        if self.given_knowledge is not None:
            return self.given_knowledge.aligned
        has_source = self.has_backbone and (self.origin.get("aligned", True) or self.experiment.vectors is not None)
        return has_source and self.experiment.is_aligned()

    def load_features(self, samples: Samples) -> Tensor:
        if isinstance(samples, FeatureSet):
            return samples.x
        if samples.paths and isinstance(samples.paths[0], np.ndarray):
            backbone = self.experiment.load_backbone()
            return DecodedImageDataset(samples.paths, backbone.preprocessing).encode(
                backbone, self.experiment.precision
            )
        return self.experiment.features(samples.paths)

    def load_knowledge(self, classes: Sequence[str]) -> KnowledgeGraph:
        # Stored text vectors lack ImageNet's classes, which the backbone's tower can add.
        extends = self._is_stored and self.aligned and self.has_backbone and not set(classes) <= set(self.classes)
        if self.given_knowledge is not None and not extends:
            return select_classes(self.given_knowledge, classes)
        return self.experiment.knowledge(classes, others=self.classes)

    def create_problem(self, classes: Sequence[str], prior: bool = False, **fields: Any) -> Problem:
        """Returns a problem on these classes without samples. With `prior`, it has the name prior, if any."""
        load_knowledge = cache(lambda: self.load_knowledge(classes))

        @cache
        def load_prior() -> Tensor | None:
            if not prior or self.aligned or load_knowledge().vectors is None or (backbone := self.backbone) is None:
                return None
            return name_prior(backbone, load_knowledge())

        return Problem(
            x=torch.empty(0, 0),
            y=torch.empty(0, dtype=torch.long),
            num_classes=len(classes),
            aligned=self.aligned,
            layer=self.experiment.layer,
            load_knowledge=load_knowledge,
            load_prior=load_prior,
            **fields,
        )

    def create_finetuning(self, labelled: Samples, steps: int | None) -> Finetuning:
        experiment = self.experiment
        return Finetuning(
            experiment.load_backbone(), labelled.paths, (), experiment.precision, experiment.get_checkpoint_path, steps
        )

    def require_images(self, purpose: str) -> None:
        if not self.has_images:
            raise ValueError(f"{purpose} requires images, but `data` holds features.")

    def start_experiment(
        self, data: object, methods: Sequence[Method], protocol: Mapping[str, Any], **task_options: Any
    ) -> Experiment:
        """Starts the experiment on the task's `data`. `task_options` are the task's arguments that affect results."""
        experiment = self.experiment
        if self.given_knowledge is not None and not self._is_stored:
            task_options["knowledge"] = compute_knowledge_digest(self.given_knowledge)
        if isinstance(experiment.vectors, str | os.PathLike) and os.path.isfile(experiment.vectors):
            status = os.stat(experiment.vectors)  # Hashing it would take seconds.
            task_options["vectors_file"] = {"bytes": status.st_size, "modified": status.st_mtime_ns}
        if experiment.descriptions:
            task_options["descriptions"] = compute_digest(sorted(experiment.descriptions.items()))
        experiment.start(methods, protocol, self._describe() | {"options": task_options}, get_dataset_name(data))
        return experiment

    def _describe(self) -> dict[str, Any]:
        """Returns what every result records of its inputs."""
        experiment = self.experiment
        if self.has_images:
            encoder = describe_backbone(experiment)
        else:
            encoder = {key: self.origin.get(key) for key in _BACKBONE_KEYS}
        if self.given_knowledge is not None:
            vectors = self.origin.get("vectors", "given") if self._is_stored else "given"
        elif self.has_images or self.aligned:
            vectors = experiment.get_vectors_label()
        else:
            vectors = Path(get_vectors_name(experiment.vectors) or type(experiment.vectors).__name__).name
        return encoder | {"vectors": vectors, "prompts": experiment.prompts or self.origin.get("prompts")}


def compute_knowledge_digest(knowledge: KnowledgeGraph) -> str:
    """Returns a digest of the classes' names, vectors and edges."""
    return compute_digest(knowledge.names, knowledge.embeddings, knowledge.aligned, *(knowledge.edges or ()))[:16]


def describe_backbone(experiment: Experiment) -> dict[str, Any]:
    """Returns the entries that identify the backbone in results and in feature files."""
    backbone = experiment.load_backbone()
    return {
        "backbone": backbone.name,
        "weights": experiment.weights and Path(experiment.weights).name,
        "weights_digest": backbone.compute_weights_digest()[:16],
        "image_size": backbone.preprocessing.size,
        "precision": str(resolve_precision(experiment.precision)).removeprefix("torch."),
    }


def create_requirement_check(problem: Problem, *available: Requirement) -> Callable[[Requirement], bool]:
    """Returns a predicate for a single requirement. It loads the knowledge when asked, so that errors occur early."""

    def is_available(requirement: Requirement) -> bool:
        if requirement is Requirement.KNOWLEDGE:
            return problem.knowledge is not None
        if requirement is Requirement.PRIOR:
            return problem.prior is not None
        return problem.aligned if requirement is Requirement.ALIGNED else requirement in available

    return is_available


def _get_common_origin(sets: Sequence[Samples], options: Mapping[str, Any]) -> dict[str, Any]:
    if not all(isinstance(part, FeatureSet) for part in sets):
        raise ValueError("`data` must be all images or all features. `write_features` converts images.")
    if len(widths := {part.x.size(1) for part in sets}) > 1:
        raise ValueError(f"The sets' features have different widths: {format_items(sorted(widths))}.")
    origins = [dict(part.origin) for part in sets if part.origin]
    for key in ("backbone", "weights", "image_size", "prompts"):
        if len(values := {str(origin.get(key)) for origin in origins}) > 1:
            raise ValueError(f"The sets' features were made with a different {key}: {format_items(sorted(values))}.")
    origin = origins[0] if origins else {}
    if "image_size" in options or ("weights" in options and "backbone" not in options):
        raise ValueError("`data` holds features, so `image_size` and `weights` would have no effect.")
    requested = getattr(options.get("backbone"), "name", options.get("backbone"))
    if requested and origin.get("backbone", requested) != requested:
        raise ValueError(f"These features were made with {origin['backbone']}, not with {requested}.")
    return origin


def to_knowledge_graph(knowledge: Any, classes: list[str]) -> KnowledgeGraph:
    """Vectors without names, and a graph whose classes are only numbered, are in the order of `classes`."""
    if isinstance(knowledge, Tensor | np.ndarray):
        return KnowledgeGraph.from_embeddings(torch.as_tensor(knowledge).detach().float().cpu(), classes)
    if not isinstance(knowledge, KnowledgeGraph):
        raise ValueError(f"`knowledge` must be a KnowledgeGraph or a tensor of class vectors (got {knowledge!r:.60}).")
    numbered = knowledge.names == list(map(str, range(len(classes)))) and set(knowledge.names) != set(classes)
    return replace(knowledge, names=classes) if numbered else knowledge


def _merge_stored_knowledge(sets: Sequence[FeatureSet]) -> KnowledgeGraph | None:
    graphs = [part.knowledge for part in sets if part.knowledge is not None]
    vectors = {name: row for graph in graphs for name, row in zip(graph.names, graph.embeddings, strict=True)}
    if not graphs or len(vectors) == len(graphs[0]):
        return graphs[0] if graphs else None
    if len({(graph.embeddings.size(1), graph.aligned) for graph in graphs}) > 1:
        raise ValueError("The sets come with different kinds of class vectors. Pass `knowledge` or `vectors`.")
    merged = KnowledgeGraph.from_embeddings(torch.stack(list(vectors.values())), vectors, graphs[0].aligned)
    return replace(merged, zero_shot_scale=graphs[0].zero_shot_scale)


def check_aligned(knowledge: KnowledgeGraph, channels: int) -> None:
    """Raises if aligned class vectors do not have the features' number of channels."""
    if knowledge.aligned and (width := knowledge.embeddings.size(1)) != channels:
        raise ValueError(f"Aligned `knowledge` must have the features' {channels} channels (got {width}).")
