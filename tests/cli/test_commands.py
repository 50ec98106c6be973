import csv
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner
from samples import NAMES, write_classes, write_domains, write_vectors

from tg_epistemic.cli import main
from tg_epistemic.methods.builtin import BUILTIN_METHODS
from tg_epistemic.tasks import read_results

SMALL = "--backbone conv4 --image-size 32 --vectors words.vec --precision float32"


def run(line, fails=False):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.stderr if fails else result.stdout


def list_files(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.fixture(autouse=True)
def vectors(tmp_path):
    write_vectors(tmp_path / "words.vec", [*NAMES, "=1", "root"])


def test_imports_are_lazy():
    def modules(code):
        done = subprocess.run(
            [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], capture_output=True, check=True
        )
        return {name.split(".")[0] for name in done.stdout.decode().split()} - set(sys.stdlib_module_names)

    assert "torch" not in modules("import tg_epistemic.cli")
    assert modules("from tg_epistemic import EGLayer, DGP") - modules("import torch_geometric") <= {
        "tg_epistemic",
        "safetensors",
        "platformdirs",
        "tabulate",
        "wcwidth",
    }


def test_methods_command_lists_registry():
    image_table, node_table, _ = run("methods").split("\n\n")
    assert "| gcn " in node_table
    rows = {line.split()[1]: line.split()[3] for line in image_table.splitlines()[3:]}
    assert list(rows) == list(BUILTIN_METHODS)
    assert (rows["eg"], rows["eg-adapt"]) == ("no", "yes")
    assert all(method.summary for method in BUILTIN_METHODS.values())


def test_demo():
    assert "| appnp †" in run("demo")
    assert list_files("runs/demo") == ["results.jsonl", "shots.png", "table.md", "table.tex"]
    accuracy = Counter()
    for result in read_results("runs/demo/results.jsonl"):
        accuracy[result.method, result.setting] += result.metrics["accuracy"] / 3
    assert min(accuracy[method, "5-shot"] for method in ("eg", "gcn", "appnp")) > 88
    assert accuracy["eg", "0-shot"] > 35


def test_cross_domain_never_overwrites_and_passes_layer_options(tmp_path):
    write_domains(tmp_path / "data")
    line = f"cross-domain data {SMALL} --methods ncm,eg --pairs day:dusk "
    line += "--layer sigma=.5,whiten=False --layer alignment=l1"
    run(line)
    assert "2-shot" in run(f"{line} --shots 1,2")
    assert list_files("runs/cross-domain-2") == ["graphs.png", "results.jsonl", "shots.png"]
    assert read_results("runs/cross-domain/results.jsonl")[0].config["layer"] == {
        "sigma": 0.5,
        "whiten": False,
        "alignment": "l1",
    }
    assert "Kept 2 earlier results" in run(f"{line} --out runs/cross-domain")
    assert "or pass --overwrite" in run(f"{line} --layer sigma=1 --out runs/cross-domain", fails=True)
    assert "Unknown option 'sigm'" in run(f"{line} --layer sigm=1", fails=True)
    assert "Unknown method 'svm'" in run("cross-domain data --methods svm", fails=True)


def test_open_set_few_shot_and_zero_shot_commands(tmp_path):
    write_domains(tmp_path / "data", NAMES[:6], 13)
    output = run(f"open-set data {SMALL} --shared ant,bee --source-private cat --methods source-eg --out a")
    assert "commonality 0.33" in output
    assert list_files("a") == ["results.jsonl", "scores.png"]

    Path("split.json").write_text(json.dumps({"train": NAMES[:2], "val": NAMES[2:4], "test": NAMES[4:6]}))
    output = run(
        f"few-shot data/day {SMALL} --split split.json --heads linear,eg --ways 2 --queries 3 --steps 2 "
        "--episodes 9 --out b"
    )
    assert "classifier-baseline+eg" in output
    assert "2-way 1-shot" in output

    Path("tree.csv").write_text("".join(f"{name},root\n" for name in NAMES))
    write_classes(tmp_path / "new", NAMES[6:8])
    assert "hit@1" in run(
        f"zero-shot new {SMALL} --seen data/day --hierarchy tree.csv --methods dgp,eg --steps 2 --shots 0,1 --out c"
    )
    assert list_files("c") == ["dgp-seed0.safetensors", "distance-weights.png", "results.jsonl", "shots.png"]


def test_fit_predict_and_plot(tmp_path):
    write_classes(tmp_path / "data", ["=1", "ant", "bee"], 10)
    assert "3 classes on 30 images" in run(f"fit data {SMALL} --out model")
    assert "holds a model" in run(f"fit data {SMALL} --out model", fails=True)
    rows = list(csv.DictReader(run("predict model data/=1/0.png data/ant --format csv --top 2").splitlines()))
    assert [row["answer"] for row in rows[:2]] == ["'=1", "ant"]
    assert len(rows) == 11
    assert float(rows[0]["probability_1"]) > 0.5 > float(rows[0]["probability_2"])

    write_classes(tmp_path / "strangers", NAMES[4:], 1)
    answers = [entry["answer"] for entry in json.loads(run("predict model strangers --unknown --format json"))]
    assert "unknown" in answers
    assert "unknown" not in run("predict model strangers").replace("strangers", "")
    entries = json.loads(run("predict model data --adapt --explain --add cat --top 4 --format json --out grown"))
    assert all(entry["answer"] in entry["image"] and "cat" in entry["classes"] for entry in entries)
    assert sum(entries[0]["drew_on"].values()) == pytest.approx(1)
    assert "semantic similarity" in run("plot grown --highlight cat")
    assert "graphs-2.png" in run("plot grown")


def test_unknown_rate_is_reported_and_configurable(tmp_path):
    for name, each, note in (("one", 1, "cannot be stated"), ("few", 3, "about 10%"), ("data", 20, "about 5%")):
        write_classes(tmp_path / name, NAMES[:3], each)
        assert note in run(f"fit {name} {SMALL} --out {name}-model")
    assert "--unknown-rate must be >= 0.1" in run("predict few-model few --unknown-rate 0.05", fails=True)

    def rejected(options):
        entries = json.loads(run(f"predict data-model data --format json {options}"))
        return sum(entry["answer"] == "unknown" for entry in entries)

    assert rejected("--unknown") <= 3 < 20 < rejected("--unknown-rate 0.8")


def test_predict_saves_the_adapted_model(tmp_path):
    write_classes(tmp_path / "data", NAMES[:3], 10)
    run(f"fit data {SMALL} --out model")
    adapted = run("predict model data/ant --adapt --estimate-priors --format json --out adapted")
    assert adapted == run("predict adapted data/ant --format json") != run("predict model data/ant --format json")


def test_estimate_priors_favours_frequent_classes(tmp_path):
    write_classes(tmp_path / "data", NAMES[:3], 10)
    run(f"fit data {SMALL} --out model")

    def sum_absent_probabilities(options):
        entries = json.loads(run(f"predict model data/ant --adapt --format json {options}"))
        return sum(entry["classes"]["bee"] + entry["classes"]["cat"] for entry in entries)

    assert sum_absent_probabilities("--estimate-priors") < sum_absent_probabilities("")
    assert "requires --adapt" in run("predict model data --estimate-priors", fails=True)


@pytest.mark.filterwarnings("default:broken failed")
def test_features_file_method_and_report_commands(tmp_path):
    write_domains(tmp_path / "data")
    assert "features/dusk.npz: 24 samples" in run(
        f"features data {SMALL} --out features".replace("--vectors words.vec", "")
    )
    Path("helper.py").write_text("COLUMN = 0")
    Path("mine.py").write_text(
        "import torch\nfrom helper import COLUMN\n"
        "def first(problem):\n    return lambda x: torch.eye(problem.num_classes)[[COLUMN] * len(x)]\n"
        "def broken(problem):\n    raise KeyError('oops')\n"
    )
    assert "| 25.0 " in run("low-shot features/day.npz --methods mine.py:first --shots 1 --out a")
    run(f"low-shot data/day {SMALL} --methods ncm --shots 1 --out b")
    assert r"first $-$ ncm" in run("report a b --baseline ncm --format latex")
    assert "unlabelled_accuracy" in run("low-shot features/day.npz --shots 1 --labelled 0.5 --out c")
    assert "differ in their labelled" in run("report a c", fails=True)
    assert "defines no 'second'" in run("low-shot features/day.npz --methods mine.py:second", fails=True)
    error_output = run("cross-domain features --methods mine.py:broken,lda --out d", fails=True)
    assert "KeyError: 'oops'" in error_output
    assert {result.method for result in read_results("d")} == {"lda"}
