"""Methods, features and knowledge of one's own, in the tasks that take labelled features."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import (
    NAMES,
    create_knowledge,
    create_pooling_backbone,
    sample_clusters,
    write_domains,
    write_tiny_open_clip,
    write_vectors,
)
from torch import nn
from torch.testing import assert_close

from tg_epistemic import EGLayer, KnowledgeGraph
from tg_epistemic.tasks import (
    FeatureSet,
    Method,
    read_results,
    report,
    run_cross_domain,
    run_few_shot,
    run_low_shot,
    run_open_set,
    run_zero_shot,
    write_features,
)

CLASSES = NAMES[:6]
VECTORS = create_knowledge().embeddings


def make_features(per_class=12, noise=1.5, seed=0):
    return FeatureSet(*sample_clusters(per_class=per_class, noise=noise, seed=seed), CLASSES)


def make_domains(noise=1.5):
    return {"a": make_features(noise=noise), "b": make_features(noise=noise, seed=1)}


def make_aligned_knowledge():
    return KnowledgeGraph.from_embeddings(sample_clusters(per_class=1, noise=0.7, seed=5)[0], CLASSES, aligned=True)


def fit_nearest_neighbor(problem):
    return lambda x: F.one_hot(problem.y[torch.cdist(x, problem.x).argmin(1)], problem.num_classes).float()


def make_spy(name="spy", **options):
    """A method, and the list of the problems that it got, each with the features that it was tested on."""
    calls = []

    def fit(problem):
        def score(x):
            calls.append((problem, x.clone()))
            return torch.zeros(len(x), problem.num_classes)

        return score

    return Method(name, fit, **options), calls


def to_row_set(x):
    return set(map(tuple, x.tolist()))


def get_accuracies(run):
    return {(r.method, r.setting, r.seed): r.metrics["accuracy"] for r in run.results}


def test_low_shot_tests_on_all_unlabelled_samples():
    data, (method, calls) = make_features(), make_spy()
    run = run_low_shot(data, [method, fit_nearest_neighbor], shots="3")
    ((problem, tested),) = calls
    assert problem.y.bincount().tolist() == [3] * 6
    assert problem.unlabelled is None
    assert problem.tuning is None
    assert to_row_set(tested) == to_row_set(data.x) - to_row_set(problem.x)
    targets = data.y[torch.cdist(tested, data.x).argmin(1)]
    expected = 100 * (problem.y[torch.cdist(tested, problem.x).argmin(1)] == targets).float().mean().item()
    assert get_accuracies(run)["fit_nearest_neighbor", "3-shot", 0] == pytest.approx(expected, abs=1e-3)
    assert 30 < expected < 100


def test_tuning_samples_are_excluded_from_test_and_passed_only_to_tuned_methods():
    (plain, first), (tuned, second), (transductive, third) = (
        make_spy("a"),
        make_spy("b", tuned=True),
        make_spy("c", transductive=True),
    )
    run_low_shot(data := make_features(), [plain, tuned, transductive], shots=[2, 6])
    for k, ((a, tested), (b, same), (c, _)) in zip((2, 4), zip(first, second, third, strict=True), strict=True):
        assert b.tuning[1].bincount().tolist() == [k] * 6
        assert a.tuning is c.tuning is b.unlabelled is None
        assert torch.equal(tested, same)
        assert torch.equal(c.unlabelled, tested)
        assert to_row_set(tested) == to_row_set(data.x) - to_row_set(a.x) - to_row_set(b.tuning[0])


def test_cross_domain_tuning_samples_come_from_source():
    data, (tuned, calls) = make_domains(), make_spy(tuned=True)
    run_cross_domain(data, tuned, pairs="a:b", shots=2)
    ((problem, tested),) = calls
    assert to_row_set(problem.tuning[0]) < to_row_set(data["a"].x) - to_row_set(problem.x)
    assert torch.equal(tested, data["b"].x)


@pytest.mark.parametrize("task", ["low-shot", "zero-shot", "few-shot"])
def test_duplicates_stay_on_one_side(task):
    original = make_features()
    data = FeatureSet(torch.cat([original.x, original.x + 1e-4]), original.y.repeat(2), CLASSES)
    method, calls = make_spy()
    if task == "few-shot":
        run = run_few_shot(data, method, shots=3, queries=9, episodes=3)
    else:
        run = (run_low_shot if task == "low-shot" else run_zero_shot)(data, method, shots=3, knowledge=VECTORS)
    for problem, test_x in calls:
        assert problem.y.bincount().unique().tolist() == [3]
        assert torch.cdist(test_x, problem.x).min() > 1
    assert "each split: 72 in data" in report(run)


def test_labelled_fraction_splits_classes():
    data, (method, calls) = make_features(noise=0.1), make_spy()
    methods = [method, "linear", "ncm", "lda", "linear-adapt", "bd-cspn", "laplacianshot", "zero-shot", "gda"]
    run = run_low_shot(data, methods, 2, labelled=0.5, knowledge=make_aligned_knowledge())
    assert sorted(calls[0][0].y.bincount(minlength=6).tolist()) == [0, 0, 0, 2, 2, 2]
    for result in run.results[1:5]:
        assert (result.metrics["labelled_accuracy"], result.metrics["unlabelled_accuracy"]) == (100, 0), result.method
    assert run.results[1].metrics["accuracy"] == pytest.approx(100 * 24 / 60)
    assert not run.failures
    assert run.results[-2].metrics["h_score"] == run.results[-1].metrics["h_score"] == 100


def test_small_class_keeps_one_test_sample():
    (method, calls), data = make_spy(), make_features(per_class=3)
    with pytest.warns(UserWarning, match="too few samples of 'ant'"):
        run_low_shot(data, method, 16)
    assert (len(calls[0][0].x), len(calls[0][1])) == (12, 6)


def test_custom_head_matches_builtin_head():
    custom = [Method.from_head("a", EGLayer), Method.from_head("b", lambda c, classes: nn.Linear(c, len(classes)))]
    values = list(
        get_accuracies(run_low_shot(make_features(), ["eg", "linear", *custom], 2, knowledge=VECTORS)).values()
    )
    assert values[:2] == values[2:]
    assert min(values) > 40


def test_methods_are_seeded_and_cannot_mutate_shared_data():
    def mutate_inputs(problem):
        problem.x.zero_(), problem.y.zero_(), problem.unlabelled.zero_()
        return lambda x: torch.rand(len(x.zero_()), 6).numpy()

    data, methods = make_domains(), [Method("vandal", mutate_inputs, transductive=True), "lda"]
    first = get_accuracies(run_cross_domain(data, methods))
    assert first == get_accuracies(run_cross_domain(data, methods))
    assert get_accuracies(run_cross_domain(make_domains(), "lda")).items() < first.items()


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda problem: 1 / 0, "ZeroDivisionError"),
        (lambda problem: None, "must return a function"),
        (lambda problem: lambda x: x, r"shape \[54, 6\] \(got \[54, 16\]\)"),
        (lambda problem: lambda x: x[:, :6] * torch.nan, "NaN"),
    ],
)
def test_failure_keeps_other_results(fit, message):
    with pytest.warns(UserWarning, match=f"bad failed.*{message}"):
        run = run_low_shot(make_features(), ["ncm", Method("bad", fit), "lda"], 3, out="out")
    assert [result.method for result in read_results("out")] == ["ncm", "lda"]
    assert list(run.failures) == ["bad"]
    with pytest.raises(type(run.failures["bad"])):
        run_low_shot(make_features(), Method("bad", fit), 3)


@pytest.mark.parametrize(
    ("name", "requirement"),
    [
        ("dgp", "a classifier of seen classes"),
        ("protonet", "images of base classes"),
        ("proker", "class vectors in the features' space"),
        ("linear-prior", "a name prior"),
    ],
)
def test_unsupported_method_raises_before_any_fit(name, requirement):
    method, calls = make_spy()
    with pytest.raises(ValueError, match=f"{name} requires {requirement}"):
        run_cross_domain(make_domains(), [method, name], knowledge=VECTORS)
    assert not calls


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="several 'ncm'"):
        run_low_shot(make_features(), ["ncm", Method("ncm", fit_nearest_neighbor)])
    with pytest.raises(ValueError, match="Fine-tuning requires images"):
        run_cross_domain(make_domains(), "linear", finetune=True)
    with pytest.raises(ValueError, match="must hold one set"):
        run_low_shot(make_domains(), "ncm")
    with pytest.raises(ValueError, match="different widths"):
        run_cross_domain({"a": make_features(), "b": FeatureSet(*sample_clusters(channels=4), CLASSES)}, "ncm")
    with pytest.raises(ValueError, match="a vector for each of 6 classes"):
        run_low_shot(make_features(), "eg", knowledge=VECTORS[:5])
    with pytest.raises(ValueError, match="splits the 6 classes"):
        run_low_shot(make_features(), "ncm", labelled=0.01)


def test_classes_and_knowledge_are_matched_by_name():
    data, (method, calls), order = make_domains(), make_spy(), [3, 0, 5, 1, 2, 4]
    expected = get_accuracies(run_cross_domain(data, "lda"))
    data["a"] = data["a"].with_classes([CLASSES[i] for i in order])
    assert get_accuracies(run_cross_domain(data, "lda")) == expected
    edges = torch.tensor([[0], [2]]), torch.ones(1)  # From dog to fox.
    graph = KnowledgeGraph(
        [*(CLASSES[i].upper() for i in order), "yak"], F.pad(VECTORS[order], (0, 0, 0, 1), value=1), edges
    )
    for given in (VECTORS[order], graph):
        run_cross_domain(data, method, pairs=[("a", "b")], knowledge=given)
        assert calls[-1][0].knowledge.names == CLASSES
        assert torch.equal(calls[-1][0].knowledge.embeddings, VECTORS)
    assert calls[-1][0].knowledge.edges[0].tolist() == [[3], [5]]


def test_open_set_adds_threshold_to_any_method():
    def fit_distance(problem):
        means = torch.stack([problem.x[problem.y == c].mean(0) for c in range(problem.num_classes)])
        return lambda x: -torch.cdist(x, means)

    custom = Method.from_head("own", EGLayer).with_uan()
    run = run_open_set(
        make_domains(0.3),
        [fit_distance, custom],
        shared="ant,bee,cat",
        source_private="dog",
        pairs="a:b",
        steps=30,
        knowledge=VECTORS,
    )
    assert run.results[0].metrics["h_score"] > 80
    assert run.results[1].metrics["known_accuracy"] > 80
    assert list(run.artifacts["scores"]) == ["fit_distance", "uan-own *"]


def test_score_artifacts_cover_all_pairs_and_seeds():
    known, unknown = run_open_set(make_domains(), "lda", split="3/1/2", seeds=3).artifacts["scores"]["lda"]
    assert (len(known), len(unknown)) == (2 * 3 * 36, 2 * 3 * 24)


def test_custom_head_is_finetuned_with_backbone(tmp_path):
    custom = Method.from_head("own", lambda channels, classes: nn.Linear(channels, len(classes)))
    options = {"backbone": "conv4", "image_size": 16, "pairs": "day:dusk", "knowledge": VECTORS[:4]}
    run = run_cross_domain(
        write_domains(tmp_path / "data"), ["linear", custom, "ncm"], finetune=True, steps=2, **options
    )
    assert [bool(result.config["finetuning"]) for result in run.results] == [True, True, False]
    assert run.results[0].metrics == run.results[1].metrics


@pytest.mark.parametrize("has_text_tower", [False, True])
def test_feature_files_reproduce_image_results(has_text_tower, tmp_path):
    data = write_domains(tmp_path / "data")
    options, methods, naming = (
        {"backbone": create_pooling_backbone()},
        "eg,lda",
        {"vectors": write_vectors(tmp_path / "w.vec")},
    )
    if has_text_tower:
        options, methods, naming = (
            {"backbone": write_tiny_open_clip(tmp_path / "clip"), "prompts": ["a {}"]},
            "zero-shot,gda",
            {},
        )
    assert list(write_features(data, "features", **options)) == [Path("features/day.npz"), Path("features/dusk.npz")]
    expected = run_cross_domain(data, methods, shots=1, **options, **naming).results
    if has_text_tower:
        (tmp_path / "clip").rename(tmp_path / "gone")
    assert run_cross_domain("features", methods, shots=1, **naming).results == expected
    assert getattr(FeatureSet.load("features/day.npz").knowledge, "aligned", False) == has_text_tower
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_features(data, "features", **options)
    with pytest.raises(ValueError, match="were made with"):
        run_cross_domain("features", "lda", backbone="conv4")


def test_feature_file_accepts_numpy_dtypes():
    x, y = sample_clusters()
    np.savez("plain.npz", X=x.double().numpy(), y=y.numpy().astype(">u2")[:, None], classes=np.array(CLASSES, "S"))
    loaded = FeatureSet.load("plain.npz")
    assert_close((loaded.x, loaded.y), (x, y))
    assert loaded.classes == CLASSES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": np.array(CLASSES, object)}, "could run code"),
        ({"y": np.arange(60) % 6 + 1}, "from 0 to 5, not 6"),
        ({"y": np.arange(60) % 6 / 2}, "not 0.5"),
        ({"y": np.array(CLASSES * 10)}, "y must hold real numbers"),
        ({"x": np.ones((16, 60))}, r"not \[16, 60\] and \[60\]"),
        ({"x": np.full((60, 2), np.inf)}, "NaN or inf: 0, 1"),
        ({"classes": ["a"] * 6}, "more than once"),
        ({"format_version": 2}, "newer release"),
    ],
)
def test_invalid_feature_file_raises(change, message):
    np.savez("bad.npz", **{"x": np.ones((60, 2)), "y": np.arange(60) % 6, "classes": CLASSES} | change)
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        FeatureSet.load("bad.npz")


def test_truncated_feature_file_raises():
    make_features().save("cut.npz")
    Path("cut.npz").write_bytes(Path("cut.npz").read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        run_low_shot("cut.npz", "ncm")
