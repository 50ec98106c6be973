import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import NAMES, create_pooling_backbone, sample_clusters, write_domains, write_vectors
from torch.testing import assert_close

from tg_epistemic.data import read_domains
from tg_epistemic.data.open_splits import OpenSplit
from tg_epistemic.methods.uan import compute_normalized_entropy, normalize_batch_weights, reverse_gradient
from tg_epistemic.nn import confidence, rejection_threshold
from tg_epistemic.tasks import FeatureSet, run_open_set
from tg_epistemic.tasks.metrics import compute_open_set_metrics
from tg_epistemic.training.open_set import compute_halfway_threshold


@pytest.fixture
def run(tmp_path):
    data, vectors = (write_domains(tmp_path / "data", NAMES[:9], 10), write_vectors(tmp_path / "words.vec", NAMES[:6]))
    defaults = {
        "backbone": create_pooling_backbone(),
        "vectors": vectors,
        "split": "4/2/3",
        "pairs": ["day:dusk"],
        "steps": 60,
    }
    return lambda *methods, **options: run_open_set(data, *methods, **defaults | options).results


def test_all_methods_reject_unknown_classes(run):
    for result in run():
        assert result.metrics["auroc"] > 90, result.method
        assert result.metrics["known_accuracy"] > 90, result.method
        assert result.method.startswith("uan") or result.metrics["h_score"] > 60
        assert result.config["commonality"] == 4 / 9


@pytest.mark.parametrize("method", ["source-linear", "source-eg", "lda"])
def test_rejection_ignores_feature_norms(method):
    source, target = (FeatureSet(*sample_clusters(noise=0.3, seed=seed), NAMES[:6]) for seed in (0, 1))
    rescaled = FeatureSet(target.x * (0.3 + torch.rand(60, 1)), target.y, NAMES[:6])
    options = {"split": "3/1/2", "pairs": "a:b", "knowledge": torch.eye(6)}
    runs = [run_open_set({"a": source, "b": part}, method, **options) for part in (target, rescaled)]
    assert_close(*(run.artifacts["scores"][method] for run in runs), atol=1e-3, rtol=1e-3)
    assert runs[1].results[0].metrics["auroc"] > 80


def test_uan_threshold_with_middle_layer(run):
    (result,) = run("uan-eg", threshold=-2.0, layer={"middle": True})
    assert result.metrics["unknown_accuracy"] == 0
    assert result.metrics["known_accuracy"] > 90


def test_open_set_metrics_match_manual_values():
    logits, y = torch.eye(2)[[0, 0, 1, 0, 0, 1]], torch.tensor([0, 0, 1, 1, 2, 7])
    metrics = compute_open_set_metrics(logits, torch.tensor([3, 2, 1, 1, -1, 1.5]), y)
    expected = {"accuracy": 200 / 3, "h_score": 60, "auroc": 75, "known_accuracy": 75, "unknown_accuracy": 50}
    assert metrics == pytest.approx(expected)


def test_threshold_matches_manual_value():
    logits = torch.tensor([[5.0, 3.0, -8.0], [0.0, 7.0, 2.0], [2.0, -8.0, 6.0]])
    assert compute_halfway_threshold(lambda x: x, logits, torch.arange(3)) == (5 + 2) / 2
    # With two classes the wrong one is never near, but an image without its class's mean still scores 1.
    logits = torch.tensor([[4.0, -4.0], [6.0, -6.0], [-4.0, 4.0], [-6.0, 6.0]])
    assert compute_halfway_threshold(lambda x: x, logits, torch.tensor([0, 0, 1, 1])) == (4 + 1) / 2


@given(st.sampled_from([0.01, 0.5, 8.0, 100.0]), st.floats(-5, 5))
def test_rejection_is_scale_invariant(scale, offset):
    logits, y = torch.randn(50, 4, dtype=torch.float64), torch.arange(50) % 4
    logits[range(50), y] += 2
    heads = (lambda x: x, lambda x: scale * x + offset)
    decisions = [confidence(head(logits)) < rejection_threshold(head, logits, y) for head in heads]
    assert torch.equal(*decisions)
    assert decisions[0].any()


def test_uan_weights_entropy_and_gradient_reversal():
    assert normalize_batch_weights(torch.tensor([1.0, 2.0, 6.0])).tolist() == [0, 0.5, 2.5]
    assert normalize_batch_weights(torch.ones(3)).tolist() == [1, 1, 1]
    assert_close(
        compute_normalized_entropy(torch.tensor([[0.0, 0.0, 0.0], [99.0, 0.0, 0.0]])), torch.tensor([1.0, 0.0])
    )
    x = torch.tensor([3.0], requires_grad=True)
    reverse_gradient(x, 0.5).square().backward()
    assert x.grad == -3


def test_open_split_from_lists():
    assert OpenSplit.from_lists(NAMES[:4], ["Cat", "ant"], ["dog"]) == OpenSplit(["cat", "ant"], ["dog"], ["bee"])
    for lists, message in [((["ant", "yak"],), "no class 'yak'"), ((["ant"], ["Ant"]), "twice")]:
        with pytest.raises(ValueError, match=message):
            OpenSplit.from_lists(NAMES, *lists)
    with pytest.raises(ValueError, match="not those of office31"):
        OpenSplit.from_name(NAMES, "office31")


def test_named_open_splits(data):
    amazon = read_domains(data / "office31")["amazon"]
    split = OpenSplit.from_name(amazon.classes)
    assert (len(amazon.with_classes(split.source)), len(amazon.with_classes(split.target))) == (1808, 1967)
    home = (data / "lists/office-home-classes.txt").read_text().split()
    assert OpenSplit.from_name(home, "office-home") == OpenSplit(home[:10], home[10:15], home[15:])
