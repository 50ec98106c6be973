"""The terms of the logits, and their weights."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn.inits import reset, zeros

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.checks import can_inspect
from tg_epistemic.nn.class_extension import compute_gains
from tg_epistemic.nn.class_vectors import reduce_width, whiten_vectors
from tg_epistemic.nn.conv.dispatch import Convs, build_convs
from tg_epistemic.nn.functional import average_rows, divide_or_zero, normalize_rows, rsqrt_or_zero, sqrt_or_zero
from tg_epistemic.nn.graph import ClassGraph
from tg_epistemic.nn.metric import Metric
from tg_epistemic.nn.options import EGOptions
from tg_epistemic.nn.posterior import ClassEstimate, GraphPosterior
from tg_epistemic.transforms.kernel import compute_squared_norms


@dataclass(frozen=True)
class ScoreConstants:
    whitening_power: float = 0.5
    # Until the first training step the conv has learned nothing, so the prototypes classify.
    initial_scale: float = 1.0
    aligned_scale: float = 10.0
    initial_similarity: float = 30.0
    # From then on Eq. 3 has the weight log(classes), at which a cosine of 1 outweighs all other classes together.
    trained_prototype_weight: float = 8.0
    trained_bias_weight: float = 0.1  # An encoder's unlabelled rows are short, so a free bias would decide their class.


CONSTANTS = ScoreConstants()


class TermWeights(NamedTuple):
    """The factors on Eq. 3's cosine, on the prototype score and on the zero-shot cosine."""

    embedding: float
    prototype: float
    zero_shot: float


class Terms(NamedTuple):
    """The weighted terms of the logits, each `[rows, classes]`."""

    embedding: Tensor
    prototype: Tensor
    zero_shot: Tensor
    residual: Tensor


class PrototypeScores(NamedTuple):
    """Each class's prototype score, which is `weight @ (x - center) + offset`."""

    weight: Tensor
    offset: Tensor
    center: Tensor


class Classifier(NamedTuple):
    """All of the logits that does not depend on the queries."""

    prototypes: PrototypeScores
    is_cosine: bool  # Whether the prototype score divides by the query's length, and so is not linear.
    term_weights: Tensor
    prototype_weight: Tensor
    bias_weight: Tensor
    class_vectors: Tensor  # Transposed, and times the weight of Eq. 3.
    weight: Tensor  # Of all the terms that are linear in the query, together.
    bias: Tensor
    counts: Tensor
    is_trained: Tensor | None = None  # Marks the classes that have all terms, unless all classes do.


class Scores(StatefulModule):
    r"""The logits of `EGLayer`.

    $$\text{logit}_k = \alpha \cos(x', z_k) + \gamma \, p_k(x) + \tau \, x \cdot t_k + w_k \cdot x + \eta \, b_k$$

    The first term is Eq. 3, for the embedding $x'$. The prototype score $p_k$ is like a cosine with the class's
    posterior prototype, in the metric. The zero-shot term exists on aligned knowledge only. The residual $w_k, b_k$
    starts at zero and makes `nn.Linear` a special case.

    Attributes:
        term_weights: $\alpha$, $\gamma$, $\tau$, $\eta$, and the $\gamma$ of train mode.
        trained_weights: The values that those take at the first training step.
    """

    resizable = ("class_vectors", "text_vectors", "added_statistics")
    class_vectors: Tensor
    text_vectors: Tensor  # No rows unless the knowledge is aligned.
    added_statistics: Tensor  # A row for each added class, for `compute_gains`.
    term_weights: Tensor
    trained_weights: Tensor

    def __init__(
        self,
        in_channels: int,
        knowledge: KnowledgeGraph,
        options: EGOptions,
        width: int,
        class_conv: Convs,
        has_residual: bool,
    ) -> None:
        super().__init__()
        z = knowledge.embeddings
        channels = max(in_channels, 0)
        self.class_count = len(z)
        convs = [None] if class_conv is None else build_convs(class_conv, in_channels, in_channels, 1)
        if len(convs) != 1:
            raise ValueError(f"`class_conv` must be one conv (got {len(convs)}).")
        self.posterior = GraphPosterior(convs[0])
        self.metric = Metric(channels)
        self.weight = nn.Parameter(torch.zeros(len(z), channels)) if has_residual else None
        self.bias = nn.Parameter(torch.zeros(len(z))) if has_residual else None
        vectors = whiten_vectors(z, CONSTANTS.whitening_power) if options.whiten else z
        self.register_buffer("class_vectors", normalize_rows(reduce_width(vectors, width)))
        self.register_buffer("text_vectors", normalize_rows(z if knowledge.aligned else z[:0]))
        self.register_buffer("added_statistics", torch.zeros(0, 5))
        self._default_weights = _get_default_weights(knowledge, options)
        self.register_buffer("term_weights", z.new_tensor(self._default_weights[0]))
        self.register_buffer("trained_weights", z.new_tensor(self._default_weights[1]))

    @property
    def is_aligned(self) -> bool:
        return self.text_vectors.size(0) > 0

    def reset_parameters(self) -> None:
        zeros(self.weight)
        zeros(self.bias)
        reset(self.posterior)
        self.metric.reset_parameters()
        self.text_vectors = self.text_vectors[: self.class_count]
        self.added_statistics = self.added_statistics[:0]
        self.term_weights, self.trained_weights = map(self.term_weights.new_tensor, self._default_weights)

    def materialize(self, channels: int) -> None:
        """Gives the scores of a lazy layer their width."""
        self.metric = Metric(channels).to(self.term_weights)
        if self.weight is not None:
            self.weight.data = self.weight.new_zeros(self.class_count, channels)

    def get_weights(self) -> TermWeights:
        return TermWeights(*self.term_weights[:3].tolist())

    def set_weights(self, weights: TermWeights) -> None:
        self.term_weights = self.term_weights.new_tensor([*weights, float(self.term_weights[3]), weights.prototype])
        self.trained_weights = self.term_weights.clone()

    @torch.no_grad()
    def set_residual(self, classes: Tensor, weight: Tensor, bias: Tensor) -> None:
        if self.weight is None or self.bias is None:
            raise ValueError("The paper's variant has no residual.")
        self.weight[classes] = weight.to(self.weight)
        self.bias[classes] = (bias / self.term_weights[3]).to(self.bias)

    def start_training(self) -> None:
        self.term_weights = self.trained_weights.clone()

    # The part that does not depend on the queries

    def build_classifier(self, graph: ClassGraph, options: EGOptions, term_weights: Tensor | None = None) -> Classifier:
        """Adds up the linear terms but the residual, so that a pass needs one product with the queries."""
        term_weights = self.term_weights if term_weights is None else term_weights
        embedding_weight, prototype_weight, zero_shot_weight, bias_weight, training_weight = term_weights
        if self.training:
            prototype_weight = training_weight
        prototypes = self._score_prototypes(graph, options)
        linear_weight = prototype_weight * (not options.cosine)
        weight = linear_weight * prototypes.weight[: self.class_count]
        bias = linear_weight * prototypes.offset[: self.class_count] - weight @ prototypes.center
        counts = graph.memory.counts
        if self.is_aligned:
            weight = weight + zero_shot_weight * self.text_vectors[: self.class_count]
            embedding_weight = embedding_weight * counts.any()  # Without labels it is exactly the zero-shot classifier.
        class_vectors = embedding_weight * self.class_vectors.T
        return Classifier(
            prototypes, options.cosine, term_weights, prototype_weight, bias_weight, class_vectors, weight, bias, counts
        )

    def add_residual(self, classifier: Classifier) -> Classifier:
        weight, bias = classifier.weight, classifier.bias
        if self.weight is not None and self.bias is not None:
            weight = weight + self.weight
            bias = torch.addcmul(bias, self.bias, classifier.bias_weight)
        return Classifier(*classifier[:6], weight, bias, classifier.counts, self._mark_trained(classifier.counts))

    def estimate_prototypes(self, graph: ClassGraph, options: EGOptions) -> Tensor:
        center, estimate = self._estimate_classes(graph, options)
        return center + estimate.offsets / self.metric.channel_scale

    def estimate_variances(self, graph: ClassGraph, options: EGOptions) -> Tensor:
        """Each channel's variance within the classes, as the posterior infers it from one sample per class."""
        scale = self.metric.channel_scale
        return self._estimate_classes(graph, options)[1].noise / len(scale) / scale.square()

    def _estimate_classes(self, graph: ClassGraph, options: EGOptions) -> tuple[Tensor, ClassEstimate]:
        """The centre of the prototypes, and the classes relative to it, in standardised channels."""
        memory = graph.memory
        scale = self.metric.channel_scale
        center = average_rows(memory.prototypes, memory.is_present.to(scale))
        means = (memory.prototypes - center) * scale * memory.counts.sign().unsqueeze(1)
        noise = memory.variances @ scale.square()
        edges = (graph.edges, graph.target) if options.sharing else None
        vectors = self.text_vectors * scale if self.is_aligned else None
        return center, self.posterior(means, memory.counts, noise, memory.is_present, edges, vectors)

    def _score_prototypes(self, graph: ClassGraph, options: EGOptions) -> PrototypeScores:
        """The cosine of the centred query with each posterior prototype, in the metric.

        Unless `options.cosine` is set, it divides by the expected length of a query instead of the actual one.
        """
        memory = graph.memory
        scale = self.metric.channel_scale
        present = memory.is_present.to(scale)
        center, (offsets, uncertainty, noise) = self._estimate_classes(graph, options)
        directions = self.metric(offsets)
        plain_norms = compute_squared_norms(offsets)
        norms = (directions * offsets).sum(1)
        mean_norm = average_rows(norms, present)
        signal = average_rows(plain_norms + uncertainty, present)
        inverse_length = rsqrt_or_zero(signal + noise + 1e-6 * compute_squared_norms(center * scale))

        gain = rsqrt_or_zero(norms)
        offset = torch.zeros_like(gain)
        if self.is_aligned:  # Each class competes as the nearest mean would, however much is known of it.
            relative_variance = divide_or_zero(uncertainty, signal).clamp(max=1)
            gain = gain * sqrt_or_zero(1 - relative_variance)
            offset = relative_variance * sqrt_or_zero(signal) * inverse_length / 2
        else:
            if not options.cosine:
                gain, offset = _lift_cosine(norms, mean_norm, present)
                # By the plain means' spread: the posterior's shrinkage must not move the borders between the classes.
                spread = average_rows(compute_squared_norms((memory.prototypes - center) * scale), present)
                offset = offset * sqrt_or_zero(divide_or_zero(spread, mean_norm)) * inverse_length
            added_gains = compute_gains(self.added_statistics, memory.counts[self.class_count :])
            gain = gain * F.pad(added_gains, (self.class_count, 0), value=1)
            offset = torch.where(memory.counts > 0, offset, -(norms == 0).to(gain))  # Nothing is known of some.
        # The metric rotates the directions. This keeps a class's score for its own samples as large as without it.
        gain = gain * sqrt_or_zero(divide_or_zero(average_rows(plain_norms, present), mean_norm))
        if not options.cosine:
            gain = gain * inverse_length
        return PrototypeScores(directions * gain.unsqueeze(1) * scale, offset, center)

    def _mark_trained(self, counts: Tensor) -> Tensor | None:
        """Added classes, and in eval mode those whose residual has learned nothing, lack some terms."""
        added_count = counts.size(0) - self.class_count
        if self.weight is None or self.training:
            return None if not added_count else torch.arange(counts.size(0), device=counts.device) < self.class_count
        is_trained = self.weight.detach().ne(0).any(1)
        if self.is_aligned:
            is_trained = is_trained & (counts[: self.class_count] > 0)
        is_trained = torch.cat([is_trained | ~is_trained.any(), is_trained.new_zeros(added_count)])
        return None if can_inspect(is_trained) and is_trained.all() else is_trained

    # The part that does

    def score_features(self, classifier: Classifier, x: Tensor) -> Tensor:
        """The logits of the graph's classes, without Eq. 3's term."""
        logits = F.linear(x, classifier.weight, classifier.bias)
        if classifier.is_cosine:
            prototype_scores = self._apply_prototypes(classifier, x)[:, : self.class_count]
            logits = logits + classifier.prototype_weight * prototype_scores
        return logits

    def forward(self, classifier: Classifier, x: Tensor, logits: Tensor, embedded: Tensor) -> Tensor:
        """Adds Eq. 3's term, for the embedding X', to the `logits` of `score_features`."""
        logits = torch.addmm(logits, normalize_rows(embedded), classifier.class_vectors)
        return self.score_untrained(classifier, x, logits)

    def score_untrained(self, classifier: Classifier, x: Tensor, logits: Tensor) -> Tensor:
        """Gives logits to the classes that have only the prototype score and the zero-shot term."""
        if classifier.is_trained is None:
            return logits
        common = classifier.term_weights[:2].sum() * self._apply_prototypes(classifier, x)
        if self.is_aligned:
            common = common + classifier.term_weights[2] * x @ self.text_vectors.T
        padded = F.pad(logits, (0, common.size(1) - logits.size(1)))
        return anchor_untrained_classes(padded, common, classifier.is_trained)

    def compute_terms(self, classifier: Classifier, x: Tensor, embedded: Tensor) -> Terms:
        embedding = normalize_rows(embedded) @ classifier.class_vectors
        prototype = classifier.prototype_weight * self._apply_prototypes(classifier, x)[:, : self.class_count]
        zero_shot = residual = torch.zeros_like(embedding)
        if self.is_aligned:
            zero_shot = classifier.term_weights[2] * x @ self.text_vectors[: self.class_count].T
        if self.weight is not None and self.bias is not None:
            residual = F.linear(x, self.weight.to(x), classifier.bias_weight * self.bias.to(x))
        return Terms(embedding, prototype, zero_shot, residual)

    def _apply_prototypes(self, classifier: Classifier, x: Tensor) -> Tensor:
        weight, offset, center = classifier.prototypes
        x = x - center
        if classifier.is_cosine:
            x = x * rsqrt_or_zero(compute_squared_norms(x * self.metric.channel_scale)).unsqueeze(1)
        return F.linear(x, weight, offset)


def anchor_untrained_classes(logits: Tensor, common: Tensor, is_trained: Tensor) -> Tensor:
    """An untrained class leads the best trained one by as much as it does in the `common` terms that both have."""
    best = logits.masked_fill(~is_trained, -torch.inf).amax(1, keepdim=True)
    best_in_common = common.masked_fill(~is_trained, -torch.inf).amax(1, keepdim=True)
    return torch.where(is_trained, logits, common + (best - best_in_common))


def _lift_cosine(squared_norms: Tensor, mean_squared_norm: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """The factor and the offset of a cosine whose origin lies off the features' space, above their centre.

    From the centre itself, classes that lie in one direction, such as ordered grades, could not be told apart. The
    height grows with the variance of the classes' `squared_norms`, and the higher it is, the more the cosine decides
    as the nearest mean does.
    """
    variance = average_rows((squared_norms - mean_squared_norm).square(), present)
    relative_variance = divide_or_zero(variance, mean_squared_norm.square())
    squared_height = F.pad(present, (0, squared_norms.size(0) - present.size(0)))
    squared_height = squared_height * 2 * relative_variance.square() * mean_squared_norm
    gain = rsqrt_or_zero(squared_norms + squared_height)
    gain = gain * sqrt_or_zero(divide_or_zero(mean_squared_norm + squared_height, mean_squared_norm))
    return gain, squared_height * (gain - rsqrt_or_zero(mean_squared_norm))


def _get_default_weights(knowledge: KnowledgeGraph, options: EGOptions) -> tuple[list[float], list[float]]:
    """`Scores.term_weights` of a new head, and from the first training step."""

    def split_scale(scale: float, similarity: float) -> tuple[float, float]:
        similarity = similarity if options.similarity is None else options.similarity
        embedding_weight = (options.scale or scale) / (1 + similarity)
        return embedding_weight, embedding_weight * similarity

    initial_scale = CONSTANTS.aligned_scale if knowledge.aligned else CONSTANTS.initial_scale
    embedding_weight, prototype_weight = split_scale(initial_scale, CONSTANTS.initial_similarity)
    initial = [embedding_weight, prototype_weight, knowledge.zero_shot_scale, 1.0, prototype_weight]
    if knowledge.aligned:
        return initial, initial
    embedding_weight = max(math.log(len(knowledge)), 1.0)
    if options.similarity is not None:
        embedding_weight, prototype_weight = split_scale(embedding_weight, options.similarity)
        return initial, [
            embedding_weight,
            prototype_weight,
            initial[2],
            CONSTANTS.trained_bias_weight,
            prototype_weight,
        ]
    # A training sample is part of its own prototype, so in train mode the prototype score would hide its loss.
    embedding_weight = options.scale or embedding_weight
    return initial, [
        embedding_weight,
        CONSTANTS.trained_prototype_weight,
        initial[2],
        CONSTANTS.trained_bias_weight,
        0.0,
    ]
