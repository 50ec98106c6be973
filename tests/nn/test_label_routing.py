"""Whatever lies between the head and its loss, the memory gets the right features for each label, or an error."""

import pytest
import torch
import torch.nn.functional as F
from samples import create_knowledge, sample_clusters
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tg_epistemic import EGLayer

MASK = torch.arange(60) % 5 < 2
PERMUTATION = torch.randperm(60, generator=torch.Generator().manual_seed(3))
ROWS = {
    "all": slice(None),
    "mask": MASK,
    "slice": slice(8),
    "one": slice(7, 8),
    "permutation": PERMUTATION,
    "swap": torch.tensor([1, 0, *range(2, 60)]),
    "repeats": torch.tensor([3, 3, 9, 4, 3]),
}
STEPS = {
    "nothing": lambda out: out,
    "log_softmax": lambda out: out.log_softmax(1),
    "temperature": lambda out: out / 0.07,
    "temperature for each row": lambda out: out * torch.linspace(1, 3, len(out)).unsqueeze(1),
    "temperature for each class": lambda out: out * torch.linspace(1, 3, out.size(1)),
    "class prior": lambda out: out + torch.arange(out.size(1)),
    "bfloat16": lambda out: (out.bfloat16() / 3).log_softmax(1).float(),
    "float16": lambda out: out.half(),
    "float64": lambda out: out.double(),
    "softmax": lambda out: out.softmax(1),
}


def build_head(n=6, **options):
    return EGLayer(16, create_knowledge(n), **options)


def assert_stored(head, x, y):
    """A new head's prototypes are the weighted means of all that it was given."""
    weights = y if y.is_floating_point() else F.one_hot(y, len(head.prototypes)).float()
    assert_close(head.memory.counts, weights.sum(0), atol=1e-4, rtol=1e-4)
    assert torch.equal(head.memory.counts > 0, weights.any(0))
    assert_close(head.prototypes, (weights.T @ x / weights.sum(0).unsqueeze(1)).nan_to_num(), atol=1e-4, rtol=1e-4)


def assert_refused(head, logits, y):
    with pytest.raises(RuntimeError, match="features="):
        head.loss(logits, y)
    assert not head.memory.counts.any()


@pytest.mark.parametrize("n", [2, 6, 30])
@pytest.mark.parametrize("rows", ROWS)
def test_rows_are_followed_through_each_step(rows, n):
    (x, y), rows = sample_clusters(n, per_class=60 // n), ROWS[rows]
    for name, step in STEPS.items():
        if len(x[rows].unique(dim=0)) < len(x[rows]) and ("each" in name or name == "softmax"):
            continue  # The number of repeats cannot be told from a factor that differs between the rows.
        head = build_head(n)
        head.loss(step(head(x))[rows], y[rows]).backward()
        assert_stored(head, x[rows], y[rows])


def test_the_loss_and_its_gradients_are_those_of_the_chosen_rows_alone():
    (x, y), head, twin = sample_clusters(), build_head(), build_head()
    head.update(*sample_clusters(seed=1))
    twin.load_state_dict(head.state_dict())
    losses = head.loss(head(x)[MASK], y[MASK]), twin.loss(twin(x[MASK]), y[MASK])
    assert_close(*losses)
    sum(losses).backward()
    assert_close([p.grad for p in head.parameters()], [p.grad for p in twin.parameters()])
    assert_close(head.state_dict(), twin.state_dict())


@pytest.mark.parametrize("step", ["nothing", "log_softmax", "temperature"])
def test_soft_and_ignored_labels_are_followed(step):
    (x, y), soft, head = sample_clusters(), torch.rand(60, 6).softmax(1), build_head()
    head.loss(STEPS[step](head(x))[PERMUTATION], soft[PERMUTATION])
    assert_stored(head, x, soft)
    head = build_head()
    head.loss(STEPS[step](head(x))[PERMUTATION], y.masked_fill(~MASK, -1)[PERMUTATION], ignore_index=-1)
    assert_stored(head, x[MASK], y[MASK])


@pytest.mark.parametrize("sigmoid", [False, True])
def test_several_labels_per_sample_are_followed(sigmoid):
    x, y, head = sample_clusters()[0], (torch.rand(60, 6) < 0.3).float(), build_head()
    y[0], y[1] = 1, 0
    out, criterion = (head(x).sigmoid(), nn.BCELoss()) if sigmoid else (head(x), nn.BCEWithLogitsLoss())
    head.loss(out[MASK], y[MASK], criterion=criterion)
    assert_stored(head, x[MASK], y[MASK])


@pytest.mark.parametrize("columns", [[4, 1, 5], [1, 0, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0]])
@pytest.mark.parametrize("step", ["nothing", "log_softmax"])
def test_labels_among_picked_columns_reach_the_classes_of_those_columns(columns, step):
    x, y, head = sample_clusters()[0], torch.arange(60) % len(columns), build_head()
    head.loss(STEPS[step](head(x)[:, columns]), y)
    assert_stored(head, x, torch.tensor(columns)[y])


def test_features_cannot_say_which_columns_were_picked():
    (x, y), head = sample_clusters(), build_head()
    with pytest.raises(ValueError, match="all classes' columns"):
        head.loss(head(x)[:, 3:], y % 3, features=x)


def test_masked_columns():
    (x, y), head = sample_clusters(4), build_head()
    head.loss(head(x).masked_fill(torch.arange(6) >= 4, -torch.inf), y)
    assert_stored(head, x, y)


@pytest.mark.parametrize("n", [2, 6])
@pytest.mark.parametrize("step", ["nothing", "log_softmax"])
def test_propagated_logits_store_the_propagated_features(step, n):
    (x, y), head = sample_clusters(n, per_class=60 // n), build_head(n)
    adjacency = F.normalize((torch.rand(60, 60) < 0.1) + torch.eye(60), p=1)
    head.loss(STEPS[step](adjacency @ head(x))[MASK], y[MASK])
    assert_stored(head, (adjacency @ x)[MASK], y[MASK])


def test_logits_that_are_pooled_over_a_graph_store_the_pooled_features():
    (x, y), head = sample_clusters(), build_head()
    graphs = x.view(10, 6, 16).transpose(0, 1)
    head.loss(head(graphs).mean(1), y[:6])
    assert_stored(head, graphs.mean(1), y[:6])


@pytest.mark.parametrize("classes_second", [False, True])
def test_leading_dimensions(classes_second):
    (x, y), head = sample_clusters(), build_head()
    out = head(x.view(3, 4, 5, 16))
    assert_close(out.view(60, 6), head.eval()(x))
    head.train().loss(out.movedim(-1, 1) if classes_second else out, y.view(3, 4, 5))
    assert_stored(head, x, y)


def test_transposed_leading_dimensions():
    (x, y), head = sample_clusters(), build_head()
    head.loss(head(x[:25].view(5, 5, 16)).transpose(0, 1), y[:25].view(5, 5).T)
    assert_stored(head, x[:25], y[:25])


def test_two_passes_in_one_loss_are_both_stored():
    (x, y), head = sample_clusters(), build_head()
    head.loss(torch.cat([head(x[:20]), head(x[20:])]), y)
    assert_stored(head, x, y)


def test_logits_of_unknown_origin_are_refused():
    (x, y), head = sample_clusters(), build_head()
    assert_refused(head, head(x).detach()[PERMUTATION], y[PERMUTATION])
    assert_refused(head, nn.Linear(6, 6)(head(x)), y)
    assert_refused(head, -head(x), y)
    assert_refused(head, torch.cat([head(part) for part in x.split(5)]), y)


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
    "checkpoint": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model: lambda x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_compiled_and_checkpointed_models(wrapper):
    (x, y), head = sample_clusters(), build_head()
    torch.compiler.reset()
    head.loss(WRAPPERS[wrapper](head)(x)[MASK], y[MASK]).backward()
    assert_stored(head, x[MASK], y[MASK])

    head.reset_parameters()
    head.loss(WRAPPERS[wrapper](lambda x: head(x).log_softmax(1))(x), y).backward()
    assert_stored(head, x, y)

    head.reset_parameters()
    swapped = WRAPPERS[wrapper](lambda x: head(x)[ROWS["swap"]])(x)
    if wrapper == "checkpoint":
        head.loss(swapped, y[ROWS["swap"]]).backward()
        assert_stored(head, x, y)
    else:
        assert_refused(head, swapped, y[ROWS["swap"]])


@pytest.mark.parametrize("width", [6, 12])
@pytest.mark.parametrize("rows", ["all", "mask", "one", "permutation", "swap"])
def test_a_middle_layer_is_followed_through_later_layers(rows, width):
    (x, y), head, rows = sample_clusters(), build_head(out_channels=width), ROWS[rows]
    head.loss(nn.Sequential(head, nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 6))(x)[rows], y[rows]).backward()
    assert_stored(head, x[rows], y[rows])


@pytest.mark.parametrize("batch", [16, 60])
def test_a_middle_layer_before_a_batch_norm(batch):
    (x, y), head = sample_clusters(), build_head(out_channels=32)
    head.loss(nn.Sequential(head, nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 6))(x[:batch]), y[:batch])
    assert_stored(head, x[:batch], y[:batch])


def test_a_middle_layer_before_message_passing_needs_its_features():
    (x, y), head = sample_clusters(), build_head(out_channels=6)
    adjacency = (torch.rand(60, 60) < 0.1) + torch.eye(60)
    assert_refused(head, (adjacency @ head(x))[MASK], y[MASK])
    head.loss((adjacency @ head(x))[MASK], y[MASK], features=x[MASK])
    assert_stored(head, x[MASK], y[MASK])


def test_two_passes_with_a_loss_each():
    (x, y), head = sample_clusters(), build_head(beta=1.0)
    first, second = head(x[:20]), head(x[20:])
    (head.loss(first, y[:20]) + head.loss(second, y[20:])).backward()
    assert_stored(head, x, y)


def test_repeated_indices_give_what_update_gives():
    (x, y), head, expected = sample_clusters(), build_head(), build_head()
    index = torch.tensor([0, 0, 0, 6, 1, 1, 7, 2])
    head.loss(head(x)[index], y[index])
    expected.update(x[index], y[index])
    assert_close(head.prototypes, expected.prototypes)
    assert head.statistics.counts.tolist() == [2, 2, 1, 0, 0, 0]


MASKED_LOSSES = {
    "unreduced": lambda head, out, y: head.loss(out, y, reduction="none")[MASK].mean(),
    "weighted": lambda head, out, y: (head.loss(out.log_softmax(1), y, reduction="none") * MASK).sum(),
    "unreduced criterion": lambda head, out, y: head.loss(out, y, criterion=nn.NLLLoss(reduction="none"))[MASK].sum(),
    "masking criterion": lambda head, out, y: head.loss(
        out, y, criterion=lambda a, b: F.cross_entropy(a[MASK], b[MASK])
    ),
}


@pytest.mark.parametrize("name", MASKED_LOSSES)
def test_labels_that_are_masked_after_the_head_never_reach_the_memory(name):
    (x, y), head = sample_clusters(), build_head()
    MASKED_LOSSES[name](head, head(x), y).backward()
    assert_stored(head, x[MASK], y[MASK])


def test_labels_without_a_gradient_never_reach_the_memory():
    (x, y), head = sample_clusters(), build_head()
    with torch.no_grad():
        head.loss(head(x), y, features=x)
    assert not head.memory.counts.any()
    head.loss(head(x), y, weight=torch.tensor([1.0, 1, 1, 0, 0, 0]))
    assert_stored(head, x[y < 3], y[y < 3])


def test_labels_as_a_column():
    (x, y), head = sample_clusters(), build_head()
    head.loss(head(x)[MASK], y[MASK].unsqueeze(1))
    assert_stored(head, x[MASK], y[MASK])
