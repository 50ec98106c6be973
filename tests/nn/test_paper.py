"""EGLayer.paper against a transcription of Eq. 3-19 that shares no code with it."""

import pytest
import torch
import torch.nn.functional as F
from samples import create_knowledge, sample_clusters
from torch.testing import assert_close

from tg_epistemic import EGLayer, LPLayer

SIGMA = 2.5


def kernel(a, b):
    return torch.exp(-((a[:, None] - b[None]) ** 2).sum(2) / (2 * SIGMA**2))


def cosine(a, b):
    return a @ b.T / a.norm(dim=1)[:, None] / b.norm(dim=1)[None]


def transcription(x, y, s, z, weights, w_a, alignment="bce", regularizer="l2", alpha1=1.0, alpha2=0.01):
    n, q = len(s), len(x)
    amended, a_xs = w_a @ kernel(s, s), kernel(s, x)
    a_l = torch.cat([torch.cat([amended.clamp(min=0), a_xs], 1), torch.cat([a_xs.T, torch.eye(q)], 1)])
    tilde = a_l + torch.eye(n + q)
    d = torch.diag(tilde.sum(1) ** -0.5)
    h = torch.cat([s, x])
    for layer, w in enumerate(weights):
        h = d @ tilde @ d @ (h.relu() if layer else h) @ w.T
    logits, a, p, c = cosine(h[n:], z), kernel(z, z), amended.sigmoid(), cosine(h[:n], h[:n])
    l_a = {"bce": -(a * p.log() + (1 - a) * (1 - p).log()), "l1": (a - amended).abs(), "l2": (a - amended) ** 2}
    l_reg = (c**2).sum().sqrt() if regularizer == "l2" else c.abs().sum()
    supervised = -(logits.exp() / logits.exp().sum(1, keepdim=True)).log()[range(q), y].mean()
    return logits, supervised + alpha1 * l_a[alignment].sum() / n**2 + alpha2 * l_reg


@pytest.mark.parametrize("route", ["blocks", "edges"])
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(
    "losses", [{}, {"alignment": "l1"}, {"alignment": "l2"}, {"regularizer": "l1"}, {"alpha1": 0}, {"alpha2": 0}]
)
def test_values_and_gradients(route, layers, losses):
    graph = create_knowledge(dtype=torch.float64)
    head = EGLayer.paper(16, graph, SIGMA, route=route, layers=layers, dtype=torch.float64, **losses)
    first, labels = sample_clusters(dtype=torch.float64)
    head.update(first, labels)
    s = torch.stack([first[labels == k].mean(0) for k in range(6)])
    head.amendment.weight.data += 0.3 * torch.randn(6, 6)
    amended = head.amendment.weight @ kernel(s, s)
    assert (amended < 0).any()
    assert (amended - amended.T).abs().max() > 0.1
    assert kernel(s, s).min() > 1e-3

    x, y = (part[:8] for part in sample_clusters(seed=1, dtype=torch.float64))
    weights = [conv.lin.weight for conv in (head.conv, *head.later_convs)]
    inputs = [x.requires_grad_(), head.amendment.weight, *weights]
    expected_logits, expected = transcription(x, y, s, graph.embeddings, weights, head.amendment.weight, **losses)
    logits = head(x)
    loss = head.loss(logits, y)
    assert_close(logits, expected_logits)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, inputs), torch.autograd.grad(expected, inputs))
    assert_close(head.prototypes, 0.9 * s + 0.1 * torch.stack([x[y == k].mean(0) for k in range(6)]))


def test_the_printed_sigma_leaves_no_edges_so_the_layer_is_an_lp_layer():
    head, projection = EGLayer.paper(16, create_knowledge()), LPLayer(16, create_knowledge(), scale=1.0, whiten=False)
    x, y = sample_clusters()
    head.update(x, y)
    projection.lin.load_state_dict(head.conv.lin.state_dict())
    assert_close(head.eval()(x), projection(x))
    assert_close(projection(x), cosine(x @ projection.lin.weight.T, create_knowledge().embeddings))


@pytest.mark.parametrize("option", ["channel_mean", "normalize"])
def test_rescaled_kernels(option):
    x, y = sample_clusters(per_class=1)
    head = EGLayer.paper(16, create_knowledge(), SIGMA, **{option: True})
    head.update(x, y)
    graph, points = head.local_graph(), x / 4 if option == "channel_mean" else F.normalize(x)
    assert_close(graph.edge_weight, kernel(points, points)[tuple(graph.edge_index)])
