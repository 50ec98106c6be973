import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from samples import create_pooling_backbone, draw_pattern, sample_clusters, write_classes, write_tiny_open_clip
from scipy.io import loadmat, savemat
from torch.testing import assert_close

from tg_epistemic import Hierarchy, KnowledgeGraph
from tg_epistemic.backbones import Classifier, load_backbone
from tg_epistemic.data import extract_features, read_class_folders
from tg_epistemic.data.attribute_sets import read_attribute_splits
from tg_epistemic.data.zero_shot_sets import AWA2_TEST_CLASSES, find_mammal_id
from tg_epistemic.nn import Propagation
from tg_epistemic.tasks import FeatureSet, Method, ZeroShot, load_classifier, report, run_zero_shot
from tg_epistemic.tasks.metrics import compute_ranks
from tg_epistemic.tasks.zero_shot.calibration import SeenMargins, compute_generalized_metrics, find_best_offset
from tg_epistemic.transforms import DenseHierarchy

METHODS = ["dgp", "dgp-unweighted", "sgcn", "gcnz", "conse", "ridge", "eg", "eg-adapt", "ncm"]
FAMILIES = ["cats", "dogs", "owls"]


@pytest.fixture
def run(tmp_path):
    """Three families of four seen classes and an unseen one. A class looks half like its family."""
    rows, words = [], []
    for f, family in enumerate(FAMILIES):
        for member in range(5):
            name = f"{family}{member}"
            directory = tmp_path / ("seen" if member else "unseen") / name
            directory.mkdir(parents=True)
            for number in range(8):
                Image.fromarray(draw_pattern(family, number) // 2 + draw_pattern(name, number) // 2).save(
                    directory / f"{number}.png"
                )
            rows.append(f"{name},{family}\n")
            words.append(f"{name} {' '.join(map(str, (2 * torch.eye(8)[f] + 0.3 * torch.randn(8)).tolist()))}\n")
        words.append(f"{family} {' '.join(map(str, torch.eye(8)[f].tolist()))}\n")
    (tmp_path / "tree.csv").write_text("".join(rows))
    (tmp_path / "words.vec").write_text("".join(words))
    defaults = {
        "backbone": create_pooling_backbone(),
        "vectors": "words.vec",
        "hierarchy": "tree.csv",
        "seen": "seen",
        "steps": 25,
    }
    return lambda *methods, **options: run_zero_shot("unseen", *methods, **defaults | options).results


def test_all_methods_on_custom_taxonomy(run):
    results = {(r.method, r.setting): r for r in run(METHODS, shots=[0, 2], out="out")}
    assert results["eg-adapt", "unseen"].metrics["hit@1"] == 100
    assert results["eg-adapt", "unseen"].config["transductive"]
    for method in METHODS[:-2]:
        assert results[method, "unseen"].metrics["hit@1"] > 60, method
        metrics = results[method, "generalized"].metrics
        seen, unseen = metrics["seen_accuracy"], metrics["unseen_accuracy"]
        assert metrics["h_score"] == pytest.approx(2 * seen * unseen / (seen + unseen), abs=0.01)
    assert results["eg", "unseen 2-shot"].metrics["hit@1"] == results["ncm", "unseen 2-shot"].metrics["hit@1"] == 100
    assert results["eg", "unseen"].config["prototypes"] == "images"

    classifier, classes = load_classifier("out/dgp-seed0.safetensors")
    plain = torch.nn.Linear(48, 15)
    plain.load_state_dict(load_file("out/dgp-seed0.safetensors"))
    assert type(classifier) is torch.nn.Linear
    assert classes[-3:] == ["cats0", "dogs0", "owls0"]
    assert_close(plain.weight.norm(dim=1) ** 2 + plain.bias**2, torch.ones(15))


def test_second_stage_updates_and_saves_backbone(run):
    run("dgp", backbone="conv4", image_size=16, finetune=True, finetune_steps=3, steps=2, out="out")
    tuned = load_backbone("conv4", 16, weights="out/dgp-seed0-backbone.safetensors")
    assert not torch.equal(tuned.network[0].weight, load_backbone("conv4", 16).network[0].weight)


def test_missing_inputs_raise(run, tmp_path):
    with pytest.raises(ValueError, match="Pass `seen`"):
        run("ridge", seen=None)
    write_classes(tmp_path / "unseen", ["yak"])
    with pytest.raises(ValueError, match="no class 'yak'"):
        run("ridge")


def test_queries_connect_to_low_norm_classifier_rows():
    hierarchy, x = Hierarchy.from_edges((str(i), "root") for i in range(7)), sample_clusters()[0]
    rows = (x[:6] - x.mean(0)) / 18
    problem = ZeroShot(hierarchy, torch.randn(8, 5), list("012345"), rows, torch.zeros(6), ["6"], steps=2)
    head = problem.extend_head(problem.fit_seen_head())
    graph = head.query_graph(x[:1])
    assert graph.edge_weight[(graph.edge_index[1] == 7) & (graph.edge_index[0] < 6)].min() > 0.05


def test_conse_and_ridge_match_formulas():
    hierarchy, z = (Hierarchy.from_edges((str(i), "7") for i in range(7)), torch.randn(8, 5, dtype=torch.float64))
    weight, bias, x = (torch.randn(*shape, dtype=torch.float64) for shape in ((6, 4), (6,), (3, 4)))
    problem = ZeroShot(hierarchy, z, list("012345"), weight, bias, ["6"])
    z = z[hierarchy.index(list("0123456"))]
    assert_close(
        problem.score_conse(x), F.normalize((x @ weight.T + bias).softmax(1) @ F.normalize(z[:6])) @ F.normalize(z).T
    )
    squared = torch.cdist(z, z[:6]) ** 2
    kernel = torch.exp(-squared / (squared[:6] + 1e9 * torch.eye(6)).amin(1).median())
    rows = F.normalize(torch.cat([weight, bias[:, None]], 1))
    expected = F.normalize(kernel[6:] @ torch.linalg.solve(kernel[:6] + 0.1 * torch.eye(6).double(), rows))
    assert_close(problem.classifier("ridge").weight[6:], expected[:, :4])


def test_ties_and_nan_lower_rank():
    assert compute_ranks(torch.tensor([[1, 1, 0.0], [2, 1, 0], [torch.nan, 1, 0]]), torch.zeros(3).long()).tolist() == [
        2,
        1,
        3,
    ]


def test_offset_separates_seen_from_unseen():
    scores = torch.tensor([[9.0, 1.0], [8.0, 2.0], [6.0, 2.0], [5.0, 4.0]])
    assert find_best_offset(SeenMargins.from_logits(scores, torch.tensor([0, 0, 1, 1]), 1)) == 5


@pytest.mark.parametrize("offset", [-0.7, 0.4])
def test_generalized_metrics_match_brute_force(offset):
    y = torch.tensor([0] * 30 + [1] * 5 + [2] * 10 + [3] * 25 + [4] * 8)
    logits = torch.randn(len(y), 5) + F.one_hot(y)

    def compute_accuracies(offset):
        is_correct = (logits - offset * (torch.arange(5) < 3)).argmax(1) == y
        recalls = [100 * is_correct[y == label].double().mean().item() for label in range(5)]
        return np.mean(recalls[:3]), np.mean(recalls[3:])

    metrics = compute_generalized_metrics(SeenMargins.from_logits(logits, y, 3), offset)
    for prefix, value in (("", offset), ("uncalibrated_", 0)):
        actual = metrics[f"{prefix}seen_accuracy"], metrics[f"{prefix}unseen_accuracy"]
        assert actual == pytest.approx(compute_accuracies(value))
    seen, unseen = np.array([compute_accuracies(value) for value in np.linspace(-6, 6, 1500)]).T
    assert metrics["ausuc"] == pytest.approx(np.trapezoid(seen, unseen) / 100, abs=0.1)


def test_generalized_record_labels_calibrated_metrics(attribute_files):
    run = run_zero_shot("set", "ridge")
    result = run.results[1]
    assert result.config["offset"] < 0  # On these features ridge favours the unseen classes.
    assert result.metrics["uncalibrated_unseen_accuracy"] == pytest.approx(result.metrics["accuracy"], abs=0.01)
    assert result.metrics["unseen_accuracy"] < result.metrics["accuracy"]
    assert "Only seen_accuracy, unseen_accuracy, h_score are calibrated" in report(run)


@pytest.mark.filterwarnings("ignore:.*lacks or confuses the words")
def test_awa2s_names_and_layout(data, glove, tmp_path):
    split = json.loads((data / "lists/awa2-split.json").read_text())
    assert dict(zip(split["test_names"], split["test"], strict=True)) == {
        n: find_mammal_id(n) for n in AWA2_TEST_CLASSES
    }
    write_classes(tmp_path / "awa/JPEGImages", [*AWA2_TEST_CLASSES, "zebra"], per_class=2)
    seen = tuple(split["train"][:8])
    options = {
        "backbone": create_pooling_backbone(Classifier(torch.randn(8, 48), torch.zeros(8), seen)),
        "vectors": glove,
    }
    (tmp_path / "ids.txt").write_text("\n".join([*seen, *split["test"], find_mammal_id("zebra")]))
    (result, _) = run_zero_shot("awa", "ridge", hierarchy="ids.txt", out="out", **options).results
    assert result.config["seen_classes"] == 8
    classifier, names = load_classifier("out/ridge-seed0.safetensors")
    images = read_class_folders("awa/JPEGImages", AWA2_TEST_CLASSES)
    order = classifier(extract_features(options["backbone"], images.paths))[:, 8:].argsort(1, descending=True)
    assert names[8:] == images.classes
    for k in (1, 2, 5):
        assert result.metrics[f"hit@{k}"] == pytest.approx(
            100 * (order[:, :k] == images.labels[:, None]).sum().item() / 20
        )
    assert 0 < result.metrics["hit@5"] < 100

    write_classes(tmp_path / "overlap", [seen[0], split["test"][0]], per_class=2)
    with pytest.warns(UserWarning, match=f"labels for 1 of the 2 test classes.*{seen[0]}"):
        (result, _) = run_zero_shot("overlap", "conse", hierarchy="ids.txt", **options).results
    assert result.config["pretrained_on"] == [seen[0]]
    assert result.config["seen_classes"] == 7


def test_custom_propagation_and_custom_function(run):
    class AncestorsOnly(Propagation):
        def __init__(self, in_channels, out_channels, hierarchy):
            dense = DenseHierarchy()(hierarchy.to_data())
            super().__init__((in_channels, 64, out_channels), hierarchy, dense.ancestor_edge_index, dense.edge_distance)

    def first_unseen(problem):
        assert (problem.num_seen, problem.y.unique().tolist()) in (
            (12, list(range(12))),
            (9, list(range(9))),
            (10, list(range(10))),
        )
        return lambda x: F.one_hot(torch.tensor(problem.num_seen), problem.num_classes).expand(len(x), -1)

    own, constant = (r.metrics for r in run([AncestorsOnly, first_unseen], steps=200) if r.setting == "unseen")
    assert own["hit@1"] > 60
    assert constant["hit@1"] == constant["hit@2"] == pytest.approx(100 / 3, abs=0.01)


def test_module_that_is_no_propagation_raises(run):
    class Model(torch.nn.Module):
        def __init__(self, in_channels, out_channels, hierarchy):
            super().__init__()

    with pytest.raises(TypeError, match=r"must subclass Propagation.*got Model"):
        run([Model])
    with pytest.raises(TypeError, match=r"must be a Propagation \(got Model\)"):
        run(Method.from_propagation("model", Model))


def test_learning_rate_reaches_propagation_model(run):
    rows = []
    for lr in (1e-12, 1e-11, 1e-2):
        run("dgp", lr=lr, steps=2, out=str(lr))
        rows.append(load_classifier(f"{lr}/dgp-seed0.safetensors")[0].weight)
    assert_close(rows[0], rows[1])
    assert (rows[0] - rows[2]).abs().max() > 0.05


def test_permuted_class_names_destroy_accuracy(run, tmp_path):
    """With each unseen class's images under another family's name, the methods are wrong where they were right."""
    for old, new in [("cats0", "spare"), ("dogs0", "cats0"), ("owls0", "dogs0"), ("spare", "owls0")]:
        (tmp_path / "unseen" / old).rename(tmp_path / "unseen" / new)
    hits = {(r.method, r.setting): r.metrics["hit@1"] for r in run("dgp,conse,ridge,eg,eg-adapt")}
    assert max(hits.values()) < 34, hits  # Chance is a third.


@pytest.mark.filterwarnings("ignore:.*captioned images")
def test_text_tower_runs_without_hierarchy_and_joins_report(run, tmp_path, monkeypatch):
    run("dgp", out="dgp")
    monkeypatch.setattr(Hierarchy, "imagenet", None)
    backbone = load_backbone(write_tiny_open_clip(tmp_path / "clip"))
    tower = run_zero_shot("unseen", backbone=backbone, precision="float32")
    images = read_class_folders("unseen")
    answers = extract_features(backbone, images.paths, "float32") @ backbone.knowledge(images.classes).embeddings.T
    assert [r.method for r in tower.results] == ["zero-shot", "eg"]
    expected = 100 * (answers.argmax(1) == images.labels).float().mean().item()
    assert [r.metrics["hit@1"] for r in tower.results] == pytest.approx([expected] * 2, abs=0.01)
    output = report(["dgp", tower], "hit@1", setting="unseen")
    assert "dgp (pooling)" in output
    assert f"zero-shot ({backbone.name})" in output
    assert "may cover test classes" in output
    beside = run("zero-shot,dgp,conse", backbone=backbone, vectors=backbone, precision="float32", steps=2)
    assert len(beside) == 6
    assert beside[0].metrics["hit@1"] == pytest.approx(expected, abs=0.01)


def make_linear_features(attributes, labels, channels):
    """Features that are a linear function of their class's attributes, with noise."""
    rng = np.random.default_rng(0)
    x = (attributes @ rng.normal(size=(attributes.shape[1], channels))).astype(np.float32)[labels]
    return x + 0.2 * rng.standard_normal(x.shape, np.float32)


@pytest.fixture
def attribute_files():
    """300 classes, so that their numbers do not fit the smallest integers. The last 20 are unseen."""
    attributes, labels = F.normalize(torch.randn(300, 6)).numpy(), np.arange(1800) % 300
    rows = np.arange(1, 1801, dtype=np.uint16)
    lists = {
        "test_unseen_loc": rows[labels >= 280],
        "test_seen_loc": rows[:280],
        "trainval_loc": rows[300:][labels[300:] < 280],
    }
    names = np.array([[f"class+{i}"] for i in range(300)], object)
    Path("set").mkdir()
    savemat(
        "set/att_splits.mat",
        {"att": attributes.T, "allclasses_names": names} | {k: v[:, None] for k, v in lists.items()},
    )
    x = make_linear_features(attributes, labels, 24)
    savemat("set/res101.mat", {"features": x.T, "labels": (labels + 1).astype(np.uint16)[:, None]})
    return attributes, x


def test_attribute_split_files(attribute_files):
    attributes, x = attribute_files
    splits = read_attribute_splits("set")
    assert_close(splits.test_seen.x, torch.from_numpy(x[:280]))
    assert splits.test_unseen.classes[0] == "class+280"
    assert splits.test_unseen.y[:3].tolist() == [0, 1, 2]
    assert_close(splits.trainval.knowledge.embeddings, torch.from_numpy(attributes))
    unseen, generalized = run_zero_shot("set", "ridge").results
    assert unseen.metrics["accuracy"] > 70
    assert generalized.metrics["h_score"] > 25
    with pytest.raises(ValueError, match="dgp requires a hierarchy"):
        run_zero_shot("set", "dgp")
    savemat("set/res101.mat", {"features": x[:50].T, "labels": np.ones((50, 1))})
    with pytest.raises(ValueError, match="Are they of one data set"):
        run_zero_shot("set")
    Path("set/res101.mat").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="as a MATLAB file"):
        run_zero_shot("set")


def test_features_with_a_tensor_of_class_vectors():
    vectors, y = F.normalize(torch.randn(40, 4)), torch.arange(320) % 40
    names = [f"c{i}" for i in range(40)]
    whole = FeatureSet(make_linear_features(vectors.numpy(), y.numpy(), 16), y, names)
    seen, unseen = whole.with_classes(names[:35]), whole.with_classes(names[35:])
    tree = Hierarchy.from_edges((name, "root") for name in names)
    by_order = run_zero_shot(unseen, "ridge,sgcn", seen=seen, knowledge=vectors, hierarchy=tree, steps=2).results
    graph = KnowledgeGraph.from_embeddings(vectors.flip(0), names[::-1])
    by_name = run_zero_shot(unseen, "ridge", seen=seen, knowledge=graph).results
    assert by_order[0].metrics == by_name[0].metrics
    assert by_name[0].metrics["hit@1"] > 70


def test_awa2s_real_splits(data):
    Path("AWA2").mkdir()
    splits = loadmat(shutil.copy(data / "xlsa17/AWA2/att_splits.mat", "AWA2"))
    names = [name[0][0] for name in splits["allclasses_names"]]
    unseen = [names.index(name) for name in AWA2_TEST_CLASSES]
    labels = np.resize(np.setdiff1d(range(50), unseen), 37322)
    labels[splits["test_unseen_loc"][:, 0] - 1] = np.resize(unseen, 7913)
    x = make_linear_features(splits["att"].T, labels, 2048)
    savemat("AWA2/res101.mat", {"features": x.T, "labels": labels[:, None].astype(np.uint8) + 1})
    found = read_attribute_splits("AWA2")
    assert [(len(part), len(part.classes)) for part in found] == [(23527, 40), (5882, 40), (7913, 10)]
    assert found.trainval.x.size(1) == 2048
    assert sorted(found.test_unseen.classes) == sorted(AWA2_TEST_CLASSES)

    def oracle(problem):
        centers = torch.from_numpy(np.random.default_rng(0).normal(size=(85, 2048))).float()
        return lambda batch: -torch.cdist(batch, problem.knowledge.embeddings @ centers)

    metrics = run_zero_shot("AWA2", Method("oracle", oracle)).results[1].metrics
    assert metrics["accuracy"] == 100
    assert min(metrics["seen_accuracy"], metrics["unseen_accuracy"]) > 70


def test_format_1_classifier_loads():
    path = Path(__file__).parents[1] / "format1/classifier.safetensors"
    classifier, classes = load_classifier(path)
    assert classes == ["a", "b", "c"]
    assert_close(classifier.state_dict(), load_file(path))
