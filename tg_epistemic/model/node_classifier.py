"""Node classification from class names and few or no labels."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.names import to_name_list
from tg_epistemic.model import node_files
from tg_epistemic.model.files import report_damaged_model
from tg_epistemic.model.node_features import FeatureNormalizer
from tg_epistemic.model.node_inputs import (
    check_graph_size,
    check_training_data,
    has_one_hot_ids,
    parse_features,
    parse_knowledge,
    parse_training_labels,
)
from tg_epistemic.nn import Adaptation, EGLayer, GraphDiffusion, confidence
from tg_epistemic.nn.adaptation.mixture import estimate_logit_scale
from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.nn.neighborhood import to_undirected_edges
from tg_epistemic.nn.rejection import UNKNOWN_RATE, compute_conformal_threshold, compute_min_rate
from tg_epistemic.training.calibration import MAX_CONFIDENCE_COUNT, fit_temperature, match_temperature, select_quantiles
from tg_epistemic.training.fitting import fit_head_with_held_out_logits
from tg_epistemic.training.graph_evidence import estimate_diffusion_weight, estimate_name_weights, smooth_class_vectors
from tg_epistemic.utils.devices import disable_mixed_precision
from tg_epistemic.utils.messages import check_positive
from tg_epistemic.utils.seeding import fork_seeded_rng
from tg_epistemic.utils.storage import PathLike

Edges = tuple[Tensor, Tensor]

_SMOOTHING_STEPS = 4
_SMOOTHING_RATIO = 0.7  # The weight of the probabilities' diffusion over that of the features'.
_SMOOTHING_TEMPERING = 0.65  # Softer probabilities let neighbours outweigh a node.
_PRIOR_WEIGHT = 0.6  # Between accuracy (1) and macro accuracy (0).
_MIN_SHIFT = 0.15  # A head with few labels gains from the adaptation even without a change of domain.
_BATCH_SIZE = 16384
_MAX_EXPLAINED_NODES = 1024


class NodePrediction(NamedTuple):
    """The result of `NodeClassifier.predict`.

    Attributes:
        labels: Each node's most probable class index, `[nodes]`.
        probabilities: The class probabilities, given that the node is of a known class, `[nodes, classes]`.
        unknown: Whether the node is probably of none of the classes, `[nodes]`.
    """

    labels: Tensor
    probabilities: Tensor
    unknown: Tensor


class NodeExplanation(NamedTuple):
    """The result of `NodeClassifier.explain` for one node.

    Attributes:
        label: The name of the predicted class.
        prototypes: The classes whose prototypes send the node the largest fractions of its messages.
        nodes: The indices of the nodes, itself included, that contribute most to that class, with their fractions
            of all contributions.
    """

    label: str
    prototypes: dict[str, float]
    nodes: dict[int, float]


class NodeClassifier(StatefulModule):
    """Classifies the nodes of a graph from class names and few or no labels. It needs no validation labels.

    `forward` normalises the features, diffuses them over the graph, classifies them with an `EGLayer`, corrects the
    logits with an `Adaptation` to the unlabelled nodes, and smooths the probabilities over the graph. `fit` estimates
    how much weight the edges and the names get.

    Args:
        knowledge: The classes, or their number if nothing is known about them. With aligned knowledge, some or all
            classes may have no labels.
        normalizer: A module with `fit(x)` that maps features to features. The default is a `FeatureNormalizer`.
        diffusion: A module that maps `x`, `edge_index` and `edge_weight` to features. The default is a
            `GraphDiffusion`.
        head: Builds the `EGLayer` from `in_channels` and the knowledge, for example `partial(EGLayer, layers=2)`.
        adaptation: The default is `Adaptation(prior_weight=0.6, min_shift=0.15)`.

    Attributes:
        graph: After `fit`, the `Data` of nodes and classes that the adaptation used. It is not saved.

    Shapes:
        - `x`: `[nodes, channels]`, dense or sparse.
        - `edge_index`: `[2, edges]` with an optional `edge_weight` `[edges]`; a dense or sparse adjacency matrix; or
          `None`. Directions, self-loops and duplicates are ignored.
        - output: logits `[nodes, classes]`.
    """

    resizable = ("confidences",)
    logit_scale: Tensor
    temperature: Tensor
    confidences: Tensor  # Of the calibration nodes, in ascending order.

    def __init__(
        self,
        knowledge: KnowledgeGraph | int,
        *,
        normalizer: nn.Module | None = None,
        diffusion: nn.Module | None = None,
        head: Callable[[int, KnowledgeGraph], EGLayer] = EGLayer,
        adaptation: Adaptation | None = None,
    ) -> None:
        super().__init__()
        self.knowledge = parse_knowledge(knowledge)
        self.build_head = head
        self.normalizer: Any = normalizer or FeatureNormalizer(keep_space=self.knowledge.aligned)
        self.diffusion: Any = diffusion or GraphDiffusion()
        with fork_seeded_rng(0):
            self.head = head(-1, _center_knowledge(self.knowledge))
        self.adaptation = adaptation or Adaptation(prior_weight=_PRIOR_WEIGHT, min_shift=_MIN_SHIFT)
        self.smoothing = GraphDiffusion(_SMOOTHING_STEPS)
        self.graph: Data | None = None
        self.register_buffer("logit_scale", torch.ones(()))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("confidences", torch.zeros(0))

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.head.names

    def forward(self, x: Tensor, edge_index: Tensor | None = None, edge_weight: Tensor | None = None) -> Tensor:
        """Returns the logits of every node, also of a graph that `fit` has not seen."""
        return self._compute_logits(x, edge_index, edge_weight)[0]

    def fit(self, data: Data, seed: int = 0) -> Self:
        """Fits every part afresh, on the device of `data.x`, and returns the model in eval mode.

        Args:
            data: Has `x`, and optionally `edge_index` and `edge_weight`, or `adj_t`. Of `y`, only the rows in
                `train_mask` are read. With aligned knowledge, both may be absent.
            seed: The same seed gives the same model.
        """
        x, edges = self._parse_graph(data.x, data.get("edge_index", data.get("adj_t")), data.get("edge_weight"))
        y = parse_training_labels(data, len(self.knowledge))
        labelled = (y >= 0).nonzero().squeeze(1)
        check_training_data(x, y[labelled], self.knowledge)
        self.to(x.device, x.dtype).eval()
        with torch.inference_mode(False), torch.no_grad(), disable_mixed_precision(x), fork_seeded_rng(seed):
            is_featureless = has_one_hot_ids(x)
            self.normalizer.fit(x)
            x = self.normalizer(x)
            self._fit_diffusion(x, edges, y, is_featureless)
            features = normalize_rows(self.diffusion(x, *edges))
            knowledge, name_sample_count = self._weigh_knowledge(features, y)
            with torch.device("cpu"):  # The same seed then gives the same initial weights on every device.
                self.head = self.build_head(features.size(1), knowledge).to(x.device, x.dtype)
            with torch.enable_grad():
                held_out = fit_head_with_held_out_logits(self.head, features[labelled], y[labelled], seed)
            self._fit_adaptation(features, edges, name_sample_count)
            self._calibrate(features, edges, y, labelled[held_out.rows], held_out.logits)
        return self

    @torch.no_grad()
    def predict(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        unknown_rate: float | None = None,
    ) -> NodePrediction:
        """Returns every node's class, its probabilities, and whether it is unknown.

        Args:
            x: As in `forward`.
            edge_index: As in `forward`.
            edge_weight: As in `forward`.
            unknown_rate: The fraction of the known classes' nodes to call unknown. The default is 5%.
        """
        logits, head_logits = self._compute_logits(x, edge_index, edge_weight)
        min_rate = compute_min_rate(len(self.confidences))
        if unknown_rate is not None and not min_rate <= unknown_rate < 1:
            raise ValueError(
                f"`unknown_rate` must be below 1 and, with {len(self.confidences)} calibration nodes, at least "
                f"{min_rate:.2g} (got {unknown_rate})."
            )
        threshold = compute_conformal_threshold(self.confidences, unknown_rate or UNKNOWN_RATE)
        return NodePrediction(logits.argmax(1), logits.softmax(1), confidence(head_logits) < threshold)

    @torch.no_grad()
    def explain(
        self, x: Tensor, edge_index: Tensor | None, node: int, edge_weight: Tensor | None = None, k: int = 5
    ) -> NodeExplanation:
        """Returns the prototypes and the nodes that contribute most to one node's prediction.

        A node's contribution is its weight in the diffusion, times the probability that its own features give the
        predicted class.

        Args:
            x: As in `forward`.
            edge_index: As in `forward`.
            node: The index of the node to explain.
            edge_weight: As in `forward`.
            k: The number of prototypes, and of nodes, to list.
        """
        check_positive(k=k)
        if not 0 <= node < len(x):
            raise ValueError(f"`node` must be an index from 0 to {len(x) - 1} (got {node}).")
        label = int(self(x, edge_index, edge_weight)[node].argmax())
        x, edges = self._parse_graph(x, edge_index, edge_weight)
        prototypes = self.head.explain(self._embed(x, edges)[[node]], k)[0]
        # The diffusion is symmetric, so the weights that arrive at a node equal those that leave it.
        indicator = x.new_zeros(len(x), 1)
        indicator[node] = 1
        weights, sources = self.diffusion(indicator, *edges).squeeze(1).topk(min(_MAX_EXPLAINED_NODES, len(x)))
        own_features = self.normalizer(x[sources])
        own_logits = self.logit_scale * self.adaptation(own_features, self.head(own_features))
        fractions = F.normalize(weights * own_logits.softmax(1)[:, label], p=1, dim=0)
        fractions, order = fractions.topk(min(k, int(fractions.count_nonzero())))
        nodes = dict(zip(sources[order].tolist(), fractions.tolist(), strict=True))
        return NodeExplanation(self.classes[label], prototypes, nodes)

    def add_classes(
        self, names: Iterable[str], embeddings: Tensor | None = None, descriptions: Mapping[str, str] | None = None
    ) -> None:
        """Adds classes by name, without refitting. Their logits follow the old ones. A later `fit` includes them.

        Args:
            names: The new classes.
            embeddings: Their vectors, `[len(names), channels]`, if the knowledge cannot make them from the names.
            descriptions: Text to embed in place of some names.
        """
        names = to_name_list(names)
        old_vectors = self.knowledge.embeddings
        vectors = self.knowledge.embed(names, descriptions) if embeddings is None else embeddings
        if vectors.shape != (len(names), old_vectors.size(1)):
            raise ValueError(
                f"`embeddings` must have the shape [{len(names)}, {old_vectors.size(1)}] (got {list(vectors.shape)})."
            )
        vectors = vectors.to(old_vectors)
        grown = replace(self.knowledge, names=self.classes + names, embeddings=torch.cat([old_vectors, vectors]))
        if grown.aligned:
            vectors = _center_vectors(vectors, old_vectors[: len(self.head.trained_knowledge)])
        self.head.add_classes(names, vectors)
        self.knowledge = grown

    def save(self, directory: PathLike, overwrite: bool = False) -> None:
        """Writes a directory of safetensors and JSON. If that fails, a model that was there stays intact.

        The directory holds no code, so a model with parts of other types is refused: save its `state_dict`.
        """
        self._check_fitted()
        if node_files.list_part_types(self) != node_files.list_part_types(NodeClassifier(2)):
            raise ValueError("A model directory cannot describe parts of other types. Save `state_dict()` instead.")
        settings = {
            "keep_space": self.normalizer.keep_space,
            "prior_weight": self.adaptation.prior_weight,
            "min_shift": self.adaptation.min_shift,
            "steps": self.diffusion.steps,
            "weight": float(self.diffusion.weight) if self.diffusion.is_weight_fixed else None,
        }
        node_files.write_node_model(directory, self.knowledge, self.head, self.state_dict(), settings, overwrite)

    @classmethod
    def load(cls, directory: PathLike) -> Self:
        """Reads a directory that `save` wrote, onto the CPU."""
        knowledge, head, tensors, settings = node_files.read_node_model(directory)
        with report_damaged_model(directory):
            model = cls(
                knowledge,
                normalizer=FeatureNormalizer(settings["keep_space"]),
                diffusion=GraphDiffusion(settings["steps"], settings["weight"]),
                adaptation=Adaptation(prior_weight=settings["prior_weight"], min_shift=settings["min_shift"]),
                head=partial(EGLayer, **asdict(head.options)),
            ).to(tensors["temperature"].dtype)
            model.head = head.to(model.temperature.dtype)
            model.load_state_dict({name: tensors[name] for name in model.state_dict()})
        return model.eval()

    def _check_fitted(self) -> None:
        if not len(self.confidences):
            raise RuntimeError("The model is not fitted. Call `fit(data)` first, also if there are no labels.")

    def _parse_graph(self, x: Tensor, edge_index: Tensor | None, edge_weight: Tensor | None) -> tuple[Tensor, Edges]:
        x = parse_features(x)
        check_graph_size(len(x), 0 if edge_index is None else edge_index.size(-1), len(self.classes))
        return x, to_undirected_edges(x, edge_index, edge_weight)

    def _fit_diffusion(self, x: Tensor, edges: Edges, y: Tensor, is_featureless: bool) -> None:
        class_vectors = x.new_zeros(len(self.knowledge), x.size(1))
        if self.knowledge.aligned:
            class_vectors = _center_knowledge(self.knowledge).embeddings.to(x)
        diffusion = self.diffusion if isinstance(self.diffusion, GraphDiffusion) else GraphDiffusion().to(x)
        if not diffusion.is_weight_fixed:
            weight = estimate_diffusion_weight(diffusion, x, *edges, y, class_vectors, is_featureless)
            diffusion.weight = x.new_tensor(weight)
        self.smoothing.weight = _SMOOTHING_RATIO * diffusion.weight

    def _weigh_knowledge(self, features: Tensor, y: Tensor) -> tuple[KnowledgeGraph, float]:
        """Returns the head's knowledge, and the number of labelled nodes that a name counts as."""
        knowledge = _center_knowledge(self.knowledge)
        if not knowledge.aligned:
            return knowledge, 0.0
        vectors = knowledge.embeddings.to(features)
        if knowledge.edges is not None:
            class_edges = (tensor.to(features.device) for tensor in knowledge.edges)
            vectors = smooth_class_vectors(features, y, vectors, *class_edges)
        scale, sample_count = estimate_name_weights(features, y, vectors)
        return replace(knowledge, embeddings=vectors.to(knowledge.embeddings), zero_shot_scale=scale), sample_count

    def _fit_adaptation(self, features: Tensor, edges: Edges, name_sample_count: float) -> None:
        """A class's source prototype is the mean of its labelled nodes and, by its weight, its name."""
        counts = self.head.memory.counts.unsqueeze(1)
        prototypes = self.head.prototypes
        if name_sample_count:
            name_weight = name_sample_count / (counts + name_sample_count)
            prototypes = prototypes.lerp(self.head.knowledge.embeddings.to(features), name_weight)
        classes = (counts + name_sample_count).nonzero()[:, 0]
        edge_index, edge_weight = edges if self.smoothing.weight else (None, None)
        self.adaptation.reset_parameters()
        self.graph = None
        if len(classes) > 1:
            self.graph = self.adaptation.fit(
                features,
                self.head,
                prototypes,
                classes=classes,
                directions_only=not counts[classes].all(),
                edge_index=edge_index,
                edge_weight=edge_weight,
            )

    def _calibrate(self, features: Tensor, edges: Edges, y: Tensor, held_out: Tensor, held_out_logits: Tensor) -> None:
        """Sets the temperature and the confidences from the nodes that the head's cross-validation held out."""
        head_logits = self._classify(features)
        logits = self.adaptation(features, head_logits)
        self.logit_scale = _SMOOTHING_TEMPERING * estimate_logit_scale(logits)
        self.temperature = logits.new_ones(())
        if compute_min_rate(len(held_out)) <= UNKNOWN_RATE:
            # The adaptation and the neighbours have seen the held-out labels, so the head alone estimates the accuracy.
            reference = held_out_logits / fit_temperature(held_out_logits, y[held_out])
            self.temperature = match_temperature(self._smooth(logits, edges), reference)
            # Unless the held-out nodes represent every class, all nodes count as known, which is conservative.
            if (self.head.memory.counts > 1).all():
                head_logits = held_out_logits
        self.confidences = select_quantiles(confidence(head_logits), min(len(head_logits), MAX_CONFIDENCE_COUNT))

    def _compute_logits(
        self, x: Tensor, edge_index: Tensor | None, edge_weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the final logits and the head's own."""
        self._check_fitted()
        x, edges = self._parse_graph(x, edge_index, edge_weight)
        with disable_mixed_precision(x):
            features = self._embed(x, edges)
            head_logits = self._classify(features)
            return self._smooth(self.adaptation(features, head_logits), edges) / self.temperature, head_logits

    def _embed(self, x: Tensor, edges: Edges) -> Tensor:
        return normalize_rows(self.diffusion(self.normalizer(x), *edges))

    def _classify(self, features: Tensor) -> Tensor:
        return torch.cat([self.head(batch) for batch in features.split(_BATCH_SIZE)])

    def _smooth(self, logits: Tensor, edges: Edges) -> Tensor:
        probabilities = self.smoothing((self.logit_scale * logits).softmax(1), *edges)
        return probabilities.clamp(min=1e-30).log().log_softmax(1)


def _center_knowledge(knowledge: KnowledgeGraph) -> KnowledgeGraph:
    """Centres aligned class vectors, as the features are centred. That removes the offset between the two."""
    if not knowledge.aligned:
        return knowledge
    return replace(knowledge, embeddings=_center_vectors(knowledge.embeddings, knowledge.embeddings))


def _center_vectors(vectors: Tensor, reference: Tensor) -> Tensor:
    return normalize_rows(normalize_rows(vectors) - normalize_rows(reference).mean(0))
