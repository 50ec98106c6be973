"""Heads that formats 1 and 2 saved. The `make.py` beside the files wrote them, with that format's own commit."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from samples import create_knowledge, sample_clusters
from torch.testing import assert_close

from tg_epistemic import EGLayer, KnowledgeGraph, LPLayer, fit_head

DIRECTORIES = {version: Path(__file__).parents[1] / f"format{version}" for version in (1, 2)}
SCRIPTS = {version: runpy.run_path(str(directory / "make.py")) for version, directory in DIRECTORIES.items()}
FILES = [(version, name) for version, script in SCRIPTS.items() for name in script["HEADS"]]


def read_file(version, name):
    saved = load_file(DIRECTORIES[version] / f"{name}.head")
    return {key.removeprefix("state."): value for key, value in saved.items() if key.startswith("state.")}, saved


def load_head(version, name, state):
    head = SCRIPTS[2]["build_head"](*SCRIPTS[version]["HEADS"][name])
    head.load_state_dict(state)
    return head.eval()


@pytest.mark.parametrize(("version", "name"), FILES)
def test_the_same_logits_also_after_saving_again(version, name):
    state, saved = read_file(version, name)
    original = copy.deepcopy(state)
    head = load_head(version, name, state)
    assert_close(state, original)
    for loaded in (head, load_head(version, name, head.state_dict())):
        assert_close(loaded(saved["x"]), saved["logits"], atol=2e-4, rtol=0)
        with torch.no_grad():
            assert_close(loaded(saved["x"]), saved["logits"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_added_classes_keep_their_names_and_samples(version):
    head = load_head(version, "grown", read_file(version, "grown")[0])
    assert head.names[6:] == ["shown", "named"]
    assert head.memory.counts[6:].tolist() == [5, 2]


@pytest.mark.parametrize(("version", "name"), [(1, "wide-vectors"), (1, "adapted"), (1, "grown"), (2, "adapted")])
def test_loading_does_not_depend_on_what_was_loaded_before(version, name):
    x, y = sample_clusters()
    current = fit_head(EGLayer(16, create_knowledge(6, 12), embedding_channels=4), x, y)
    head = EGLayer(16, create_knowledge(6, 12), embedding_channels=4).eval()
    head.load_state_dict(read_file(version, name)[0])
    head.load_state_dict(current.state_dict())
    assert torch.equal(head(x), current(x))


@pytest.mark.parametrize(
    "options", [{"sharing": False}, {"cosine": True}, {"normalize": True}, {"sigma": 0.5}], ids=str
)
def test_options_that_change_the_formula_are_saved(options):
    x, y = sample_clusters(per_class=1)
    saved, head = fit_head(EGLayer(16, create_knowledge(), **options), x, y), EGLayer(16, create_knowledge()).eval()
    head.load_state_dict(saved.state_dict())
    assert torch.equal(head(x + 1), saved(x + 1))


@pytest.mark.parametrize("in_channels", [16, -1])
def test_inside_a_model_whose_optimiser_exists_and_whose_conv_is_narrower(in_channels):
    (state, saved), (x, y) = read_file(1, "wide-vectors"), sample_clusters()
    model = torch.nn.Sequential(EGLayer(in_channels, create_knowledge(6, 12), embedding_channels=4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.load_state_dict({f"0.{key}": value for key, value in state.items()})
    assert_close(model(saved["x"]), saved["logits"], atol=2e-4, rtol=0)
    before = copy.deepcopy(dict(model.named_parameters()))
    model[0].loss(model(x), y.roll(1)).backward()
    optimizer.step()
    assert not any(torch.equal(before[name], value) for name, value in model.named_parameters())
    assert (fit_head(model[0], x, y)(x).argmax(1) == y).all()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("name", "build"), [("default", EGLayer), ("paper", EGLayer.paper), ("lp", LPLayer)])
def test_classes_in_another_order_are_refused(name, build, version):
    swapped = KnowledgeGraph.from_embeddings(create_knowledge().embeddings[[1, 0, 2, 3, 4, 5]])
    with pytest.raises(ValueError, match="another order"):
        build(16, swapped).load_state_dict(read_file(version, name)[0])
