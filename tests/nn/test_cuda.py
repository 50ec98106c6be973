"""The layer and the convs on a GPU: the same values, no waits, compilation and CUDA graphs."""

import copy
import warnings

import pytest
import torch
from samples import create_knowledge, sample_clusters
from torch.testing import assert_close

from tg_epistemic import EGLayer, fit_head
from tg_epistemic.nn import EpistemicConv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
CLASS_COUNTS = pytest.mark.parametrize("class_count", [6, 300])


def count_waits(function):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [f"{warning.filename}:{warning.lineno}" for warning in caught if "synchronizing" in str(warning.message)]


@CLASS_COUNTS
def test_training_agrees_with_the_cpu(class_count):
    x, y = sample_clusters(class_count, per_class=4)
    heads = [EGLayer(16, create_knowledge(class_count), refresh_interval=2)]
    heads.append(copy.deepcopy(heads[0]).cuda())
    logits = []
    for head, device in zip(heads, ("cpu", "cuda"), strict=True):
        optimizer = torch.optim.SGD(head.parameters(), 0.01)
        for _ in range(5):
            optimizer.zero_grad()
            head.loss(head(x.to(device)), y.to(device)).backward()
            optimizer.step()
        logits.append(head.eval()(x.to(device)).cpu())
    assert_close(*logits, atol=0.02, rtol=0)


@CLASS_COUNTS
@pytest.mark.parametrize(("form", "max_waits"), [("plain", 0), ("features", 0), ("masked", 2)])
def test_waits_of_a_step(class_count, form, max_waits):
    head = EGLayer(16, create_knowledge(class_count), refresh_interval=2, device="cuda")
    x, y = (tensor.cuda() for tensor in sample_clusters(class_count, per_class=4))
    mask = torch.arange(len(x), device="cuda") % 2 == 0
    for _ in range(5):
        outputs = []
        assert not count_waits(lambda outputs=outputs: outputs.append(head(x)))
        arguments = {
            "plain": (outputs[0], y),
            "features": (outputs[0][mask], y[mask], x[mask]),
            "masked": (outputs[0][mask], y[mask]),
        }[form]
        waits = count_waits(lambda arguments=arguments: head.loss(*arguments))
        assert len(waits) <= max_waits, waits


@CLASS_COUNTS
def test_fit_head_adapt_and_add_classes(class_count):
    x, y = (tensor.cuda() for tensor in sample_clusters(class_count, per_class=4, noise=0.2))
    head = fit_head(EGLayer(16, create_knowledge(class_count), device="cuda"), x, y)
    head.add_classes(["new"], torch.randn(1, 5))
    head.adapt(x + 0.2)
    assert (head(x + 0.2).argmax(1) == y).float().mean() > 0.95


@CLASS_COUNTS
@pytest.mark.parametrize("cached", [False, True])
def test_a_cuda_graph_replays_inference(class_count, cached):
    x, y = (tensor.cuda() for tensor in sample_clusters(class_count, per_class=2))
    head = EGLayer(16, create_knowledge(class_count), cached=cached, device="cuda").eval()
    head.update(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = head(x + 1)
        with torch.cuda.graph(graph):
            out = head(x)
    x += 1
    graph.replay()
    assert_close(out, expected, atol=1e-4, rtol=0)


def test_inductor_compiles_a_training_step():
    torch.compiler.reset()
    x, y = (tensor.cuda() for tensor in sample_clusters())
    head = EGLayer(16, create_knowledge(), device="cuda")
    eager = copy.deepcopy(head)
    compiled = torch.compile(head, fullgraph=True)
    for _ in range(3):
        head.loss(compiled(x), y).backward()
        eager.loss(eager(x), y).backward()
    assert_close([p.grad for p in head.parameters()], [p.grad for p in eager.parameters()], atol=1e-3, rtol=1e-3)
    assert_close(head.prototypes, eager.prototypes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_conv_agrees_with_the_cpu(dtype):
    conv, x, edge_index, weight = EpistemicConv(8, 4), torch.randn(50, 8), torch.randint(50, (2, 900)), torch.rand(900)
    results = []
    for device in ("cpu", "cuda"):
        inputs = x.to(device, dtype).requires_grad_(), weight.to(device).requires_grad_()
        out = conv.to(device, dtype)(inputs[0], edge_index.to(device), inputs[1])
        results.append([tensor.float().cpu() for tensor in (out, *torch.autograd.grad(out.square().sum(), inputs))])
    assert_close(*results, atol=1e-4 if dtype == torch.float32 else 0.03, rtol=0.02)
