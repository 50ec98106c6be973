"""What `fit`, `predict` and `plot` do for graphs and for tables of texts."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor
from torch_geometric.data import Data

from tg_epistemic.cli.predictions import format_evaluation
from tg_epistemic.data.graph_files import MASK_NAMES
from tg_epistemic.data.graph_tables import has_graph_tables
from tg_epistemic.data.graphs import LabelledGraph, read_graph
from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.model.classifier import Prediction
from tg_epistemic.model.evaluation import Evaluation
from tg_epistemic.model.node_classifier import NodeClassifier
from tg_epistemic.nn import EGLayer
from tg_epistemic.utils.devices import get_default_device
from tg_epistemic.utils.messages import format_items


def is_graph(path: Path) -> bool:
    """Returns whether `path` is a graph or a table, as opposed to a directory of images."""
    return path.is_file() or has_graph_tables(path)


def fit_node_model(
    path: Path,
    classes: Sequence[str],
    vectors: str | None,
    descriptions: Mapping[str, str] | None,
    layer: Mapping[str, Any],
    seed: int,
) -> NodeClassifier:
    """Fits a model on the graph's training labels, and prints a summary."""
    graph = read_graph(path, vectors, descriptions, classes)
    if len(graph.classes) < 2:
        raise ValueError(
            f'{path} must have at least 2 classes (got {len(graph.classes)}). Give its nodes a column "label", add a '
            "table of classes, or name them with `classes`."
        )
    data = _select_first_split(graph.data).to(get_default_device())
    model = NodeClassifier(graph.get_knowledge(), head=partial(EGLayer, **layer)).fit(data, seed)
    labels = data.y[data.train_mask]
    unlabelled_count = len(model.classes) - len(labels.unique())
    by_name = f", {unlabelled_count} of them by name alone," if unlabelled_count else ""
    click.echo(f"Fitted {len(model.classes)} classes{by_name} on {len(labels):,} labels of {len(data.x):,} nodes.")
    if data.num_edges:
        click.echo(f"The neighbours' weight in the diffusion is {float(model.diffusion.weight):.2f}.")
    for title, mask_name in (("validation", "val_mask"), ("test", "test_mask")):
        if mask_name in data:
            answers = [model.classes[label] for label in predict_labels(model, graph).tolist()]
            if summary := evaluate_answers(graph, model.classes, answers, data[mask_name], title):
                click.echo(summary)
    return model


def read_model_graph(model: NodeClassifier, path: Path, vectors: str | None = None) -> LabelledGraph:
    """Reads a graph whose texts are embedded by the model's encoder, or by `vectors` if that has moved."""
    return read_graph(path, vectors or model.knowledge.vectors) if has_graph_tables(path) else read_graph(path)


def predict_labels(model: NodeClassifier, graph: LabelledGraph) -> Tensor:
    """Returns each node's predicted class index."""
    data = _to_model_device(graph.data, model)
    return model.predict(data.x, data.edge_index, data.edge_weight).labels.cpu()


def predict_nodes(
    model: NodeClassifier,
    graph: LabelledGraph,
    node_ids: Sequence[str],
    top: int,
    unknown_rate: float | None,
    explain: bool,
) -> list[Prediction]:
    """Returns the predictions for `node_ids`, or for all nodes if there are none. A prediction's `path` is the id."""
    index_by_id = {node_id: index for index, node_id in enumerate(graph.node_ids)}
    if missing := [node_id for node_id in node_ids if node_id not in index_by_id]:
        raise ValueError(f"`nodes` must be ids of the graph's nodes (got {format_items(missing)}).")
    if explain and not node_ids:
        raise ValueError("`explain` takes a pass over the graph for each node, so it requires `nodes`.")
    data = _to_model_device(graph.data, model)
    prediction = model.predict(data.x, data.edge_index, data.edge_weight, unknown_rate)
    names = model.classes
    probabilities, labels = (part.tolist() for part in prediction.probabilities.topk(min(top, len(names))))
    is_unknown = prediction.unknown.tolist()
    predictions = []
    for node_id in node_ids or graph.node_ids:
        index = index_by_id[node_id]
        classes = {names[label]: value for label, value in zip(labels[index], probabilities[index], strict=True)}
        contributions = model.explain(data.x, data.edge_index, index, data.edge_weight).nodes if explain else {}
        drew_on = {graph.node_ids[source]: fraction for source, fraction in contributions.items()}
        predictions.append(Prediction(path=node_id, classes=classes, unknown=is_unknown[index], drew_on=drew_on))
    return predictions


def evaluate_answers(
    graph: LabelledGraph, classes: Sequence[str], answers: Sequence[str], mask: Tensor, title: str
) -> str | None:
    """Formats the accuracy on the nodes in `mask` whose label is one of `classes`, if there are any."""
    class_by_key = {normalize_name(name): name for name in classes}
    names = [class_by_key.get(normalize_name(name)) for name in graph.classes]
    labels = [names[label] if label >= 0 else None for label in graph.data.y.where(mask.cpu(), -1).tolist()]
    evaluation = Evaluation.from_predictions(labels, answers)
    return None if evaluation is None else format_evaluation(evaluation, f"{title} nodes")


def _select_first_split(data: Data) -> Data:
    masks = {name: data[name].view(len(data.x), -1)[:, 0] & (data.y >= 0) for name in MASK_NAMES if name in data}
    return Data(**data.to_dict() | masks)


def _to_model_device(data: Data, model: torch.nn.Module) -> Data:
    return Data(**data.to_dict()).to(next(model.buffers()).device)
