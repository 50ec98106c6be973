"""The baselines and the published peers, against other libraries and against their formulas in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from samples import sample_clusters
from sklearn.covariance import ledoit_wolf
from torch.testing import assert_close

from tg_epistemic import KnowledgeGraph
from tg_epistemic.methods import vision_language
from tg_epistemic.methods.baselines import compute_helmert_contrasts, fit_lda, solve_ledoit_wolf
from tg_epistemic.methods.transductive import predict_bd_cspn, predict_laplacian_shot
from tg_epistemic.tasks import Problem


def make_problem(x, y, text=None, **fields):
    graph = None if text is None else KnowledgeGraph.from_embeddings(text, aligned=True)
    return Problem(x=x, y=y, num_classes=6, load_knowledge=lambda: graph, **fields)


@pytest.mark.parametrize("samples", [12, 200])
def test_ledoit_wolf_matches_scikit_learn(samples):
    residuals, rows = (torch.randn(n, 30, dtype=torch.float64) * torch.linspace(1, 9, 30) ** 2 for n in (samples, 4))
    covariance, shrinkage = ledoit_wolf(residuals.numpy(), assume_centered=True)
    solved, actual = solve_ledoit_wolf(residuals, rows)
    assert actual == pytest.approx(shrinkage)
    assert 0.01 < actual < 1
    assert_close(solved, rows @ torch.from_numpy(np.linalg.inv(covariance)), rtol=1e-5, atol=1e-9)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20))
def test_helmert_contrasts_preserve_scatter(labels):
    x, y = torch.randn(len(labels), 3, dtype=torch.float64), torch.tensor(labels)
    plain, contrasts = x - torch.stack([x[y == label].mean(0) for label in y]), compute_helmert_contrasts(x, y)
    assert len(contrasts) == len(y) - len(y.unique())
    assert_close(contrasts.T @ contrasts, plain.T @ plain)


@pytest.mark.parametrize("shots", [1, 2, 20])
def test_lda_ignores_noisy_direction_at_any_scale(shots):
    def sample_data(each, seed):
        x, y = sample_clusters(30, 64, each, seed=seed)
        return x + 4 * torch.randn(len(x), 1), y

    (x, y), (test, targets) = sample_data(shots, 0), sample_data(10, 1)
    predictions = [
        fit_lda(Problem(x=s * x, y=y, num_classes=30, load_knowledge=None))(s * test).argmax(1) for s in (1e-4, 1e4)
    ]
    means = torch.stack([x[y == c].mean(0) for c in range(30)])
    nearest = (torch.cdist(test, means).argmin(1) == targets).float().mean()
    assert torch.equal(*predictions)
    assert (predictions[0] == targets).float().mean() > min(0.99, nearest + 0.1)


def test_adapters_match_formulas():
    (s, y), x = (
        sample_clusters(per_class=3, dtype=torch.float64),
        F.normalize(sample_clusters(seed=1, dtype=torch.float64)[0]),
    )
    s, t, labels = F.normalize(s), F.normalize(torch.randn(6, 16, dtype=torch.float64)), F.one_hot(y).double()
    m = labels.T @ s / 3
    c = torch.cov((s - m[y]).T)
    p = 16 * torch.linalg.pinv(17 * c + c.trace() * torch.eye(16))

    def k(a, beta):
        return torch.exp(beta * (a @ s.T - 1))

    formulas = {
        vision_language.TipAdapter: lambda alpha, beta: 100 * x @ t.T + alpha * k(x, beta) @ labels,
        vision_language.GDA: lambda alpha: 100 * x @ t.T + alpha * (x @ p @ m.T - (m @ p @ m.T).diag() / 2),
        vision_language.ProKeR: lambda beta, w: (
            x @ t.T + k(x, beta) @ (k(s, beta) / w + torch.eye(18)).inverse() @ (labels - s @ t.T)
        ),
    }
    for adapter, formula in formulas.items():
        for settings, logits in list(adapter(t, s, y).sweep(x))[::23]:
            for actual in (logits, adapter(t, s, y).create_scorer(**settings)(x)):
                assert_close(actual.log_softmax(1), formula(**settings).log_softmax(1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("adapter", [vision_language.TipAdapter, vision_language.GDA, vision_language.ProKeR])
@pytest.mark.parametrize("given_tuning", [False, True])
def test_adapter_tuning_selects_informative_source(adapter, given_tuning):
    (x, y), (test, targets), text = (
        sample_clusters(per_class=10),
        sample_clusters(seed=1),
        sample_clusters(per_class=1, noise=0)[0],
    )
    tuning = sample_clusters(per_class=4, seed=2) if given_tuning else None
    useless_text = text.mean(0) + 0.2 * torch.randn_like(text)
    for samples, vectors in ((x, useless_text), *[(x.roll(1, 0), text)] * given_tuning):
        fitted = vision_language.fit_adapter(adapter, make_problem(samples, y, vectors, tuning=tuning))
        assert (fitted(test).argmax(1) == targets).float().mean() > 0.9


@pytest.mark.parametrize("shots", [1, 5])
def test_transductive_rules_match_easyfsl(shots):
    library = pytest.importorskip("easyfsl.methods")
    support, query = (
        torch.stack([sample_clusters(5, per_class=n, noise=2, seed=n + e)[0] - 1 for e in range(8)])
        for n in (shots, 15)
    )
    y = torch.arange(5).repeat(shots)
    for rule, model in ((predict_bd_cspn, library.BDCSPN), (predict_laplacian_shot, library.LaplacianShot)):
        for actual_logits, examples, queries in zip(rule(support, y, query), support, query, strict=True):
            reference = model(feature_normalization=2)
            reference.process_support_set(examples, y)
            assert_close(
                actual_logits if rule is predict_bd_cspn else actual_logits.softmax(1),
                reference(queries),
                atol=5e-3,
                rtol=0,
            )
            assert_close(actual_logits, rule(examples, y, queries))
