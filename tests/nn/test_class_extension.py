import copy

import pytest
import torch
from samples import compute_accuracy, create_knowledge, sample_clusters
from torch.testing import assert_close

from tg_epistemic import EGLayer, Hierarchy, KnowledgeGraph, fit_head


def fit_small_head(n=6, **options):
    head, (x, y) = EGLayer(32, create_knowledge(n, 12), **options), sample_clusters(9, 32, per_class=20, noise=1)
    head.warm_start(x[y < n], y[y < n])
    return head.eval()


def sample_queries(classes=range(6), per_class=40):
    x, y = sample_clusters(9, 32, per_class, noise=1, seed=1)
    kept = torch.isin(y, torch.tensor(list(classes)))
    return x[kept], y[kept]


@pytest.mark.parametrize("options", [{}, {"neighbors": 3}, {"layers": 2}, {"route": "edges"}, {"variant": "paper"}])
def test_added_classes_leave_the_old_logits_alone_and_load(options):
    head, (x, y) = fit_small_head(**options), sample_queries(range(9), 5)
    before = head(x)
    head.add_classes(["a", "b"], torch.randn(2, 12), x[(y == 6) | (y == 7)], y[(y == 6) | (y == 7)])
    head.add_classes(["c"], torch.randn(1, 12))
    assert_close(head(x)[:, :6], before)
    loaded = EGLayer(32, create_knowledge(6, 12), **options).eval()
    loaded.load_state_dict(head.state_dict())
    assert_close(loaded(x), head(x))
    assert loaded.names[6:] == ["a", "b", "c"]


def test_examples_take_over_and_new_classes_win_their_own_images():
    head, (x, y) = fit_small_head(), sample_clusters(9, 32, per_class=60, noise=1, seed=2)
    head.add_classes(list("abc"), torch.randn(3, 12))
    by_name = head.prototypes[6]
    head.update(x[y >= 6][:3], y[y >= 6][:3])
    assert_close(head.prototypes[6], (2 * by_name + x[6]) / 3)
    head.update(x[y >= 6], y[y >= 6])
    assert (head.prototypes[6] - x[y == 6].mean(0)).norm() < 0.1 * (by_name - x[y == 6].mean(0)).norm()
    assert compute_accuracy(head, *sample_queries(range(6, 9))) > 0.9
    assert compute_accuracy(head, *sample_queries()) > 0.9


@pytest.mark.parametrize("through_hierarchy", [False, True])
def test_a_name_alone_is_enough_where_vectors_predict_features(through_hierarchy):
    hierarchy = Hierarchy.from_edges((str(i), f"group{i % 3}") for i in range(60))
    z, y = torch.randn(63, 4), torch.arange(60).repeat(5)
    x = torch.nn.functional.normalize(z[hierarchy.index(map(str, y.tolist()))]) @ torch.randn(
        4, 16
    ) + 0.05 * torch.randn(300, 16)
    old, new = list(map(str, range(56))), list(map(str, range(56, 60)))
    graph = KnowledgeGraph.from_hierarchy(hierarchy, old, embeddings=z)
    head = EGLayer(16, graph if through_hierarchy else KnowledgeGraph.from_embeddings(graph.embeddings, old)).eval()
    head.warm_start(x[y < 56], y[y < 56])
    head.add_classes(new, None if through_hierarchy else graph.embed(new))
    assert (head(x[y >= 56])[:, 56:].argmax(1) + 56 == y[y >= 56]).float().mean() >= 0.75


def test_a_refused_addition_changes_nothing():
    head = fit_small_head()
    state = copy.deepcopy(head.state_dict())
    for arguments, message in [
        ((["0"], torch.randn(1, 12)), "more than once"),
        ((["a"],), "pass embeddings="),
        ((["a"], torch.randn(1, 3)), r"shape \[1, 12\]"),
        ((["a"], torch.randn(1, 12), torch.randn(1, 32), torch.tensor([3])), "of the new classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            head.add_classes(*arguments)
    assert_close(head.state_dict(), state)


def test_ten_examples_come_near_a_refit():
    x, y = sample_clusters(12, 64, per_class=40, noise=3)
    queries, labels = sample_clusters(12, 64, per_class=100, noise=3, seed=1)
    is_example = (y >= 9) & (torch.arange(len(y)) < 120)
    head = fit_head(
        EGLayer(64, KnowledgeGraph.from_embeddings(create_knowledge(12).embeddings[:9])), x[y < 9], y[y < 9]
    )
    head.add_classes(list("abc"), create_knowledge(12).embeddings[9:], x[is_example], y[is_example])
    mask = (y < 9) | is_example
    refitted = fit_head(EGLayer(64, create_knowledge(12)), x[mask], y[mask])
    new_classes = queries[labels >= 9], labels[labels >= 9]
    assert compute_accuracy(head, *new_classes) > compute_accuracy(refitted, *new_classes) - 0.05
