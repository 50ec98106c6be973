"""The layer under PyG's tools, `torch.func`, padded batches, and a count of its operators."""

import pytest
import torch
import torch.nn.functional as F
from samples import create_filled_head, create_knowledge, sample_clusters
from torch.testing import assert_close
from torch_geometric.explain import Explainer, GraphMaskExplainer, PGExplainer
from torch_geometric.nn import GCNConv
from torch_geometric.utils import get_embeddings, get_num_hops

from benchmarks.operators import OperatorLog
from tg_epistemic import EGLayer, fit_head

CHAIN = torch.tensor([[0, 1, 2, 4], [1, 2, 3, 5]])
CONFIG = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv = GCNConv(16, 16)
        self.head = create_filled_head(**options)

    def forward(self, x, edge_index):
        return self.head(self.conv(x, edge_index))


@pytest.mark.parametrize("options", [{}, {"conv": GCNConv}], ids=str)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")  # From PGExplainer.
def test_pygs_tools_see_only_the_users_convs(options):
    model, x = Model(**options).eval(), sample_clusters()[0][:6]
    assert get_num_hops(model) == 1
    assert_close(get_embeddings(model, x, CHAIN), [model.conv(x, CHAIN)])
    assert set(model.head.conv.parameters()) <= set(model.parameters())

    explainer = Explainer(model, PGExplainer(1), "phenomenon", CONFIG, edge_mask_type="object")
    explainer.algorithm.train(0, model, x, CHAIN, target=torch.arange(6), index=3)
    mask = explainer(x, CHAIN, target=torch.arange(6), index=3).edge_mask
    assert (mask > 0).tolist() == [False, False, True, False]
    explainer = Explainer(model, GraphMaskExplainer(1, 2, log=False), "model", CONFIG, "attributes", "object")
    assert explainer(x, CHAIN, index=3).edge_mask.shape == (4,)


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"neighbors": 3}, {"refresh_interval": 1}], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_zero_rows_give_finite_gradients(options, reduction):
    head, (x, y) = EGLayer(16, create_knowledge(), **options), sample_clusters()
    x = (100 * x).index_fill(0, torch.arange(0, 60, 7), 0).requires_grad_()
    for _ in range(3):
        (1e3 * head.loss(head(x), y, reduction=reduction)).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *head.parameters()))


def test_the_alignment_loss_has_a_second_derivative():
    head = create_filled_head(dtype=torch.float64)

    def compute_gradient():
        return torch.autograd.grad(head.alignment_loss(), head.amendment.gates, create_graph=True)[0]

    gradient = compute_gradient()
    (row,) = torch.autograd.grad(gradient[0], head.amendment.gates)
    head.amendment.gates.data[0] += 1e-6
    assert row.abs().max() > 1e-7
    assert_close(row, (compute_gradient() - gradient) / 1e-6, atol=1e-9, rtol=1e-3)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("neighbors", [0, 3])
def test_per_sample_gradients_with_torch_func(training, neighbors):
    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = create_filled_head(neighbors=neighbors).train(training)

        def forward(self, x, y):
            return self.head.loss(self.head(x.unsqueeze(0)), y.unsqueeze(0))

    module, (x, y) = Loss(), sample_clusters(per_class=1, seed=1)
    parameters, counts = dict(module.named_parameters()), module.head.memory.counts
    compute_gradients = torch.func.grad(lambda values, *sample: torch.func.functional_call(module, values, sample))
    gradients = torch.vmap(compute_gradients, (None, 0, 0))(parameters, x, y)
    assert module.head.memory.counts is counts
    expected = torch.autograd.grad(module(x[2], y[2]), list(parameters.values()))
    assert_close([gradient[2] for gradient in gradients.values()], list(expected))


@pytest.mark.parametrize("options", [{}, {"neighbors": 3}, {"normalize": True}, {"sigma": 3.0}], ids=str)
def test_the_folded_formula_equals_the_plain_one(options):
    head, x = (
        fit_head(EGLayer(16, create_knowledge(), similarity=1, **options), *sample_clusters(noise=2)),
        sample_clusters(seed=1)[0],
    )
    expected = head(x)
    with torch.no_grad():
        assert_close(head(x), expected, atol=1e-4, rtol=0)


def test_cached_keeps_the_class_graph_until_the_head_changes_it():
    head, (x, y) = create_filled_head(cached=True).eval(), sample_clusters(seed=1)
    before = head(x)
    head.scores.bias.data += 1
    assert torch.equal(head(x), before)
    head.update(x, y)
    cached = head(x)
    head.cached = False
    assert_close(cached, head(x), atol=1e-4, rtol=0)


def test_the_terms_add_up_to_the_logits():
    head, x = fit_head(EGLayer(16, create_knowledge()), *sample_clusters(noise=2)), sample_clusters(seed=1)[0]
    assert_close(sum(head.compute_terms(x)), head(x), atol=1e-4, rtol=0)


def test_training_refreshes_the_class_graph_at_its_interval():
    head, (x, y) = EGLayer(16, create_knowledge(), refresh_interval=3), sample_clusters()
    refreshed = []
    for step in range(8):
        head.loss(head(x + step), y)
        refreshed.append(torch.equal(head.query_graph(x).x[:6], head.prototypes))
    assert refreshed == [True, False, False] * 2 + [True, False]
    assert torch.equal(head.eval().query_graph(x).x[:6], head.prototypes)


def test_operator_counts():
    head, x, y = EGLayer(64, create_knowledge(31, 40)), torch.randn(62, 64, requires_grad=True), torch.arange(62) % 31
    head.loss(head(x), y).backward()
    with OperatorLog() as log:
        head.loss(head(x), y).backward()
    assert len(log.names) <= 150
    with torch.no_grad():
        head.eval()(x)
        with OperatorLog() as log:
            head(x)
    assert len(log.names) <= 20


@pytest.mark.parametrize("class_count", [6, 300])
def test_host_waits(class_count):
    head, (x, y) = EGLayer(16, create_knowledge(class_count), refresh_interval=2), sample_clusters()
    mask = torch.arange(60) < 20
    for _ in range(4):
        out, labels = head(x)[mask], y[mask]
        with OperatorLog() as log:
            head.loss(out, labels)
        assert log.count_data_dependent() <= 1  # The probe through the mask. `tolist` is the other wait.


def test_rows_without_labels_do_not_change_the_head():
    (x, y), states = sample_clusters(), []
    for unlabelled in (x[6:], 5 * x[6:] + 3):
        torch.manual_seed(0)
        head = EGLayer(16, create_knowledge())
        optimizer = torch.optim.Adam(head.parameters(), 0.01)
        for _ in range(12):
            optimizer.zero_grad()
            head.loss(head(torch.cat([x[:6], unlabelled]))[:6], y[:6]).backward()
            optimizer.step()
        states.append(F.softmax(head.eval()(x), 1))
    assert_close(*states)


def test_adapt_takes_numpy_features():
    head, x = fit_head(EGLayer(16, create_knowledge()), *sample_clusters()), sample_clusters(seed=1)[0] + 1
    head.adapt(x.numpy())
    expected = head(x)
    head.reset_adaptation()
    head.adapt(x)
    assert_close(head(x), expected)
