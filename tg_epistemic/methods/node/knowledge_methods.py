"""Node classifiers that use knowledge about the classes: `NodeClassifier`, its controls, and DGP."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.methods.node.baselines import propagate_pagerank
from tg_epistemic.methods.problem import FitResult, Problem
from tg_epistemic.methods.taxonomy import ZeroShot
from tg_epistemic.model.node_classifier import NodeClassifier
from tg_epistemic.model.node_features import FeatureNormalizer
from tg_epistemic.nn import EGLayer
from tg_epistemic.training.fitting import fit_head


def fit_node_classifier(
    problem: Problem, control: Callable[[KnowledgeGraph, int], KnowledgeGraph] | None = None, use_edges: bool = True
) -> FitResult:
    """Fits a `NodeClassifier`. `control` maps the knowledge and the seed to the knowledge of a control experiment."""
    knowledge = problem.knowledge if control is None else control(problem.knowledge, problem.seed)

    def select_edges(graph: Data) -> Data:
        return graph if use_edges else Data(graph.x, y=graph.y, train_mask=graph.train_mask)

    model = NodeClassifier(knowledge, head=partial(EGLayer, **problem.layer))
    model.fit(select_edges(problem.get_graph()), problem.seed)

    def compute_logits(graph: Data) -> Tensor:
        graph = select_edges(graph)
        return model(graph.x, graph.edge_index, graph.edge_weight)

    config = {"diffusion_weight": round(float(model.diffusion.weight), 3), "selection": "no validation labels"}
    return FitResult(compute_logits, config=config)


def remove_hierarchy(knowledge: KnowledgeGraph, _seed: int) -> KnowledgeGraph:
    """A control that keeps the class vectors and drops the hierarchy, with the edges that it gives."""
    return replace(knowledge, edges=None, hierarchy=None, hierarchy_embeddings=None)


def fit_dgp(problem: Problem) -> FitResult:
    """Predicts a classifier row for each class without labels, from a linear classifier of the other classes.

    The features are standardised, and propagated by personalised PageRank. An offset makes the fraction of the graph's
    nodes that are assigned to classes without labels equal to the fraction of such classes.
    """
    graph = problem.get_graph()
    knowledge = problem.knowledge
    assert knowledge.hierarchy is not None
    assert knowledge.hierarchy_embeddings is not None
    normalizer = FeatureNormalizer()  # Else the weight of a nearly constant channel would dominate every row.
    normalizer.fit(graph.x)

    def embed(graph: Data) -> Tensor:
        return F.normalize(propagate_pagerank(normalizer(graph.x), graph)).cpu()

    x = embed(graph)
    seen, y = problem.y.unique(return_inverse=True)
    is_seen = torch.isin(torch.arange(problem.num_classes), seen)
    order = (~is_seen).argsort(stable=True)
    names = [knowledge.names[index] for index in order.tolist()]
    linear = fit_head(nn.Linear(x.size(1), len(seen)), x[graph.train_mask.cpu()], y, problem.seed)
    taxonomy = ZeroShot(
        knowledge.hierarchy,
        knowledge.hierarchy_embeddings,
        seen=names[: len(seen)],
        weight=linear.weight,
        bias=linear.bias,
        unseen=names[len(seen) :],
        seed=problem.seed,
    )
    classifier = taxonomy.classifier("dgp").requires_grad_(False)
    # The seen classes keep their trained rows, which are more accurate than the predicted ones.
    seen_rows = F.normalize(torch.cat([linear.weight, linear.bias.unsqueeze(1)], 1).detach())
    classifier.weight[: len(seen)] = seen_rows[:, :-1]
    classifier.bias[: len(seen)] = seen_rows[:, -1]
    logits = classifier(x)
    margins = logits[:, : len(seen)].amax(1) - logits[:, len(seen) :].amax(1)
    offset = float(margins.quantile(1 - len(seen) / problem.num_classes))
    config = {"offset": offset, "selection": "last step; the offset from unlabelled nodes"}
    return FitResult(lambda graph: classifier(embed(graph))[:, order.argsort()] - offset * is_seen, config=config)
