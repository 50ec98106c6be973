"""The node-classification experiment."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from tg_epistemic.data.duplicates import count_duplicates
from tg_epistemic.data.feature_sets import select_classes
from tg_epistemic.data.graphs import GraphSource, LabelledGraph, find_graphs, read_graph
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.vectors import Vectors
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import Problem, Requirement
from tg_epistemic.methods.registry import Methods, resolve_methods
from tg_epistemic.tasks.execution import filter_supported_methods, find_unmet_requirement
from tg_epistemic.tasks.experiment import Experiment, Seeds
from tg_epistemic.tasks.inputs import Knowledge, check_aligned, compute_knowledge_digest, to_knowledge_graph
from tg_epistemic.tasks.node.splits import (
    find_duplicate_nodes,
    sample_node_split,
    sample_seen_classes,
    select_own_split,
)
from tg_epistemic.tasks.node.trial import evaluate_method
from tg_epistemic.tasks.shots import Shots, count_labelled_classes, parse_shots
from tg_epistemic.utils.devices import get_default_device
from tg_epistemic.utils.messages import check_choice, track_progress
from tg_epistemic.utils.storage import PathLike

DEFAULT_SHOTS = (0, 1, 5, 20)
DEFAULT_METHODS = (
    "mlp",
    "gcn",
    "sage",
    "gat",
    "sgc",
    "appnp",
    "label-propagation",
    "correct-and-smooth",
    "zero-shot",
    "zero-shot-propagated",
    "dgp",
    "eg",
    "eg-shuffled",
    "eg-no-edges",
    "eg-no-hierarchy",
)
type Graphs = GraphSource | Sequence[GraphSource] | Mapping[str, GraphSource]


def run_node_classification(
    data: Graphs,
    methods: Methods | None = None,
    shots: Shots | None = None,
    *,
    masks: bool = False,
    labelled: float = 1.0,
    inductive: bool = False,
    knowledge: Knowledge | Mapping[str, Knowledge] = None,
    vectors: Vectors = None,
    descriptions: Mapping[str, str] | None = None,
    layer: Mapping[str, Any] | None = None,
    seeds: Seeds = 1,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Experiment:
    """Gives each method the same graph and training labels, and tests all on the same other nodes.

    A GPU is used if there is one. Only tuned methods receive the validation labels, of at most 500 nodes.
    The metrics are `accuracy`, `macro_accuracy`, `validation_accuracy`, and the `seconds` of the fit.

    Args:
        data: A graph that `read_graph` accepts, a directory of graphs, a list of graphs, or a dict of them by name.
        methods: Names of built-in methods, and `Method` objects, such as those of `Method.from_gnn`. A method is
            skipped where its requirements are unmet, as `gcn` is at 0 shots. The default is the standard node
            classifiers, and `eg` with its controls.
        shots: The numbers of training labels per class; by default 0, 1, 5 and 20. A class gives at most half of
            its nodes.
        masks: Whether to use the graphs' own `train_mask`, `val_mask` and `test_mask` instead of `shots`.
        labelled: The fraction of the classes that get labels. The others are known only by name, and the metrics
            include `seen_accuracy`, `unseen_accuracy` and their harmonic mean, `h_score`.
        inductive: Whether the test nodes, a fifth of the labelled nodes, are absent from the graph in training.
        knowledge: A `KnowledgeGraph` or a tensor of class vectors; or a dict of them by the graphs' names.
        vectors: The text encoder. See `read_graph`.
        descriptions: A description for some class names. See `read_graph`.
        layer: Options for every built-in `EGLayer`.
        seeds: The number of seeds, or a list of seeds.
        out: A directory for `results.jsonl`. A run that is there is resumed.
        overwrite: Whether to replace the results in `out` instead.
    """
    selected_methods = resolve_methods(DEFAULT_METHODS if methods is None else methods, for_graphs=True)
    if masks and shots is not None:
        raise ValueError(f"`shots` must not be given with `masks=True` (got {shots!r}).")
    counts: Sequence[int | None] = [None] if masks else parse_shots(DEFAULT_SHOTS if shots is None else shots)
    experiment = Experiment(layer=layer or {}, seeds=seeds, out=out, overwrite=overwrite)
    sources = _name_graphs(data)
    knowledge_by_name = knowledge if isinstance(knowledge, Mapping) else dict.fromkeys(sources, knowledge)
    for name in knowledge_by_name:
        check_choice("graph in `knowledge`", name, sources)
    benchmarks = [
        _Benchmark(
            name, _set_knowledge(read_graph(source, vectors, descriptions), knowledge_by_name.get(name)), labelled
        )
        for name, source in sources.items()
    ]

    def is_available_anywhere(requirement: Requirement) -> bool:
        return any(benchmark.is_available(requirement, count) for benchmark, count in product(benchmarks, counts))

    selected_methods = filter_supported_methods(selected_methods, is_available_anywhere, methods is None)
    protocol = {"task": "node-classification", "masks": masks, "labelled": labelled, "inductive": inductive}
    graph_protocols = {benchmark.name: benchmark.get_protocol() for benchmark in benchmarks}
    experiment.start(selected_methods, protocol, {}, dataset_protocols=graph_protocols)
    for benchmark in benchmarks:
        benchmark.run(experiment, selected_methods, counts, inductive)
    return experiment.finish()


@dataclass
class _Benchmark:
    """One graph of a run."""

    name: str
    graph: LabelledGraph
    labelled: float

    def __post_init__(self) -> None:
        y = self.graph.data.y
        present_count = len(y[y >= 0].unique())
        if present_count < 2:
            raise ValueError(f"The graph {self.name!r} must have labels of at least 2 classes (got {present_count}).")
        self.seen_count = count_labelled_classes(self.labelled, present_count)

    def is_available(self, requirement: Requirement, shots: int | None) -> bool:
        knowledge = self.graph.knowledge
        availability = {
            Requirement.GRAPH: True,
            Requirement.EDGES: self.graph.data.num_edges > 0,
            Requirement.LABELS: shots != 0,
            Requirement.UNSEEN_CLASSES: self.labelled < 1,
            Requirement.KNOWLEDGE: knowledge is not None,
            Requirement.ALIGNED: knowledge is not None and knowledge.aligned,
            Requirement.HIERARCHY: knowledge is not None and knowledge.hierarchy_embeddings is not None,
        }
        return availability.get(requirement, False)

    def get_protocol(self) -> dict[str, Any]:
        knowledge = self.graph.knowledge
        return {"data": self.graph.fingerprint, "knowledge": knowledge and compute_knowledge_digest(knowledge)}

    def run(
        self, experiment: Experiment, methods: Sequence[Method], counts: Sequence[int | None], inductive: bool
    ) -> None:
        pending = [
            (seed, shots, method)
            for seed, method, shots in product(experiment.seed_list, methods, counts)
            if not find_unmet_requirement(method, partial(self.is_available, shots=shots))
            and not experiment.find_result(method.name, _format_setting(shots), seed, self.name)
        ]
        if not pending:
            return
        data = self.graph.data
        groups = torch.arange(len(data.y)) if None in counts else find_duplicate_nodes(data)
        device_data = copy.copy(data).to(get_default_device())
        template = self._create_problem(experiment.layer)
        for seed, shots, method in track_progress(pending, self.name):
            is_seen_class = sample_seen_classes(data.y, template.num_classes, self.seen_count, seed)
            if shots is None:
                split = select_own_split(data, is_seen_class, seed)
            else:
                split = sample_node_split(data.y, groups, shots, is_seen_class, inductive, seed)
            if not split.test_mask.any():
                raise ValueError(f"The graph {self.name!r} must have at least 1 labelled test node (got 0).")
            config = {
                "shots": shots,
                "train_nodes": int(split.train_mask.sum()),
                "validation_nodes": int(split.val_mask.sum()) if method.tuned else 0,
                "test_nodes": int(split.test_mask.sum()),
                "duplicates": count_duplicates(groups),
                "device": device_data.x.device.type,
                "selection": "no test labels",
                "protocol": self.get_protocol(),
            }
            with experiment.isolate_failure(method.name):
                metrics, fitted = evaluate_method(method, replace(template, seed=seed), device_data, split, inductive)
                config |= fitted.config
                experiment.record(method, _format_setting(shots), seed, metrics, config, dataset=self.name)

    def _create_problem(self, layer: Mapping[str, Any]) -> Problem:
        knowledge = self.graph.get_knowledge()
        return Problem(
            x=torch.empty(0, 0),
            y=torch.empty(0, dtype=torch.long),
            num_classes=len(knowledge),
            aligned=knowledge.aligned,
            layer=layer,
            load_knowledge=lambda: knowledge,
        )


def _format_setting(shots: int | None) -> str:
    return "masks" if shots is None else f"{shots}-shot"


def _name_graphs(data: Graphs) -> dict[str, GraphSource]:
    named: list[tuple[str, GraphSource]] = []
    if isinstance(data, Mapping):
        named = [(str(name), source) for name, source in data.items()]
    elif isinstance(data, list | tuple):
        for number, source in enumerate(data, start=1):
            named += _find_named_graphs(source, f"graph {number}")
    else:
        named = _find_named_graphs(data, "graph")
    names = [name for name, _ in named]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"`data` must hold at least one graph, and graphs with unique names (got {names}).")
    return dict(named)


def _find_named_graphs(source: GraphSource, default_name: str) -> list[tuple[str, GraphSource]]:
    if isinstance(source, str | os.PathLike):
        return list(find_graphs(source).items())
    name = getattr(source, "name", None)
    return [(name if isinstance(name, str) else default_name, source)]


def _set_knowledge(graph: LabelledGraph, knowledge: Knowledge) -> LabelledGraph:
    """Matches the knowledge's classes to the graph's by name; or by position, if the graph's are only numbered."""
    if knowledge is None:
        return graph
    is_numbered = graph.classes == [str(index) for index in range(len(graph.classes))]
    if isinstance(knowledge, KnowledgeGraph) and is_numbered and not set(graph.classes) <= set(knowledge.names):
        if len(knowledge) < len(graph.classes):
            raise ValueError(f"`knowledge` must have the {len(graph.classes)} classes of `y` (got {len(knowledge)}).")
        graph = replace(graph, classes=knowledge.names)
    knowledge = select_classes(to_knowledge_graph(knowledge, graph.classes), graph.classes)
    check_aligned(knowledge, graph.data.x.size(1))
    return replace(graph, knowledge=knowledge)
