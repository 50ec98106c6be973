import copy
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import APPNP, LabelPropagation
from torch_geometric.utils import to_dense_adj, to_torch_csr_tensor, to_undirected

from tg_epistemic import EGLayer, KnowledgeGraph, NodeClassifier
from tg_epistemic.model import node_classifier, node_inputs
from tg_epistemic.model.node_features import FeatureNormalizer
from tg_epistemic.nn import Adaptation, GraphDiffusion
from tg_epistemic.training.fitting import fit_head_with_held_out_logits
from tg_epistemic.training.graph_evidence import smooth_class_vectors


def make_graph(class_count=4, size=100, homophily=0.8, noise=3.0, shots=3, channels=32, degree=3, seed=0):
    """A contextual stochastic block model, and aligned knowledge whose vectors are noisy class means."""
    means = torch.randn(class_count, channels, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    node_count = class_count * size
    y = torch.arange(node_count) % class_count
    x = means[y] + noise * torch.randn(node_count, channels, generator=generator) + 2
    sources = torch.arange(node_count).repeat(degree)
    targets = torch.randint(node_count, sources.shape, generator=generator)
    is_within_class = torch.rand(len(sources), generator=generator) < homophily
    targets = torch.where(is_within_class, targets - y[targets] + y[sources], targets)
    vectors = means + 0.7 * torch.randn(class_count, channels, generator=torch.Generator().manual_seed(98)) - 1
    train_mask = torch.arange(node_count) < shots * class_count
    data = Data(x=x, edge_index=torch.stack([sources, targets]), y=y, train_mask=train_mask)
    return data, KnowledgeGraph.from_embeddings(vectors, aligned=True)


def compute_accuracy(model, data):
    predicted = model(data.x, data.edge_index).argmax(1)
    return float((predicted == data.y)[~data.train_mask].float().mean())


def fit_accuracy(knowledge, data):
    return compute_accuracy(NodeClassifier(knowledge).fit(data), data)


def remove_edges(data):
    return Data(x=data.x, y=data.y, train_mask=data.train_mask)


@pytest.fixture(scope="module")
def fitted():
    data, knowledge = make_graph()
    return NodeClassifier(knowledge).fit(data), data


def test_featureless_graphs_match_label_propagation_with_one_label_per_class():
    large, _ = make_graph(size=150, shots=1, degree=5)
    large.x, large.edge_index = torch.eye(600), to_undirected(large.edge_index)
    for data in (KarateClub()[0], large):
        propagated = LabelPropagation(20, 0.9)(data.y, data.edge_index, data.train_mask).argmax(1)
        assert fit_accuracy(4, data) >= (propagated == data.y)[~data.train_mask].float().mean() - 0.05


def test_constant_features_are_refused():
    data, _ = make_graph()
    data.x = torch.ones(400, 1)
    with pytest.raises(ValueError, match="same row for every node"):
        NodeClassifier(4).fit(data)


@pytest.mark.parametrize("shots", [0, 1, 5])
def test_homophilous_edges_raise_accuracy(shots):
    data, knowledge = make_graph(shots=shots)
    assert fit_accuracy(knowledge, data) > max(0.9, fit_accuracy(knowledge, remove_edges(data)) + 0.1)


@pytest.mark.parametrize("shots", [0, 1, 5])
def test_random_edges_do_not_lower_accuracy(shots):
    data, knowledge = make_graph(shots=shots, homophily=0, size=200)
    assert fit_accuracy(knowledge, data) > fit_accuracy(knowledge, remove_edges(data)) - 0.01


@pytest.mark.parametrize("shots", [0, 3])
def test_low_homophily_with_many_classes_does_not_lower_accuracy(shots):
    data, knowledge = make_graph(120, size=15, homophily=0.1, noise=2.0, shots=shots, channels=48, degree=8)
    assert fit_accuracy(knowledge, data) > fit_accuracy(knowledge, remove_edges(data)) - 0.01


def test_names_raise_accuracy_and_shuffled_names_do_not_lower_it():
    data, knowledge = make_graph(12, size=60, homophily=0.5, shots=1)
    without_names = fit_accuracy(12, data)
    assert fit_accuracy(knowledge, data) > without_names + 0.05
    assert fit_accuracy(knowledge.shuffled(1), data) > without_names - 0.03


def test_classes_without_labels_are_predicted_by_name():
    data, knowledge = make_graph(6, shots=10)
    data.train_mask &= data.y < 3
    predicted = NodeClassifier(knowledge).fit(data)(data.x, data.edge_index).argmax(1)
    assert (predicted == data.y)[data.y >= 3].float().mean() > 0.85


def test_related_classes_share_their_vectors_only_if_labels_agree():
    parents = 2 * torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).repeat_interleave(5, 0)
    noise = torch.randn(3, 400, 64, generator=torch.Generator().manual_seed(1))
    means = parents + noise[0, :40]
    y = torch.arange(400) % 40
    x = F.normalize(means[y] + 4 * noise[1])
    vectors = F.normalize(means + 3 * noise[2, :40])
    similarities = []
    for families in (torch.arange(40) // 5, torch.arange(40) % 8):
        edge_index = (families == families.unsqueeze(1)).fill_diagonal_(False).nonzero().T
        smoothed = smooth_class_vectors(x, y, vectors, edge_index, torch.ones(edge_index.size(1)))
        similarities.append(F.cosine_similarity(smoothed, means).mean() - F.cosine_similarity(vectors, means).mean())
    assert similarities[0] > 0.05
    assert similarities[1].abs() < 0.01


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("has_edges", [False, True])
def test_ordered_classes_in_few_channels_are_separated(channels, has_edges):
    data = make_graph(shots=20)[0]
    data.x = torch.randn(400, channels, generator=torch.Generator().manual_seed(0))
    data.x[:, 0] = 100 + data.y + 0.2 * data.x[:, 0]
    assert fit_accuracy(4, data if has_edges else remove_edges(data)) > 0.9


def test_labels_outside_train_mask_are_not_read(fitted):
    model, data = fitted
    changed = data.clone()
    changed.y[~data.train_mask] = 77
    other = NodeClassifier(model.knowledge).fit(changed)
    assert torch.equal(other(data.x, data.edge_index), model(data.x, data.edge_index))


def test_refitting_forgets_the_previous_graph_and_keeps_the_random_state(fitted):
    model, data = fitted
    state = torch.get_rng_state()
    other = NodeClassifier(model.knowledge).fit(make_graph(seed=3, homophily=0)[0]).fit(data)
    assert not other.training
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(other(data.x, data.edge_index), model(data.x, data.edge_index))


def test_unseen_graph_is_classified_and_components_are_independent(fitted):
    model, data = fitted
    new = make_graph(seed=1)[0]
    assert compute_accuracy(model, new) > 0.9
    joined = model(torch.cat([new.x, data.x]), torch.cat([new.edge_index, data.edge_index + len(new.x)], 1))
    assert_close(joined[: len(new.x)], model(new.x, new.edge_index), atol=1e-4, rtol=1e-4)
    assert model(new.x[:1]).shape == (1, 4)


def test_every_edge_format_gives_the_same_logits(fitted):
    model, data = fitted
    edges = to_undirected(data.edge_index)
    loops = torch.arange(400).repeat(2, 1)
    expected = model(data.x, edges)
    for arguments in [
        (data.edge_index.flip(0),),
        (data.edge_index.int(),),
        (EdgeIndex(edges),),
        (torch.cat([data.edge_index, data.edge_index[:, :50], loops], 1),),
        (edges, torch.full((edges.size(1),), 1000.0)),
        (to_dense_adj(edges)[0],),
        (to_torch_csr_tensor(edges),),
    ]:
        assert_close(model(data.x, *arguments), expected, atol=1e-4, rtol=1e-4)
    assert_close(model(data.x.to_sparse(), edges), expected)
    assert_close(model(data.x, edges, torch.zeros(edges.size(1))), model(data.x))


def test_edge_weights_select_the_informative_edges():
    data, knowledge = make_graph(homophily=0.2, degree=10)
    weight = torch.where(data.y[data.edge_index[0]] == data.y[data.edge_index[1]], 1, 0.01)
    model = NodeClassifier(knowledge).fit(Data(**data.to_dict(), edge_weight=weight))
    accuracy = (model(data.x, data.edge_index, weight).argmax(1) == data.y).float().mean()
    assert accuracy > fit_accuracy(knowledge, data) + 0.05


def test_probabilities_are_calibrated_and_the_unknown_rate_holds():
    data, knowledge = make_graph(size=600, homophily=0.4, noise=4.0, shots=80)
    model = NodeClassifier(knowledge).fit(data)
    prediction = model.predict(data.x, data.edge_index, unknown_rate=0.1)
    mean_probability = float(prediction.probabilities.amax(1)[~data.train_mask].mean())
    assert mean_probability == pytest.approx(compute_accuracy(model, data), abs=0.05)
    assert 0.05 < prediction.unknown[~data.train_mask].float().mean() < 0.15


def test_class_is_unknown_until_it_is_added_by_name(tmp_path):
    data, knowledge = make_graph(7, noise=1.5, shots=20, homophily=0.9)
    known = KnowledgeGraph.from_embeddings(knowledge.embeddings[:6], aligned=True)
    model = NodeClassifier(known).fit(data.subgraph(data.y < 6))
    assert model.predict(data.x, data.edge_index).unknown[data.y == 6].float().mean() > 0.5
    model.add_classes(["new"], knowledge.embeddings[6:])
    assert model.classes[-1] == "new"
    labels = model.predict(data.x, data.edge_index).labels
    assert (labels == data.y)[data.y == 6].float().mean() > 0.8
    assert (labels == data.y)[data.y < 6].float().mean() > 0.9
    model.save(tmp_path)
    assert compute_accuracy(NodeClassifier.load(tmp_path).fit(data), data) > 0.95


def test_explanation_lists_the_neighbours_that_support_the_label(fitted):
    model, data = fitted
    x = torch.stack([data.x[data.y == label].mean(0) for label in (0, 1, 1, 1, 1)])
    star = torch.tensor([[0, 0, 0], [1, 2, 3]])
    explanation = model.explain(x, star, node=0)
    assert explanation.label == "1"
    assert set(list(explanation.nodes)[:3]) == {1, 2, 3}
    assert 4 not in explanation.nodes
    assert sum(explanation.nodes.values()) == pytest.approx(1)
    assert max(explanation.prototypes, key=explanation.prototypes.get) == "1"


@pytest.mark.parametrize("kind", ["aligned", "count", "wide", "double"])
def test_saved_model_gives_the_same_predictions(kind, tmp_path):
    data, knowledge = make_graph(channels=600 if kind == "wide" else 32)
    data.x = data.x.double() if kind == "double" else data.x
    knowledge = 4 if kind in ("count", "wide") else knowledge
    model = NodeClassifier(knowledge, diffusion=GraphDiffusion(steps=3)).fit(data)
    model.save(tmp_path)
    expected = model.predict(data.x, data.edge_index)
    assert_close(NodeClassifier.load(tmp_path).predict(data.x, data.edge_index), expected)
    other = NodeClassifier(knowledge, diffusion=GraphDiffusion(steps=3)).to(data.x.dtype).eval()
    other.load_state_dict(model.state_dict())
    assert_close(other.predict(data.x, data.edge_index), expected)
    with pytest.raises(FileExistsError):
        model.save(tmp_path)


def test_damaged_model_is_reported(fitted, tmp_path):
    fitted[0].save(tmp_path)
    description = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(description | {"settings": {}}))
    with pytest.raises(ValueError, match="damaged"):
        NodeClassifier.load(tmp_path)


def test_parts_can_be_replaced(tmp_path):
    data, knowledge = make_graph()
    head = partial(EGLayer, embedding_channels=8)
    model = NodeClassifier(knowledge, diffusion=APPNP(4, 0.2), head=head, adaptation=Adaptation()).fit(data)
    assert compute_accuracy(model, data) > 0.9
    assert model.head.options.embedding_channels == 8
    assert model.graph.is_class.tolist() == [False] * 400 + [True] * 4
    with pytest.raises(ValueError, match="state_dict"):
        model.save(tmp_path)


def test_fitting_ignores_the_default_device_and_gradient_mode(fitted, monkeypatch):
    model, data = fitted

    def fit_head_on_cpu(*arguments):
        with torch.device("cpu"):  # It converts its arguments to tensors on the default device.
            return fit_head_with_held_out_logits(*arguments)

    monkeypatch.setattr(node_classifier, "fit_head_with_held_out_logits", fit_head_on_cpu)
    other = copy.deepcopy(model)
    with torch.device("meta"), torch.inference_mode():
        logits = other.fit(data)(data.x, data.edge_index)
    assert_close(logits, model(data.x, data.edge_index))


def test_diffusion_equals_its_dense_formula():
    x = torch.randn(3, 2)
    step = torch.tensor([[1 / 2, 6**-0.5, 0], [6**-0.5, 1 / 3, 6**-0.5], [0, 6**-0.5, 1 / 2]])
    path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    assert_close(GraphDiffusion(2, 0.6)(x, path), 0.4 * x + 0.24 * step @ x + 0.36 * step @ step @ x)


def test_normalizer_weights_words_by_idf_and_ignores_channel_units():
    words = torch.tensor([[1.0, 1, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]])
    normalizer = FeatureNormalizer()
    normalizer.fit(words)
    assert_close(normalizer.channel_scale, torch.tensor([1.6931 / 0.5**0.5, 2.3863 / 0.75**0.5, 0]), atol=1e-3, rtol=0)
    x = torch.randn(50, 3)
    normalizer.fit(x)
    expected = normalizer(x)
    normalizer.fit(x * torch.tensor([1, 1e4, 1e-3]))
    assert_close(normalizer(x * torch.tensor([1, 1e4, 1e-3])), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "`x` must be a tensor"),
        ({"x": torch.full((400, 32), torch.nan)}, "`x` must be finite"),
        ({"x": torch.eye(400, 5)}, "32 channels"),
        ({"edge_index": torch.tensor([[0], [400]])}, r"from 0 to 399 \(got 400\)"),
        ({"edge_index": torch.zeros(5, 2, dtype=torch.long)}, r"shape \[2, edges\]"),
        ({"edge_weight": -torch.ones(1200)}, "`edge_weight` must be finite and >= 0"),
        ({"edge_weight": torch.ones(3)}, "1200 entries"),
        ({"y": torch.full((400,), 4)}, r"from 0 to 3 \(got 4\)"),
        ({"y": None}, "`data.y` must hold"),
        ({"train_mask": torch.ones(400, 10, dtype=torch.bool)}, "select one"),
    ],
)
def test_invalid_data_is_refused_and_the_model_is_kept(fitted, changes, message):
    model, data = fitted
    expected = model(data.x, data.edge_index)
    with pytest.raises(ValueError, match=message):
        model.fit(Data(**data.to_dict() | changes))
    assert torch.equal(model(data.x, data.edge_index), expected)


def test_misuse_is_refused(fitted, monkeypatch):
    model, data = fitted
    with pytest.raises(RuntimeError, match="not fitted"):
        NodeClassifier(model.knowledge)(data.x, data.edge_index)
    with pytest.raises(ValueError, match="Unless the knowledge is aligned"):
        NodeClassifier(4).fit(Data(x=data.x))
    with pytest.raises(ValueError, match="`unknown_rate` must be"):
        model.predict(data.x, unknown_rate=1e-6)
    monkeypatch.setattr(node_inputs, "MAX_NODES", 399)
    with pytest.raises(ValueError, match="at most 399 nodes"):
        model(data.x)
