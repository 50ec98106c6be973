"""Methods that are a module: building, fitting, fine-tuning and adapting them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.methods.problem import FitResult, Problem, get_transductive_features
from tg_epistemic.methods.rejection import add_rejection, add_transductive_rejection, fit_with_threshold
from tg_epistemic.nn import EGLayer, LPLayer
from tg_epistemic.training import fitting
from tg_epistemic.training.calibration import fit_with_halfway_threshold
from tg_epistemic.training.heads import predict_logits
from tg_epistemic.training.name_prior import synthesize_features
from tg_epistemic.utils.seeding import fork_seeded_rng


@dataclass(frozen=True)
class HeadFactory:
    """Builds one type of head. Calling it with a `Problem` builds and fits a head.

    Attributes:
        name: Distinguishes its checkpoints from those of other heads.
        make: Maps `in_channels`, the knowledge (or the class count) and the layer options to a module.
        uses_knowledge: Whether `make` takes the knowledge instead of the class count.
        control: Maps the knowledge and a seed to the knowledge of a control experiment.
        prior: Whether the head receives the name prior. By default `EGLayer` and `LPLayer` do.
        has_semantic_vectors: Whether its class vectors generalise to new classes.
        is_paper_variant: Whether it is trained exactly as published, without an auxiliary linear head.
        is_user_defined: Whether it is user code, which may change between runs.
    """

    name: str
    make: Callable[..., nn.Module]
    uses_knowledge: bool = True
    control: Callable[[KnowledgeGraph, int], KnowledgeGraph] | None = None
    prior: bool | None = None
    has_semantic_vectors: bool = True
    is_paper_variant: bool = False
    is_user_defined: bool = False

    def apply_control(self, knowledge: KnowledgeGraph, seed: int) -> KnowledgeGraph:
        """Returns the knowledge that this head receives."""
        return knowledge if self.control is None else self.control(knowledge, seed)

    def build(self, in_channels: int, problem: Problem, projected: bool = False) -> nn.Module:
        """Builds a module. `projected` features are no longer in the space of aligned knowledge."""
        classes = self.apply_control(problem.knowledge, problem.seed) if self.uses_knowledge else problem.num_classes
        if projected and isinstance(classes, KnowledgeGraph):
            classes = replace(classes, aligned=False)
        with fork_seeded_rng(problem.seed):
            head = self.make(in_channels, classes, **copy.deepcopy(dict(problem.layer)))
        if not isinstance(head, nn.Module):
            raise TypeError(f"`make` must return a torch.nn.Module (got {type(head).__name__}).")
        return head

    def get_checkpoint_key(self, head: nn.Module) -> object:
        """Returns the part of a checkpoint's key that identifies the head."""
        return (self.name, repr(head)) if self.is_user_defined else self.name

    def __call__(self, problem: Problem) -> FitResult:
        if problem.may_be_unknown and problem.finetuning:
            return problem.compute_once(self, lambda: fit_with_threshold(self._fit, problem))
        return problem.compute_once(self, lambda: self._fit(problem))

    def _fit(self, problem: Problem) -> FitResult:
        head = self.build(problem.x.size(1), problem)
        prior = self._get_prior(head, problem)
        is_plottable = isinstance(head, EGLayer) and self.control is None and not self.is_paper_variant
        config: dict[str, Any] = {"name_prior": prior is not None}
        fitted = FitResult(
            partial(predict_logits, head), head=head, config=config, artifacts={"head": head} if is_plottable else {}
        )
        x, y, prior = get_training_samples(problem, prior)
        if isinstance(head, EGLayer) and x is not problem.x and head.options.variant != "paper":
            fitting.fill_with_exact_prototypes(head, x)
            return fitted
        if problem.may_be_unknown:
            return add_rejection(fitted, fit_with_halfway_threshold(head, x, y, problem.seed, prior), x)
        fitting.fit_head(head, x, y, problem.seed, prior)
        if (finetuning := problem.finetuning) is None:
            return fitted
        schedule, knowledge = (
            finetuning.create_schedule(fitting.FINETUNING_SCHEDULE),
            problem.knowledge if self.uses_knowledge else None,
        )
        checkpoint = finetuning.checkpoint(self.get_checkpoint_key(head), problem.seed, schedule, x, y, knowledge)
        pixels = finetuning.load_images(finetuning.labelled)
        backbone = fitting.finetune(finetuning.backbone, head, pixels, y, schedule, problem.seed, checkpoint)
        return replace(fitted, backbone=backbone, config=config | {"finetuning": asdict(schedule)})

    def _get_prior(self, head: nn.Module, problem: Problem) -> Tensor | None:
        uses_prior = isinstance(head, EGLayer | LPLayer) if self.prior is None else self.prior
        if not uses_prior or (prior := problem.prior) is None:
            return None
        # A control that permutes the class vectors permutes their priors too.
        return self.control(KnowledgeGraph.from_embeddings(prior), problem.seed).embeddings if self.control else prior


def get_training_samples(problem: Problem, prior: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the features, labels and prior to fit on. Without labels, the prior yields one sample per class."""
    if prior is None or len(problem.x) or problem.background is None:
        return problem.x, problem.y, prior
    return synthesize_features(prior, problem.background), torch.arange(len(prior)), None


def build_linear_head(in_channels: int, classes: KnowledgeGraph | int, **_: Any) -> nn.Module:
    return nn.Linear(in_channels, classes if isinstance(classes, int) else len(classes))


def build_lp_head(in_channels: int, knowledge: KnowledgeGraph, **options: Any) -> nn.Module:
    return LPLayer(in_channels, knowledge, **{k: v for k, v in options.items() if k in ("scale", "whiten")})


def build_eg_head(
    in_channels: int,
    knowledge: KnowledgeGraph,
    *,
    build: Callable[..., EGLayer] = EGLayer,
    middle: bool = False,
    **options: Any,
) -> nn.Module:
    if middle:
        return MiddleLayerHead(build(in_channels, knowledge, out_channels=in_channels, **options))
    return build(in_channels, knowledge, **options)


def check_layer_options(options: Mapping[str, Any]) -> None:
    """Builds a small layer, so that an invalid option raises before any feature is extracted."""
    scalar_options: dict[str, Any] = {
        name: value for name, value in options.items() if isinstance(value, str | int | float | None)
    }
    if scalar_options:  # Module-valued options depend on the channel count, so they are not checked.
        with fork_seeded_rng(0):
            build_eg_head(4, KnowledgeGraph.from_embeddings(torch.eye(4)), **scalar_options)


LINEAR = HeadFactory("linear", build_linear_head, uses_knowledge=False)
LP = HeadFactory("lp", build_lp_head)
EG = HeadFactory("eg", build_eg_head)
EG_PAPER = HeadFactory("eg-paper", partial(build_eg_head, build=EGLayer.paper), prior=False, is_paper_variant=True)
EG_SHUFFLED = HeadFactory("eg-shuffled", build_eg_head, control=KnowledgeGraph.shuffled)
EG_REWIRED = HeadFactory("eg-rewired", build_eg_head, control=KnowledgeGraph.rewired)
EG_IDENTITY = HeadFactory(
    "eg-identity",
    build_eg_head,
    control=lambda knowledge, _: knowledge.identity(),
    prior=False,
    has_semantic_vectors=False,
)


def adapted_copy(head: nn.Module | None, x: Tensor, threshold: float | None = None) -> EGLayer:
    if not isinstance(head, EGLayer):
        raise ValueError("Adaptation requires the layer's own logits, so `layer` must not set middle=True.")
    adapted = copy.deepcopy(head)
    adapted.adapt(x, threshold)
    return adapted


def fit_adapted(factory: HeadFactory, problem: Problem) -> FitResult:
    """Fits an `EGLayer`, and adapts a copy of it to `problem.unlabelled`."""
    source = factory(problem)
    head = adapted_copy(source.head, get_transductive_features(source, problem)[1], source.threshold)
    fitted = replace(source, logits=partial(predict_logits, head), head=head)
    return fitted if source.threshold is None else add_transductive_rejection(fitted, source.threshold)


class MiddleLayerHead(nn.Module):
    """Appendix B's variant: an `EGLayer` that keeps the features' width, then a linear classifier."""

    def __init__(self, layer: EGLayer) -> None:
        super().__init__()
        self.layer = layer
        self.classifier = nn.Linear(layer.out_channels or 0, len(layer.knowledge))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.layer(x))

    def loss(self, logits: Tensor, y: Tensor, features: Tensor | None = None) -> Tensor:
        return self.layer.loss(logits, y, features)
