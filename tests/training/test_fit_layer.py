"""fit_head on an EGLayer: beside a linear head, with and without useful knowledge, and on aligned knowledge."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import (
    compute_accuracy,
    create_knowledge,
    create_related_knowledge,
    sample_clusters,
    sample_related_classes,
)
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

from tg_epistemic import EGLayer, KnowledgeGraph, fit_head
from tg_epistemic.nn import Metric
from tg_epistemic.training.logistic import DesignMatrix, fit_coefficients


def load_hard_dataset(kind):
    if kind in ("wine", "iris"):
        x, y = getattr(datasets, f"load_{kind}")(return_X_y=True)
        return torch.tensor(x).float(), torch.tensor(y)
    n = {"noisy channel": 10, "ordered": 5, "many": 300}[kind]
    y = torch.arange(n).repeat_interleave(10 if kind == "many" else 100)
    x = torch.randn(len(y), 128) + (kind != "ordered") * 0.8 * torch.randn(n, 128)[y]
    x[:, 0] = {"noisy channel": 100 * x[:, 0], "ordered": x[:, 0] + 8 * y, "many": x[:, 0]}[kind]
    return x, y


@pytest.mark.parametrize("kind", ["wine", "iris", "noisy channel", "ordered", "many"])
def test_accuracy_is_close_to_a_linear_heads(kind):
    x, y = load_hard_dataset(kind)
    n, channels = int(y.max()) + 1, x.size(1)
    heads = EGLayer(channels, create_knowledge(n, 20)), nn.Linear(channels, n)
    ours, linear = (compute_accuracy(fit_head(head, x[::2], y[::2]), x[1::2], y[1::2]) for head in heads)
    assert ours >= linear - max(0.015, 2.5 / len(y[1::2]))  # Two errors are noise in a small test set.
    assert ours > 0.92


def test_the_residual_is_the_logistic_regression_that_scikit_learn_finds():
    x, y = sample_clusters(4, 6, per_class=50, noise=2, dtype=torch.float64)
    data = DesignMatrix(x)
    rows = fit_coefficients(data, data.x, y, torch.zeros(4, 7).double(), 0.5, torch.zeros(4, 7).double())
    expected = LogisticRegression(alpha=0.5, fit_intercept=False, tol=1e-8).fit(data.x, y).coef_
    assert_close(rows, torch.tensor(expected), atol=0.05, rtol=0)
    assert_close(F.linear(x, *data.to_weight_and_bias(rows)), data.x @ rows.T)


def test_the_metric_tends_to_the_inverse_covariance():
    mixing, metric = torch.randn(5, 5) + 2 * torch.eye(5), Metric(5)
    metric.fit(torch.randn(8000, 5) @ mixing, 8000)
    found = metric(torch.diag(metric.channel_scale)) * metric.channel_scale
    expected = torch.tensor(np.linalg.inv((mixing.T @ mixing).numpy()))
    assert (found / found.norm() - expected / expected.norm()).norm() < 0.1


def compute_one_shot_accuracy(graph, **options):
    (x, y), test = (
        sample_related_classes(100, 64, per_class=1, noise=3),
        sample_related_classes(100, 64, per_class=30, noise=3, seed=1),
    )
    return compute_accuracy(fit_head(EGLayer(64, graph, dtype=torch.float64, **options), x, y), *test)


def test_knowledge_helps_with_one_label_and_costs_nothing_when_it_is_useless():
    graph = create_related_knowledge(100)
    assert compute_one_shot_accuracy(graph) > compute_one_shot_accuracy(graph, sharing=False) + 0.01
    for control in (graph.shuffled(), graph.rewired(), graph.identity()):
        assert compute_one_shot_accuracy(control) == pytest.approx(
            compute_one_shot_accuracy(control, sharing=False), abs=0.007
        )


def test_rewiring_keeps_the_vectors_and_deals_the_same_edges():
    graph = create_related_knowledge(12)
    rewired = graph.rewired(3)
    assert torch.equal(rewired.embeddings, graph.embeddings)
    assert not torch.allclose(rewired.adjacency(), graph.adjacency())
    assert_close(rewired.adjacency().flatten().sort().values, graph.adjacency().flatten().sort().values)


@pytest.mark.parametrize("classes", [[2], [1, 4], [0, 2, 5]])
def test_classes_without_samples_take_none_from_the_others(classes):
    x, y = sample_clusters()
    kept = torch.isin(y, torch.tensor(classes))
    assert compute_accuracy(fit_head(EGLayer(16, create_knowledge()), x[kept], y[kept]), x[kept], y[kept]) == 1


def test_a_class_that_gets_its_samples_after_the_fit_wins_them():
    (x, y), test = sample_clusters(), sample_clusters(seed=1)
    head = fit_head(EGLayer(16, create_knowledge()), x[y < 5], y[y < 5])
    head.update(x[y == 5], y[y == 5])
    assert compute_accuracy(head, *test) == 1


def sample_aligned(n=20, per_class=8, seed=0):
    """Text vectors that point roughly to their classes, and features that all share an offset."""
    fixed = torch.Generator().manual_seed(3)
    text, own, shared = (F.normalize(torch.randn(rows, 64, generator=fixed)) for rows in (n, n, 1))
    y = torch.arange(n).repeat(per_class)
    noise = torch.randn(len(y), 64, generator=torch.Generator().manual_seed(seed)) / 8
    graph = KnowledgeGraph.from_embeddings(3 * F.normalize(0.3 * text + shared.flip(1)), aligned=True)
    return graph, 5 * (0.2 * text[y] + 0.3 * own[y] + 0.5 * noise + shared), y


def test_a_new_head_on_aligned_knowledge_is_the_zero_shot_classifier():
    graph, x, y = sample_aligned()
    expected = 100 * F.normalize(x) @ F.normalize(graph.embeddings).T
    head = EGLayer(64, KnowledgeGraph.from_embeddings(graph.embeddings[:15], aligned=True))
    assert_close(head(x), expected[:, :15], atol=1e-4, rtol=0)
    head.add_classes(list("abcde"), graph.embeddings[15:])
    assert_close(head.eval()(x), expected, atol=1e-4, rtol=0)
    assert_close(fit_head(head, x[:0], y[:0])(x), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="features' space"):
        EGLayer(32, graph)


def train_by_gradients(head, x, y):
    optimizer = torch.optim.Adam(head.parameters(), 0.03)
    for _ in range(50):
        optimizer.zero_grad()
        head.loss(head(x), y).backward()
        optimizer.step()


@pytest.mark.parametrize("learn", [fit_head, EGLayer.update, train_by_gradients])
@pytest.mark.parametrize("labelled", [10, 20])
def test_labels_improve_it_and_classes_without_them_do_not_suffer(learn, labelled):
    (graph, x, y), (_, queries, truth) = sample_aligned(), sample_aligned(per_class=100, seed=1)
    head, had_labels = EGLayer(64, graph), truth < labelled
    before = head(queries).argmax(1) == truth
    learn(head, x[y < labelled], y[y < labelled])
    after = head.eval()(queries).argmax(1) == truth
    gains = after.float() - before.float()
    assert gains[had_labels].mean() > 0.05
    assert had_labels.all() or gains[~had_labels].mean() > -0.02


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"neighbors": 3}, {"scale": 4.0}, {"normalize": True}])
@pytest.mark.parametrize("in_channels", [16, -1])
def test_other_settings_fit(in_channels, options):
    head = fit_head(EGLayer(in_channels, create_knowledge(), **options), *sample_clusters())
    assert compute_accuracy(head, *sample_clusters(seed=1)) == 1
    assert head.memory.counts.tolist() == [10] * 6
