import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import create_knowledge, create_related_knowledge, sample_related_classes
from torch.testing import assert_close

from tg_epistemic import EGLayer
from tg_epistemic.nn import PrototypeMemory


def test_values_worked_out_by_hand():
    memory = PrototypeMemory(3, 1, beta=0.75, exact_start=False)
    memory.update(torch.tensor([[2.0], [6.0], [1.0]]), torch.tensor([0, 0, 1]))
    assert memory.prototypes.flatten().tolist() == [4, 1, 0]
    memory.update(torch.tensor([[8.0]]), torch.tensor([0]))
    assert memory.prototypes.flatten().tolist() == [5, 1, 0]
    assert memory.counts.tolist() == [3, 1, 0]


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_the_first_samples_give_their_exact_mean_however_they_are_batched(sizes):
    memory, x = PrototypeMemory(1, 4), torch.randn(sum(sizes), 4)
    for batch in x.split(sizes):
        memory.update(batch, torch.zeros(len(batch), dtype=torch.long))
    assert_close(memory.prototypes[0], x.mean(0))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("soft", [False, True])
def test_rows_that_are_not_finite_are_left_out(bad, soft):
    memory, y = PrototypeMemory(2, 2), torch.tensor([0, 0, 1])
    memory.update(torch.tensor([[1.0, 2.0], [bad, 0.0], [0.0, bad]]), torch.eye(2)[y] if soft else y)
    assert memory.prototypes.tolist() == [[1, 2], [0, 0]]
    assert memory.counts.tolist() == [1, 0]


def test_ignored_labels_and_empty_batches_change_nothing():
    memory = PrototypeMemory(2, 2)
    memory.update(torch.ones(1, 2), torch.tensor([-100]))
    memory.update(torch.ones(0, 2), torch.zeros(0, dtype=torch.long))
    assert not memory.prototypes.any()
    assert not memory.counts.any()
    with pytest.raises(ValueError, match="out of range"):
        memory.update(torch.ones(1, 2), torch.tensor([-1]))


@given(st.sampled_from([3, 100]), st.integers(0, 9))
def test_prototypes_are_the_means_of_the_finite_rows(class_count, seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(300, 4, generator=generator), torch.randint(class_count, (300,), generator=generator)
    x[0, 0], y[1] = torch.nan, -100
    memory = PrototypeMemory(class_count, 4)
    memory.update(x, y)
    assert_close(memory.prototypes, torch.stack([x[2:][y[2:] == k].mean(0) for k in range(class_count)]).nan_to_num())


def test_the_variance_is_the_pooled_one():
    head = EGLayer(1, create_knowledge(2))
    head.update(torch.tensor([[0.0], [2.0], [10.0], [14.0]]), torch.tensor([0, 0, 1, 1]))
    assert head.statistics.variances.tolist() == [(2 + 8) / 2]


@pytest.mark.parametrize("each", [1, None])
def test_repeated_rows_are_not_new_samples(each):
    x, y = sample_related_classes(per_class=each)
    head = EGLayer(16, create_related_knowledge(), dtype=torch.float64).eval()
    head.update(x, y)
    expected = head(x + 1)
    head.update(x.flip(0), y.flip(0))
    assert_close(head(x + 1), expected)
    head.update(x[:5], y[:5])
    head.update(x[:1] + 1, y[:1])
    assert (head.statistics.counts - y.bincount()).tolist() == [1] + [0] * 39


def test_a_training_loop_keeps_sharing_on():
    x, y = sample_related_classes(per_class=1)
    queries = sample_related_classes(per_class=20, seed=1)[0]
    predictions = []
    for sharing in (True, False):
        torch.manual_seed(0)
        head = EGLayer(16, create_related_knowledge(), sharing=sharing, dtype=torch.float64)
        optimizer = torch.optim.SGD(head.parameters(), 0.01)
        for _ in range(25):
            optimizer.zero_grad()
            head.loss(head(x + 0.1 * torch.randn_like(x)), y).backward()
            optimizer.step()
        assert head.statistics.counts.tolist() == [1] * 40
        predictions.append(head.eval()(queries).argmax(1))
    assert (predictions[0] != predictions[1]).float().mean() > 0.05


def test_a_prediction_in_train_mode_does_not_make_an_update_a_training_step():
    head, (x, y) = EGLayer(16, create_related_knowledge(), dtype=torch.float64), sample_related_classes()
    head.update(x, y)
    expected = head(x + 1)
    head.update(x, y)
    assert_close(head(x + 1), expected)


def test_a_loop_with_its_own_loss_counts_each_sample_once():
    head, (x, y) = EGLayer(16, create_related_knowledge(), dtype=torch.float64), sample_related_classes()
    for _ in range(12):
        features = x + 0.1 * torch.randn_like(x)
        loss = torch.nn.functional.cross_entropy(head(features), y) + head.alignment_loss()
        head.update(features, y)
        loss.backward()
    assert head.statistics.counts.tolist() == y.bincount().tolist()
    assert head.get_term_weights().embedding == pytest.approx(torch.tensor(40.0).log())
