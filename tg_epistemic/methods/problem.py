"""The input of a method (`Problem`) and its output (`FitResult`)."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from itertools import compress
from pathlib import Path
from typing import Any, Self, TypeVar

from torch import Tensor, nn
from torch_geometric.data import Data

from tg_epistemic.backbones import Backbone
from tg_epistemic.data.features import extract_features
from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.methods.taxonomy import ZeroShot
from tg_epistemic.training.loop import Schedule

Scorer = Callable[[Any], Tensor]
T = TypeVar("T")


class Requirement(Flag):
    """An input that a method requires. `A | B` is satisfied by either one."""

    LABELS = auto()
    KNOWLEDGE = auto()
    ALIGNED = auto()
    PRIOR = auto()
    CLASSIFIER = auto()
    HIERARCHY = auto()
    BASE_IMAGES = auto()
    GRAPH = auto()
    EDGES = auto()
    UNSEEN_CLASSES = auto()

    def describe(self) -> str:
        return " or ".join(_DESCRIPTIONS[requirement] for requirement in self)


_DESCRIPTIONS = {
    Requirement.LABELS: "labelled examples",
    Requirement.KNOWLEDGE: "class vectors",
    Requirement.ALIGNED: "class vectors in the features' space, as a vision-language backbone gives them",
    Requirement.PRIOR: "a name prior, which comes from a backbone with an ImageNet classifier",
    Requirement.CLASSIFIER: "a classifier of seen classes, to predict unseen ones from",
    Requirement.HIERARCHY: "a hierarchy of the classes",
    Requirement.BASE_IMAGES: "images of base classes, to train a backbone on",
    Requirement.GRAPH: "a graph, as in node classification",
    Requirement.EDGES: "a graph with edges",
    Requirement.UNSEEN_CLASSES: "classes without labels (`labelled` < 1)",
}


@dataclass(frozen=True)
class Finetuning:
    """The inputs for training the backbone. The paths are in the order of the problem's features."""

    backbone: Backbone
    labelled: Sequence[str]
    unlabelled: Sequence[str]
    precision: str
    checkpoint: Callable[..., Path | None]
    steps: int | None = None

    def create_schedule(self, default: Schedule) -> Schedule:
        return replace(default, steps=self.steps or default.steps, precision=self.precision)

    def load_images(self, paths: Sequence[str]) -> DecodedImageDataset:
        return DecodedImageDataset(paths, self.backbone.preprocessing)

    def extract_features(self, backbone: Backbone, paths: Sequence[str]) -> Tensor:
        return extract_features(backbone, paths, self.precision, cache=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """The input of `Method.fit`. It never holds a test label.

    Attributes:
        x: The labelled features, `[samples, channels]`. Some classes, or all, may have no rows.
        y: Their labels, which count from 0.
        num_classes: The number of logits to give.
        aligned: Whether the class vectors lie in the features' space.
        seed: The run's seed. The global generator is already seeded with it.
        unlabelled: The test features if the method is transductive, and otherwise `None`.
        tuning: Further features and labels for model selection, if the method is `tuned` and the task has any.
        background: If there are no labels: features of the training domain.
        may_be_unknown: Whether test samples may belong to none of the classes.
        num_seen: In zero-shot learning, how many of the first classes are seen ones.
        layer: The user's options for the built-in `EGLayer` methods.
        options: The task's options for built-in methods.
        finetuning: The backbone and the image files, if the backbone is to be trained.
        graph: For a method that requires it: the training graph. It has `x`, `edge_index`, any `edge_weight`,
            `train_mask`, `val_mask` if the method is `tuned`, and `y`, which is -1 outside those masks.
    """

    x: Tensor
    y: Tensor
    num_classes: int
    aligned: bool = False
    seed: int = 0
    unlabelled: Tensor | None = None
    tuning: tuple[Tensor, Tensor] | None = None
    background: Tensor | None = None
    may_be_unknown: bool = False
    num_seen: int = 0
    layer: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    finetuning: Finetuning | None = None
    graph: Data | None = None
    # Loaded lazily, since each may require a download or a large graph.
    load_knowledge: Callable[[], KnowledgeGraph]
    load_prior: Callable[[], Tensor | None] = lambda: None
    load_taxonomy: Callable[[bool], ZeroShot] | None = None
    shared: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def knowledge(self) -> KnowledgeGraph:
        """The classes' names, vectors and graph, in the order of the labels."""
        return self.load_knowledge()

    @property
    def prior(self) -> Tensor | None:
        """The classes' `name_prior`, if the backbone has one."""
        return self.load_prior()

    def get_graph(self) -> Data:
        """Returns `graph`, or raises if the method has none."""
        if self.graph is None:
            raise ValueError("Only a method from Method.from_graph or Method.from_gnn receives the graph.")
        return self.graph

    def get_taxonomy(self, edges: bool = True) -> ZeroShot:
        """Returns the seen classes' classifier and the hierarchy.

        Args:
            edges: Whether the hierarchy's edges are required. If not, ImageNet's hierarchy is not built.
        """
        if self.load_taxonomy is None:
            raise ValueError(f"This task does not have {Requirement.CLASSIFIER.describe()}.")
        return self.load_taxonomy(edges)

    def subset(self, mask: Tensor) -> Self:
        """Returns the problem with a subset of its labelled samples.

        Args:
            mask: `[num_samples]`, true for the samples to keep.
        """
        finetuning = self.finetuning and replace(
            self.finetuning, labelled=list(compress(self.finetuning.labelled, mask.tolist()))
        )
        return replace(self, x=self.x[mask], y=self.y[mask], finetuning=finetuning, shared={})

    def compute_once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Memoises a computation across the methods that receive the same labelled samples.

        Args:
            key: Identifies the computation.
            compute: Called if `key` has no stored value.
        """
        if key not in self.shared:
            self.shared[key] = compute()
        return self.shared[key]


@dataclass(frozen=True)
class FitResult:
    """An optional return type of `Method.fit`, for methods that report more than logits.

    Attributes:
        logits: Maps features `[num_samples, num_channels]`, or a graph, to logits `[num_samples, num_classes]`.
        margins: Maps logits and their features to a score that is negative for samples of unknown classes.
        threshold: The confidence at which that score is 0.
        backbone: The trained network whose features `logits` takes, if the method trained one.
        head: The trained module, if there is one.
        config: Settings to record with the results.
        artifacts: Objects that the task plots or saves.
    """

    logits: Scorer
    margins: Callable[[Tensor, Tensor], Tensor] | None = None
    threshold: float | None = None
    backbone: Backbone | None = None
    head: nn.Module | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    artifacts: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, x: Tensor | Data) -> Tensor:
        return self.logits(x)

    @staticmethod
    def from_scorer(scorer: Scorer) -> "FitResult":
        if not callable(scorer):
            raise TypeError(f"`fit` must return a function from features to logits (got {type(scorer).__name__}).")
        return scorer if isinstance(scorer, FitResult) else FitResult(scorer)


def get_transductive_features(fitted: FitResult, problem: Problem) -> tuple[Tensor, Tensor]:
    """Returns a transductive problem's labelled and unlabelled features, from the backbone that `fitted` uses."""
    assert problem.unlabelled is not None
    if fitted.backbone is None or (finetuning := problem.finetuning) is None:
        return problem.x, problem.unlabelled
    return finetuning.extract_features(fitted.backbone, finetuning.labelled), finetuning.extract_features(
        fitted.backbone, finetuning.unlabelled
    )
