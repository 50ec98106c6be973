import math

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import ToSparseTensor

from tg_epistemic.transforms import CosineKernel, DenseHierarchy, GaussianEdges, GaussianKernel, dense_hierarchy
from tg_epistemic.transforms.kernel import find_nearest_neighbors

LINE = torch.tensor([[0.0], [1.0], [3.0]])


def to_edge_dict(index, values):
    return dict(zip(map(tuple, index.T.tolist()), values.tolist(), strict=True))


def compute_edge_dict(data, **options):
    out = GaussianEdges(**options)(data)
    return to_edge_dict(out.edge_index, out.edge_weight)


def test_gaussian_edges_match_hand_computed_values():
    squared = {(0, 1): 1, (1, 0): 1, (1, 2): 4, (2, 1): 4, (0, 2): 9, (2, 0): 9}
    assert compute_edge_dict(Data(LINE), sigma=2) == pytest.approx({e: math.exp(-d / 8) for e, d in squared.items()})
    # The nearest neighbours are at squared distances 1, 1 and 4, whose median is the width.
    for x in (LINE, 1000 * LINE + 5000):
        assert compute_edge_dict(Data(x)) == pytest.approx({e: math.exp(-d) for e, d in squared.items()}, rel=1e-4)
    assert set(compute_edge_dict(Data(LINE), k=1)) == {(1, 0), (0, 1), (1, 2)}


def test_graphs_of_a_batch_are_not_connected():
    assert set(compute_edge_dict(Batch.from_data_list([Data(LINE[:2]), Data(LINE[1:])]))) == {
        (0, 1),
        (1, 0),
        (2, 3),
        (3, 2),
    }


def test_invalid_features_are_refused():
    with pytest.raises(ValueError, match="finite"):
        GaussianEdges()(Data(LINE / 0))
    with pytest.raises(ValueError, match="limited to 16,384"):
        GaussianEdges()(Data(torch.zeros(20_000, 1)))


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)).filter(lambda pair: pair[0] > pair[1]), min_size=1))
def test_closure_has_networkx_shortest_distances(pairs):
    graph = nx.DiGraph(list(pairs))
    graph.add_nodes_from(range(10))
    out = DenseHierarchy()(Data(edge_index=torch.tensor(list(pairs)).T, num_nodes=10))
    expected = {
        (node, up): d for node, lengths in nx.all_pairs_shortest_path_length(graph) for up, d in lengths.items()
    }
    assert to_edge_dict(out.descendant_edge_index, out.edge_distance) == expected
    assert to_edge_dict(out.ancestor_edge_index.flip(0), out.edge_distance) == expected


def test_cycles_and_huge_closures_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        DenseHierarchy()(Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=3))
    monkeypatch.setattr(dense_hierarchy, "MAX_CLOSURE_PAIRS", 1000)
    with pytest.raises(ValueError, match="more than 1,000"):
        DenseHierarchy()(Data(edge_index=torch.stack([torch.arange(1, 100), torch.arange(99)]), num_nodes=100))


@pytest.mark.parametrize(("n", "k"), [(30, 3), (701, 2), (1003, 16)])
def test_nearest_neighbours_and_their_gradients_equal_those_of_all_distances(n, k):
    x = torch.randn(n, 5, dtype=torch.float64, requires_grad=True)
    expected = ((x[:, None] - x).square().sum(2) + 1e9 * torch.eye(n)).topk(k, largest=False)
    assert_close(find_nearest_neighbors(x.detach(), k), tuple(expected))
    gradients = (torch.autograd.grad(values.sum(), x) for values in (find_nearest_neighbors(x, k)[0], expected.values))
    assert_close(*gradients)


def test_kernels_match_hand_computed_values():
    a, b = torch.tensor([[2.0, 0.0]]), torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])
    assert_close(GaussianKernel()(a, b), (-torch.tensor([[1.0, 5.0, 9.0, 5.0]]) / 2).exp())
    assert_close(GaussianKernel(2.0)(a, b), (-torch.tensor([[1.0, 5.0, 9.0, 5.0]]) / 8).exp())
    assert_close(CosineKernel(1)(torch.tensor([[3.0, 4.0]]) + 7, b + 7), torch.tensor([[0, 0.8, 0, 0]]))
    assert_close(CosineKernel(4)(torch.tensor([[3.0, 4.0]]), b), torch.tensor([[0.6, 0.8, 0, 0]]))


def assert_exact_neighbors(x, k):
    out = GaussianEdges(k=k)(Data(x))
    points = x.double() / x.double().abs().max().clamp(min=1e-300)
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist").fill_diagonal_(torch.inf)
    expected = distances.topk(min(k, len(x) - 1), largest=False).values
    assert out.edge_index[1].tolist() == torch.arange(len(x)).repeat_interleave(expected.size(1)).tolist()
    assert_close(distances[tuple(out.edge_index)].view_as(expected), expected, rtol=2e-3, atol=0)
    assert ((out.edge_weight >= 0) & (out.edge_weight <= 1)).all()
    return out


@given(st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False, width=32)] * 2), min_size=1, max_size=12))
def test_each_node_gets_its_k_nearest_neighbours_for_any_finite_features(rows):
    assert_exact_neighbors(torch.tensor(rows), 3)


@pytest.mark.parametrize(("num_nodes", "channels"), [(40, 4), (1100, 96)])
@pytest.mark.parametrize("kind", ["plain", "huge", "tiny", "float64", "outlier", "distant clusters", "duplicates"])
def test_neighbours_are_exact_at_extreme_scales(kind, num_nodes, channels):
    x = torch.randn(num_nodes, channels)
    variants = {
        "plain": x,
        "huge": 1e36 * x,
        "tiny": 1e-36 * x,
        "float64": 1e250 * x.double(),
        "outlier": torch.cat([x, torch.full_like(x[:1], 1e30)]),
        "distant clusters": torch.cat([x[::2], x[1::2] + 1e4]),
        "duplicates": x[:4].repeat(num_nodes // 4, 1),
    }
    out = assert_exact_neighbors(variants[kind], 3)
    if kind != "duplicates":  # By the default bandwidth, the median node's strongest edge has the weight 1/e.
        assert out.edge_weight[::3].median().item() == pytest.approx(1 / math.e, abs=0.02)


def test_approximate_search_finds_nearly_all_neighbours():
    data = Data(torch.randn(1500, 8))
    expected = compute_edge_dict(data, k=5)
    actual = compute_edge_dict(data, k=5, approximate=True)
    assert len(actual) == 1500 * 5
    assert sum(actual.get(edge) == pytest.approx(weight, abs=1e-3) for edge, weight in expected.items()) > 0.99 * 7500


@pytest.mark.parametrize("k", [None, 2])
def test_edge_weights_are_differentiable(k):
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: GaussianEdges(sigma=1.0, k=k)(Data(x)).edge_weight, x)


def create_graph(num_nodes):
    edge_index = torch.tensor([[1, 2], [0, 0]])
    return Data(torch.randn(num_nodes, 3), edge_index, torch.ones(2, 4), torch.ones(2), edge_time=torch.ones(2))


@pytest.mark.parametrize("convert", [lambda data: data, ToSparseTensor(attr=None)], ids=["edge_index", "adj_t"])
def test_earlier_edges_and_their_attributes_are_removed(convert):
    data = convert(create_graph(5))
    original_keys = set(data.keys())
    assert set(GaussianEdges(k=3)(data).keys()) == {"x", "y", "edge_index", "edge_weight"}
    assert set(data.keys()) == original_keys


@pytest.mark.parametrize("transform", [GaussianEdges(k=3), GaussianEdges(), DenseHierarchy()], ids=repr)
def test_transformed_batch_splits_into_the_transformed_graphs(transform):
    graphs = [create_graph(5), create_graph(3), create_graph(6)]
    batch = Batch.from_data_list(graphs)
    batch.hidden = torch.ones(14, 2)
    out = transform(batch)
    assert out.hidden is batch.hidden
    assert_close([graph.to_dict() for graph in out.to_data_list()], [transform(graph).to_dict() for graph in graphs])
    assert_close([graph.to_dict() for graph in batch.to_data_list()], [graph.to_dict() for graph in graphs])
