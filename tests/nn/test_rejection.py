import pytest
import torch
from samples import create_knowledge, sample_clusters

from tg_epistemic import EGLayer, KnowledgeGraph
from tg_epistemic.nn import confidence, rejection_threshold
from tg_epistemic.nn.rejection import compute_conformal_threshold
from tg_epistemic.training.calibration import Calibration, fit_calibrated
from tg_epistemic.training.open_set import find_density_minimum


def test_the_threshold_is_the_conformal_rank():
    scores = torch.arange(1.0, 100)[torch.randperm(99)]
    assert [compute_conformal_threshold(scores, rate) for rate in (0.001, 0.05, 0.059, 0.29, 0.999)] == [
        1,
        5,
        5,
        29,
        99,
    ]
    for rate in (0, 1, 5, float("nan")):
        with pytest.raises(ValueError, match="between 0 and 1"):
            compute_conformal_threshold(scores, rate)


def test_too_few_samples_for_a_rate_are_reported():
    logits, y = torch.randn(19, 3), torch.arange(19) % 3
    assert rejection_threshold(lambda x: x, logits, y) == confidence(logits).min()
    with pytest.warns(UserWarning, match="With 9 samples, `rate` cannot be below 10.0%"):
        rejection_threshold(lambda x: x, logits[:9], y[:9])
    calibration = Calibration(1.0, 1.0, tuple(range(1, 10)))
    assert calibration.rate == 0.1
    assert calibration.threshold_at(0.3) == 3
    assert calibration.threshold_at(None) == 1
    with pytest.raises(ValueError, match=r"With 9 held-out samples, `unknown_rate` must be >= 0.1"):
        calibration.threshold_at(0.05)
    with pytest.raises(ValueError, match="needs scores of held-out samples"):
        Calibration(1.0, 1.0).threshold_at(0.05)


@pytest.mark.parametrize(("classes", "each"), [(2, 200), (5, 60), (3, 2000)])
def test_a_fitted_head_rejects_the_stated_fraction_of_known_samples(classes, each):
    head = EGLayer(16, create_knowledge(classes))
    calibration = fit_calibrated(head, *sample_clusters(classes, 16, each, noise=1.5))
    scores = confidence(head.eval()(sample_clusters(classes, 16, 2000, noise=1.5, seed=1)[0]))
    assert calibration.rate == 0.05
    assert len(calibration.confidences) == min(classes * each, 999)
    assert 0.02 < (scores < calibration.threshold).float().mean() < 0.075
    assert 0.14 < (scores < calibration.threshold_at(0.2)).float().mean() < 0.25


def test_duplicates_do_not_raise_the_rate():
    x, y = sample_clusters(5, 64, per_class=20, noise=2)
    head = EGLayer(64, create_knowledge(5))
    threshold = fit_calibrated(head, x.repeat(2, 1), y.repeat(2)).threshold
    assert (confidence(head(sample_clusters(5, 64, 500, noise=2, seed=1)[0])) < threshold).float().mean() < 0.09


@pytest.mark.parametrize("labelled_count", [1, 3])
def test_rate_holds_for_classes_known_by_name(labelled_count):
    means = sample_clusters(6, 32, per_class=1, noise=0)[0]
    noise = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
    vectors = means + noise * torch.tensor([1.0, 1, 1, 1.5, 1.5, 1.5]).unsqueeze(1)
    head = EGLayer(32, KnowledgeGraph.from_embeddings(vectors, aligned=True))
    x, y = sample_clusters(6, 32, per_class=60)
    threshold = fit_calibrated(head, x[y < labelled_count], y[y < labelled_count]).threshold
    assert (confidence(head(sample_clusters(6, 32, 500, seed=1)[0])) < threshold).float().mean() < 0.06


def test_one_sample_per_class_promises_no_rate():
    assert fit_calibrated(EGLayer(16, create_knowledge()), *sample_clusters(per_class=1)).rate is None


def test_a_threshold_moves_into_a_gap_and_only_into_a_gap():
    known, unknown = 10 + torch.randn(500), 2 + torch.randn(500)
    assert find_density_minimum(torch.cat([known, unknown]), 9.0) == pytest.approx(6, abs=0.5)
    assert find_density_minimum(known, 9.0) == 9.0


def test_neighbours_raise_the_confidence_of_an_ambiguous_sample():
    x, y = sample_clusters(2, 16, per_class=30, noise=0.1)
    logits = torch.tensor([[4.0, 0.0], [0.0, 2.0]])[y]
    logits[0] = 0
    averaged = confidence(logits, x)
    assert confidence(logits)[0] == 0
    assert 1.5 < averaged[0] < 2
    assert torch.allclose(averaged[y == 1], torch.ones(30))
