"""Each part of the layer can be replaced, and the replacement reaches the logits."""

import pytest
import torch
from samples import create_related_knowledge, sample_related_classes
from torch import nn
from torch.testing import assert_close
from torch_geometric.nn import GCNConv, GINConv, GINEConv, SimpleConv

from tg_epistemic import EGLayer, fit_head
from tg_epistemic.nn import EpistemicConv, PrototypeMemory
from tg_epistemic.transforms import CosineKernel, GaussianKernel

SPARSITY = pytest.mark.parametrize("neighbors", [0, 8])


def compute_logits(layer=EGLayer, prepare=lambda head: None, **parts):
    torch.manual_seed(0)
    head = layer(16, create_related_knowledge(), dtype=torch.float64, similarity=1.0, **parts).eval()
    head.update(*sample_related_classes())
    queries = sample_related_classes(seed=1)[0]
    with torch.no_grad():
        head(queries)  # It fills the cache, which a later change must not meet.
        prepare(head)
        return head(queries)


def get_relative_difference(a, b):
    return (a - b).norm() / b.norm()


class MedianMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(40, 16))
        self.register_buffer("counts", torch.zeros(40))

    def update(self, x, y):
        self.prototypes = torch.stack([x[y == k].median(0).values for k in range(40)])
        self.counts = y.bincount().to(x)


class HalvingMemory(PrototypeMemory):
    def update(self, x, y):
        super().update(x / 2, y)


class HalvingConv(EpistemicConv):
    def message(self, x_j, edge_weight):
        return super().message(x_j, edge_weight) / 2


PARTS = {
    "kernel": lambda: {"kernel": CosineKernel(4)},
    "bandwidth": lambda: {"kernel": GaussianKernel(2.0)},
    "function as kernel": lambda: {"kernel": lambda a, b: 1 / (1 + torch.cdist(a, b))},
    "memory": lambda: {"memory": MedianMemory()},
    "subclass as memory": lambda: {"memory": HalvingMemory(40, 16)},
    "amendment": lambda: {"amendment": lambda local, target: local * target},
    "conv": lambda: {"conv": GCNConv},
    "subclass as conv": lambda: {"conv": HalvingConv},
    "class conv": lambda: {"class_conv": SimpleConv("mean")},
    "no sharing": lambda: {"sharing": False},
}


@SPARSITY
@pytest.mark.parametrize("part", PARTS)
def test_each_part_changes_the_logits(part, neighbors):
    assert (
        get_relative_difference(
            compute_logits(neighbors=neighbors, **PARTS[part]()), compute_logits(neighbors=neighbors)
        )
        > 0.005
    )


def test_the_shortcuts_for_the_gaussian_kernel_change_no_value():
    outcomes = []
    for kernel in (GaussianKernel(), lambda a, b: GaussianKernel()(a, b)):
        torch.manual_seed(0)
        head, (x, y) = (
            EGLayer(16, create_related_knowledge(), kernel=kernel, dtype=torch.float64),
            sample_related_classes(),
        )
        head.update(x[y < 35], y[y < 35])
        out = head(x.requires_grad_())
        outcomes.append((out, torch.autograd.grad(head.loss(out, y), [x, *head.parameters()])))
    assert_close(*outcomes)


@SPARSITY
@pytest.mark.parametrize("method", ["local_graph", "enhanced_graph", "query_graph"])
def test_an_override_of_a_graph_is_used(method, neighbors):
    def scaled(factor):
        def graph(self, *queries):
            data = getattr(EGLayer, method)(self, *queries)
            data.edge_weight = data.edge_weight * torch.where(data.edge_index[0] % 2 == 0, factor, 1)
            return data

        return compute_logits(type("Ablation", (EGLayer,), {method: graph}), neighbors=neighbors)

    assert_close(scaled(1.0), compute_logits(neighbors=neighbors))
    assert get_relative_difference(scaled(0.0), scaled(1.0)) > 0.005


CHANGES = {
    "kernel": lambda head: setattr(head, "kernel", GaussianKernel(1.0)),
    "forward": lambda head: setattr(head.amendment, "forward", lambda local, *_: local),
    "hook": lambda head: head.amendment.register_forward_hook(lambda _, inputs, out: inputs[0]),
    "hook on the conv": lambda head: head.conv.register_forward_hook(lambda _, inputs, out: -out),
    "hook between classes": lambda head: head.class_conv.register_forward_hook(lambda *call: 0 * call[2]),
    "rewiring": lambda head: head.global_graph.weight.copy_(create_related_knowledge().rewired().adjacency()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_head_in_use_is_seen(change):
    assert get_relative_difference(compute_logits(prepare=CHANGES[change]), compute_logits()) > 0.005


def test_fit_head_trains_a_kernel_that_has_weights():
    class Learned(nn.Linear):
        def forward(self, a, b):
            return (super().forward(a) @ super().forward(b).T).softmax(1)

        def reset_parameters(self):
            nn.init.eye_(self.weight)

    x, y = sample_related_classes(6, per_class=5, noise=1)
    head = fit_head(EGLayer(16, create_related_knowledge(6), kernel=Learned(16, 4, bias=False)), x, y)
    assert get_relative_difference(head.kernel.weight, torch.eye(4, 16)) > 0.005
    assert (head(x).argmax(1) == y).all()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"kernel": lambda a, b: a @ b.T}, "negative weight"),
        ({"kernel": lambda a, b: a.abs()}, r"must give weights \[40, 40\]"),
        ({"kernel": CosineKernel(), "sigma": 1.0}, "default kernel"),
        ({"memory": PrototypeMemory(3, 16)}, r"shape \[40, 16\]"),
        ({"amendment": lambda local, target: local[0]}, "`amendment` must give"),
    ],
)
def test_a_wrong_part_is_named(parts, message):
    with pytest.raises(ValueError, match=message):
        compute_logits(**parts)


class EdgelessConv(nn.Module):
    def forward(self, x, edge_index, edge_weight):
        return x


def compute_one_label_accuracy(**parts):
    x, y = sample_related_classes(100, 64, per_class=1, noise=3)
    queries, labels = sample_related_classes(100, 64, per_class=30, noise=3, seed=1)
    head = fit_head(EGLayer(64, create_related_knowledge(100), dtype=torch.float64, **parts), x, y)
    return (head(queries).argmax(1) == labels).double().mean()


@pytest.mark.parametrize(
    "parts", [{"kernel": lambda a, b: a.new_zeros(len(a), len(b))}, {"class_conv": EdgelessConv()}]
)
def test_a_part_without_edges_costs_accuracy_with_one_label(parts):
    assert compute_one_label_accuracy(**parts) < compute_one_label_accuracy() - 0.01


def test_a_class_conv_cannot_copy_a_class_to_itself():
    assert_close(compute_logits(class_conv=EdgelessConv()), compute_logits(sharing=False))


def test_fit_head_gives_the_default_conv_and_a_subclass_the_same_fit():
    class SameConv(EpistemicConv):
        def forward(self, x, edge_index, edge_weight):
            return super().forward(x, edge_index, edge_weight)

    x, y = sample_related_classes()
    heads = [
        fit_head(EGLayer(16, create_related_knowledge(), dtype=torch.float64, **parts), x, y)
        for parts in ({}, {"conv": SameConv})
    ]
    assert_close(heads[0](x), heads[1](x), atol=1e-4, rtol=0)
    cosines = torch.cosine_similarity(heads[1].embed(heads[1].prototypes), heads[1].scores.class_vectors)
    assert cosines.mean() > 0.8


@pytest.mark.parametrize("conv_type", [GINConv, GINEConv])
def test_gin_works_as_an_instance_and_is_refused_as_a_class(conv_type):
    x, y = sample_related_classes(6, per_class=5, noise=0.5)
    head = fit_head(
        EGLayer(16, create_related_knowledge(6), conv=conv_type(nn.Linear(16, 3)), dtype=torch.float64), x, y
    )
    assert (head.compute_terms(x).embedding.argmax(1) == y).double().mean() > 0.7
    with pytest.raises(ValueError, match="pass an instance"):
        EGLayer(16, create_related_knowledge(6), conv=conv_type)
