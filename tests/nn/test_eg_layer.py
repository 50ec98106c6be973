"""The default layer: its formula, its routes, and each fault of the printed equations that it mends."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from samples import compute_accuracy, create_filled_head, create_knowledge, sample_clusters
from torch.testing import assert_close
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import to_dense_adj

from tg_epistemic import EGLayer, KnowledgeGraph
from tg_epistemic.nn import adjacency_loss, distinctness_loss


def to_matrix(graph):
    return to_dense_adj(graph.edge_index, edge_attr=graph.edge_weight, max_num_nodes=graph.num_nodes)[0].T


def train_head(head, steps=60, lr=0.03):
    optimizer = torch.optim.Adam(head.parameters(), lr)
    for step in range(steps):
        x, y = sample_clusters(per_class=4, seed=step)
        optimizer.zero_grad()
        head.loss(head(x), y).backward()
        optimizer.step()
    return head.eval()


@pytest.mark.parametrize("options", [{}, {"layers": 2}, {"neighbors": 3}, {"neighbors": 3, "layers": 2}])
def test_routes_agree_on_an_asymmetric_graph(options):
    graph = KnowledgeGraph.from_cooccurrence(torch.rand(40, 6) < torch.linspace(0.1, 0.8, 6))
    assert not torch.allclose(graph.adjacency(), graph.adjacency().T)
    outcomes = []
    for route in ("blocks", "edges"):
        torch.manual_seed(0)
        head = EGLayer(16, graph, route=route, dtype=torch.float64, **options)
        head.update(*sample_clusters(dtype=torch.float64))
        x, y = sample_clusters(seed=1, per_class=2, dtype=torch.float64)
        logits = head(x.requires_grad_())
        outcomes.append((logits, torch.autograd.grad(head.loss(logits, y), [x, *head.parameters()])))
    assert_close(*outcomes)


def test_the_query_graph_is_what_the_conv_runs_on():
    head, x = create_filled_head().eval(), sample_clusters(seed=1)[0][:4]
    graph = head.query_graph(x)
    assert_close(graph.x, torch.cat([head.prototypes, x]))
    assert_close(head.conv(graph.x, graph.edge_index, graph.edge_weight)[6:], head.embed(x))
    assert not to_matrix(graph)[:6, 6:].any()
    assert to_matrix(graph)[6:, :6].min() > 0


@given(st.sampled_from([1e-6, 1e-2, 30.0, 1e6]), st.sampled_from([0, 3]))
def test_the_scale_of_the_features_changes_nothing(factor, neighbors):
    head, scaled = (
        create_filled_head(neighbors=neighbors).eval(),
        EGLayer(16, create_knowledge(), neighbors=neighbors).eval(),
    )
    scaled.conv.load_state_dict(head.conv.state_dict())
    x, y = sample_clusters()
    scaled.update(x * factor, y)
    assert_close(scaled(x * factor), head(x), atol=1e-3, rtol=0)


def test_probabilities_can_come_near_1():
    x, y = sample_clusters(seed=100)
    assert train_head(create_filled_head())(x).softmax(1)[range(len(y)), y].median() > 0.95


@given(st.integers(0, 59), st.booleans())
def test_a_prediction_depends_on_its_own_image_alone(row, training):
    head, x = create_filled_head().train(training), sample_clusters(seed=1)[0]
    with torch.no_grad():
        assert_close(head(x[row : row + 1])[0], head(x)[row], atol=1e-4, rtol=0)


def test_training_moves_the_edges_towards_the_global_graph_and_keeps_weak_ones():
    head, target = create_filled_head(alpha1=20.0), create_knowledge().adjacency()
    before = (to_matrix(head.enhanced_graph()) - target).abs().mean()
    after = to_matrix(train_head(head, lr=0.2).enhanced_graph())
    assert (after - target).abs().mean() < before / 3
    assert after.min() > 0
    assert after.max() <= 1
    assert (target < 0.5).any()


def test_the_enhanced_graph_gains_edges_that_only_knowledge_has():
    head = EGLayer(16, KnowledgeGraph.from_cooccurrence(torch.ones(1, 6)), sigma=0.01)
    head.update(*sample_clusters())
    assert_close(to_matrix(head.local_graph()), torch.eye(6))
    assert to_matrix(head.enhanced_graph()).min() > 0.4


def test_classes_without_samples_send_no_messages():
    head, (x, y) = EGLayer(16, create_knowledge()), sample_clusters()
    head.update(x[y < 4], y[y < 4])
    edges = to_matrix(head.enhanced_graph())
    assert edges[:4, :4].min() > 0
    assert edges[4:, :4].min() > 0
    assert not edges[:, 4:].any()
    assert head.loss(head(x), y).isfinite()


def test_it_classifies_before_it_updates():
    head, (x, y) = create_filled_head(), sample_clusters(seed=1)
    before, expected = head.prototypes.clone(), head.eval()(x)
    logits = head.train()(x.requires_grad_())
    assert_close(logits, expected)
    assert_close(head.prototypes, before)
    head.loss(logits, y).backward()
    assert not torch.allclose(head.prototypes, before)
    assert not head.prototypes.requires_grad


@pytest.mark.parametrize("n", [2, 5, 40])
def test_the_regulariser_lies_between_0_and_1_at_any_size(n):
    assert distinctness_loss(torch.eye(n)) < 1e-3
    assert_close(distinctness_loss(torch.ones(n, 3)), torch.tensor(1.0))
    rows = F.normalize(torch.randn(n, 4, dtype=torch.float64))
    cosines = (rows @ rows.T)[~torch.eye(n, dtype=torch.bool)]
    assert_close(distinctness_loss(3 * rows), cosines.square().mean().sqrt())
    assert_close(distinctness_loss(3 * rows, "l1"), cosines.abs().mean())


def test_alignment_losses():
    assert adjacency_loss(torch.tensor([0.0, 1.0]), torch.tensor([0.5, 0.5]), "l1") == 0.5
    edges, target = torch.rand(2, 5, 5, dtype=torch.float64, requires_grad=True)
    own, expected = adjacency_loss(edges, target), F.binary_cross_entropy(edges, target)
    assert_close(own, expected)
    assert_close(torch.autograd.grad(own, [edges, target]), torch.autograd.grad(expected, [edges, target]))


def test_the_loss_is_cross_entropy_plus_the_alignment_loss():
    head, (x, y) = create_filled_head(alpha1=0.7, alpha2=0).eval(), sample_clusters(seed=1)
    alignment = 0.7 * F.binary_cross_entropy(to_matrix(head.enhanced_graph()), head.knowledge.adjacency())
    assert_close(head.alignment_loss(), alignment)
    assert_close(head.loss(head(x), y), F.cross_entropy(head(x), y) + alignment)


@pytest.mark.parametrize("conv", [GCNConv, GATConv, SAGEConv, lambda i, o: GATConv(i, o, edge_dim=1)])
def test_other_convs_learn(conv):
    head = train_head(EGLayer(16, create_knowledge(), conv=conv, similarity=0), steps=100)
    assert compute_accuracy(head, *sample_clusters(seed=200)) > 0.8


def test_a_conv_without_weights_gets_only_the_strongest_edges():
    head, seen = create_filled_head(conv=SAGEConv(16, 5)), []
    head.conv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    x = sample_clusters(seed=1)[0][:1]
    head(x)
    nearest = torch.cdist(x, head.prototypes)[0].argsort()[:2]
    assert set(seen[0][0, seen[0][1] == 6].tolist()) == set(nearest.tolist())


def test_a_middle_layer():
    layer, classifier = EGLayer(16, create_knowledge(), out_channels=12), torch.nn.Linear(12, 6)
    x, y = sample_clusters()
    layer.loss(classifier(layer(x)), y).backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())
    assert_close(layer(x), layer.embed(x))
    assert layer(x).shape == (60, 12)
    assert layer.memory.counts.tolist() == [10] * 6


@pytest.mark.parametrize("options", [{}, {"neighbors": 2}, {"route": "edges"}, {"variant": "paper"}])
@pytest.mark.parametrize(("n", "same", "batch"), [(1, False, 4), (3, True, 4), (3, False, 1)])
def test_one_class_identical_prototypes_and_a_batch_of_one(options, n, same, batch):
    head, y = EGLayer(4, create_knowledge(n), **options), torch.arange(batch) % n
    x = (torch.ones(batch, 4) if same else torch.randn(batch, 4)).requires_grad_()
    for _ in range(2):
        head.loss(head(x), y).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *head.parameters()))
    assert head.eval()(x).isfinite().all()


def test_bad_input_is_named():
    head, (x, y) = create_filled_head(), sample_clusters()
    with pytest.raises(ValueError, match=r"\[..., 16\] \(got \[60, 15\]\)"):
        head(x[:, 1:])
    with pytest.raises(ValueError, match="out of range"):
        head.loss(head(x), y + 1)
    with pytest.raises(ValueError, match="empty"):
        head.loss(head(x[:0]), y[:0])
    with pytest.raises(ValueError, match="Unknown option 'sigm'"):
        EGLayer(16, create_knowledge(), sigm=1)
    with pytest.raises(TypeError, match="KnowledgeGraph"):
        EGLayer(16, 10)
    assert head.eval()(x[:0]).shape == (0, 6)


@pytest.mark.parametrize("name", ["conv.lin.weight", "amendment.gates", "scores.weight", "memory.prototypes"])
@pytest.mark.parametrize("n", [6, 300])
def test_the_eval_cache_sees_writes_that_leave_the_version_alone(name, n):
    head, x = create_filled_head(n, 32).eval(), sample_clusters(n, 32, per_class=1, seed=1)[0]
    with torch.no_grad():
        before = head(x)
        head.state_dict(keep_vars=True)[name].data[1] += 1
        cached = head(x)
    assert not torch.allclose(cached, before)
    assert_close(cached, head(x))
    assert all(gradient.any() for gradient in torch.autograd.grad(head(x).square().sum(), head.parameters()))


def test_many_classes_get_a_sparse_graph_without_a_square_tensor():
    n = 2100
    head, (x, y) = create_filled_head(n), sample_clusters(n, per_class=1, seed=1)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        head.loss(head(x[:8]), y[:8]).backward()
    assert max(sizes + [tensor.numel() for tensor in head.state_dict().values()]) < 40 * n
    nearest = torch.cdist(head.prototypes[:8], head.prototypes).argsort(1)[:, 1:17]
    assert_close(head.neighbor_lists.sources[:8].sort(1).values, nearest.sort(1).values)
    with pytest.raises(ValueError, match="limited to 8,192 classes"):
        EGLayer.paper(4, create_knowledge(9000))


def test_explanations_are_the_weights_of_the_query_graph():
    head, x = create_filled_head().eval(), sample_clusters(seed=1)[0][:1]
    edges = to_matrix(head.query_graph(x)).detach()
    received = edges[6, :6] / (edges[:6].sum(1) + 1).sqrt()
    expected = {
        str(k): pytest.approx(float(received[k] / received.sum()), abs=1e-5) for k in received.topk(3).indices.tolist()
    }
    assert head.explain(x, 3) == [expected]
