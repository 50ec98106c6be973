"""Predicts classifiers for unseen classes. Logits list the seen classes, then the unseen classes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph
from tg_epistemic.nn import DGP, GCNZ, SGCN, EGLayer, Propagation, regress_rows
from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.nn.regression import predict_kernel_ridge, select_anchors
from tg_epistemic.training.fitting import fill_with_exact_prototypes, fit_head
from tg_epistemic.training.linear import to_linear
from tg_epistemic.training.name_prior import estimate_name_sample_count
from tg_epistemic.utils.devices import get_default_device
from tg_epistemic.utils.messages import check_choice, track_progress
from tg_epistemic.utils.seeding import fork_seeded_rng

Scorer = Callable[[Tensor], Tensor]
PropagationFactory = Callable[[int, int, Hierarchy], Propagation]

PROPAGATIONS: dict[str, PropagationFactory] = {
    "dgp": DGP,
    "dgp-unweighted": partial(DGP, weighted=False),
    "sgcn": SGCN,
    "gcnz": GCNZ,
}
DEFAULT_STEPS = 600
DEFAULT_LR = 1e-3
_CONSE_CLASSES = 10
_SHRINKAGE = 10.0


@dataclass
class ZeroShot:
    """Predicts classifiers for unseen classes from those of the seen ones.

    Attributes:
        hierarchy: Holds all the classes.
        vectors: A class vector for each of its nodes.
        seen: The classes of the rows of `weight` and `bias`.
        weight: The trained classifier's weight, `[num_seen, num_channels]`.
        bias: Its bias, `[num_seen]`.
        unseen: The classes to predict.
        steps: The number of training steps of a propagation model.
        seed: The seed of a propagation model.
        lr: The learning rate of a propagation model.
    """

    hierarchy: Hierarchy
    vectors: Tensor
    seen: Sequence[str]
    weight: Tensor
    bias: Tensor
    unseen: Sequence[str]
    steps: int = DEFAULT_STEPS
    seed: int = 0
    lr: float = DEFAULT_LR
    models: dict[PropagationFactory, Propagation] = field(default_factory=dict, init=False, repr=False)
    heads: dict[str, EGLayer] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self._index = self.hierarchy.index([*self.seen, *self.unseen])
        self._rows = normalize_rows(torch.cat([self.weight, self.bias.unsqueeze(1)], 1).detach().cpu())
        if len(self._rows) != len(self.seen):
            raise ValueError(
                f"`weight` must have a row for each of {len(self.seen)} seen classes (got {len(self._rows)})."
            )

    def without(self, hidden: Tensor) -> Self:
        """Returns a problem for model selection, whose unseen classes are some of the seen classes.

        Args:
            hidden: `[num_seen]`, true for the seen classes to treat as unseen.
        """
        kept, held_out = (
            [name for name, is_hidden in zip(self.seen, hidden, strict=True) if is_hidden == side] for side in (0, 1)
        )
        return replace(self, seen=kept, weight=self.weight[~hidden], bias=self.bias[~hidden], unseen=held_out)

    @torch.no_grad()
    def classifier(self, method: str | PropagationFactory = "dgp") -> nn.Linear:
        """Predicts a linear classifier of all classes. Each row, with its bias, has unit norm.

        Args:
            method: `"ridge"`, or a model that `fit_propagation` accepts.
        """
        if isinstance(method, str):
            check_choice("method with classifier rows", method, [*PROPAGATIONS, "ridge"])
        if method == "ridge":
            known, new = self.vectors[self._index].split([len(self.seen), len(self.unseen)])
            anchors = select_anchors(known, new)
            rows = torch.cat(
                [self._rows, normalize_rows(predict_kernel_ridge(known[anchors], self._rows[anchors], new)[0])]
            )
        else:
            rows = self.fit_propagation(method)(self.vectors.to(get_default_device()), self._index).cpu()
        return to_linear(rows[:, :-1], rows[:, -1])

    def fit_propagation(self, method: str | PropagationFactory = "dgp") -> Propagation:
        """Trains a propagation model, or returns the one trained before.

        Args:
            method: The name of a built-in model, or a `Propagation` subclass.
        """
        make = PROPAGATIONS[method] if isinstance(method, str) else method
        if make not in self.models:
            device, watch = get_default_device(), partial(track_progress, description="Regressing rows", unit="step")
            with fork_seeded_rng(self.seed):
                model = make(self.vectors.size(1), self._rows.size(1), self.hierarchy).to(device)
                if not isinstance(model, Propagation):
                    raise TypeError(f"A zero-shot model must be a Propagation (got {type(model).__name__}).")
                seen = self._index[: len(self.seen)]
                regress_rows(model, self.vectors.to(device), seen, self._rows.to(device), self.steps, self.lr, watch)
            self.models[make] = model
        return self.models[make]

    def score_conse(self, x: Tensor) -> Tensor:
        """ConSE (Norouzi et al. 2014): cosines with the mean vector of the ten most probable seen classes.

        Args:
            x: Features, `[num_samples, num_channels]`.
        """
        top = F.linear(x, self.weight, self.bias).softmax(1).topk(min(_CONSE_CLASSES, len(self.seen)))
        vectors = normalize_rows(self.vectors[self._index])
        return (
            normalize_rows(F.embedding_bag(top.indices, vectors, per_sample_weights=top.values, mode="sum")) @ vectors.T
        )

    def fit_seen_head(self, x: Tensor | None = None, y: Tensor | None = None, **options: Any) -> EGLayer:
        """Fits an `EGLayer` for the seen classes. It normalises its inputs, since rows and features differ in norm.

        Args:
            x: Features of seen classes, `[num_samples, num_channels]`. By default the classifier's rows are used.
            y: Their labels, `[num_samples]`.
            **options: Passed to `EGLayer`.
        """
        knowledge = KnowledgeGraph.from_embeddings(self.vectors[self._index[: len(self.seen)]], self.seen)
        with fork_seeded_rng(self.seed):
            head = EGLayer(self.weight.size(1), knowledge, **{"normalize": True, "cosine": True, **options})
        if x is not None and y is not None:
            return fit_head(head, x, y, self.seed)
        fill_with_exact_prototypes(head, (self.weight - self.weight.mean(0)).detach())
        return head

    def extend_head(self, head: EGLayer, examples: Tensor | None = None, y: Tensor | None = None) -> Scorer:
        """Returns a scorer that is a copy of `head` with the unseen classes added.

        Args:
            head: The result of `fit_seen_head`.
            examples: Optional features of unseen classes, `[num_samples, num_channels]`.
            y: Their indices in `unseen`, `[num_samples]`.
        """
        head, directions, n = copy.deepcopy(head), self.predict_directions(), len(self.seen)
        vectors = self.vectors[self._index[n:]]
        if examples is None or y is None:
            head.add_classes(self.unseen, vectors, directions=directions)
            return head
        examples = normalize_rows(examples)
        worth = max(estimate_name_sample_count(directions[y], examples - examples.mean(0)), 0.01)
        # Classifier rows are centred and features are not. The examples' mean is noisy, so half is subtracted.
        offset = examples.mean(0) * (0 if head.statistics.variances.any() else 0.5)
        head.add_classes(self.unseen, vectors, examples - offset, y, directions=directions, worth=worth)
        return lambda x: head(normalize_rows(x) - offset)

    @torch.no_grad()
    def adapt_from_names(self, x: Tensor, **options: Any) -> Scorer:
        """Returns a scorer of the unseen classes alone, initialised from their names and adapted without labels.

        Args:
            x: Unlabelled features, `[num_samples, num_channels]`.
            **options: Passed to `EGLayer`.
        """
        # The predicted directions are aligned with the centred features.
        knowledge, center = (
            KnowledgeGraph.from_embeddings(self.predict_directions(), self.unseen, aligned=True),
            x.mean(0),
        )
        head = EGLayer(x.size(1), knowledge, **options).eval()
        head.adapt(x - center)
        return lambda batch: F.pad(head(batch - center), (len(self.seen), 0), value=-torch.inf)

    def predict_directions(self) -> Tensor:
        """Returns the sum of DGP's and kernel ridge's rows for the unseen classes, whitened by the seen rows."""
        dgp, ridge = (self.classifier(method).weight.detach()[len(self.seen) :] for method in ("dgp", "ridge"))
        rows = self._rows[:, :-1]
        scatter = rows.T @ rows
        scatter.diagonal().add_(_SHRINKAGE * scatter.diagonal().mean())
        return normalize_rows(torch.linalg.solve(scatter, (dgp + ridge).T).T)
