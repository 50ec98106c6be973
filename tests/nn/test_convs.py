"""Both convs as PyG operators."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.nn import Sequential, to_hetero

from tg_epistemic.nn import DGPConv, EpistemicConv
from tg_epistemic.nn.conv import sparse_products

# Targets by sources. It is asymmetric, has a diagonal entry, and its last node is isolated.
ADJ_T = torch.tensor([[0.5, 2, 1, 0], [0, 0, 3, 0], [1, 0.25, 0, 0], [0, 0, 0, 0]], dtype=torch.float64)
DISTANCE = torch.tensor([[0, 1, 1, 0], [0, 0, 7, 0], [2, 1, 0, 0], [0, 0, 0, 0]])
KINDS = [EpistemicConv, DGPConv]


def sample_features():
    return torch.randn(4, 3, dtype=torch.float64)


def build_conv(kind, in_channels=3, out_channels=2, **options):
    conv = kind(in_channels, out_channels, bias=True, **options).double()
    conv.bias.data.normal_()
    if isinstance(conv, DGPConv):
        conv.distance_logits.data.normal_()
    return conv


def apply_formula(conv, x, adj_t):
    if isinstance(conv, EpistemicConv):
        tilde = adj_t + torch.eye(len(adj_t))
        return tilde / (tilde.sum(1)[:, None] * tilde.sum(1)[None]).sqrt() @ x @ conv.lin.weight.T + conv.bias
    groups = [adj_t * (DISTANCE[: len(adj_t)].clamp(max=4) == k) for k in range(5)]
    means = [group / group.sum(1, keepdim=True).clamp(min=1e-9) for group in groups]
    weights = conv.distance_logits.softmax(0)
    return sum(a * mean for a, mean in zip(weights, means, strict=True)) @ (x @ conv.lin.weight.T + conv.bias)


def get_arguments(conv, form, adj_t):
    present = ADJ_T[: len(adj_t)] > 0
    index, weight, distance = present.nonzero().T, adj_t[present], DISTANCE[: len(adj_t)][present]
    sparse = torch.sparse_coo_tensor(index, weight, adj_t.shape, check_invariants=True)
    graphs = {
        "edge_index": (index.flip(0), weight),
        "EdgeIndex": (EdgeIndex(index.flip(0), sparse_size=adj_t.T.shape), weight),
        "coo": (sparse, None),
        "csr": (sparse.to_sparse_csr(), None),
        "dense": (adj_t, None),
    }
    graph, weight = graphs[form]
    if isinstance(conv, EpistemicConv):
        return graph, weight
    return graph, DISTANCE[: len(adj_t)] if form == "dense" else distance, weight


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("out_channels", [2, 5])
@pytest.mark.parametrize("form", ["edge_index", "EdgeIndex", "coo", "csr", "dense"])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_every_format_gives_the_formula_and_its_gradients(kind, form, out_channels):
    conv, x = build_conv(kind, 3, out_channels), torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    weights = ADJ_T[ADJ_T > 0].requires_grad_()
    adj_t, inputs = ADJ_T.masked_scatter(ADJ_T > 0, weights), [x, weights, *conv.parameters()]
    out, expected = conv(x, *get_arguments(conv, form, adj_t)), apply_formula(conv, x, adj_t)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(o.square().sum(), inputs, retain_graph=True) for o in (out, expected)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["edge_index", "EdgeIndex", "coo", "dense"])
def test_bipartite(kind, form):
    conv, (source, target) = build_conv(kind), torch.randn(7, 3, dtype=torch.float64).split([4, 3])
    if kind is DGPConv:
        expected = apply_formula(conv, source, ADJ_T[:3])
    else:
        whole = torch.zeros(7, 7, dtype=torch.float64)
        whole[4:, :4] = ADJ_T[:3]
        expected = apply_formula(conv, torch.cat([source, target]), whole)[4:]
    assert_close(conv((source, target), *get_arguments(conv, form, ADJ_T[:3])), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_lazy_in_a_sequential_on_a_batch(kind):
    conv, xs = build_conv(kind, -1), torch.randn(2, 4, 3, dtype=torch.float64)
    names = ["edge_index", "edge_distance", "edge_weight"][:: 1 if kind is DGPConv else 2]
    edges = dict(zip(names, get_arguments(conv, "edge_index", ADJ_T), strict=True))
    batch, signature = Batch.from_data_list([Data(x, **edges) for x in xs]), ", ".join(["x", *names])
    out = Sequential(signature, [(conv, f"{signature} -> x"), torch.nn.Tanh()])(batch.x, *(batch[n] for n in names))
    assert_close(out, torch.cat([apply_formula(conv, x, ADJ_T) for x in xs]).tanh())


@pytest.mark.parametrize("kind", KINDS)
def test_explain_masks_switch_messages_off(kind):
    conv, x = build_conv(kind), torch.randn(4, 3, dtype=torch.float64)
    graph = get_arguments(conv, "edge_index", ADJ_T)
    whole = conv(x, *graph)
    set_masks(conv, (graph[0][1] != 1).double(), graph[0], apply_sigmoid=False)
    masked = conv(x, *graph)
    assert_close(masked[[0, 2, 3]], whole[[0, 2, 3]])
    assert_close(masked[1], conv.lin(x[1]) / 4 + conv.bias if kind is EpistemicConv else torch.zeros(2).double())


def test_gnn_explainer():
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(EpistemicConv(3, 2), GNNExplainer(5), "model", config, edge_mask_type="object")
    mask = explainer(torch.randn(4, 3), torch.tensor([[0, 2], [1, 3]]), index=1).edge_mask
    assert mask[0] > 0
    assert mask[1] == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["edge_index", "dense"])
def test_compiles_whole(kind, form):
    torch.compiler.reset()
    conv, x = build_conv(kind), torch.randn(4, 3, dtype=torch.float64)
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, *get_arguments(conv, form, ADJ_T)), apply_formula(conv, x, ADJ_T))


@pytest.mark.parametrize("kind", KINDS)
def test_bad_graphs_are_named(kind):
    conv, x = build_conv(kind), torch.randn(4, 3, dtype=torch.float64)
    for form in ("edge_index", "dense"):
        with pytest.raises(ValueError, match="not negative"):
            conv(x, *get_arguments(conv, form, -ADJ_T))
    with pytest.raises(ValueError, match="no row for"):
        conv(x[:2], *get_arguments(conv, "edge_index", ADJ_T))


def test_no_message_is_held_for_each_edge():
    conv, index = DGPConv(64, 64), torch.randint(50, (2, 5000))
    with torch.profiler.profile(profile_memory=True) as profile:
        conv(torch.randn(50, 64, requires_grad=True), index, torch.randint(5, (5000,))).sum().backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < 5000 * 64 * 4 / 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("set_later", [False, True])
@pytest.mark.parametrize("out_channels", [2, 5])
def test_the_other_flow_reads_the_edges_backwards(kind, set_later, out_channels):
    conv, x = (
        build_conv(kind, 3, out_channels, **({} if set_later else {"flow": "target_to_source"})),
        sample_features(),
    )
    conv.flow = "target_to_source"
    index, *rest = get_arguments(conv, "edge_index", ADJ_T)
    assert_close(conv(x, index.flip(0), *rest), apply_formula(conv, x, ADJ_T))
    with pytest.raises(ValueError, match="Transpose"):
        conv(x, *get_arguments(conv, "dense", ADJ_T))

    (index, *rest), target = get_arguments(conv, "edge_index", ADJ_T[:3]), sample_features()[:3]
    backwards = conv((target, x), index.flip(0), *rest)
    assert_close(conv((target, x), EdgeIndex(index.flip(0), sparse_size=(3, 4)), *rest), backwards)
    conv.flow = "source_to_target"
    assert_close(backwards, conv((x, target), index, *rest))


def apply_without_messages(conv, x):
    if isinstance(conv, DGPConv):
        return torch.zeros(4, conv.out_channels).double()
    return conv.lin(x) / (ADJ_T.sum(1, keepdim=True) + 1) + conv.bias


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["edge_index", "EdgeIndex", "coo", "dense"])
@pytest.mark.parametrize("how", ["subclass", "message hook", "aggregate hook"])
def test_messages_can_be_changed(kind, form, how):
    class Doubling(kind):
        def message(self, x_j, edge_weight):
            return 2 * super().message(x_j, edge_weight)

    conv, x = build_conv(Doubling if how == "subclass" else kind, 3, 5), sample_features()
    if how != "subclass":
        register = conv.register_message_forward_hook if how == "message hook" else conv.register_aggregate_forward_hook
        register(lambda module, inputs, out: 2 * out)
    assert_close(
        conv(x, *get_arguments(conv, form, ADJ_T)), 2 * apply_formula(conv, x, ADJ_T) - apply_without_messages(conv, x)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_subclass_may_ask_for_the_targets_features(kind):
    class Differences(kind):
        def message(self, x_i, x_j, edge_weight):
            return edge_weight.unsqueeze(1) * (x_j - x_i)

    conv, x = build_conv(Differences), sample_features()[:1].expand(4, 3)
    assert_close(conv(x, *get_arguments(conv, "edge_index", ADJ_T)), apply_without_messages(conv, x))


class OneConv(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


@pytest.mark.parametrize("in_channels", [-1, (-1, -1)])
@pytest.mark.parametrize("kind", KINDS)
def test_to_hetero_with_unequal_widths(kind, in_channels):
    x = {"author": torch.randn(3, 4), "paper": torch.randn(2, 7)}
    writes = torch.tensor([[0, 1, 2], [0, 0, 1]])
    edges = {("author", "writes", "paper"): writes, ("paper", "by", "author"): writes.flip(0)}
    conv = kind(in_channels, 5) if kind is EpistemicConv else kind(in_channels, 5, num_groups=1)
    model = to_hetero(OneConv(conv), (list(x), list(edges)))
    out, conv = model(x, edges), model.conv["author__writes__paper"]
    sums, degree = torch.stack([x["author"][:2].sum(0), x["author"][2]]), torch.tensor([[2.0], [1]])
    if kind is DGPConv:
        expected = conv.lin(sums / degree)
    else:
        weight = conv.lin.weight if conv.lin_target is None else torch.cat([conv.lin.weight, conv.lin_target.weight], 1)
        expected = torch.cat([sums / (degree + 1).sqrt(), x["paper"] / (degree + 1)], 1) @ weight.T
    assert_close(out["paper"], expected)
    assert out["author"].shape == (3, 5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", ["cast", "autocast", "hook"])
def test_half_precision_at_a_node_of_high_degree(kind, dtype, mode):
    """The hub of a star sends 2,000 messages, and each leaf has the degree 2, or is a mean of one neighbour."""
    conv = kind(1, 1, bias=False) if kind is EpistemicConv else kind(1, 1, num_groups=1, bias=False)
    conv.lin.weight.data.fill_(1)
    if mode == "hook":
        conv.register_message_forward_hook(lambda *_: None)
    edge_index = torch.stack([torch.zeros(2000, dtype=torch.long), torch.arange(1, 2001)])
    x = torch.ones(2001, 1, dtype=torch.float32 if mode == "autocast" else dtype, requires_grad=True)
    with torch.autocast("cpu", dtype, enabled=mode == "autocast"):
        conv.to(x.dtype)(x, edge_index)[1:].float().sum().backward()
    assert x.grad[0].item() == pytest.approx(2000 / 2**0.5 if kind is EpistemicConv else 2000, rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_second_and_forward_mode_derivatives(kind):
    conv = build_conv(kind)
    *graph, weight = get_arguments(conv, "edge_index", ADJ_T)
    inputs = sample_features().requires_grad_(), weight.requires_grad_()

    def convolve(x, weight):
        return conv(x, *graph, weight)

    assert torch.autograd.gradcheck(convolve, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(convolve, inputs)
    x = inputs[0].detach()
    hessian = torch.func.hessian(lambda x: convolve(x, weight).square().sum())(x)
    assert_close(hessian, torch.func.hessian(lambda x: apply_formula(conv, x, ADJ_T).square().sum())(x))


def test_another_aggregation_is_refused():
    with pytest.raises(ValueError, match=r"`aggr` must be 'sum'.*'max'"):
        EpistemicConv(3, 2, aggr="max")


def test_the_sampled_product_and_its_derivatives(monkeypatch):
    monkeypatch.setattr(sparse_products, "_MAX_GATHERED_VALUES", 0)
    a, b = (torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (2, 4))
    sources, targets = torch.randint(4, (20,)), torch.randint(2, (20,))

    def multiply(a, b):
        return sparse_products.multiply_endpoints(a, b, sources, targets)

    assert_close(multiply(a, b), (a @ b.T)[targets, sources])
    assert_close(torch.vmap(multiply, (0, None))(torch.stack([a, 2 * a]), b)[1], 2 * multiply(a, b))
    assert torch.autograd.gradcheck(multiply, (a, b), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(multiply, (a, b))
