import csv
import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from graph_samples import CLASSES, WordEncoder, make_graph, write_graph_tables

import tg_epistemic
from tg_epistemic.cli import main
from tg_epistemic.data import read_graph
from tg_epistemic.knowledge import text_encoder
from tg_epistemic.tasks import read_results
from tg_epistemic.viz import plot_nodes


def run(line, fails=False):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result


@pytest.fixture(autouse=True)
def loaded_encoders(monkeypatch):
    names = []
    monkeypatch.setattr(text_encoder, "_load_model", lambda name: names.append(name) or WordEncoder())
    return names


@pytest.mark.parametrize("with_edges", [True, False])
def test_fit_and_predict_by_node_id(with_edges):
    write_graph_tables(Path("graph"), with_edges=with_edges)
    source = "graph" if with_edges else "graph/nodes.csv"
    assert "5 classes, 1 of them by name alone, on 12 labels of 48" in run(f"fit {source} --classes eel --out m").stdout
    result = run(f"predict m {source} --format csv")
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["id"] for row in rows] == [f"{name}-{i}" for name in CLASSES for i in range(12)]
    assert sum(row["id"].startswith(row["answer"]) for row in rows) >= 44
    assert "Accuracy on 12 labelled nodes" in result.stderr

    Path("new.tsv").write_text("id\ttext\n-5\tbee bee\n=1\tfox fox\n")
    rows = list(csv.DictReader(run("predict m new.tsv --add fox --format csv").stdout.splitlines()))
    assert [(row["id"], row["answer"]) for row in rows] == [("-5", "bee"), ("'=1", "fox")]


def test_fit_without_labels():
    Path("texts.csv").write_text("text\nant ant\nbee bee\nant hill\nbee hive\n")
    assert "on 0 labels" in run("fit texts.csv --classes ant,bee --out m").stdout
    entries = json.loads(run("predict m texts.csv --format json").stdout)
    assert [entry["answer"] for entry in entries] == ["ant", "bee"] * 2
    assert "name them with --classes" in run("fit texts.csv --out n", fails=True).stderr


def test_fit_trains_on_train_split_only():
    rows = ["0,a,train", "1,b,train", "0.1,a,train", "0.9,b,train", "0,b,test", "1,b,test"]
    Path("nodes.csv").write_text("f,label,split,g\n" + "".join(f"{row},1\n" for row in rows))
    output = run("fit nodes.csv --out m").stdout
    assert "on 4 labels" in output
    assert "Accuracy on 2 test nodes: 50.0%" in output


def test_explain_lists_node_ids():
    write_graph_tables(Path("graph"))
    run("fit graph --out m")
    (entry,) = json.loads(run("predict m graph --nodes cat-5 --explain --format json").stdout)
    assert entry["id"] == "cat-5"
    assert all(node_id.startswith("cat-") for node_id in entry["drew_on"])
    assert "--explain takes a pass" in run("predict m graph --explain", fails=True).stderr
    assert "--adapt does not apply" in run("predict m graph --adapt", fails=True).stderr
    assert "--backbone does not apply" in run("fit graph --backbone conv4 --out n", fails=True).stderr


def test_model_of_numbered_classes_keeps_its_encoder(loaded_encoders):
    Path("texts.csv").write_text("label,text\n0,ant a\n1,bee b\n0,ant c\n1,bee d\n")
    Path("new.csv").write_text("id,text\nq,bee e\n")
    run("fit texts.csv --vectors my/encoder --out m")
    assert json.loads(run("predict m new.csv --format json").stdout)[0]["answer"] == "1"
    assert set(loaded_encoders) == {"my/encoder"}


def test_plot_command():
    write_graph_tables(Path("graph"))
    run("fit graph --out m")
    run("plot m graph --out nodes.svg")
    assert all(text in Path("nodes.svg").read_text() for text in (*CLASSES, "48 of 48 nodes", "a labelled node"))
    assert "graphs.png" in run("plot m").stdout


def test_plot_nodes_colours_sample_by_label():
    data, _ = make_graph()
    labels = torch.arange(120).clamp(max=1)
    edges, frequent, *_ = plot_nodes(data, labels, ["_first", "$rest$"], max_nodes=50).axes[0].collections
    assert len(frequent.get_offsets()) in (49, 50)
    assert len(edges.get_segments()) >= 49


def test_killed_benchmark_resumes():
    for seed, name in enumerate("ab"):
        read_graph(make_graph(seed=seed)[0]).save(f"graphs/{name}.npz")
    Path("mine.py").write_text(
        "import os, signal\n"
        "def fit(problem):\n"
        "    if problem.seed == 1 and not os.path.exists('resume'):\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return lambda graph: graph.x[:, 1:5]\n"
    )
    line = "node-classification graphs --methods label-propagation,mine.py:fit --shots 2 --seeds 2 --out out"
    root = str(Path(tg_epistemic.__file__).parents[1])
    code = f"import sys; sys.path.insert(0, {root!r}); from tg_epistemic.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", code, *line.split()], check=False).returncode == -signal.SIGKILL
    assert len(read_results("out")) == 3
    Path("resume").touch()
    assert "Kept 3 earlier results" in run(line).stdout
    assert len(read_results("out")) == 8
    assert "b 2-shot" in Path("out/table.md").read_text()
    assert Path("out/table.tex").read_text().startswith(r"\begin{tabular}{lrrr}")
