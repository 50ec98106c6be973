"""`Method`, the unit that every task compares."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any, Self

from torch import nn

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.methods.few_shot.recipes import TrainingProcedure
from tg_epistemic.methods.heads import EG, LINEAR, HeadFactory
from tg_epistemic.methods.node.training import GNNTrainer
from tg_epistemic.methods.problem import Problem, Requirement, Scorer
from tg_epistemic.methods.source_digest import compute_source_digest
from tg_epistemic.methods.taxonomy import PropagationFactory
from tg_epistemic.methods.transductive import EpisodeRule
from tg_epistemic.methods.uan import fit_uan
from tg_epistemic.methods.zero_shot import fit_rows
from tg_epistemic.utils.messages import check_choice

_GNN_HEADS = {"linear": LINEAR, "eg": EG}


@dataclass(frozen=True, eq=False)
class Method:
    """A row of a results table. Every task accepts these beside the names of built-in methods.

    Attributes:
        name: The row's title.
        fit: Maps a `Problem` to a function from features to logits, `[num_samples, num_classes]`.
        transductive: Whether it receives the test features, as `problem.unlabelled`. Tables mark it with `*`.
        tuned: Whether it receives validation samples, as `problem.tuning`. Tables mark it with `†`.
        summary: A one-line description.
        requirements: Its required inputs. A task that lacks one raises before any work.
        uses_labels: If false, a task does not repeat it for each number of labels.
        has_threshold: Whether `fit` sets the threshold for "unknown". Otherwise the task calibrates one.
        option_names: The keys that it reads from `problem.options`.
        head: The factory of its module, if that can be trained with a backbone.
        rule: The same classifier, batched over episodes, if there is such a form.
        training: Its procedure for training a backbone on base classes, if it has one.
        source: The user's functions, classes and settings that define it, if those are not `fit`.
    """

    name: str
    fit: Callable[[Problem], Scorer]
    transductive: bool = False
    _: KW_ONLY
    tuned: bool = False
    summary: str = ""
    requirements: tuple[Requirement, ...] = ()
    uses_labels: bool = True
    has_threshold: bool = False
    option_names: tuple[str, ...] = ()
    head: HeadFactory | None = None
    rule: EpisodeRule | None = None
    training: TrainingProcedure | None = None
    source: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"`name` must be a non-empty string (got {self.name!r}).")
        if not callable(self.fit):
            raise ValueError(f"`fit` must be callable (got {self.fit!r}).")

    @cached_property
    def source_digest(self) -> str | None:
        """A digest of a user-defined method's source code, which is recorded with its results."""
        return compute_source_digest(self.source or self.fit)

    @classmethod
    def from_head(cls, name: str, make: Callable[[int, KnowledgeGraph], nn.Module]) -> Self:
        """Creates a method from a module, which `fit_head` fits and which can be trained with a backbone.

        An `EGLayer` or `LPLayer` receives the name prior, as the built-in ones do.

        Args:
            name: The row's title.
            make: Builds the module as `make(in_channels, knowledge)`.
        """

        def build(in_channels: int, knowledge: KnowledgeGraph, **_: Any) -> nn.Module:
            return make(in_channels, knowledge)

        head = HeadFactory(name, build, is_user_defined=True)
        requirements = Requirement.KNOWLEDGE, Requirement.LABELS | Requirement.ALIGNED | Requirement.PRIOR
        return cls(name, head, requirements=requirements, has_threshold=True, head=head, source=make)

    @classmethod
    def from_propagation(cls, name: str, make: PropagationFactory, summary: str = "") -> Self:
        """Creates a zero-shot method that is trained as DGP is.

        Args:
            name: The row's title.
            make: Builds a `Propagation` as `make(in_channels, out_channels, hierarchy)`.
            summary: A one-line description.
        """
        requirements = Requirement.CLASSIFIER, Requirement.HIERARCHY
        return cls(
            name, partial(fit_rows, make), summary=summary, requirements=requirements, uses_labels=False, source=make
        )

    @classmethod
    def from_graph(cls, name: str, fit: Callable[[Problem], Scorer], tuned: bool = False) -> Self:
        """Creates a node-classification method from a function.

        Args:
            name: The row's title.
            fit: Reads `problem.graph`, and returns a function from a `Data` with the same attributes, except
                `val_mask`, to the logits of all its nodes, `[num_nodes, num_classes]`.
            tuned: Whether the graph has `val_mask` and the validation labels.
        """
        return cls(name, fit, tuned=tuned, requirements=(Requirement.GRAPH, Requirement.LABELS | Requirement.ALIGNED))

    @classmethod
    def from_gnn(
        cls,
        name: str,
        make: Callable[..., nn.Module],
        head: str | Callable[[int, KnowledgeGraph], nn.Module] | None = None,
        *,
        tuned: bool = True,
        hidden_channels: int = 64,
        lr: float = 0.01,
        weight_decay: float = 5e-4,
        epochs: int = 200,
    ) -> Self:
        """Creates a node-classification method from a PyG model, which is trained as the built-in GNNs are.

        The model is called as `model(x, edge_index)`, with `edge_weight` if the graph has weights and that is the
        next parameter of `forward`. Bags of words are row-normalised, and other features centred and scaled.

        Args:
            name: The row's title.
            make: Builds the model from `in_channels` and `out_channels`, such as
                `partial(GCN, hidden_channels=64, num_layers=2)`.
            head: `"linear"`, `"eg"`, or a function that builds a head from `in_channels` and the knowledge. It is
                trained on the model's output. By default that output is the logits.
            tuned: Whether to select the epoch on the validation labels. Otherwise the last one is used.
            hidden_channels: The model's `out_channels` if there is a `head`.
            lr: Adam's learning rate.
            weight_decay: Adam's weight decay.
            epochs: The maximum number of full-batch steps. If `tuned`, training stops 100 steps after the best one.
        """
        if isinstance(make, nn.Module) or not callable(make):
            raise TypeError(
                f"`make` must be a class or function, so that each seed gets a new model (got {make!r:.60})."
            )
        if isinstance(head, str):
            check_choice("head", head, _GNN_HEADS)
            factory: HeadFactory | None = _GNN_HEADS[head]
        else:
            factory = None if head is None else cls.from_head(name, head).head
        trainer = GNNTrainer(make, factory, hidden_channels, lr, weight_decay, epochs)
        source = make, head, tuned, hidden_channels, lr, weight_decay, epochs
        return cls(name, trainer, tuned=tuned, requirements=(Requirement.GRAPH, Requirement.LABELS), source=source)

    def with_uan(self) -> "Method":
        """Returns this method's head inside the Universal Adaptation Network, named `uan-<name>`."""
        if self.head is None:
            raise ValueError(f"UAN trains a module, and {self.name} has none. Create it with Method.from_head.")
        return Method(
            f"uan-{self.name}",
            partial(fit_uan, self.head),
            transductive=True,
            source=self.source,
            option_names=("steps", "threshold"),
            summary=f"UAN (You et al. 2019), with {self.name} as its head.",
            requirements=(Requirement.LABELS, *[Requirement.KNOWLEDGE] * self.head.uses_knowledge),
        )
