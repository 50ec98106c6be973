"""The registry of built-in node-classification methods."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.methods import heads
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.node import baselines
from tg_epistemic.methods.node.knowledge_methods import fit_dgp, fit_node_classifier, remove_hierarchy
from tg_epistemic.methods.problem import Problem, Requirement

_LABELS_OR_NAMES = Requirement.LABELS | Requirement.ALIGNED


def _create_baseline(name: str, fit: Callable[[Problem], Any], summary: str, *requirements: Requirement) -> Method:
    return Method(
        name, fit, tuned=True, summary=summary, requirements=(Requirement.GRAPH, Requirement.LABELS, *requirements)
    )


def _create_untuned_method(
    name: str, fit: Callable[[Problem], Any], summary: str, *requirements: Requirement
) -> Method:
    return Method(name, fit, summary=summary, requirements=(Requirement.GRAPH, *requirements))


_METHODS = (
    _create_baseline("mlp", baselines.MLP, "A two-layer perceptron, which ignores the edges."),
    _create_baseline("gcn", baselines.GCN, "A two-layer GCN (Kipf and Welling 2017)."),
    _create_baseline("sage", baselines.SAGE, "A two-layer GraphSAGE with mean aggregation (Hamilton et al. 2017)."),
    _create_baseline("gat", baselines.GAT, "A two-layer GAT with 8 heads (Veličković et al. 2018)."),
    _create_baseline("sgc", baselines.SGC, "SGC (Wu et al. 2019): a linear classifier on twice propagated features."),
    _create_baseline("appnp", baselines.APPNP, "APPNP (Gasteiger et al. 2019): an MLP and personalised PageRank."),
    _create_baseline(
        "label-propagation", baselines.fit_label_propagation, "Label propagation (Zhou et al. 2004).", Requirement.EDGES
    ),
    _create_baseline(
        "correct-and-smooth",
        baselines.fit_correct_and_smooth,
        "Correct & Smooth (Huang et al. 2021) on the MLP.",
        Requirement.EDGES,
    ),
    _create_baseline("gcn-linear", replace(baselines.GCN, head=heads.LINEAR), "A GCN encoder with a linear head."),
    _create_baseline("gcn-eg", replace(baselines.GCN, head=heads.EG), "A GCN encoder with an EGLayer, end to end."),
    _create_untuned_method(
        "zero-shot-propagated",
        baselines.fit_propagated_zero_shot,
        "The cosines with the class vectors, propagated over the graph.",
        Requirement.ALIGNED,
    ),
    _create_untuned_method(
        "dgp",
        fit_dgp,
        "DGP, from a linear classifier on propagated features.",
        Requirement.LABELS,
        Requirement.HIERARCHY,
        Requirement.UNSEEN_CLASSES,
    ),
    _create_untuned_method("eg", fit_node_classifier, "NodeClassifier.", _LABELS_OR_NAMES),
    _create_untuned_method(
        "eg-shuffled",
        partial(fit_node_classifier, control=KnowledgeGraph.shuffled),
        "A control: eg with the class vectors randomly permuted.",
        _LABELS_OR_NAMES,
        Requirement.KNOWLEDGE,
    ),
    _create_untuned_method(
        "eg-no-edges",
        partial(fit_node_classifier, use_edges=False),
        "A control: eg without the graph's edges.",
        _LABELS_OR_NAMES,
    ),
    _create_untuned_method(
        "eg-no-hierarchy",
        partial(fit_node_classifier, control=remove_hierarchy),
        "A control: eg with the class vectors, but without the hierarchy.",
        _LABELS_OR_NAMES,
        Requirement.HIERARCHY,
    ),
)
NODE_METHODS = {method.name: method for method in _METHODS}
