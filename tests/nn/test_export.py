"""A trained head outside Python: `torch.export` and ONNX."""

import pytest
import torch
from samples import create_knowledge, sample_clusters
from torch.testing import assert_close

from tg_epistemic import EGLayer, KnowledgeGraph, LPLayer, fit_head

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning:torch.onnx",
)


def train_head(head):
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    for seed in range(3):
        x, y = sample_clusters(seed=seed)
        optimizer.zero_grad()
        head.loss(head(x), y).backward()
        optimizer.step()
    return head.eval()


def add_class(head):
    head.add_classes(["new"], torch.randn(1, head.knowledge.embeddings.size(1)))
    return head


def adapt_head(head):
    head.adapt(sample_clusters(seed=5)[0] + 1)
    return head


def build_aligned_head():
    return EGLayer(16, KnowledgeGraph.from_embeddings(sample_clusters(per_class=1)[0], aligned=True))


HEADS = {
    "dense": lambda: train_head(EGLayer(16, create_knowledge())),
    "sparse": lambda: train_head(EGLayer(16, create_knowledge(), neighbors=3)),
    "fitted": lambda: fit_head(EGLayer(16, create_knowledge()), *sample_clusters()),
    "zero-shot": lambda: build_aligned_head().eval(),
    "aligned and extended": lambda: add_class(train_head(build_aligned_head())),
    "adapted and extended": lambda: add_class(adapt_head(train_head(EGLayer(16, create_knowledge())))),
    "paper": lambda: train_head(EGLayer.paper(16, create_knowledge(), sigma=3.0)),
    "lp": lambda: train_head(LPLayer(16, create_knowledge())),
}


def assert_same_logits(exported, head):
    for size in (1, 4, 60):
        x = sample_clusters(seed=7)[0][:size]
        assert_close(exported(x), head(x), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", HEADS)
def test_onnx_with_a_dynamic_batch(kind):
    head = HEADS[kind]()
    torch.onnx.export(
        head, (sample_clusters()[0][:4],), "head.onnx", input_names=["x"], verbose=False, dynamic_shapes=({0: "batch"},)
    )
    session = pytest.importorskip("onnxruntime").InferenceSession("head.onnx")
    assert_same_logits(lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), head)
