import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from samples import (
    compute_accuracy,
    create_filled_head,
    create_knowledge,
    sample_clusters,
    write_domains,
    write_vectors,
)
from torch import nn
from torch.testing import assert_close
from torch_geometric.nn import GCNConv

from tg_epistemic import EGLayer, LPLayer, fit_head
from tg_epistemic.tasks import read_results
from tg_epistemic.training.classification import Classification
from tg_epistemic.training.loop import Schedule, Step, train
from tg_epistemic.training.name_prior import shift_along_prior

HEADS = {
    "linear": lambda: nn.Linear(16, 6),
    "lp": lambda: LPLayer(16, create_knowledge()),
    "eg": lambda: EGLayer(16, create_knowledge()),
    "paper": lambda: EGLayer.paper(16, create_knowledge()),
    "two layers": lambda: EGLayer(16, create_knowledge(), layers=2),
    "gcn": lambda: EGLayer(16, create_knowledge(), conv=GCNConv),
    "other": lambda: nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 6)),
}


def launch_two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, f"--master-port={port}", *map(str, arguments)], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("name", HEADS)
def test_fit_head_takes_features_at_any_scale(name):
    (x, y), (new, _), factor = sample_clusters(), sample_clusters(seed=1), 1 if name == "other" else 300
    assert compute_accuracy(fit_head(HEADS[name](), factor * x, y), factor * new, y) > 0.9


def test_fit_head_is_seeded_and_preserves_the_global_generator():
    first, second, state = HEADS["two layers"](), HEADS["two layers"](), torch.get_rng_state()
    assert_close(
        fit_head(first, *sample_clusters()).state_dict(),
        fit_head(second, *sample_clusters()).state_dict(),
        atol=0,
        rtol=0,
    )
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("classes", [[2], [1, 4], [0, 2, 5]])
def test_linear_head_keeps_the_labels_when_classes_have_no_samples(classes):
    x, y = sample_clusters()
    kept = torch.isin(y, torch.tensor(classes))
    assert compute_accuracy(fit_head(nn.Linear(16, 6), x[kept], y[kept]), x[kept], y[kept]) == 1


def test_invalid_samples_are_refused():
    x, y = sample_clusters()
    with pytest.raises(ValueError, match="out of range"):
        fit_head(HEADS["eg"](), x, y + 1)
    with pytest.raises(ValueError, match="takes 16 channels"):
        fit_head(HEADS["linear"](), x[:, :4], y)
    with pytest.raises(ValueError, match="NaN or inf: 3"):
        fit_head(HEADS["lp"](), x.index_fill(0, torch.tensor(3), torch.nan), y)


def test_prior_helps_when_it_is_right_and_is_ignored_when_it_is_wrong():
    centers, (x, y), test = (
        sample_clusters(per_class=1, noise=0)[0],
        sample_clusters(per_class=1, noise=1.5),
        sample_clusters(per_class=50, seed=1),
    )
    prior = nn.functional.normalize(centers - centers.mean(0))
    assert compute_accuracy(fit_head(HEADS["eg"](), x, y, prior=prior), *test) > compute_accuracy(
        fit_head(HEADS["eg"](), x, y), *test
    )
    assert_close(shift_along_prior(-prior, x, y), x)


def test_batches_cover_each_epoch_and_are_sharded_by_rank():
    schedule, cpu = Schedule(5, 0.1, batch_size=4), torch.device("cpu")
    batches = [Step(number, schedule, 0, cpu).sample_batch(10) for number in range(5)]
    assert torch.cat(batches).bincount().tolist() == [2] * 10
    shares = [Step(2, schedule, 0, cpu, rank, 2).sample_batch(10) for rank in range(2)]
    assert sorted(torch.cat(shares).tolist()) == sorted(batches[2].tolist())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_resuming_gives_the_same_weights_and_the_best_step(optimizer, tmp_path):
    schedule = Schedule(9, 0.05, 16, optimizer, check_every=3)

    def run(scores, checkpoint=None):
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.2))
        objective = Classification(create_filled_head(200), *sample_clusters(200, per_class=1), backbone)
        return train(objective, schedule, 0, iter(scores).__next__, checkpoint), objective.state_dict()

    with pytest.raises(StopIteration):
        run([0, 1], tmp_path / "state")
    resumed = run([3, 2], tmp_path / "state")
    assert resumed[0] == (6, [0, 1, 3, 2])
    assert_close(resumed, run([0, 1, 3, 2]), atol=0, rtol=0)
    assert run([9, 1, 3, 2])[0][0] == 0


def test_divergence_is_an_error():
    with pytest.raises(ValueError, match="not finite"):
        train(Classification(nn.Linear(16, 6), *sample_clusters()), Schedule(20, 1e30, decay="constant"))


def test_two_processes_with_one_class_each_equal_one_process():
    assert launch_two_ranks(Path(__file__).with_name("two_ranks.py")).count("equal") == 2


def test_resuming_when_the_processes_share_no_disk():
    assert launch_two_ranks(Path(__file__).with_name("no_shared_disk.py")).count("equal") == 2


def test_command_under_torchrun(tmp_path):
    data, vectors = write_domains(tmp_path / "data"), write_vectors(tmp_path / "words.vec")
    options = f"--backbone conv4 --image-size 16 --vectors {vectors} --pairs day:dusk --finetune --steps 4 --out out"
    printed = launch_two_ranks(
        "-m", "tg_epistemic", "open-set", data, "--split", "2/1/1", "--methods", "uan-eg,eg-adapt", *options.split()
    )
    assert printed.count("Saved in") == 1
    assert len(read_results("out/results.jsonl")) == 2
