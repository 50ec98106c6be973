import json
import shutil

import pytest
from samples import NAMES, create_pooling_backbone, write_classes, write_domains, write_vectors

from tg_epistemic.tasks import Result, read_results, run_cross_domain, table

METHODS = ["linear", "ncm", "lda", "lp", "eg", "eg-paper", "eg-shuffled", "eg-rewired", "eg-identity", "eg-noprior"]
METHODS += ["eg-adapt", "linear-adapt", "bd-cspn", "laplacianshot"]


@pytest.fixture
def run(tmp_path):
    data, vectors = write_domains(tmp_path / "data"), write_vectors(tmp_path / "words.vec")
    defaults = {"backbone": create_pooling_backbone(), "vectors": vectors, "precision": "float32"}
    return lambda *methods, **options: run_cross_domain(data, *methods, **defaults | options).results


def test_all_methods_run_and_results_round_trip(run, tmp_path):
    results = run(METHODS, out="out")
    assert [(r.method, r.setting) for r in results] == [(m, s) for s in ("day->dusk", "dusk->day") for m in METHODS]
    assert all(result.metrics["accuracy"] > 85 for result in results)
    assert {r.method for r in results if r.config["transductive"]} == set(METHODS[-4:])
    line = json.loads((tmp_path / "out/results.jsonl").read_text().splitlines()[0])
    assert (line["method"], line["setting"], line["seed"], line["metrics"]) == (
        "linear",
        "day->dusk",
        0,
        {"accuracy": 100},
    )
    assert read_results("out/results.jsonl") == results


def test_existing_results_require_overwrite(run):
    first = run("ncm", out="out")
    with pytest.raises(FileExistsError, match=r"differ in their layer.*`overwrite=True`"):
        run("linear", out="out", layer={"sigma": 1.0})
    assert read_results("out/results.jsonl") == first
    run("linear", out="out", overwrite=True)
    assert read_results("out/results.jsonl")[0].method == "linear"


def test_shots_are_deterministic(run):
    options = {"shots": [1, 2], "pairs": ["day:dusk"], "seeds": 2, "backbone": "conv4", "image_size": 16}
    results = run("eg", **options)
    assert results == run("eg", **options)
    assert {r.setting for r in results} == {"day->dusk 1-shot", "day->dusk 2-shot"}
    with pytest.warns(UserWarning, match="too few images of 'ant'"):
        assert [r.metrics for r in run("ncm", shots=[7])] == [r.metrics for r in run("ncm")]


def test_finetuning(run):
    results = run("linear,eg", finetune=True, steps=5, backbone="conv4", image_size=16, pairs=["day->dusk"], out="out")
    assert [result.config["finetuning"]["steps"] for result in results] == [5, 5]
    assert all(result.metrics["accuracy"] > 40 for result in results)


def test_classes_are_aligned_across_domains(run, tmp_path):
    (tmp_path / "data/dusk/ant").rename(tmp_path / "data/dusk/ANT")
    assert run("ncm")[0].metrics["accuracy"] == 100
    shutil.rmtree(tmp_path / "data/dusk/bee")
    write_classes(tmp_path / "data/dusk", NAMES[4:5])
    with pytest.raises(ValueError, match="day lacks 'eel'; dusk lacks 'bee'"):
        run("ncm")
    assert run("ncm", common_classes=True)[0].metrics["accuracy"] == 100


def test_numeric_class_names_raise(tmp_path):
    data = write_domains(tmp_path / "numbered", ["0", "1"])
    with pytest.raises(ValueError, match="are numbers"):
        run_cross_domain(data, "eg", backbone=create_pooling_backbone())


def test_table_reports_mean_and_standard_deviation():
    cells = [("a", 0, 10), ("a", 1, 20), ("b", 0, 30), ("b", 1, 30)]
    results = [Result("m", setting, seed, {"accuracy": value}, {}) for setting, seed, value in cells]
    assert table(results, mean=True).endswith("| 15.0 ± 7.1 | 30.0 ± 0.0 | 22.5 ± 3.5 |")


def test_office31(data, glove):
    options = {"backbone": "resnet18.a1_in1k", "image_size": 96, "vectors": glove, "pairs": ["dslr:webcam"]}
    linear, eg, adapted = (
        r.metrics["accuracy"] for r in run_cross_domain(data / "office31", "linear,eg,eg-adapt", **options).results
    )
    assert min(linear, eg) > 60
    assert adapted > eg
