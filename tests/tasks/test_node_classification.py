from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from graph_samples import CLASSES, get_node_ids, make_graph
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import APPNP, GCN, GCNConv, SAGEConv
from torch_geometric.utils import to_undirected

from tg_epistemic import Hierarchy, KnowledgeGraph
from tg_epistemic.methods.node import baselines
from tg_epistemic.methods.node.inputs import build_gcn_adjacency, build_mean_adjacency
from tg_epistemic.methods.node_builtin import NODE_METHODS
from tg_epistemic.tasks import FeatureSet, Method, read_results, report, run_low_shot, run_node_classification
from tg_epistemic.tasks.node.splits import sample_node_split

DATA, KNOWLEDGE = make_graph(seed=1)  # No two of its nodes are near duplicates by chance.
TREE = Hierarchy.from_edges([("ant", "insect"), ("bee", "insect"), ("cat", "pet"), ("dog", "pet")], CLASSES)


def make_hierarchical_knowledge():
    z = KNOWLEDGE.embeddings
    embeddings = torch.cat([z, z.view(2, 2, -1).mean(1)])
    return replace(KnowledgeGraph.from_hierarchy(TREE, CLASSES, embeddings=embeddings), aligned=True)


def make_spy(name="spy", tuned=False):
    """Returns a method that predicts from the features, and the list of its problems and test graphs."""
    calls = []

    def fit(problem):
        def compute_logits(graph):
            calls.append((problem, graph))
            return graph.x[:, 1:5]

        return compute_logits

    return Method.from_graph(name, fit, tuned), calls


def add_masks(data):
    fold = torch.arange(len(data.y)) // 4 % 5
    return Data(**data.to_dict(), train_mask=fold == 0, val_mask=fold == 1, test_mask=fold > 1)


def test_all_methods_learn_and_ignore_test_labels():
    logits = {}

    def record_logits(method):
        def fit(problem):
            scorer = method.fit(problem)
            return lambda graph: logits.setdefault(method.name, []).append(scorer(graph)) or logits[method.name][-1]

        return replace(method, fit=fit)

    methods = [record_logits(method) for name, method in NODE_METHODS.items() if name != "dgp"]
    data = add_masks(DATA)
    run = run_node_classification(data, methods, masks=True, knowledge=make_hierarchical_knowledge())
    accuracies = {result.method: result.metrics["accuracy"] for result in run.results}
    assert list(accuracies) == [method.name for method in methods]
    assert min(accuracies.values()) > 55, accuracies
    for name in ("gcn", "sage", "gat", "sgc", "appnp", "correct-and-smooth", "eg"):
        assert accuracies[name] > accuracies["mlp"] + 10, accuracies
    assert accuracies["eg"] > accuracies["eg-no-edges"] + 10

    data.y = torch.where(data.test_mask, (data.y + 1) % 4, data.y)
    run_node_classification(data, methods, masks=True, knowledge=make_hierarchical_knowledge())
    for name, (before, after) in logits.items():
        assert torch.equal(before, after), name


def test_dgp_ignores_test_labels():
    data = add_masks(DATA)
    changed = Data(**data.to_dict() | {"y": torch.where(data.test_mask, (data.y + 1) % 4, data.y)})
    options = {"masks": True, "labelled": 0.75, "knowledge": make_hierarchical_knowledge()}
    before, after = (run_node_classification(graph, "dgp", **options).results[0] for graph in (data, changed))
    assert before.config["offset"] == after.config["offset"]
    assert before.metrics["validation_accuracy"] == after.metrics["validation_accuracy"]
    assert before.metrics["accuracy"] > after.metrics["accuracy"]


def test_dgp_is_invariant_to_a_channels_scale():
    scaled = DATA.clone()
    scaled.x[:, -1] *= 1e-7  # MiniLM has such channels.
    options = {"shots": 5, "labelled": 0.75, "knowledge": make_hierarchical_knowledge()}
    before, after = (run_node_classification(graph, "dgp", **options).results[0].metrics for graph in (DATA, scaled))
    assert after["seen_accuracy"] == pytest.approx(before["seen_accuracy"], abs=3)
    assert after["seen_accuracy"] > 60


def test_only_tuned_methods_receive_validation_labels():
    untuned, untuned_calls = make_spy()
    tuned, tuned_calls = make_spy("tuned", tuned=True)
    run = run_node_classification(DATA, [untuned, tuned], 3)
    ((problem, test_graph),) = untuned_calls
    ((tuned_problem, tuned_test_graph),) = tuned_calls
    assert problem.y.bincount().tolist() == [3] * 4
    assert problem.tuning is None
    for graph in (problem.graph, test_graph, tuned_test_graph):
        assert torch.equal(graph.y, DATA.y.where(graph.train_mask, -1))
        assert set(graph.keys()) == {"x", "edge_index", "y", "train_mask"}
    graph = tuned_problem.graph
    test_mask = ~graph.train_mask & ~graph.val_mask
    assert torch.equal(graph.y, DATA.y.where(~test_mask, -1))
    assert graph.val_mask.sum() == 24

    predictions = DATA.x[test_mask, 1:5].argmax(1)
    metrics = run.results[0].metrics
    assert metrics["accuracy"] == pytest.approx(100 * (predictions == DATA.y[test_mask]).sum().item() / 84, abs=1e-3)
    expected = 100 * balanced_accuracy_score(DATA.y[test_mask], predictions)
    assert metrics["macro_accuracy"] == pytest.approx(expected, abs=1e-3)
    correct_count = (DATA.x[graph.val_mask, 1:5].argmax(1) == DATA.y[graph.val_mask]).sum().item()
    assert metrics["validation_accuracy"] == pytest.approx(100 * correct_count / 24, abs=1e-3)
    assert "tuned †" in report(run, "seconds")


def test_inductive_test_nodes_are_absent_in_training():
    method, calls = make_spy()
    run = run_node_classification(DATA, [method, "gcn", "sgc", "label-propagation", "eg"], 5, inductive=True)
    ((problem, test_graph),) = calls
    ids = (problem.graph.x[:, 0] * 1000).round().long()
    assert (len(ids), len(test_graph.x), run.results[0].config["test_nodes"]) == (96, 120, 24)
    expected = {(a, b) for a, b in to_undirected(DATA.edge_index).T.tolist() if a != b and a in ids and b in ids}
    assert set(map(tuple, ids[problem.graph.edge_index].T.tolist())) == expected
    is_absent = ~torch.isin(torch.arange(120), ids)
    accuracy = (DATA.x[is_absent, 1:5].argmax(1) == DATA.y[is_absent]).float().mean()
    assert run.results[0].metrics["accuracy"] == pytest.approx(100 * accuracy.item(), abs=1e-3)
    assert min(result.metrics["accuracy"] for result in run.results[1:]) > 80


def test_unseen_classes_have_no_labels():
    method, calls = make_spy(tuned=True)
    run = run_node_classification(
        DATA, [method, "sgc", "eg", "dgp"], 5, labelled=0.5, knowledge=make_hierarchical_knowledge()
    )
    assert len(calls[0][0].graph.y.unique()) == 3  # Two classes, and -1.
    _, sgc, eg, dgp = (result.metrics for result in run.results)
    assert sgc["seen_accuracy"] > 80
    assert sgc["unseen_accuracy"] == sgc["h_score"] == 0
    assert eg["h_score"] == pytest.approx(2 / (1 / eg["seen_accuracy"] + 1 / eg["unseen_accuracy"]), abs=0.01)
    assert eg["h_score"] > 60
    assert dgp["unseen_accuracy"] > 0


def test_methods_are_skipped_or_rejected_by_requirements():
    run = run_node_classification(DATA, "sgc,zero-shot,eg,eg-shuffled,ncm", [0, 1], knowledge=KNOWLEDGE, seeds=[1])
    zero_shot = {result.method: result.metrics["accuracy"] for result in run.results if result.setting == "0-shot"}
    assert list(zero_shot) == ["zero-shot", "eg", "eg-shuffled"]
    assert zero_shot["eg"] > zero_shot["zero-shot"] > zero_shot["eg-shuffled"]
    with pytest.raises(ValueError, match="zero-shot requires class vectors"):
        run_node_classification(DATA, "zero-shot")
    with pytest.raises(ValueError, match="gcn requires a graph"):
        run_low_shot(FeatureSet(DATA.x, DATA.y, CLASSES), "gcn", 1)


@pytest.mark.parametrize("head", [None, "linear", "eg", lambda channels, knowledge: torch.nn.Linear(channels, 4)])
def test_pyg_model_trains_with_each_head(head):
    method = Method.from_gnn("mine", partial(GCN, hidden_channels=16, num_layers=2), head, epochs=30)
    (result,) = run_node_classification(DATA, method, 5).results
    assert result.metrics["accuracy"] > 85
    assert result.config["selection"] == "the best epoch on 24 validation labels"


def test_model_instance_raises():
    with pytest.raises(TypeError, match="`make` must be a class or function"):
        Method.from_gnn("mine", GCNConv(12, 4))


def test_module_class_receives_edge_weights():
    weights = []

    class Model(GCNConv):
        def forward(self, x, edge_index, edge_weight=None):
            weights.append(edge_weight)
            return super().forward(x, edge_index, edge_weight)

    data = Data(**DATA.to_dict(), edge_weight=torch.rand(DATA.num_edges))
    assert run_node_classification(data, Model, 5).results[0].metrics["accuracy"] > 80
    assert weights[0].std() > 0.1


def test_sparse_operators_match_pyg():
    graph = Data(DATA.x, to_undirected(DATA.edge_index[:, DATA.edge_index[0] != DATA.edge_index[1]]))
    gcn = baselines.GCN.make(12, out_channels=4).eval()
    reference = GCN(12, 64, 2, 4).eval()
    reference.load_state_dict(gcn.state_dict())
    appnp = baselines.APPNP.make(12, 4).eval()
    x = graph.x.clone().requires_grad_()
    references = {gcn: reference(x, graph.edge_index), appnp: APPNP(10, 0.1)(appnp.mlp(x), graph.edge_index)}
    for model, expected in references.items():
        actual = model(x, build_gcn_adjacency(graph))
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(output.square().sum(), x) for output in (actual, expected)))

    sage = baselines.SAGE.make(12, 4).eval()
    x = graph.x
    for layer, (conv, root) in enumerate(zip(sage.convs, sage.roots, strict=True)):
        reference = SAGEConv(conv.in_channels, conv.out_channels)
        state = {"lin_l.weight": conv.lin.weight, "lin_l.bias": conv.bias, "lin_r.weight": root.weight}
        reference.load_state_dict(state)
        x = reference(x.relu() if layer else x, graph.edge_index)
    assert_close(sage(graph.x, build_mean_adjacency(graph)), x)


def test_bag_of_words_is_classified():
    x = (torch.rand(120, 200) < torch.where(torch.arange(200) % 4 == DATA.y[:, None], 0.1, 0.01)).float()
    run = run_node_classification(Data(x, DATA.edge_index, y=DATA.y), "gcn,sage,correct-and-smooth", 5)
    assert min(result.metrics["accuracy"] for result in run.results) > 85


@given(st.lists(st.integers(-1, 3), min_size=10, max_size=80), st.integers(0, 9), st.booleans(), st.integers(0, 99))
def test_split_properties(labels, shots, inductive, seed):
    y = torch.tensor([0, 1, *labels])
    split, larger = (
        sample_node_split(y, torch.arange(len(y)), count, torch.ones(4).bool(), inductive, seed)
        for count in (shots, shots + 1)
    )
    memberships = torch.stack(split[:3]).sum(0)
    assert (memberships <= (y >= 0)).all()
    assert inductive or memberships.sum() == (y >= 0).sum()
    assert (y[split.train_mask].bincount(minlength=4) <= (y[y >= 0].bincount(minlength=4) // 2).clamp(max=shots)).all()
    assert torch.equal(split.val_mask, larger.val_mask)
    assert (split.train_mask <= larger.train_mask).all()


def test_duplicates_of_labelled_nodes_are_not_tested():
    method, calls = make_spy(tuned=True)
    run = run_node_classification(Data(DATA.x.repeat(2, 1), y=DATA.y.repeat(2)), method, 5)
    graph = calls[0][0].graph
    assert len(get_node_ids(graph.x[graph.y >= 0])) == 20 + 24
    assert (run.results[0].config["test_nodes"], run.results[0].config["duplicates"]) == (2 * (120 - 44), 120)
    featureless = Data(torch.ones(120, 1), DATA.edge_index, y=DATA.y)
    assert run_node_classification(featureless, "label-propagation", 5).results[0].config["train_nodes"] == 20


def test_mask_columns_follow_seeds():
    method, calls = make_spy()
    columns = torch.rand(120, 3) < 0.3
    run_node_classification(Data(**DATA.to_dict(), train_mask=columns, test_mask=~columns), method, masks=True, seeds=3)
    assert torch.equal(torch.stack([problem.graph.train_mask for problem, _ in calls], 1), columns)
    with pytest.raises(ValueError, match="must be disjoint"):
        run_node_classification(Data(**DATA.to_dict(), train_mask=columns, test_mask=columns), method, masks=True)
    with pytest.raises(ValueError, match="requires a graph with `train_mask`"):
        run_node_classification(DATA, method, masks=True)


def test_graphs_are_added_to_a_run():
    method, calls = make_spy()
    other = make_graph(seed=99)[0]
    run_node_classification({"a": DATA}, method, 1, out="out")
    run = run_node_classification({"a": DATA, "b": other}, method, 1, out="out")
    assert len(calls) == 2
    assert [result.dataset for result in read_results(Path("out"))] == ["a", "b"]
    assert [cell.strip() for cell in report(run).split("|")[2:5]] == ["a 1-shot", "b 1-shot", "mean"]
    with pytest.raises(FileExistsError, match="differ in their data"):
        run_node_classification({"a": other}, method, 1, out="out")


def test_cora_baselines_reach_published_levels(data):
    gcn, appnp = run_node_classification(data / "graphs/cora.npz", "gcn,appnp", 20).results
    assert gcn.metrics["accuracy"] > 77
    assert appnp.metrics["accuracy"] > 79
