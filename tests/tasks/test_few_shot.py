import copy
import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from samples import NAMES, create_filled_head, sample_clusters, write_classes, write_vectors
from torch.testing import assert_close

from tg_epistemic.backbones import Backbone, Preprocessing
from tg_epistemic.backbones.tokens import read_tokens
from tg_epistemic.backbones.transformers_networks import TransformersViT
from tg_epistemic.data import EpisodeSampler
from tg_epistemic.data.episodes import sample_dirichlet_counts
from tg_epistemic.methods.builtin import BUILTIN_METHODS
from tg_epistemic.methods.few_shot.matching import compute_episode_accuracies, compute_episode_logits
from tg_epistemic.tasks import FeatureSet, Method, run_few_shot
from tg_epistemic.tasks.few_shot.comparison import build_wordnet_hierarchy
from tg_epistemic.tasks.few_shot.evaluation import NAME_SAMPLE_COUNT, predict_prototypes
from tg_epistemic.training.checkpoints import TrainingState


def write_splits(directory, train=NAMES[:6], val=NAMES[6:9], test=NAMES[9:]):
    for name, classes in {"train": train, "val": val, "test": test}.items():
        write_classes(directory / name, classes, per_class=12)
    return directory


@pytest.fixture
def run(tmp_path):
    data, vectors = write_splits(tmp_path / "data"), write_vectors(tmp_path / "words.vec")
    defaults = {
        "image_size": 16,
        "steps": 8,
        "ways": 3,
        "shots": [0, 1],
        "queries": 4,
        "episodes": 30,
        "batch_size": 24,
    }
    return lambda *names, **options: run_few_shot(
        data, *names, **defaults | {"vectors": vectors, "precision": "float32"} | options
    )


def index_results(experiment):
    return {(result.method, result.setting): result for result in experiment.results}


def make_tiny_vit(source):
    if source == "timm":
        network = timm.create_model("vit_tiny_patch16_224", img_size=16, patch_size=8, depth=1, num_classes=0)
    else:
        from transformers import Dinov2Config, Dinov2Model

        config = Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8)
        network = TransformersViT(Dinov2Model(config))
    return Backbone("tiny", network, Preprocessing(16, 1.0))


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "attention"])
def test_episode_probabilities(metric):
    support, query = torch.randn(3, 2, 5, dtype=torch.float64), torch.randn(4, 5, dtype=torch.float64)
    expected = {
        "cosine": (7 * F.normalize(query) @ F.normalize(support.mean(1)).T).softmax(1),
        "euclidean": (-7 / 5 * torch.cdist(query, support.mean(1)) ** 2).softmax(1),
        "attention": (7 * F.normalize(query) @ F.normalize(support.flatten(0, 1)).T).softmax(1).view(4, 3, 2).sum(2),
    }
    assert_close(compute_episode_logits(support[None], query[None], metric, 7)[0].softmax(1), expected[metric])


@pytest.mark.parametrize("shots", [0, 1, 5])
def test_episodes_with_names_equal_add_classes_on_each(shots):
    head, vectors, (x, y) = (
        create_filled_head().eval(),
        torch.randn(4, 5),
        sample_clusters(4, per_class=20, noise=2, seed=3),
    )
    episodes = EpisodeSampler(y, list("abcd"), 3, shots, 6).sample(5)
    center, prototypes = predict_prototypes(head, "abcd", vectors)
    expected = []
    for classes, support, query in zip(*episodes, strict=True):
        extended = copy.deepcopy(head)
        extended.add_classes(
            list("xyz"), vectors[classes], x[support.flatten()], torch.arange(3).repeat_interleave(shots)
        )
        cosines = F.normalize(x[query.flatten()] - center) @ F.normalize(extended.prototypes[6:] - center).T
        expected.append(100 * (cosines.argmax(1) == torch.arange(3).repeat_interleave(6)).float().mean())
    assert_close(
        compute_episode_accuracies(x - center, episodes, priors=NAME_SAMPLE_COUNT * prototypes), torch.stack(expected)
    )


def test_all_procedures_run_with_paired_gains(run):
    results = index_results(
        run("matching,protonet,classifier-baseline,meta-baseline", "eg,linear,none", euclidean=True)
    )
    for method in ("matching", "protonet", "meta-baseline", "classifier-baseline"):
        own, baseline = (results[f"{method}+{head}", "3-way 1-shot"].metrics for head in ("eg", "linear"))
        assert own["accuracy"] > 60
        assert own["gain"] == pytest.approx(own["accuracy"] - baseline["accuracy"], abs=0.01)
        assert {(f"{method}+eg", "3-way 0-shot"), (f"{method}+eg", "3-way 1-shot +names")} < set(results)
    assert ("classifier-baseline+none", "3-way 1-shot") not in results
    assert ("protonet+none", "3-way 1-shot") in results


def test_interrupted_training_resumes_exactly(run, tmp_path, monkeypatch):
    uninterrupted, save = run("meta-baseline", "eg", out="whole"), TrainingState.save

    def save_and_stop(state, path):
        save(state, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingState, "save", save_and_stop)
        run("meta-baseline", "eg", out="cut")
    assert not (tmp_path / "cut/results.jsonl").exists()
    assert run("meta-baseline", "eg", out="cut").results == uninterrupted.results


def test_transfer_reports_all_and_novel_classes(run, tmp_path):
    other = write_splits(tmp_path / "other", NAMES[2:4], NAMES[4:6], NAMES[:2] + NAMES[8:])
    settings = {result.setting for result in run(heads="eg", transfer=other, shots=[1]).results}
    assert {"3-way 1-shot transfer", "3-way 1-shot transfer-unseen", "3-way 1-shot +names transfer"} < settings


def test_infeasible_episodes_raise(run):
    with pytest.raises(ValueError, match="need 14 images per class, but these have fewer: 'jay', 'kiwi', 'lynx'"):
        run(shots=[10])
    with pytest.raises(ValueError, match="4-way episodes need more classes than these 3"):
        run(ways=4)
    with pytest.raises(ValueError, match="smkd needs a ViT"):
        run("smkd", backbone="conv4")


@pytest.mark.parametrize("source", ["timm", "transformers"])
def test_smkd(run, source):
    backbone, pixels = make_tiny_vit(source), torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    cls, patches, attention = read_tokens(backbone, pixels, attention=True)
    assert_close(cls, backbone(pixels))
    assert patches.shape[:2] == attention.shape == (2, 4)
    assert ((attention.sum(1) - 0.8).abs() < 0.2).all()
    hidden = read_tokens(backbone, pixels, torch.zeros(backbone.num_features), masked=1.0).cls
    assert_close(hidden[0], hidden[1])
    result = index_results(run("smkd", "eg", backbone=backbone, steps=3, batch_size=8))["smkd+eg", "3-way 1-shot"]
    assert result.metrics["accuracy"] > 60
    assert json.dumps(result.config)


@pytest.mark.parametrize("method", ["classifier-baseline", "protonet", "matching"])
def test_training_separates_novel_classes(method, tmp_path):
    """A class is a faint green level, under loud red and blue noise that an untrained network sees instead."""
    rng = np.random.default_rng(0)
    for split, levels in {"train": range(0, 12, 2), "val": (1, 5, 9), "test": (3, 7, 11)}.items():
        for level in levels:
            (directory := tmp_path / split / NAMES[level]).mkdir(parents=True)
            for number in range(24):
                color = rng.integers(256), 100 + 4 * level, rng.integers(256)
                Image.new("RGB", (16, 16), color).save(directory / f"{number}.png")

    def measure_accuracy(**options):
        torch.manual_seed(0)
        network = torch.nn.Sequential(
            torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 16), torch.nn.Tanh()
        )
        defaults = {"ways": 3, "shots": 1, "queries": 4, "episodes": 100, "batch_size": 36, "precision": "float32"}
        backbone = Backbone("colors", network, Preprocessing(16, 1.0))
        return (
            run_few_shot(tmp_path, method, "linear", backbone=backbone, **defaults | options)
            .results[0]
            .metrics["accuracy"]
        )

    assert measure_accuracy(steps=1, lr=1e-9) < 45
    assert measure_accuracy(steps=150, lr=0.05) > 70


def make_episode_features(per_class=40):
    return FeatureSet(*sample_clusters(8, per_class=per_class, noise=1.5), NAMES[:8])


def test_methods_share_episodes_without_label_leakage():
    data, seen = make_episode_features(), []

    def fit(problem):
        labels = data.y[torch.cdist(problem.x, data.x).argmin(1)]
        assert [data.classes[i] for i in labels[::2]] == problem.knowledge.names
        assert torch.equal(problem.knowledge.embeddings.argmax(1), labels[::2])
        targets = data.y[torch.cdist(problem.unlabelled, data.x).argmin(1)]
        seen.append((targets[:, None] == labels[::2]).float())
        assert len(torch.cat([problem.x, problem.unlabelled]).unique(dim=0)) == 6 + 15
        return lambda x: seen[-1]

    unbatched = Method("one by one", BUILTIN_METHODS["bd-cspn"].fit, transductive=True)
    methods = [Method("oracle", fit, transductive=True), "bd-cspn", unbatched]
    options = {"ways": 3, "shots": [0, 2], "queries": 5, "episodes": 8, "imbalance": 1, "knowledge": torch.eye(8)}
    results = index_results(run_few_shot(data, methods, **options))
    assert run_few_shot(data, "eg-adapt", **options | {"episodes": 2}).results[1].metrics["accuracy"] > 55
    for setting in ("3-way 2-shot", "3-way 2-shot imbalanced"):
        assert (
            results["oracle", setting].metrics["accuracy"] == 100 > results["bd-cspn", setting].metrics["accuracy"] > 55
        )
        assert results["bd-cspn", setting].episodes == results["one by one", setting].episodes
    counts = torch.stack(seen).sum(1)
    assert (counts[:8] == 5).all()
    assert (counts[8:].sum(1) == 15).all()
    assert counts[8:].std() > 2
    assert not any(torch.equal(targets.argmax(1), targets.argmax(1).sort().values) for targets in seen[:8])


def test_query_proportions_follow_dirichlet():
    counts = sample_dirichlet_counts(20_000, 5, 75, 2.0, seed=0).double()
    assert (counts.sum(1) == 75).all()
    assert counts.min() == 0
    assert_close(counts.mean(0), torch.full((5,), 15.0).double(), atol=0.2, rtol=0)
    assert_close((counts / 75).var(0), torch.full((5,), 0.2 * 0.8 / 11).double(), atol=0, rtol=0.05)


def test_too_few_samples_for_imbalance_raise():
    with pytest.raises(ValueError, match="need 76 images per class"):
        run_few_shot(make_episode_features(), shots=1, imbalance=2)
    with pytest.raises(ValueError, match="protonet requires images of base classes"):
        run_few_shot(make_episode_features(), "protonet", shots=1)


def test_custom_head_and_episode_method_on_trained_features(run):
    own = Method.from_head("own", lambda channels, knowledge: torch.nn.Linear(channels, len(knowledge)))
    results = index_results(run("classifier-baseline,laplacianshot", [own], shots=1))
    assert results["classifier-baseline+own/laplacianshot", "3-way 1-shot"].config["transductive"]
    assert not results["classifier-baseline+own", "3-way 1-shot"].config["transductive"]
    with pytest.raises(ValueError, match=r"`heads` must be.*got 'ncm'"):
        run(heads="ncm")


def test_ambiguous_wordnet_name_becomes_isolated_node(data, run, tmp_path):
    ids = [line.split()[0] for line in (data / "lists/tiered-imagenet-test.tsv").read_text().splitlines()[:11]]
    hierarchy = build_wordnet_hierarchy([*ids, "crane"])
    assert set(hierarchy.index(ids).tolist()) <= set(hierarchy.edge_index[0].tolist())
    assert hierarchy.index(["crane"]) not in hierarchy.edge_index
    assert build_wordnet_hierarchy(NAMES) is None
    for name, directory in zip(["crane", *ids], sorted((tmp_path / "data").glob("*/*")), strict=True):
        directory.rename(directory.with_name(name))
    assert all(result.config["wordnet"] for result in run(heads="eg", vectors=None, steps=1).results)
