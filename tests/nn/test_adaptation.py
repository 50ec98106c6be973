import copy

import pytest
import torch
import torch.nn.functional as F
from samples import compute_accuracy, create_knowledge, sample_clusters
from sklearn import datasets
from torch.testing import assert_close
from torch_geometric.nn import SimpleConv
from torch_geometric.utils import remove_self_loops, to_undirected

from tg_epistemic import EGLayer, KnowledgeGraph, fit_head
from tg_epistemic.nn import Adaptation, EpistemicConv, confidence, neighborhood, rejection_threshold
from tg_epistemic.nn.adaptation.graph import TargetGraph
from tg_epistemic.nn.adaptation.mixture import (
    ClassStatistics,
    compute_left_out_cosines,
    estimate_log_priors,
    estimate_means,
)
from tg_epistemic.nn.adaptation.module import RECENT_SAMPLE_COUNT

CENTERS = sample_clusters(9, 32, 1, noise=0)[0]
TOWARDS_ONE_CLASS = CENTERS[0] - CENTERS.mean(0)


def fit_source_head(n=6, noise=1, **options):
    head, (x, y) = (
        EGLayer(32, create_knowledge(n, 12), **options),
        sample_clusters(max(n, 9), 32, per_class=40, noise=noise),
    )
    head.warm_start(x[y < n], y[y < n])
    return head.eval()


def sample_source(classes=range(6), per_class=40, noise=1, n=9, seed=1):
    x, y = sample_clusters(n, 32, per_class, noise=noise, seed=seed)
    kept = torch.isin(y, torch.tensor(list(classes)))
    return x[kept], y[kept]


def sample_target(classes=range(6), per_class=60, seed=1, domain=3):
    """Every class has moved in a direction of its own."""
    x, y = sample_source(classes, per_class, seed=seed)
    return x + 2.6 * torch.randn(9, 32, generator=torch.Generator().manual_seed(domain))[y], y


def copy_adapted(head, *batches, threshold=None):
    head = copy.deepcopy(head)
    for batch in batches:
        head.adapt(batch, threshold)
    return head


@pytest.mark.parametrize("neighbors", [0, 3])
@pytest.mark.parametrize("batches", [1, 6])
def test_adapting_undoes_a_shift_and_can_be_saved_and_undone(neighbors, batches):
    source, (x, y) = fit_source_head(neighbors=neighbors), sample_source()
    x = x + TOWARDS_ONE_CLASS
    head = copy_adapted(source, *x.chunk(batches))
    assert head.is_adapted
    assert compute_accuracy(source, x, y) < 0.8
    assert compute_accuracy(head, x, y) > 0.95
    assert_close(head(x[:1]), head(x)[:1])
    loaded = fit_source_head(neighbors=neighbors)
    loaded.load_state_dict(head.state_dict())
    assert_close(loaded(x), head(x))
    loaded.reset_adaptation()
    assert_close(loaded.state_dict(), source.state_dict())


def test_adapting_follows_classes_that_have_moved_and_helps_on_later_samples():
    source, later = fit_source_head(), sample_target(seed=2)
    assert compute_accuracy(source, *later) < 0.92
    assert compute_accuracy(copy_adapted(source, sample_target()[0]), *later) > 0.98


@pytest.mark.parametrize("classes", [1, 2, 3, 10, 20])
@pytest.mark.parametrize("count", [30, 1000])
def test_estimated_priors_raise_accuracy_on_a_target_with_few_classes(classes, count):
    source, gains = fit_source_head(20, noise=2), []
    source.adaptation.prior_weight = 1
    for seed in range(1, 9 if count == 30 else 3):
        x, y = sample_source(torch.randperm(20)[:classes].tolist(), -(-count // classes), noise=2, n=20, seed=seed)
        gains.append(compute_accuracy(copy_adapted(source, x), x, y) - compute_accuracy(source, x, y))
    assert sum(gains) / len(gains) > (0.02 if classes < 4 else -0.01)


@pytest.mark.parametrize(("load", "rare_class"), [(datasets.load_breast_cancer, 0), (datasets.load_iris, 1)])
def test_rare_class_keeps_its_recall_without_a_shift(load, rare_class):
    x, y = map(torch.tensor, load(return_X_y=True))
    is_source = torch.arange(len(y)) % 3 == 0
    head = fit_head(EGLayer(x.size(1), create_knowledge(int(y.max()) + 1, 12)), x[is_source].float(), y[is_source])
    x, y = x[~is_source].float(), y[~is_source]
    rare_rows = (y == rare_class).nonzero().squeeze(1)
    target = torch.cat([x[y != rare_class], x[rare_rows[: len(rare_rows) // 8]]])
    assert torch.equal(copy_adapted(head, target)(x).argmax(1), head(x).argmax(1))


def test_estimated_priors_match_the_class_frequencies():
    counts = torch.tensor([2000.0, 1000, 0, 0, 2000, 2000, 1000, 0])
    expected = ((counts / 1000 + 0.05) / 1.05).log()
    assert_close(estimate_log_priors(counts, 0), expected, atol=0.01, rtol=0)
    assert not estimate_log_priors(torch.tensor([2.0, 1, 0, 1]), 0).any()


def test_given_edges_join_the_graph_in_proportion_to_their_homophily():
    source, (x, y) = fit_source_head(noise=2), sample_source(noise=2)
    order = y.argsort()
    within_classes = torch.stack([order[:-1], order[1:]])
    random_edges = torch.randint(len(x), (2, 2000), generator=torch.Generator().manual_seed(0))
    weighted_degrees = []
    for edge_index in (within_classes, random_edges):
        graph = copy.deepcopy(source).adapt(x, edge_index)
        expected = to_undirected(remove_self_loops(edge_index)[0])
        assert torch.equal(graph.edge_index[:, : expected.size(1)], expected.flip(0))
        weighted_degrees.append(graph.edge_weight[: expected.size(1)].sum() / len(x))
    assert weighted_degrees[0] > 1
    assert weighted_degrees[1] < 0.03


def test_homophily_is_a_lower_confidence_bound():
    labels = torch.tensor([0, 0, 1, 1])
    edges = to_undirected(torch.tensor([[0, 2, 0], [1, 3, 2]]))
    assert neighborhood.estimate_homophily(labels, edges, torch.ones(6)) == 0
    # 100 undirected edges, of which 80 lie within one of two equal classes: (0.8 - 0.5 - 2 * 0.05) / 0.5.
    edges = torch.tensor([[0, 2, 0], [1, 3, 2]]).repeat_interleave(torch.tensor([40, 40, 20]), dim=1)
    homophily = neighborhood.estimate_homophily(labels, torch.cat([edges, edges.flip(0)], 1), torch.ones(200))
    assert homophily == pytest.approx(0.4, abs=1e-5)


def test_ordered_classes_are_left_to_the_head():
    """A cosine cannot tell classes along one line apart."""
    prototypes, y = F.pad(4 * torch.arange(5.0).unsqueeze(1), (0, 7)), torch.arange(5).repeat(100)
    x, adaptation = prototypes[y] + torch.randn(500, 8) + F.pad(torch.ones(7), (1, 0)), Adaptation()

    def head(x):
        return x @ prototypes.T - prototypes.square().sum(1) / 2

    adaptation.fit(x, head, prototypes)
    assert compute_accuracy(lambda x: adaptation(x, head(x)), x, y) > compute_accuracy(head, x, y) - 0.01


def test_a_sorted_stream_helps_and_its_graph_stops_growing():
    source, sizes, online_gains, final_gains = fit_source_head(), [], [], []
    for domain in range(6):
        head, (x, y) = copy.deepcopy(source), sample_target(per_class=200, domain=domain)
        for batch in y.argsort().split(100):
            sizes.append(head.adapt(x[batch]).num_nodes)
            online_gains.append(
                compute_accuracy(head, x[batch], y[batch]) - compute_accuracy(source, x[batch], y[batch])
            )
        final_gains.append(compute_accuracy(head, x, y) - compute_accuracy(source, x, y))
    assert max(sizes) == 100 + RECENT_SAMPLE_COUNT + 6
    assert sum(online_gains) > 0
    assert sum(final_gains) / 6 > 0.03


def test_aligned_knowledge_adapts_without_labels():
    text = CENTERS[:6] - 1 + 2 * torch.randn(6, 32, generator=torch.Generator().manual_seed(5))
    head, (x, y) = EGLayer(32, KnowledgeGraph.from_embeddings(text, aligned=True)).eval(), sample_source()
    assert compute_accuracy(copy_adapted(head, x), x, y) > compute_accuracy(head, x, y) + 0.1


@pytest.mark.parametrize("scale", [1e-3, 50])
def test_the_scales_of_features_and_logits_do_not_matter(scale):
    head, x = fit_source_head(dtype=torch.float64), sample_target()[0].double()
    plain, scaled = Adaptation().double(), Adaptation().double()
    plain.fit(x, head, head.prototypes)
    scaled.fit(x / scale, lambda x: scale * head(scale * x) + 3, head.prototypes / scale)
    assert_close(scaled(x / scale, scale * head(x) + 3), scale * plain(x, head(x)) + 3, atol=1e-4 * scale, rtol=1e-4)


def test_the_graph_is_data_and_its_messages_pass_through_a_conv_that_can_be_swapped():
    head, x, calls = fit_source_head(), sample_target()[0], []
    other = copy.deepcopy(head)
    assert isinstance(head.adaptation.conv, EpistemicConv)
    head.adaptation.conv.register_forward_hook(lambda _, inputs, out: calls.append(len(out)))
    graph = head.adapt(x)
    assert graph.validate()
    assert graph.is_class.tolist() == [False] * 360 + [True] * 6
    assert set(calls) == {360, 6}
    to_classes = graph.is_class[graph.edge_index[1]]
    assert_close(graph.edge_weight[to_classes].sum(), torch.tensor(360.0), atol=1, rtol=0)
    other.adaptation.conv = SimpleConv("mean", combine_root="sum")
    other.adapt(x)
    assert not torch.allclose(other(x), head(x))
    assert compute_accuracy(other, *sample_target()) > 0.98


def make_small_graph(n=200):
    x, candidates = torch.randn(12, 5).double(), torch.rand(12, n).topk(min(n, 4)).indices
    graph = TargetGraph(x, *neighborhood.find_mutual_neighbors(x, candidates), candidates, n, EpistemicConv(-1, None))
    labels = torch.rand(candidates.shape).double().add(0.2)
    labels = labels / labels.sum(1, keepdim=True)
    return graph, labels, torch.zeros(12, n).double().scatter(1, candidates, labels)


def test_messages_equal_their_dense_formulas():
    graph, labels, dense = make_small_graph()
    adjacency = torch.eye(12).double().index_put(tuple(graph.edge_index), graph.edge_weight)
    step = adjacency / (adjacency.sum(0) * adjacency.sum(1, keepdim=True)).sqrt()
    assert_close(graph.smooth_labels(labels, 2), F.normalize((step @ step @ dense).gather(1, graph.candidates), p=1))
    assert_close(graph.average_features(labels), (dense.T @ graph.x / dense.sum(0).unsqueeze(1)).nan_to_num())


def test_a_sample_is_compared_with_means_that_leave_it_out():
    graph, labels, dense = make_small_graph(3)
    means, weights = graph.average_features(labels), labels / dense.sum(0)[graph.candidates]
    cosines, center = (
        compute_left_out_cosines(graph, graph.x.square().sum(1, keepdim=True), means, weights),
        means.mean(0),
    )
    for column, k in enumerate(graph.candidates[0]):
        others = dense[1:, k] @ (graph.x[1:] - center)
        assert_close(cosines[0, column], F.cosine_similarity(graph.x[0] - center, others, dim=0))


@pytest.mark.parametrize(("offset", "expected"), [(0.0, 0.0), (0.5, 5 / 7), (5.0, 1.0)])
def test_a_mean_moves_as_far_as_the_evidence_allows(offset, expected):
    """Ten samples with unit noise, and offsets of variance v, leave 10 v / (10 v + 1) of the way to the samples."""
    prototypes, y = torch.randn(50, 64), torch.arange(50).repeat(10)
    x = (prototypes + offset * torch.randn(50, 64))[y] + torch.randn(500, 64)
    graph = TargetGraph(x, None, None, y.unsqueeze(1), 50, EpistemicConv(-1, None))
    empty_history = ClassStatistics(torch.zeros(50), torch.zeros(50, 64))
    found = estimate_means(graph, torch.ones(500, 1), x.square().sum(1, keepdim=True), prototypes, empty_history)
    assert (10 * found.sample_weight).mean() == pytest.approx(expected, abs=0.06)


def test_a_large_set_finds_the_neighbours_that_an_exact_search_finds(monkeypatch):
    (x, y), n = sample_clusters(300, 32, per_class=8, noise=0.7), 2400
    candidates = torch.stack([(y + 150 * (torch.rand(n) < 0.3)) % 300, y, torch.randint(300, (n,))], 1)

    def find_within_class_edges():
        edge_index = neighborhood.find_mutual_neighbors(x - x.mean(0), candidates)[0]
        pairs = list(map(tuple, edge_index[:, y[edge_index[0]] == y[edge_index[1]]].T.tolist()))
        assert len(pairs) == len(set(pairs))
        assert all(a != b for a, b in pairs)
        return set(pairs)

    exact = find_within_class_edges()
    monkeypatch.setattr(neighborhood, "_MAX_EXACT_SEARCH_SIZE", 0)
    monkeypatch.setattr(neighborhood, "_BLOCK_SIZE", 256)
    assert len(exact & find_within_class_edges()) > 0.95 * len(exact) > 6 * n


def test_unknown_samples_are_left_out_and_the_threshold_still_holds():
    source, (x, y), unknown_x = fit_source_head(), sample_source(), sample_source(range(6, 9))[0]
    threshold, head = rejection_threshold(source, *sample_source(seed=2)), copy.deepcopy(source)
    graph = head.adapt(torch.cat([x, unknown_x]), threshold)
    from_unknown = graph.is_class[graph.edge_index[1]] & (graph.edge_index[0] >= len(x))
    assert graph.edge_weight[from_unknown].sum() < 0.1 * len(unknown_x)
    assert compute_accuracy(head, x, y) > 0.98
    assert (confidence(head(unknown_x)) < threshold).float().mean() > 0.8
    assert (confidence(head(x)) < threshold).float().mean() < 0.15


@pytest.mark.parametrize("threshold", [None, 1e-3, 1e9])
@pytest.mark.parametrize("x", [CENTERS[:1], CENTERS[:2], CENTERS[:1].repeat(40, 1), torch.zeros(5, 32)])
def test_tiny_and_constant_sets_leave_a_working_head(x, threshold):
    head = copy_adapted(fit_source_head(), x, x, threshold=threshold)
    assert head(sample_source()[0]).isfinite().all()
    assert compute_accuracy(head, *sample_source()) > 0.9


def test_rows_that_are_not_finite_are_left_out():
    source, x, invalid_rows = (
        fit_source_head(),
        sample_target()[0],
        torch.tensor([[torch.nan], [torch.inf]]).expand(2, 32),
    )
    assert_close(copy_adapted(source, torch.cat([invalid_rows, x]))(x), copy_adapted(source, x)(x))
    assert not copy_adapted(source, invalid_rows, x[:0]).is_adapted


def test_classes_can_be_added_between_calls():
    head, (x, y) = copy_adapted(fit_source_head(), sample_target(per_class=120)[0]), sample_target(range(7))
    before = head(x)
    head.add_classes(["new"], torch.randn(1, 12), x[y == 6], y[y == 6])
    assert_close(head(x)[:, :6], before)
    head.adapt(x)
    assert compute_accuracy(head, x, y) > 0.98


@pytest.mark.parametrize("options", [{"variant": "paper"}, {"layers": 2}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_layers_adapt_too(options, dtype):
    source, (x, y) = fit_source_head(**options).to(dtype), sample_source()
    x = (x + TOWARDS_ONE_CLASS).to(dtype)
    assert compute_accuracy(copy_adapted(source, x), x, y) > compute_accuracy(source, x, y)


@pytest.mark.parametrize("x", [CENTERS[:0], CENTERS[:, :5], CENTERS[0], CENTERS / 0])
def test_the_module_refuses_features_that_it_cannot_use(x):
    with pytest.raises(ValueError, match=r"`x` must (be finite|have the shape \[at least 1, 32\])"):
        Adaptation().fit(x, lambda x: x @ CENTERS.T, CENTERS)
