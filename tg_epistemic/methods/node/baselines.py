"""The standard node classifiers, built from PyG's modules."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg_nn
from torch_geometric.data import Data

from tg_epistemic.methods.node.inputs import build_gcn_adjacency, build_mean_adjacency
from tg_epistemic.methods.node.models import (
    DROPOUT,
    HIDDEN_CHANNELS,
    APPNPModel,
    GCNModel,
    PageRank,
    SAGEModel,
    build_mlp,
)
from tg_epistemic.methods.node.training import GNNTrainer
from tg_epistemic.methods.problem import FitResult, Problem

_PROPAGATION_STEPS = 50
_PROPAGATION_ALPHAS = (0.9, 0.5, 0.99)  # The first is used if there are no validation labels.


def propagate_pagerank(x: Tensor, graph: Data) -> Tensor:
    """Propagates `x`, `[num_nodes, num_channels]`, by ten steps of personalised PageRank."""
    return PageRank()(x, build_gcn_adjacency(graph))


def _propagate_twice(x: Tensor, graph: Data) -> Tensor:
    """SGC's features. They are computed for each graph, whereas `SGConv(cached=True)` would keep the first one's."""
    return PageRank(steps=2, teleport_probability=0.0)(x, build_gcn_adjacency(graph))


_build_gat = partial(pyg_nn.GAT, hidden_channels=HIDDEN_CHANNELS, num_layers=2, dropout=DROPOUT, heads=8, act="elu")
MLP = GNNTrainer(build_mlp, precompute=lambda x, _: x, sparse_dropout=DROPOUT)
SGC = GNNTrainer(nn.Linear, precompute=_propagate_twice, lr=0.2, weight_decay=5e-5)
GCN = GNNTrainer(GCNModel, build_adjacency=build_gcn_adjacency, sparse_dropout=DROPOUT)
SAGE = GNNTrainer(SAGEModel, build_adjacency=build_mean_adjacency, sparse_dropout=DROPOUT)
GAT = GNNTrainer(_build_gat, sparse_dropout=DROPOUT)
APPNP = GNNTrainer(APPNPModel, build_adjacency=build_gcn_adjacency, sparse_dropout=DROPOUT)


def fit_label_propagation(problem: Problem) -> FitResult:
    """Label propagation (Zhou et al. 2004), with its weight selected on the validation labels."""

    def propagate(graph: Data, alpha: float) -> Tensor:
        labels = F.one_hot(graph.y.clamp(min=0), problem.num_classes).float()
        propagation = pyg_nn.LabelPropagation(_PROPAGATION_STEPS, alpha)
        return propagation(labels, mask=graph.train_mask, **_get_normalized_edges(graph))

    return _select_on_validation(problem, propagate, [{"alpha": alpha} for alpha in _PROPAGATION_ALPHAS])


def fit_correct_and_smooth(problem: Problem) -> FitResult:
    """Correct & Smooth (Huang et al. 2021) on the MLP, with its two weights selected on the validation labels."""
    mlp = MLP(problem)

    def propagate(graph: Data, correction_alpha: float, smoothing_alpha: float) -> Tensor:
        model = pyg_nn.CorrectAndSmooth(_PROPAGATION_STEPS, correction_alpha, _PROPAGATION_STEPS, smoothing_alpha)
        arguments = {"y_true": graph.y[graph.train_mask], "mask": graph.train_mask, **_get_normalized_edges(graph)}
        return model.smooth(model.correct(mlp(graph).softmax(1), **arguments), **arguments)

    grid = [{"correction_alpha": a, "smoothing_alpha": b} for a, b in product((0.8, 0.3, 0.0), (0.8, 0.95, 0.3, 0.0))]
    return _select_on_validation(problem, propagate, grid)


def fit_propagated_zero_shot(problem: Problem) -> FitResult:
    """The cosines with the class vectors, propagated by personalised PageRank."""
    vectors = F.normalize(problem.knowledge.embeddings)
    return FitResult(lambda graph: propagate_pagerank(F.normalize(graph.x) @ vectors.to(graph.x).T, graph))


def _get_normalized_edges(graph: Data) -> dict[str, Tensor]:
    """`LabelPropagation` normalises the edges only if `edge_weight` is `None`, and ignores it beside an `adj_t`."""
    adj_t = build_gcn_adjacency(graph, add_self_loops=False)
    return {"edge_index": adj_t, "edge_weight": adj_t.values()}


@torch.no_grad()
def _select_on_validation(problem: Problem, predict: Callable[..., Tensor], grid: list[dict[str, float]]) -> FitResult:
    graph = problem.get_graph()
    val_mask = graph.get("val_mask", torch.zeros_like(graph.train_mask))

    def count_correct(settings: dict[str, float]) -> int:
        return int((predict(graph, **settings)[val_mask].argmax(1) == graph.y[val_mask]).sum())

    settings = max(grid, key=count_correct) if val_mask.any() else grid[0]
    selection = f"the best of {len(grid)} settings on {int(val_mask.sum())} validation labels"
    return FitResult(partial(predict, **settings), config={"settings": settings, "selection": selection})
