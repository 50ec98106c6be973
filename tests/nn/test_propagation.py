import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tg_epistemic import DGP, GCNZ, SGCN, Hierarchy
from tg_epistemic.nn import classifier_loss, regress_rows

TREE = Hierarchy.from_edges([("a", "root"), ("b", "root"), ("c", "a")], names=["root", "a", "b", "c"])
MODELS = [DGP, SGCN, GCNZ, lambda *a, **k: DGP(*a, weighted=False, **k)]


def with_identity_weights(model):
    for conv in model.convs:
        torch.nn.init.eye_(conv.lin.weight)
    return model.eval()


def test_descendants_then_ancestors_on_paper():
    # Each node averages its descendants at each distance, and each distance weighs 1/5.
    root, a, b, c = torch.tensor([[1, 0.5, 0.5, 1], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]) / 5
    expected = torch.stack([root, a + root, b + root, c + a + root])
    assert_close(with_identity_weights(DGP(4, 4, TREE, 4))(torch.eye(4)), F.normalize(expected))


def test_without_distance_weights_on_paper():
    root, a, b, c = torch.tensor([[0.25] * 4, [0, 0.5, 0, 0.5], [0, 0, 1, 0], [0, 0, 0, 1]])
    expected = torch.stack([root, a + root, b + root, c + a + root])
    assert_close(with_identity_weights(DGP(4, 4, TREE, 4, weighted=False))(torch.eye(4)), F.normalize(expected))


@pytest.mark.parametrize("kind", [SGCN, GCNZ])
def test_plain_edges(kind):
    model, x = kind(3, 5, TREE, 8).eval(), torch.randn(4, 3)
    edges = torch.tensor([[1.0, 1, 1, 0], [1, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1]])
    degree, h = edges.sum(1, keepdim=True), F.normalize(x)
    for layer, conv in enumerate(model.convs):
        conv.bias.data.normal_()
        normalized = edges / degree if kind is SGCN else edges / (degree * degree.T).sqrt()
        h = normalized @ (conv.lin(F.leaky_relu(h, 0.2) if layer else h) + conv.bias)
    assert_close(model(x), F.normalize(h))
    assert [conv.out_channels for conv in model.convs] == ([8, 5] if kind is SGCN else [8, 8, 4, 4, 2, 5])


@given(st.sampled_from(MODELS), st.integers(0, 1000), st.lists(st.integers(0, 29), min_size=1, max_size=6))
def test_some_rows_equal_the_full_pass_in_values_and_gradients(kind, seed, index):
    torch.manual_seed(seed)
    pairs = [(child, int(parent)) for child in range(2, 30) for parent in torch.randint(child, (1 + (child % 4 == 0),))]
    hierarchy = Hierarchy.from_edges(pairs, names=[str(i) for i in torch.randperm(30).tolist()])
    model, x = kind(3, 4, hierarchy, 8, dropout=0.0).double(), torch.randn(30, 3, dtype=torch.float64)
    for parameter in model.parameters():
        parameter.data.normal_()
    part, whole, inputs = model(x.requires_grad_(), index), model(x)[index], [x, *model.parameters()]
    assert_close(part, whole)
    assert_close(torch.autograd.grad(part.sum(), inputs), torch.autograd.grad(whole.sum(), inputs))


def test_the_loss_is_summed_over_channels_and_halved():
    assert classifier_loss(torch.zeros(2, 3), torch.tensor([[1.0, 1, 1], [3, 0, 0]])) == 12 / 4


def test_an_unseen_class_gets_its_siblings_classifier():
    hierarchy = Hierarchy.from_edges((f"{group}{i}", group) for group in "ab" for i in range(4))
    model, x = DGP(6, 2, hierarchy, 32), torch.randn(10, 6)
    seen = hierarchy.index(f"{group}{i}" for group in "ab" for i in range(3))
    regress_rows(model, x, seen, 5 * torch.eye(2).repeat_interleave(3, 0), steps=200, lr=0.01)
    assert_close(model(x, hierarchy.index(["a3", "b3"])), torch.eye(2), atol=0.4, rtol=0)
