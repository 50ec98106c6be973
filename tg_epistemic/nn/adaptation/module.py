"""The correction that adaptation adds to a head's logits, and its estimation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from tg_epistemic.nn.adaptation.constants import CONSTANTS
from tg_epistemic.nn.adaptation.graph import TargetGraph, subsample_rows
from tg_epistemic.nn.adaptation.initial_bias import estimate_initial_bias
from tg_epistemic.nn.adaptation.mixture import ClassStatistics, Mixture, fit_mixture, fit_prototypes
from tg_epistemic.nn.adaptation.whitening import Whitening
from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.conv import EpistemicConv
from tg_epistemic.nn.functional import divide_or_zero, normalize_rows
from tg_epistemic.nn.neighborhood import average_over_neighbors, build_sample_edges, to_undirected_edges
from tg_epistemic.nn.rejection import confidence
from tg_epistemic.utils.messages import check_positive

CANDIDATE_COUNT = 16
RECENT_SAMPLE_COUNT = 512
_BATCH_SIZE = 4096


class Stream(NamedTuple):
    """The state between calls: the most recent samples, and the statistics of all earlier ones."""

    recent: Tensor
    history: ClassStatistics


class Adaptation(StatefulModule):
    r"""Corrects any head's logits $l$ for a target domain. Until `fit` is called it changes nothing.

    $$l'_k = l_k - \rho \, (l_k - \bar{l}) + w_k \cdot \frac{x - c}{\lVert x - c \rVert} + b_k$$

    The row $w_k$ points to the class's mean in the target domain. The weight $\rho$ and the rows are zero unless
    the samples show that the classes have moved.

    Args:
        conv: Passes the messages in the graph of samples and classes. It is called with `x`, `edge_index` and
            `edge_weight`, also on a bipartite graph, and must keep the width of `x`. The default is an
            `EpistemicConv` without a linear map.
        prior_weight: The factor, from 0 to 1, on the classes' estimated log-priors in $b_k$. 1 maximises accuracy if
            some classes are rare or absent, and lowers the rare ones' recall. 0 treats all classes alike.
        min_shift: The classes' mean squared shift, over the variance between classes, below which $\rho$ is zero.

    Shapes:
        - input: features `[samples, channels]` and logits `[samples, classes]`
        - output: `[samples, classes]`
    """

    resizable = ("classes", "center", "channel_scale", "weight", "bias", "trust")
    classes: Tensor  # The indices of the corrected columns.
    center: Tensor
    channel_scale: Tensor
    weight: Tensor
    bias: Tensor
    trust: Tensor  # The formula's rho.

    def __init__(self, conv: nn.Module | None = None, prior_weight: float = 0.0, min_shift: float = 0.5) -> None:
        super().__init__()
        self.conv = conv or EpistemicConv(-1, None)
        self.prior_weight = prior_weight
        self.min_shift = min_shift
        for name in self.resizable:
            self.register_buffer(name, torch.zeros(0, dtype=torch.long if name == "classes" else None))
        self._stream: Stream | None = None

    @property
    def is_fitted(self) -> bool:
        return self.classes.size(0) > 0

    def reset_parameters(self) -> None:
        """Undoes `fit`, and discards its samples."""
        for name in self.resizable:
            setattr(self, name, getattr(self, name).new_zeros(0))
        self._stream = None

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        """Returns the corrected `logits` of the features `x`."""
        if not self.is_fitted:
            return logits
        source = logits.index_select(1, self.classes)
        target = F.linear(normalize_rows((x - self.center) * self.channel_scale), self.weight, self.bias)
        correction = target - self.trust * (source - source.mean(1, keepdim=True))
        return logits.index_add(1, self.classes, correction.to(logits))

    @torch.no_grad()
    def fit(
        self,
        x: Tensor,
        head: Callable[[Tensor], Tensor],
        prototypes: Tensor,
        *,
        classes: Tensor | None = None,
        directions_only: bool = False,
        threshold: float | None = None,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Data:
        """Estimates the correction from the unlabelled features `x` and from those of earlier calls.

        Args:
            x: The features, `[samples, channels]`.
            head: Maps features to uncorrected logits, on any scale.
            prototypes: Each class's mean in the source domain, `[classes, channels]`.
            classes: The indices of the classes to adapt, at least two. The default is all of them.
            directions_only: Whether the prototypes lack a meaningful origin and length, as text vectors do.
            threshold: The `confidence` of the head's logits below which a sample is of an unknown class, and is left
                out. The corrected logits are scaled so that the same threshold holds for them.
            edge_index: Edges among the rows of `x`, as `[2, edges]` or an adjacency matrix. They are weighted by the
                homophily of the head's labels, so uninformative edges have no effect.
            edge_weight: Their weights, `[edges]`.

        Returns:
            The graph. Its nodes are the rows of `x`, the recent samples of earlier calls, and then the classes.
        """
        classes = torch.arange(len(prototypes), device=x.device) if classes is None else classes
        self._check_arguments(x, prototypes, classes)
        given_edges = to_undirected_edges(x, edge_index, edge_weight)
        stream = self._get_stream(x, classes)
        x = torch.cat([x, stream.recent]) if len(stream.recent) else x
        prototypes = prototypes[classes].to(x)

        def compute_logits(features: Tensor) -> Tensor:
            logits = head(features).to(x)
            return logits if len(classes) == logits.size(1) else logits[:, classes]

        bias = x.new_zeros(len(classes)) if directions_only else estimate_initial_bias(x, compute_logits, prototypes)
        logits, candidates, confidences = _select_candidates(x, lambda batch: compute_logits(batch) + bias)
        whiten = Whitening(x)
        whitened = whiten(x)
        edges = build_sample_edges(whitened, candidates, *given_edges)
        graph = TargetGraph(whitened, *edges, candidates, len(classes), self.conv)
        prototypes = whiten(prototypes)
        if directions_only:
            prototypes = fit_prototypes(prototypes, graph, logits)
        known = torch.ones_like(confidences)
        if threshold is not None:
            confidences = average_over_neighbors(confidences, *edges)
            known = torch.sigmoid(CONSTANTS.rejection_steepness * (confidences / threshold - 1))
        history = stream.history._replace(means=whiten(stream.history.means))
        mixture = fit_mixture(graph, logits, prototypes, known.unsqueeze(1), history, self.prior_weight, self.min_shift)

        self._store_correction(mixture._replace(bias=mixture.bias + (1 - mixture.weight) * bias), whiten, x, classes)
        if threshold is not None:
            self._rescale_to_threshold(threshold, confidences, edges, x, head)
        self._stream = _advance_stream(stream, graph._replace(x=x), mixture.labels)
        return graph.to_data(mixture.labels, mixture.means)

    def extra_repr(self) -> str:
        return f"{len(self.classes)} classes" if self.is_fitted else "not fitted"

    def _check_arguments(self, x: Tensor, prototypes: Tensor, classes: Tensor) -> None:
        if x.dim() != 2 or x.size(1) != prototypes.size(1) or not len(x):
            raise ValueError(f"`x` must have the shape [at least 1, {prototypes.size(1)}] (got {list(x.shape)}).")
        if invalid_count := int((~x.sum(1).isfinite()).sum()):
            raise ValueError(f"`x` must be finite (got NaN or inf in {invalid_count} rows).")
        if len(classes) < 2:
            raise ValueError(f"`classes` must list at least 2 classes (got {len(classes)}).")
        check_positive(min_shift=self.min_shift)
        if not 0 <= self.prior_weight <= 1:
            raise ValueError(f"`prior_weight` must be between 0 and 1 (got {self.prior_weight}).")

    def _get_stream(self, x: Tensor, classes: Tensor) -> Stream:
        """Classes that were added since the last call have no history."""
        history = ClassStatistics(x.new_zeros(len(classes)), x.new_zeros(len(classes), x.size(1)))
        if self._stream is None:
            return Stream(x[:0], history)
        for new, old in zip(history, self._stream.history, strict=True):
            new[torch.isin(classes, self.classes)] = old.to(x)[torch.isin(self.classes, classes)]
        return Stream(self._stream.recent.to(x), history)

    def _store_correction(self, mixture: Mixture, whiten: Whitening, x: Tensor, classes: Tensor) -> None:
        """Folds the whitening into the rows, so that a prediction needs one matrix product."""
        center = mixture.means.mean(0, keepdim=True)
        self.classes = classes.clone()
        self.center = whiten.invert(center)[0]
        self.channel_scale = whiten.channel_scale
        x = subsample_rows(x)
        standardized_length = ((x - self.center) * self.channel_scale).norm(dim=1).mean()
        length_ratio = divide_or_zero(standardized_length, (whiten(x) - center).norm(dim=1).mean())
        self.weight = length_ratio * mixture.scale * whiten.damp(normalize_rows(mixture.means - center))
        self.bias = mixture.bias
        self.trust = mixture.weight

    def _rescale_to_threshold(
        self,
        threshold: float,
        before: Tensor,
        edges: tuple[Tensor, Tensor],
        x: Tensor,
        head: Callable[[Tensor], Tensor],
    ) -> None:
        """Scales the corrected logits, so that as many confidences are below `threshold` as were `before`."""
        after = torch.cat([confidence(self(batch, head(batch).to(x))) for batch in x.split(_BATCH_SIZE)])
        after = average_over_neighbors(after, *edges)
        rank = min(int((before < threshold).sum()) + 1, len(x))
        scale = (before.kthvalue(rank).values / after.kthvalue(rank).values).nan_to_num(1, 1)
        self.weight = scale * self.weight
        self.bias = scale * self.bias
        self.trust = 1 - scale * (1 - self.trust)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._stream = None
        super()._load_from_state_dict(*args)


def _select_candidates(x: Tensor, head: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each sample's largest logits, their class indices, and its confidence."""
    batches = []
    for logits in map(head, x.split(_BATCH_SIZE)):
        batches.append((*logits.topk(min(CANDIDATE_COUNT, logits.size(1))), confidence(logits)))
    logits, candidates, confidences = map(torch.cat, zip(*batches, strict=True))
    return logits, candidates, confidences


def _advance_stream(stream: Stream, graph: TargetGraph, labels: Tensor) -> Stream:
    """The graph holds the new samples and then the recent ones. The oldest leave it, and join the history."""
    oldest_first = torch.arange(len(labels), device=labels.device).roll(len(stream.recent))
    recent = oldest_first[-RECENT_SAMPLE_COUNT:]
    if len(recent) == len(labels):
        return Stream(graph.x[recent], stream.history)
    leaving = ClassStatistics.from_labels(graph, labels.index_fill(0, recent, 0))
    return Stream(graph.x[recent], stream.history.merge(leaving))
