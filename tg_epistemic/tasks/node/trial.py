"""Fits and scores one method on one split of a graph."""

import time
from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import subgraph

from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import FitResult, Problem, Requirement
from tg_epistemic.tasks.execution import fit_method, validate_logits
from tg_epistemic.tasks.metrics import compute_accuracy, compute_class_accuracies, compute_harmonic_mean
from tg_epistemic.tasks.node.splits import NodeSplit
from tg_epistemic.utils.seeding import fork_seeded_rng


def evaluate_method(
    method: Method, template: Problem, data: Data, split: NodeSplit, inductive: bool
) -> tuple[dict[str, float], FitResult]:
    """Returns the metrics on the test nodes, and the fitted method. `data` is on the device to compute on."""
    test_graph = _hide_labels(data, split, show_validation=False)
    train_graph = _hide_labels(data, split, show_validation=method.tuned)
    if inductive:
        train_graph = _select_nodes(train_graph, ~split.test_mask.to(data.x.device))
    uses_graph = Requirement.GRAPH in method.requirements
    test_x = data.x[split.test_mask].cpu()
    problem = replace(
        template,
        x=data.x[split.train_mask].cpu(),
        y=data.y[split.train_mask].cpu(),
        tuning=(data.x[split.val_mask].cpu(), data.y[split.val_mask].cpu()),
        graph=train_graph if uses_graph else None,
        shared={},
    )
    start_time = _read_clock(data.x.device)
    fitted = fit_method(method, problem, test_x)
    fit_end_time = _read_clock(data.x.device)
    with fork_seeded_rng(problem.seed), torch.no_grad():
        logits = fitted(test_graph if uses_graph else test_graph.x.cpu())
        logits = validate_logits(logits, len(data.x), problem.num_classes)
    durations = {"seconds": fit_end_time - start_time, "predict_seconds": time.perf_counter() - fit_end_time}
    y = data.y.cpu()
    metrics = _compute_metrics(logits[split.test_mask], y[split.test_mask], split.is_seen_class)
    if split.val_mask.any():
        metrics["validation_accuracy"] = compute_accuracy(logits[split.val_mask], y[split.val_mask])
    return metrics | durations, fitted


def _hide_labels(data: Data, split: NodeSplit, show_validation: bool) -> Data:
    """Returns a copy of the graph whose `y` is -1 outside the training nodes and, optionally, the validation nodes."""
    graph = Data(data.x, data.edge_index, edge_weight=data.edge_weight, train_mask=split.train_mask)
    is_visible = split.train_mask
    if show_validation:
        graph.val_mask = split.val_mask
        is_visible = is_visible | split.val_mask
    graph.y = data.y.cpu().where(is_visible, -1)
    return graph.clone().to(data.x.device)


def _select_nodes(graph: Data, mask: Tensor) -> Data:
    edge_index, edge_weight = subgraph(mask, graph.edge_index, graph.edge_weight, relabel_nodes=True)
    node_attributes = {name: graph[name][mask] for name in ("x", "y", "train_mask", "val_mask") if name in graph}
    return Data(edge_index=edge_index, edge_weight=edge_weight, **node_attributes)


def _read_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _compute_metrics(logits: Tensor, y: Tensor, is_seen_class: Tensor) -> dict[str, float]:
    class_accuracies = compute_class_accuracies(logits.argmax(1) == y, y)
    metrics = {"accuracy": compute_accuracy(logits, y), "macro_accuracy": float(class_accuracies.mean())}
    is_seen = is_seen_class[y.unique()]
    if is_seen.any() and not is_seen.all():
        metrics["seen_accuracy"] = float(class_accuracies[is_seen].mean())
        metrics["unseen_accuracy"] = float(class_accuracies[~is_seen].mean())
        metrics["h_score"] = compute_harmonic_mean(metrics["seen_accuracy"], metrics["unseen_accuracy"])
    return metrics
