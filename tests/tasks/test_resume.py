"""Interrupted runs resume, and seeds and methods can be added to a run."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from samples import NAMES, sample_clusters, write_classes, write_vectors

from tg_epistemic.backbones import load_backbone
from tg_epistemic.cli import main
from tg_epistemic.tasks import (
    FeatureSet,
    Method,
    read_results,
    run_cross_domain,
    run_few_shot,
    run_low_shot,
    run_open_set,
    run_zero_shot,
)


def make_features(seed=0):
    return FeatureSet(*sample_clusters(per_class=12, noise=1.5, seed=seed), NAMES[:6])


DATA = make_features()
DOMAINS = {"a": DATA, "b": make_features(1)}
TASKS = {
    "low-shot": lambda methods, **options: run_low_shot(DATA, methods, [1, 2], **options),
    "cross-domain": lambda methods, **options: run_cross_domain(DOMAINS, methods, **options),
    "open-set": lambda methods, **options: run_open_set(DOMAINS, methods, split="3/1/2", **options),
    "few-shot": lambda methods, **options: run_few_shot(DATA, methods, shots="1,2", queries=2, episodes=1, **options),
    "zero-shot": lambda methods, **options: run_zero_shot(
        DATA, methods, shots=[1, 2], knowledge=torch.eye(6), **options
    ),
}


def make_counting_method(interrupt_at=None):
    seeds = []

    def fit(problem):
        if len(seeds) == interrupt_at:
            raise KeyboardInterrupt
        seeds.append(problem.seed)
        return lambda x: x[:, : problem.num_classes] + torch.randn(len(x), problem.num_classes)

    return Method("counting", fit), seeds


@pytest.mark.parametrize("task", TASKS)
def test_interrupted_run_resumes_without_repeating_fits(task):
    expected = TASKS[task]([make_counting_method()[0]], seeds=2).results
    with pytest.raises(KeyboardInterrupt):
        TASKS[task]([make_counting_method(interrupt_at=3)[0]], seeds=2, out="out")
    assert read_results("out") == expected[:3]
    method, seeds = make_counting_method()
    assert TASKS[task]([method], seeds=2, out="out").results == expected
    assert len(seeds) == 1
    assert read_results("out") == expected


def test_seeds_and_methods_are_added_to_a_run():
    method, seeds = make_counting_method()
    run_low_shot(DATA, [method], 1, seeds=[5, 6], out="out")
    run = run_low_shot(DATA, [method, "ncm"], 1, seeds="6,7", out="out")
    assert seeds == [5, 6, 7]
    assert [(result.method[0], result.seed) for result in run.results] == [*zip("ccncn", (5, 6, 6, 7, 7), strict=True)]
    assert run.results[2] == run_low_shot(DATA, "ncm", 1, seeds=7).results[-1]


@pytest.mark.parametrize("seeds", [0, -1, [], [-1], 1.5, "a", [0.5]])
def test_invalid_seeds_raise(seeds):
    with pytest.raises(ValueError, match="`seeds` must be a count"):
        run_low_shot(DATA, "ncm", 1, seeds=seeds)


@pytest.mark.parametrize(("removed_bytes", "resumed_count"), [(1, 2), (40, 1)])
def test_incomplete_last_line_is_recomputed(removed_bytes, resumed_count):
    expected = run_low_shot(DATA, "ncm", 1, seeds=3).results
    run_low_shot(DATA, "ncm", 1, seeds=2, out="out")
    path = Path("out/results.jsonl")
    path.write_bytes(path.read_bytes()[:-removed_bytes])
    assert run_low_shot(DATA, "ncm", 1, seeds=3, out="out").resumed_count == resumed_count
    assert read_results("out") == expected


@pytest.mark.parametrize(
    ("change", "key"),
    [({"data": make_features(1)}, "data"), ({"tuning": 1}, "tuning"), ({"knowledge": 2 * torch.eye(6)}, "knowledge")],
)
def test_changed_run_is_not_resumed(change, key):
    arguments = {"data": DATA, "methods": "ncm", "shots": 1, "knowledge": torch.eye(6), "out": "out"}
    expected = run_low_shot(**arguments).results
    with pytest.raises(FileExistsError, match=f"differ in their {key}"):
        run_low_shot(**arguments | change)
    assert read_results("out") == expected


def test_retrained_backbone_and_edited_vectors_are_not_resumed():
    images = write_classes(Path("images"))
    backbone = load_backbone("conv4", 16)
    options = {"backbone": backbone, "vectors": write_vectors(Path("words.vec")), "out": "out"}
    run_low_shot(images, "ncm", 1, **options)
    assert run_low_shot(images, "ncm", 1, **options).resumed_count == 1
    write_vectors(Path("words.vec"), NAMES[:5])
    with pytest.raises(FileExistsError, match="differ in their vectors_file"):
        run_low_shot(images, "ncm", 1, **options)
    next(backbone.parameters()).data.add_(1)
    with pytest.raises(FileExistsError, match="differ in their weights_digest"):
        run_low_shot(images, "ncm", 1, **options)


def test_tensor_as_vectors_raises():
    with pytest.raises((TypeError, ValueError), match="`vectors` must"):
        run_low_shot(DATA, "eg", 1, vectors=torch.eye(6))


def test_edited_method_is_not_resumed():
    source = "SCALE = {}\ndef score(x):\n    return SCALE * x[:, :6]\ndef fit(problem):\n    return score\n{}"
    Path("mine.py").write_text(source.format(1, ""))
    run_low_shot(DATA, "mine.py:fit", 1, out="out")
    Path("mine.py").write_text(source.format(1, "def unrelated():\n    pass\n"))
    assert run_low_shot(DATA, "mine.py:fit", 1, out="out").resumed_count == 1
    Path("mine.py").write_text(source.format(-1, ""))
    with pytest.raises(FileExistsError, match="source code of fit"):
        run_low_shot(DATA, "mine.py:fit", 1, out="out")


def test_command_resumes_in_its_default_directory():
    DATA.save("data.npz")
    Path("mine.py").write_text(
        "import os\ndef fit(problem):\n    if problem.seed == 1 and not os.path.exists('go'):\n"
        "        raise KeyboardInterrupt\n    return lambda x: x[:, :6]\n"
    )
    command = ["low-shot", "data.npz", "--methods", "mine.py:fit", "--shots", "1", "--seeds", "2"]
    assert CliRunner().invoke(main, command).exit_code == 1
    assert "runs/low-shot-2" in CliRunner().invoke(main, [*command[:-1], "1"]).output
    Path("go").touch()
    assert "Kept 1 earlier results" in CliRunner().invoke(main, command).output
    assert [json.loads(line)["seed"] for line in Path("runs/low-shot/results.jsonl").read_text().splitlines()] == [0, 1]
    assert "runs/low-shot-3" in CliRunner().invoke(main, command).output
