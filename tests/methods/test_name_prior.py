"""The name prior, in a made-up world where a class's features are a linear function of its word vector."""

import pytest
import torch
import torch.nn.functional as F
from samples import NAMES
from torch import nn

from tg_epistemic import KnowledgeGraph
from tg_epistemic.backbones import Backbone, Classifier, Preprocessing
from tg_epistemic.knowledge import wordnet
from tg_epistemic.tasks import FeatureSet, name_prior, run_cross_domain, run_low_shot

CLASSES = [f"{name}thing" for name in NAMES]


@pytest.fixture
def world(tmp_path):
    """A backbone with a classifier for 150 ImageNet classes, a word-vector file, and the new classes' centres."""
    lemmas = {wnid: wordnet.get_imagenet_lemmas(wnid) for wnid in wordnet.get_imagenet_ids()}
    words = {own[0]: wnid for wnid, own in lemmas.items() if len(own) == 1 and own[0].isalpha() and own[0].islower()}
    words = dict(list(words.items())[:150])
    vectors = F.normalize(torch.randn(len(words) + len(CLASSES), 6))
    lines = (
        f"{word} {' '.join(map(str, row))}\n" for word, row in zip([*words, *CLASSES], vectors.tolist(), strict=True)
    )
    (tmp_path / "words.vec").write_text("".join(lines))
    rows, centers = (vectors @ torch.randn(6, 48)).split([len(words), len(CLASSES)])
    classifier = Classifier(rows, torch.zeros(len(rows)), tuple(words.values()))
    network = nn.Sequential(nn.AvgPool2d(4), nn.Flatten())
    return Backbone("made-up", network, Preprocessing(16, 1.0), classifier), centers


def make_samples(centers):
    y = torch.arange(len(centers)).repeat(30)
    return FeatureSet(3 + centers[y] + 1.5 * torch.randn(len(y), 48), y, CLASSES)


def test_name_prior_aligns_with_class_centers(world):
    backbone, centers = world
    knowledge = KnowledgeGraph.from_names(CLASSES, "words.vec")
    cosines = name_prior(backbone, knowledge) @ F.normalize(centers - centers.mean(0)).T
    assert cosines.diag().min() > 0.8
    assert cosines.argmax(1).tolist() == list(range(12))
    assert name_prior(backbone, KnowledgeGraph.from_embeddings(knowledge.embeddings)) is None


def test_name_prior_improves_one_shot_accuracy(world):
    backbone, centers = world
    methods = "linear,linear-prior,ncm,ncm-prior,eg-noprior,eg,eg-shuffled"
    results = run_low_shot(make_samples(centers), methods, 1, backbone=backbone, vectors="words.vec").results
    found = {result.method: result.metrics["accuracy"] for result in results}
    assert [result.config["name_prior"] for result in results] == [False, True] * 3 + [True]
    for plain, helped in [
        ("linear", "linear-prior"),
        ("ncm", "ncm-prior"),
        ("eg-noprior", "eg"),
        ("eg-shuffled", "eg"),
    ]:
        assert found[helped] > found[plain] + 5, found


def test_names_alone_classify_another_domain(world):
    backbone, centers = world
    data, options = (
        {"a": make_samples(centers), "b": make_samples(centers)},
        {"backbone": backbone, "vectors": "words.vec"},
    )
    results = run_cross_domain(data, "linear,eg,ncm-prior,eg-shuffled", pairs="a:b", shots=[0, 1], **options).results
    found = {result.method: result.metrics["accuracy"] for result in results if result.config["shots"] == 0}
    assert "linear" not in found
    assert min(found["eg"], found["ncm-prior"]) > 60
    assert found["eg-shuffled"] < 35
