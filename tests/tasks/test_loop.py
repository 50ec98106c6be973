"""What the training loop leaves alone, and the checkpoints that it opens."""

import shutil
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from samples import compute_accuracy, create_knowledge, sample_clusters
from torch import nn
from torch.testing import assert_close

from tg_epistemic import EGLayer, fit_head
from tg_epistemic.training.checkpoints import TrainingState, read_checkpoint
from tg_epistemic.training.classification import Classification
from tg_epistemic.training.loop import Objective, Schedule, train
from tg_epistemic.utils.storage import write_tensors

FORMAT_1 = Path(__file__).parents[1] / "format1"


@pytest.fixture
def reset_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def fit_sequential_head():
    return fit_head(nn.Sequential(nn.Linear(16, 6)), *sample_clusters())


def test_fit_head_keeps_the_callers_gradient_accumulation(reset_accelerate):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=8)
    fit_sequential_head()
    assert accelerator.gradient_accumulation_steps == 8


def test_fit_head_trains_while_the_caller_is_between_synchronised_steps(reset_accelerate):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=8)
    with accelerator.accumulate(nn.Linear(1, 1)):
        assert not accelerator.sync_gradients
    assert compute_accuracy(fit_sequential_head(), *sample_clusters()) == 1
    assert not accelerator.sync_gradients


def test_caller_may_choose_a_precision_after_fit_head(reset_accelerate):
    fit_sequential_head()
    assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"


def test_gradients_are_cleared_before_and_after_training():
    heads = [nn.Linear(16, 6), nn.Linear(16, 6)]
    heads[1].load_state_dict(heads[0].state_dict())
    heads[1].weight.grad = torch.full((6, 16), 9.0)
    for head in heads:
        train(Classification(head, *sample_clusters()), Schedule(2, 0.1))
    assert torch.equal(heads[0].weight, heads[1].weight)
    assert heads[1].weight.grad is None


def test_learning_rate_follows_the_schedule():
    class Slope(Objective):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def forward(self, step):
            return self.weight.clone()

    # On a constant slope, each of Adam's steps is as long as the rate.
    train(objective := Slope(), Schedule(4, 0.1, optimizer="adamw", weight_decay=0, decay="inverse"))
    assert objective.weight.item() == pytest.approx(-0.1 * sum((1 + 2.5 * k) ** -0.75 for k in range(4)), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("linear", ["weight", "bias"]),
        ("eg", ["conv.lin.weight", "amendment.gates"]),
    ],
)
def test_format_1_checkpoints_resume(name, order):
    def objective():
        head = nn.Linear(16, 6) if name == "linear" else EGLayer(16, create_knowledge())
        return Classification(head, *sample_clusters(), nn.Linear(16, 16))

    path = Path(shutil.copy(FORMAT_1 / f"{name}.checkpoint", "state"))
    saved, model = load_file(path), objective()
    optimizer = torch.optim.AdamW(model.parameters())
    TrainingState(model, optimizer).restore(read_checkpoint(path))
    for number, key in enumerate(["backbone.weight", "backbone.bias", *(f"head.{key}" for key in order)]):
        assert_close(optimizer.state[model.get_parameter(key)]["exp_avg"], saved[f"{number}/exp_avg"])

    schedule, model = Schedule(9, 0.05, 16, "adamw", check_every=3), objective()
    assert train(model, schedule, 0, lambda: 0, path) == (3, [0, 2, 1, 0])
    assert_close(model.backbone.weight, saved["best/backbone.weight"])


def test_newer_checkpoint_is_refused():
    write_tensors("state", {"model/weight": torch.ones(1)}, format_version="4", position="[]")
    with pytest.raises(ValueError, match="newer release"):
        read_checkpoint(Path("state"))
