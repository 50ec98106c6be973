"""The Epistemic Graph Layer: its public methods, and the order in which it calls its parts."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn.inits import reset
from torch_geometric.utils import subgraph

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.names import to_name_list
from tg_epistemic.nn import class_extension
from tg_epistemic.nn.adaptation import Adaptation
from tg_epistemic.nn.amendment import (
    Amendment,
    GateAmendment,
    GlobalGraph,
    MatrixAmendment,
    amend_edges,
    compute_amendment_loss,
)
from tg_epistemic.nn.buffers import StatefulModule, decode_json, encode_json
from tg_epistemic.nn.cache import EvalCache, TrainingCache, is_builtin, is_recomputing
from tg_epistemic.nn.checks import (
    IGNORED_LABEL,
    can_inspect,
    check_features,
    is_transformed,
    select_labelled_rows,
    squeeze_label_column,
)
from tg_epistemic.nn.class_order import check_classes, describe_classes
from tg_epistemic.nn.conv.dispatch import (
    Convs,
    accepts_blocks,
    build_convs,
    get_parameter_dtype,
    hide_message_passing,
    list_modules,
    resize_conv,
)
from tg_epistemic.nn.folding import FoldedLayer, fold_layer
from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.nn.graph import ClassGraph, QueryGraph, SymmetricQueryGraph, build_class_graph, build_query_graph
from tg_epistemic.nn.kernel import Kernel, NeighborLists
from tg_epistemic.nn.label_routing import PassLog, mask_untrained_labels
from tg_epistemic.nn.losses import (
    Criterion,
    compute_supervised_loss,
    distinctness_loss,
    flatten_labels,
    get_loss_setting,
)
from tg_epistemic.nn.memory import MemoryState, PrototypeMemory, SampleStatistics, get_rank_count, read_memory
from tg_epistemic.nn.migration import FORMAT_VERSION, migrate_state, replace_entries
from tg_epistemic.nn.options import FORMULA_OPTIONS, EGOptions, check_layer_arguments
from tg_epistemic.nn.scores import Classifier, Scores, Terms, TermWeights
from tg_epistemic.transforms import GaussianKernel
from tg_epistemic.utils.devices import disable_mixed_precision
from tg_epistemic.utils.messages import check_positive

_PASSES_BEFORE_WARNING = 50
_PAPER_BATCH_SIZE = 128
_EMPTY_MEMORY_WARNING = (
    "This EGLayer has been trained, but its memory is empty, so it makes no use of its prototypes or its graph. "
    "Train with head.loss(logits, y), or call head.update(features, y) at each step."
)


class ClassState(NamedTuple):
    """All that a pass needs and that does not depend on the queries."""

    graph: ClassGraph
    classifier: Classifier | None  # A middle layer has none.
    is_constant: bool = False  # Whether training holds it constant, so that no edge has a gradient.
    folded: FoldedLayer | None = None


class EGLayer(StatefulModule):
    """The Epistemic Graph Layer (Yuan et al.): a classifier that stores prototypes and relates them by knowledge.

    It replaces a final `nn.Linear`. Its memory keeps a prototype for each class. A kernel connects the prototypes,
    and that local graph is amended towards the knowledge graph. Messages pass between the classes, and from the
    prototypes to each query. `Scores` has the formula of the logits, of which a linear classifier is a special case.
    A prediction depends on its own input alone.

    Train with `loss`, which also fills the memory. `paper` gives the paper's equations as they stand.

    Args:
        in_channels: The width of the features, or `-1` to take it from the first input.
        knowledge: The classes. On aligned knowledge a new head is the zero-shot classifier.
        kernel: Any callable from `[p, c]` and `[n, c]` to weights `[p, n]` that are not negative (Eq. 7 and 8). Unless
            it is a module or the knowledge has edges, it also connects the class vectors. The default is a
            `GaussianKernel`.
        memory: A module with `prototypes`, `counts` and `update(x, y)`. The default is a `PrototypeMemory`.
        amendment: Any callable from the local and the global edge weights to the amended ones (Eq. 11). The default
            is a `GateAmendment`.
        conv: The conv into the queries (Eq. 10): a PyG conv, a list of them, or a class such as `GCNConv`. It must map
            `in_channels` to the class vectors' width. One that takes no edge weights gets each node's strongest edges.
        class_conv: The conv between the classes: a PyG conv that keeps the width, or a class of them.
        out_channels: Makes this a middle layer, whose `forward` gives `embed` at this width.
        cached: In eval mode, build the graph among the classes once and do not check again whether the weights have
            changed. The head's own methods, such as `train`, `update` and `load_state_dict`, still discard it.
        device: As in `nn.Linear`. The default is the device of the class vectors.
        dtype: As in `nn.Linear`. The memory stays in at least float32.
        **options: See `EGOptions`.

    Shapes:
        - input: `[..., in_channels]`
        - output: logits `[..., classes]`
    """

    resizable = ("added_embeddings", "feature_offset")
    added_embeddings: Tensor
    feature_offset: Tensor  # Subtracted from the features, unless it is empty.

    def __init__(
        self,
        in_channels: int,
        knowledge: KnowledgeGraph,
        *,
        kernel: Kernel | None = None,
        memory: nn.Module | None = None,
        amendment: Amendment | None = None,
        conv: Convs = None,
        class_conv: Convs = None,
        out_channels: int | None = None,
        cached: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._class_description = describe_classes(knowledge)
        self.options = self._initial_options = settings = EGOptions.from_keywords(**options)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.cached = cached
        self.trained_knowledge = knowledge
        self.added_names: list[str] = []
        check_layer_arguments(in_channels, knowledge, settings, kernel, memory)
        class_count, width = knowledge.embeddings.shape
        if conv is None:
            width = min(width, settings.embedding_channels or width)
        channels = max(in_channels, 0)
        neighbor_count = settings.get_neighbor_count(class_count)
        is_paper = settings.variant == "paper"

        self.memory: Any = memory or PrototypeMemory(class_count, channels, settings.beta, exact_start=not is_paper)
        self.statistics = SampleStatistics(class_count, channels)
        self.kernel = kernel or GaussianKernel(settings.sigma, settings.channel_mean)
        self.neighbor_lists = NeighborLists(class_count, neighbor_count)
        # A module's weights and a Gaussian's fixed bandwidth belong to the features, and not to the class vectors.
        vector_kernel = None if isinstance(kernel, nn.Module | GaussianKernel) else kernel
        self.global_graph = GlobalGraph(knowledge, neighbor_count, settings.sigma if is_paper else None, vector_kernel)
        self.amendment = amendment or (MatrixAmendment if is_paper else GateAmendment)(class_count)
        self.graph_type = SymmetricQueryGraph if is_paper else QueryGraph
        self.conv, *later_convs = build_convs(conv, in_channels, out_channels or width, settings.layers)
        self.later_convs = nn.ModuleList(later_convs)
        self.scores = None
        if not out_channels:
            self.scores = Scores(in_channels, knowledge, settings, width, class_conv, has_residual=not is_paper)
        self.adaptation = Adaptation()
        self.register_buffer("added_embeddings", torch.zeros(0, knowledge.embeddings.size(1)))
        self.register_buffer("feature_offset", torch.zeros(0))

        self._pass_log = PassLog()
        self._training_cache: TrainingCache[ClassState] = TrainingCache()
        self._eval_cache: EvalCache[ClassState] = EvalCache()
        self._passes_without_update = 0
        self._across_ranks = True
        if settings.route == "blocks" and not self._uses_blocks():
            raise ValueError("Only an EpistemicConv can take `route='blocks'`.")
        self.to(device=device or knowledge.embeddings.device, dtype=dtype or torch.get_default_dtype())

    @classmethod
    def paper(cls, in_channels: int, knowledge: KnowledgeGraph, sigma: float | None = 0.05, **options: Any) -> Self:
        """The layer as the paper's Eq. 3-15 give it, faults included, for comparison.

        Args:
            in_channels: The width of the features.
            knowledge: The classes.
            sigma: The kernel's bandwidth, unless `kernel` is given.
            **options: The other arguments of `EGLayer`.
        """
        return cls(in_channels, knowledge, variant="paper", sigma=None if options.get("kernel") else sigma, **options)

    # The forward pass

    def forward(self, x: Tensor) -> Tensor:
        """The logits for the features `x`. A middle layer gives `embed` instead."""
        with disable_mixed_precision(x):
            queries = self.prepare(x)
            out = self.adaptation(queries, self._classify(self._get_class_state(), queries))
        out = self._restore_shape(out, x)
        if self.training:
            if get_rank_count() > 1 and isinstance(self.amendment, nn.Module):
                # Only `loss` uses these while the class graph is held, so DDP would mark them as unused.
                out = out + 0 * sum(parameter.sum().to(out.dtype) for parameter in self.amendment.parameters())
            self._record_pass(x, out)
        return out

    def _build_class_state(self, memory: MemoryState, weights: Tensor | None = None) -> ClassState:
        """The first half of a pass, from the prototypes of Eq. 4-5."""
        graph = self._build_class_graph(memory, "local_graph", "enhanced_graph")  # Eq. 7 and 11
        if self.scores is None:
            return ClassState(graph, None)
        return ClassState(graph, self.scores.build_classifier(graph, self.options, weights))  # Messages between classes

    def _classify(self, state: ClassState, queries: Tensor) -> Tensor:
        """The second half of a pass, from the queries to their logits."""
        if self.scores is None or state.classifier is None:
            return self._convolve(self._build_query_graph(state, queries, None))
        if state.folded is not None:
            return self.scores.score_untrained(state.classifier, queries, state.folded(queries))
        logits = self.scores.score_features(state.classifier, queries)
        graph = self._build_query_graph(state, queries, logits)  # Eq. 8 and 12
        embedded = self._convolve(graph)  # Eq. 10
        return self.scores(state.classifier, queries, logits, embedded)  # Eq. 3

    def prepare(self, x: Tensor) -> Tensor:
        """The features as the memory and the graph see them: as rows, in at least float32, normalised if need be."""
        if self.in_channels == -1 and x.dim():
            self._materialize(x.size(-1))
        check_features(x, self.in_channels)
        x = (x if x.dim() == 2 else x.reshape(-1, self.in_channels)).to(self.feature_offset.dtype)
        if self.options.normalize or self.trained_knowledge.aligned:
            x = normalize_rows(x)
        return x - self.feature_offset if self.feature_offset.size(0) else x

    def embed(self, x: Tensor) -> Tensor:
        """The queries `[..., in_channels]` after aggregation, which is X' of Eq. 10."""
        with disable_mixed_precision(x):
            return self._restore_shape(self._convolve(self._connect(self.prepare(x))), x)

    def compute_terms(self, x: Tensor) -> Terms:
        """The weighted terms of the logits of `x`, each `[rows, classes]`, without added classes or an adaptation."""
        with disable_mixed_precision(x):
            queries = self.prepare(x)
            scores = self._get_scores("compute_terms")
            state = self._get_class_state()
            assert state.classifier is not None
            return scores.compute_terms(state.classifier, queries, self._convolve(self._connect(queries, state)))

    # The graphs, as PyG's Data. A subclass that overrides one of these methods changes the logits.

    def local_graph(self) -> Data:
        """The prototypes with the edges of Eq. 7, which say how similar the classes look."""
        with disable_mixed_precision(self.prototypes):
            graph = self._build_class_graph(self._read_memory())
            return graph.to_data(graph.local)

    def enhanced_graph(self) -> Data:
        """The prototypes with the amended edges of Eq. 11."""
        with disable_mixed_precision(self.prototypes):
            graph = self._build_class_graph(self._read_memory(), "local_graph")
            return graph.to_data(graph.edges)

    def query_graph(self, x: Tensor) -> Data:
        """The graph of Eq. 12 that the conv runs on. Its nodes are the prototypes, and then the rows of `x`."""
        with disable_mixed_precision(x):
            return self._connect(self.prepare(x)).to_data()

    @torch.no_grad()
    def explain(self, x: Tensor, k: int = 5) -> list[dict[str, float]]:
        """For each query, the prototypes that send it the largest fractions of its messages, and those fractions.

        Args:
            x: Features, `[rows, in_channels]`.
            k: The most prototypes to list.
        """
        with disable_mixed_precision(x):
            fractions, sources = self._connect(self.prepare(x)).find_strongest_messages(k)
        names = self.names
        rows = zip(sources.tolist(), fractions.tolist(), strict=True)
        return [{names[source]: value for source, value in zip(*row, strict=True) if value > 0} for row in rows]

    # Training

    def loss(
        self, logits: Tensor, y: Tensor, features: Tensor | None = None, *, criterion: Criterion = None, **keywords: Any
    ) -> Tensor:
        """Eq. 15: cross-entropy plus `alignment_loss`. In train mode it also updates the memory.

        Only labels that the loss has a gradient for reach the memory. So a loss with `reduction="none"` updates it
        during `backward`, and one under `torch.no_grad` or a transform of `torch.func` does not.

        Args:
            logits: The model's output, or any rows of it, such as `out[mask]`.
            y: Class indices, or soft labels of the shape of `logits`.
            features: The head's input for these labels. It is needed only if the logits cannot be traced to the head's
                passes, and an error then says so.
            criterion: `criterion(logits, y)` replaces cross-entropy, for example for several labels per sample.
            **keywords: For `F.cross_entropy`: `weight`, `label_smoothing`, `ignore_index` and `reduction`.
        """
        supervised = compute_supervised_loss(logits, y, criterion, **keywords)
        ignore_index = get_loss_setting(criterion, keywords, "ignore_index", IGNORED_LABEL)
        alignment = self._compute_alignment_loss(self._pass_log.last_features if features is None else features)
        if get_loss_setting(criterion, keywords, "reduction", "mean") == "sum":  # Each sample weighs it alike.
            labels = flatten_labels(logits, y, ignore_index)[1]
            alignment = alignment * (len(labels) if labels.is_floating_point() else (labels != IGNORED_LABEL).sum())
        loss = supervised + alignment
        if not self.training or not loss.requires_grad or is_transformed(loss):
            return loss

        def update_memory(loss_gradient: Tensor | None = None) -> None:
            rows, labels = flatten_labels(logits, y, ignore_index)
            if logits.requires_grad and (supervised.dim() or criterion or "weight" in keywords):
                (gradient,) = torch.autograd.grad(supervised, logits, loss_gradient, True, materialize_grads=True)
                labels = mask_untrained_labels(labels, flatten_labels(gradient, y)[0])
            if features is None:
                samples = self._pass_log.route_labels(logits, rows, labels, is_classifier=self.scores is not None)
            elif rows.size(1) < len(self.prototypes):
                raise ValueError("With `features`, `logits` need all classes' columns. Mask the others with -inf.")
            else:
                samples = features, labels
                self._pass_log.clear()
            self._update(*samples, is_training_step=True)

        if loss.dim():
            pending = [update_memory]
            loss.register_hook(lambda gradient: pending.pop()(gradient) if pending else None)
        else:
            update_memory()
        return loss

    def alignment_loss(self) -> Tensor:
        """`alpha1` times Eq. 13 plus `alpha2` times Eq. 14.

        In the paper's variant the queries have a part in Eq. 14. They are those of the last pass in train mode.
        """
        return self._compute_alignment_loss(self._pass_log.last_features)

    def update(self, x: Tensor, y: Tensor) -> None:
        """Moves the prototypes towards labelled features (Eq. 4-5). In a process group, all ranks call it together.

        Args:
            x: Features, `[..., in_channels]`. Rows with NaN or inf are left out.
            y: Class indices `[...]`, with -100 for no label, or class weights `[..., classes]`.
        """
        is_training_step = self._pass_log.end_step() and self.training
        self._update(x, y.flatten(0, -2) if y.is_floating_point() and y.dim() > 1 else y.flatten(), is_training_step)

    @torch.no_grad()
    def fill_memory(self, x: Tensor, y: Tensor, exact: bool = False) -> None:
        """Makes each prototype the mean of its class in `x`. Classes that `y` lacks stay as they are.

        Args:
            x: Features, `[samples, in_channels]`.
            y: Class indices, `[samples]`.
            exact: The rows are no noisy samples, so they are not shrunk towards their neighbours.
        """
        self.reset_adaptation()
        x, y = select_labelled_rows(x, y, x.size(-1), len(self.prototypes))
        classes = y.to(self.prototypes.device)
        self.memory.counts = self.memory.counts.index_fill(0, classes, 0)
        self.statistics.forget_classes(classes)
        with self.without_process_group():
            self._update(x, y, is_training_step=False)
        if exact:
            self.statistics.mark_exact(classes)

    @torch.no_grad()
    def warm_start(self, x: Tensor, y: Tensor, shifted: Tensor | None = None) -> None:
        """Fills the memory and fits the metric, in closed form.

        Args:
            x: Features, `[samples, in_channels]`.
            y: Class indices, `[samples]`.
            shifted: The features with an offset for each class, such as a name prior's. They give the prototypes.
        """
        self.fill_memory(x, y)
        if self.scores is not None and self.options.similarity != 0:
            with disable_mixed_precision(x):
                rows, labels = select_labelled_rows(self.prepare(x), y, self.in_channels, len(self.prototypes))
                self.scores.metric.reset_parameters()
                if len(rows):
                    self.scores.metric.fit_classes(rows, labels, self.estimate_prototypes())
                if shifted is not None and not self.statistics.variances.any():  # The shift would bias this estimate.
                    self.statistics.variances = self.scores.estimate_variances(self._get_class_graph(), self.options)
        if shifted is not None:
            self.fill_memory(shifted, y)
        self._clear_caches()

    def estimate_prototypes(self) -> Tensor:
        """The prototypes after the classes have passed messages, `[classes, in_channels]`."""
        with disable_mixed_precision(self.prototypes):
            return self._get_scores("estimate_prototypes").estimate_prototypes(self._get_class_graph(), self.options)

    def get_term_weights(self) -> TermWeights:
        """The weights of the logit's terms in eval mode."""
        return self._get_scores("get_term_weights").get_weights()

    def set_term_weights(self, embedding: float, prototype: float, zero_shot: float) -> None:
        """Fixes the weights of the logit's terms, in train mode too.

        Args:
            embedding: Of Eq. 3's cosine.
            prototype: Of the prototype score.
            zero_shot: Of the cosine with the class vectors, if the knowledge is aligned.
        """
        self._get_scores("set_term_weights").set_weights(TermWeights(embedding, prototype, zero_shot))
        self._clear_caches()

    def set_residual(self, classes: Tensor, weight: Tensor, bias: Tensor) -> None:
        """Sets rows of the linear residual.

        Args:
            classes: Class indices, `[m]`.
            weight: `[m, in_channels]`, for features as `prepare` gives them.
            bias: `[m]`.
        """
        self._get_scores("set_residual").set_residual(classes, weight, bias)
        self._clear_caches()

    def refresh_neighbors(self) -> None:
        """Searches again for every class's neighbours in a sparse graph. An update does so for its own classes."""
        rows = torch.arange(len(self.trained_knowledge), device=self.prototypes.device)
        self.neighbor_lists.update(self.kernel, self.prototypes, self.memory.counts, rows)
        self._clear_caches()

    def reset_parameters(self) -> None:
        """Initialises the weights again, empties the memory, and removes added classes."""
        if self.added_names:
            self._resize_classes(len(self.trained_knowledge), [], self.added_embeddings[:0], self.prototypes[:0], 0)
        for part in self.children():
            reset(part)
        self.feature_offset = self.feature_offset[:0]
        self._set_options(self._initial_options)
        self._pass_log.clear()
        self._clear_caches()

    def train(self, mode: bool = True) -> Self:
        if mode or self.training:
            self._eval_cache.clear()
        if self.training and not mode and self.scores is not None and can_inspect(self.prototypes):
            residual = self.scores.weight
            if residual is not None and not self.memory.counts.any() and residual.any():
                warnings.warn(_EMPTY_MEMORY_WARNING, stacklevel=2)
        return super().train(mode)

    @contextmanager
    def without_process_group(self) -> Iterator[None]:
        """Inside this context the memory takes in this process's rows alone, so the other ranks need not join."""
        previous, self._across_ranks = self._across_ranks, False
        try:
            yield
        finally:
            self._across_ranks = previous

    # New domains and new classes

    @torch.no_grad()
    def adapt(
        self, x: Any, threshold: Any = None, edge_index: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> Data | None:
        """Moves the head to a new domain, from unlabelled features. `reset_adaptation` undoes it.

        Call it once with the whole set, or batch by batch. On a graph, call `adapt(x, edge_index, edge_weight)`.

        Args:
            x: The features `[samples, in_channels]`, as a tensor or an array. Rows with NaN or inf are left out.
            threshold: If there may be samples of unknown classes: the `confidence` of the logits below which a sample
                is left out. `rejection_threshold` finds one.
            edge_index: Edges among the rows of `x`, which join the graph of samples.
            edge_weight: Their weights, `[edges]`.

        Returns:
            The graph of the samples and the classes that `Adaptation` used, or `None` if no row was left.
        """
        self._check_can_classify("adapt")
        if isinstance(threshold, Tensor) and threshold.dim() == 2:
            threshold, edge_index, edge_weight = None, threshold, edge_weight if edge_index is None else edge_index
        check_positive(threshold=threshold)
        x = self.prepare(torch.as_tensor(x).to(self.prototypes.device))
        if not (is_finite := x.sum(1).isfinite()).all():
            if edge_index is not None:
                edge_index, edge_weight = subgraph(is_finite, edge_index, edge_weight, relabel_nodes=True)
            x = x[is_finite]
        counts = self.memory.counts
        # Text vectors stand for all classes alike. A mixture of them and prototypes would have no common origin.
        uses_text = self.trained_knowledge.aligned and not counts.all()
        classes = torch.arange(len(counts), device=x.device) if uses_text else counts.nonzero().squeeze(1)
        if not len(x) or len(classes) < 2:
            return None
        with disable_mixed_precision(x):
            return self.adaptation.fit(
                x,
                partial(self._classify_unadapted, self._get_class_state()),
                self._get_scores("adapt").text_vectors if uses_text else self.prototypes,
                classes=classes,
                directions_only=uses_text,
                threshold=threshold,
                edge_index=edge_index,
                edge_weight=edge_weight,
            )

    def reset_adaptation(self) -> None:
        """Returns to the source domain, and forgets the features that `adapt` was given."""
        self.adaptation.reset_parameters()

    @torch.no_grad()
    def add_classes(
        self,
        names: Iterable[str],
        embeddings: Tensor | None = None,
        x: Tensor | None = None,
        y: Tensor | None = None,
        *,
        descriptions: Mapping[str, str] | None = None,
        directions: Tensor | None = None,
        worth: float = class_extension.CONSTANTS.name_sample_count,
    ) -> None:
        """Adds classes without retraining. Their logits follow the old ones, which stay as they were.

        A new prototype is predicted from the class's vector. Examples, here or through `update`, take over from it. On
        aligned knowledge a new class starts from its zero-shot score instead. A refused call changes nothing.

        Args:
            names: The new classes.
            embeddings: Their vectors, if the knowledge graph cannot make them from the names.
            x: Features of examples of the new classes, `[examples, in_channels]`.
            y: The examples' labels: indices into `names`, or else into the extended head's classes.
            descriptions: Text to use in place of some names.
            directions: Your own prediction of where each prototype lies, relative to the mean of the old ones.
            worth: How many examples the predicted prototype counts for.
        """
        self._check_can_classify("add_classes")
        check_positive(worth=worth)
        names = to_name_list(names)
        knowledge = self.trained_knowledge
        embeddings = knowledge.embed(names, descriptions) if embeddings is None else torch.as_tensor(embeddings)
        class_extension.check_new_classes(self.knowledge, names, embeddings, directions, self.in_channels)
        if (x is None) != (y is None):
            raise ValueError("Examples need both `x` and `y`.")
        if x is not None:
            labels = squeeze_label_column(torch.as_tensor(y))
            y = class_extension.resolve_example_labels(labels, len(self.prepare(x)), len(self.names), len(names))

        scores = self._get_scores("add_classes")
        embeddings = embeddings.to(self.prototypes)
        if knowledge.aligned:
            prototypes, worth = embeddings.new_zeros(len(names), self.prototypes.size(1)), 0
            scores.text_vectors = torch.cat([scores.text_vectors, normalize_rows(embeddings)])
        else:
            with disable_mixed_precision(embeddings):
                prototypes, statistics = class_extension.predict_prototypes(
                    knowledge, self._read_memory(), scores.metric, names, embeddings, directions, worth
                )
            scores.added_statistics = torch.cat([scores.added_statistics, statistics])
        self._resize_classes(len(self.names), names, embeddings, prototypes, worth)
        if x is not None and y is not None:
            with self.without_process_group():
                self._update(x, y, is_training_step=False)

    # Properties

    @property
    def prototypes(self) -> Tensor:
        """The memory, `[classes, in_channels]`."""
        return self.memory.prototypes

    @property
    def convs(self) -> list[Any]:
        """The convs into the queries, in order."""
        return [self.conv, *self.later_convs]

    @property
    def class_conv(self) -> nn.Module:
        """The conv between the classes."""
        return self._get_scores("class_conv").posterior.conv

    @property
    def names(self) -> list[str]:
        """The classes, in the order of the logits."""
        return self.trained_knowledge.names + self.added_names

    @property
    def knowledge(self) -> KnowledgeGraph:
        """The global graph, with any added classes."""
        trained = self.trained_knowledge
        if not self.added_names:
            return trained
        embeddings = torch.cat([trained.embeddings, self.added_embeddings.to(trained.embeddings)])
        return replace(trained, names=self.names, embeddings=embeddings)

    @property
    def is_adapted(self) -> bool:
        """Whether `adapt` has changed the logits."""
        return self.adaptation.is_fitted

    # The protocol of nn.Module

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {len(self.prototypes)} classes, variant={self.options.variant}"

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """PyG's explainers and `get_num_hops` take each `MessagePassing` in a model for a hop on the user's graph."""
        for name, module in super().named_modules(*args, **kwargs):
            yield name, hide_message_passing(module)

    def get_extra_state(self) -> Tensor:
        options = {name: getattr(self.options, name) for name in FORMULA_OPTIONS}
        state = {"format_version": FORMAT_VERSION, "added_classes": self.added_names, "options": options}
        return encode_json(state | self._class_description)

    def set_extra_state(self, state: Tensor) -> None:
        saved = decode_json(state)
        self.added_names = saved["added_classes"]
        self._set_options(replace(self._initial_options, **saved["options"]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        knowledge, has_scores = self.trained_knowledge, self.scores is not None
        state = replace_entries(
            state_dict, prefix, lambda old: migrate_state(old, knowledge, self._initial_options, has_scores)
        )
        if "_extra_state" in state:
            check_classes(decode_json(state["_extra_state"]), self._class_description)
        if self.in_channels == -1 and len(state.get("statistics.variances", ())):
            self._materialize(len(state["statistics.variances"]))
        if has_scores and "scores.class_vectors" in state:
            resize_conv(self.convs[-1], state["scores.class_vectors"].size(1))
        self._clear_caches()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._clear_caches()
        return super()._apply(fn, recurse)

    # Steps of a pass

    def _read_memory(self) -> MemoryState:
        return read_memory(self.memory, self.statistics, self.neighbor_lists.sources, self.neighbor_lists.distances)

    def _build_class_graph(self, memory: MemoryState, *methods: str) -> ClassGraph:
        """The graphs that a subclass returns from these `methods` replace the computed ones."""
        overrides = [getattr(self, method)() if self._overrides(method) else None for method in methods]
        return build_class_graph(memory, self.kernel, self.global_graph, self.amendment, self.graph_type, *overrides)

    def _get_class_graph(self) -> ClassGraph:
        return self._build_class_graph(self._read_memory(), "local_graph", "enhanced_graph")

    def _build_query_graph(self, state: ClassState, queries: Tensor, logits: Tensor | None) -> QueryGraph:
        is_constant = state.is_constant and self.training
        return build_query_graph(
            state.graph, queries, self.graph_type, None if self.options.cosine else logits, is_constant
        )

    def _connect(self, queries: Tensor, state: ClassState | None = None) -> QueryGraph:
        state = state or self._get_class_state()
        logits = None
        if self.scores is not None and state.classifier is not None and self.neighbor_lists.sources.size(1):
            logits = self.scores.score_features(state.classifier, queries)
        return self._build_query_graph(state, queries, logits)

    def _convolve(self, graph: QueryGraph, at_queries: bool = True) -> Tensor:
        if self._uses_blocks():
            out = graph.convolve_blocks(self.convs, at_queries)
        else:
            data = self.query_graph(graph.queries) if self._overrides("query_graph") else graph.to_data()
            out = graph.convolve_data(self.convs, data, at_queries)
        width = self.out_channels if self.scores is None else self.scores.class_vectors.size(1)
        if out.size(1) != width:
            raise ValueError(f"`conv` must give {width} channels (got {out.size(1)}).")
        return out

    def _classify_unadapted(self, state: ClassState, queries: Tensor) -> Tensor:
        """With reverse edges the rows of a batch affect each other, so the batches are as large as in training."""
        batches = queries.split(_PAPER_BATCH_SIZE) if self.graph_type.has_reverse_edges else [queries]
        return torch.cat([self._classify(state, batch) for batch in batches])

    def _restore_shape(self, out: Tensor, x: Tensor) -> Tensor:
        out = out.to(get_parameter_dtype(self.conv, out))
        return out if x.dim() == 2 else out.view(*x.shape[:-1], out.size(1))

    def _overrides(self, method: str) -> bool:
        return method in self.__dict__ or getattr(type(self), method) is not _GRAPH_METHODS[method]

    def _uses_blocks(self) -> bool:
        if self.options.route == "edges" or any(self._overrides(method) for method in _GRAPH_METHODS):
            return False
        return all(accepts_blocks(conv) for conv in self.convs)

    # Reuse of the class state

    def _get_class_state(self) -> ClassState:
        if self.training:
            cache = self._training_cache
            if is_recomputing() and cache.replay is not None:
                return self._add_residual(cache.replay())
            return self._add_residual(cache.state or self._build_class_state(self._read_memory()))
        if self.cached and self._eval_cache.state is not None:
            return self._eval_cache.state
        if self.cached and not torch.compiler.is_compiling():
            self._eval_cache.state = self._build_eval_state()
            return self._eval_cache.state
        # A GPU would make the host wait for the comparison.
        if not torch.is_grad_enabled() and can_inspect(self.prototypes) and (parts := self._get_builtin_class_parts()):
            convs = self._get_foldable_convs()
            settings = self.options, self.kernel, bool(convs)
            return self._eval_cache.get_checked(parts + convs, settings, self._build_eval_state)
        return self._add_residual(self._build_class_state(self._read_memory()))

    def _build_eval_state(self) -> ClassState:
        with torch.inference_mode(False), torch.no_grad():
            state = self._add_residual(self._build_class_state(self._read_memory()))
            if state.classifier is not None and self._get_foldable_convs():
                return state._replace(folded=fold_layer(state.graph, state.classifier, self.conv))
        return state

    def _add_residual(self, state: ClassState) -> ClassState:
        if self.scores is None or state.classifier is None:
            return state
        return ClassState(state.graph, self.scores.add_residual(state.classifier), state.is_constant)

    def _get_builtin_class_parts(self) -> list[nn.Module]:
        """The modules that the class state is made from, or none if code of the user's has a part in it."""
        parts: list[Any] = [self.memory, self.statistics, self.neighbor_lists, self.global_graph, self.amendment]
        if self.scores is not None:
            parts.extend(list_modules(self.scores))
        is_overridden = self._overrides("local_graph") or self._overrides("enhanced_graph")
        return parts if is_builtin(self.kernel, *parts) and not is_overridden else []

    def _get_foldable_convs(self) -> list[nn.Module]:
        """The conv's modules, if no code of the user's could tell `fold_layer` from calling them."""
        modules = list_modules(self.conv)
        is_one_block = self._uses_blocks() and not self.later_convs and not self.graph_type.has_reverse_edges
        return modules if is_one_block and is_builtin(*modules) else []

    def _clear_caches(self) -> None:
        self._training_cache.clear()
        self._eval_cache.clear()

    # Steps of training

    def _record_pass(self, x: Tensor, out: Tensor) -> None:
        # PyTorch 2.11's compiler takes `is_exporting` to be always true.
        is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if is_exporting or is_recomputing() or is_transformed(out):
            return
        self._training_cache.replay = None
        self._pass_log.record(x, out)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._passes_without_update += 1
            if self._passes_without_update == _PASSES_BEFORE_WARNING and not self.memory.counts.any():
                warnings.warn(_EMPTY_MEMORY_WARNING, stacklevel=2)

    def _compute_alignment_loss(self, features: Tensor | None) -> Tensor:
        options = self.options
        if self.in_channels == -1:
            return self.prototypes.new_zeros((), requires_grad=torch.is_grad_enabled())
        with disable_mixed_precision(self.prototypes):
            held = self._training_cache.state if self.training else None
            graph = self._get_class_graph() if held is None else held.graph
            # Also at a weight of 0, since DistributedDataParallel needs a gradient for the amendment's parameters.
            amended = graph.amended if held is None else amend_edges(self.amendment, graph.local, graph.target)
            loss = options.alpha1 * compute_amendment_loss(
                self.amendment, amended, graph.target, graph.pair_mask, options.alignment
            )
            if options.alpha2:
                has_queries = self.graph_type.has_reverse_edges
                queries = self.prepare(features if has_queries and features is not None else self.prototypes[:0])
                embedded = self._convolve(build_query_graph(graph, queries, self.graph_type, None), at_queries=False)
                embedded = embedded * graph.memory.is_present.unsqueeze(1)
                loss = loss + options.alpha2 * distinctness_loss(embedded, options.regularizer, summed=has_queries)
        return loss

    @torch.no_grad()
    def _update(self, x: Tensor, y: Tensor, is_training_step: bool) -> None:
        x = self.prepare(x)
        y = y.to(x.device)
        cache = self._training_cache
        if is_training_step and cache.replay is None:
            cache.replay = self._capture_class_state()
        cache.count_step(len(x), self.memory.counts)
        is_alone = get_rank_count() > 1 and not self._across_ranks
        self.memory.update(x, y, **({"across_ranks": False} if is_alone else {}))
        self._eval_cache.clear()
        self._passes_without_update = 0

        class_count, neighbor_count = self.neighbor_lists.sources.shape
        interval = self.options.refresh_interval
        can_hold = is_training_step and interval > 1 and self._get_builtin_class_parts()
        if can_hold and not cache.is_expired(interval, class_count if neighbor_count else 0):
            return
        with disable_mixed_precision(x):
            self.statistics.update(x, y, self.prototypes, is_training_step, self._across_ranks)
            if neighbor_count:
                rows = cache.find_changed_classes(self.memory.counts[:class_count], get_rank_count())
                self.neighbor_lists.update(self.kernel, self.prototypes, self.memory.counts, rows)
            if is_training_step and self.scores is not None:
                self.scores.start_training()
            cache.restart(self._build_class_state(self._read_memory())._replace(is_constant=True) if can_hold else None)

    def _capture_class_state(self) -> Callable[[], ClassState]:
        """A function that gives the present class state, also after an update."""
        if (held := self._training_cache.state) is not None:
            return lambda: held
        weights = None if self.scores is None else self.scores.term_weights
        return partial(self._build_class_state, self._read_memory(), weights)

    # Construction

    @torch.inference_mode(False)
    def _materialize(self, channels: int) -> None:
        """Gives a lazy layer its width. Parameters stay the same objects, so an optimiser may already hold them."""
        check_layer_arguments(channels, self.trained_knowledge, self.options)
        self.in_channels = channels
        self.statistics.variances = self.statistics.variances.new_zeros(channels)
        if not self.prototypes.size(1):
            self.memory.prototypes = self.prototypes.new_zeros(len(self.prototypes), channels)
        if self.scores is not None:
            self.scores.materialize(channels)

    def _set_options(self, options: EGOptions) -> None:
        if (options.sigma, options.channel_mean) != (self.options.sigma, self.options.channel_mean):
            if type(self.kernel) is not GaussianKernel:
                raise ValueError(
                    f"The saved head has a Gaussian kernel with sigma={options.sigma}, but this one has another."
                )
            self.kernel = GaussianKernel(options.sigma, options.channel_mean)
        self.options = options

    def _resize_classes(
        self, kept_count: int, names: list[str], embeddings: Tensor, prototypes: Tensor, count: float
    ) -> None:
        """Keeps the first `kept_count` classes, and appends others whose prototypes weigh `count` samples."""
        kept_added = kept_count - len(self.trained_knowledge)
        self.memory.resize(kept_count, prototypes, count)
        self.statistics.counts = torch.cat([self.statistics.counts[:kept_count], self.memory.counts[kept_count:]])
        self.added_names = self.added_names[:kept_added] + names
        self.added_embeddings = torch.cat([self.added_embeddings[:kept_added], embeddings])
        self._clear_caches()

    def _get_scores(self, action: str) -> Scores:
        if self.scores is None:
            raise ValueError(f"A middle layer has no logits, which `{action}` needs.")
        return self.scores

    def _check_can_classify(self, action: str) -> None:
        self._get_scores(action)
        if not self.trained_knowledge.aligned and not self.memory.counts.any():
            raise RuntimeError(f"The head's memory is empty. Train it, or call head.update(x, y), before `{action}`.")


_GRAPH_METHODS = {name: getattr(EGLayer, name) for name in ("local_graph", "enhanced_graph", "query_graph")}
