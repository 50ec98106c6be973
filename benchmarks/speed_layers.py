"""Speed cases for the layers. Each returns its contenders, ours first."""

import os
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.io import read_npz
from torch_geometric.nn import GCNConv
from torch_geometric.utils import dense_to_sparse

from benchmarks.baselines import DenseEquations, FullGraphDGP
from tg_epistemic import DGP, GCNZ, SGCN, EGLayer, Hierarchy, KnowledgeGraph, fit_head
from tg_epistemic.backbones import ResNet12
from tg_epistemic.methods.vision_language import ProKeR
from tg_epistemic.nn import DGPConv, EpistemicConv, classifier_loss
from tg_epistemic.transforms import GaussianEdges

CHANNELS, VECTOR_WIDTH = 2048, 300


def get_data_directory():
    return Path(os.environ["TG_EPISTEMIC_DATA"])


def build_filled_head(classes, channels=CHANNELS, **options):
    head = EGLayer(channels, KnowledgeGraph.from_embeddings(torch.randn(classes, VECTOR_WIDTH)), **options)
    nn.init.normal_(head.scores.weight, std=0.01)  # As after training.
    head.update(torch.randn(classes, channels).relu(), torch.arange(classes))
    return head


def make_step(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def compare_heads(classes, batch, training):
    head = build_filled_head(classes)
    models = {"ours": head, "`nn.Linear`": nn.Linear(CHANNELS, classes)}
    if classes == 1000 and batch == 128:
        models["the same layer and graph with `GCNConv`"] = build_filled_head(classes, conv=GCNConv)
        models["the paper's equations as matrices"] = DenseEquations(head.prototypes, head.knowledge.embeddings)
    x = torch.randn(batch, CHANNELS).relu().requires_grad_(training)  # A backbone needs the features' gradient.
    if not training:
        models["ours with `cached=True`"] = build_filled_head(classes, cached=True)
        contenders = {name: partial(torch.no_grad()(model.eval()), x) for name, model in models.items()}
        contenders["ours with `cached=True`"]()
        return contenders

    def loss(model):
        y = torch.randint(classes, (batch,))
        return model.loss(model(x), y, x) if hasattr(model, "loss") else F.cross_entropy(model(x), y)

    steps = {name: make_step(model, partial(loss, model)) for name, model in models.items()}
    # Whole cycles of the class graph's refresh, so that its cost is in the mean.
    step_count = max(10, -(-4 * classes // batch)) if classes > 256 and 100 < batch < 1000 else 1
    return {name: partial(repeat_calls, step, step_count if name == "ours" else 1) for name, step in steps.items()}


def repeat_calls(function, count):
    for _ in range(count):
        function()
    return count


def compare_gcn_training():
    """200 steps of a two-layer GCN on Cora's bag of words, with 140 labels."""
    data = read_npz(get_data_directory() / "graphs/cora.npz").to(torch.get_default_device())
    mask = torch.arange(data.num_nodes) < 140
    knowledge = KnowledgeGraph.from_embeddings(torch.randn(7, VECTOR_WIDTH))

    def train(head):
        first, second = GCNConv(data.num_features, 32, cached=True), GCNConv(32, 32, cached=True)
        model = nn.ModuleList([first, second, head])
        optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
        for _ in range(200):
            optimizer.zero_grad()
            hidden = F.dropout(first(data.x, data.edge_index).relu())
            getattr(head, "loss", F.cross_entropy)(head(second(hidden, data.edge_index))[mask], data.y[mask]).backward()
            optimizer.step()

    return {"ours": lambda: train(EGLayer(32, knowledge)), "`nn.Linear`": lambda: train(nn.Linear(32, 7))}


def compare_resnet12_steps():
    network, head = nn.Sequential(ResNet12(), nn.Linear(512, 64)), build_filled_head(64, 512)
    images, y = torch.randn(64, 3, 80, 80).to(memory_format=torch.channels_last), torch.arange(64)
    x = torch.randn(64, 512, requires_grad=True)
    whole = torch.autocast("cpu", torch.bfloat16)(lambda: F.cross_entropy(network(images), y))
    return {
        "ours": make_step(head, lambda: head.loss(head(x), y)),
        "the whole step with `nn.Linear`, bfloat16": make_step(network.to(memory_format=torch.channels_last), whole),
    }


def compare_convs(kind, nodes):
    x, index = torch.randn(nodes, 128), torch.randint(nodes, (2, 20 * nodes))
    weight, ours, theirs = torch.rand(20 * nodes, requires_grad=True), kind(128, 128), GCNConv(128, 128)
    extra = [torch.randint(5, (20 * nodes,))] if kind is DGPConv else []
    return {
        "ours": lambda: ours(x, index, *extra, weight).sum().backward(),
        "`GCNConv`": lambda: theirs(x, index, weight).sum().backward(),
    }


def compare_gaussian_edges(nodes, channels=300):
    x = torch.randn(nodes, channels)

    def by_hand():
        nearest = torch.exp(-torch.cdist(x, x).square() / 500).topk(17)
        return dense_to_sparse(torch.zeros(nodes, nodes).scatter(1, nearest.indices, nearest.values))

    baseline = {"`cdist`, `topk`, `dense_to_sparse`": by_hand} if nodes <= 10_000 else {}
    return {"ours": lambda: GaussianEdges(k=16)(Data(x))} | baseline


def random_hierarchy(nodes):
    """Each node's parent is about a third as far down the list."""
    parents = (torch.arange(1, nodes) * (0.2 + 0.3 * torch.rand(nodes - 1))).long()
    return list(zip(map(str, range(1, nodes)), map(str, parents.tolist()), strict=True))


def compare_propagation(kind, nodes=None):
    if nodes:
        hierarchy, seen = Hierarchy.from_edges(random_hierarchy(nodes)), nodes - 1 - torch.arange(1000) * 100
    else:
        hierarchy, seen = (
            Hierarchy.from_file(get_data_directory() / "lists/imagenet-graph-nodes.txt"),
            torch.arange(1000),
        )
    x, target = torch.randn(len(hierarchy), VECTOR_WIDTH), F.normalize(torch.randn(1000, CHANNELS + 1))
    models = {"ours": kind(VECTOR_WIDTH, CHANNELS + 1, hierarchy)}
    if kind is DGP and not nodes:
        models["full graph, `torch.sparse`"] = FullGraphDGP(models["ours"])

    def step(model):
        optimizer = torch.optim.Adam(model.parameters(), weight_decay=5e-4, fused=True)
        return make_step(model, lambda: classifier_loss(model(x, seen), target), optimizer)

    return {name: step(model) for name, model in models.items()}


def features(count, classes=31, spread=0.3):
    y = torch.arange(count) % classes
    return (spread * torch.randn(classes, CHANNELS)[y] + torch.randn(count, CHANNELS)).relu(), y


def time_adapt(count):
    head, (x, y) = build_filled_head(31), features(count)
    head.warm_start(x, y)
    return {"ours": lambda: (head.reset_adaptation(), head.adapt(x + 0.1))}


def time_add_classes(classes):
    head, vectors = build_filled_head(classes), torch.randn(10, VECTOR_WIDTH)
    state = {name: value.clone() for name, value in head.state_dict().items()}
    return {"ours": lambda: (head.load_state_dict(state), head.add_classes(list("abcdefghij"), vectors))}


def compare_fit_head(count, spread):
    head, (x, y) = build_filled_head(31), features(count, spread=spread)
    return {
        "ours": lambda: fit_head(head, x, y),
        "tuned logistic regression": lambda: fit_head(nn.Linear(CHANNELS, 31), x, y),
    }


def compare_aligned_fit(classes=1000, channels=512):
    """Tuning ProKeR would repeat its solve for many settings, so one solve is the least that it can take."""
    text, y = F.normalize(torch.randn(classes, channels)), torch.arange(classes).repeat(16)
    x = F.normalize(
        0.15 * text[y] + 0.15 * F.normalize(torch.randn_like(text))[y] + F.normalize(torch.randn(len(y), channels))
    )
    head = EGLayer(channels, KnowledgeGraph.from_embeddings(text, aligned=True))
    proker = ProKeR(text, x, y)
    return {"ours": lambda: fit_head(head, x, y), "ProKeR, untuned": lambda: proker.create_scorer(beta=1, w=0.1)}


_SIZES = [(31, 1), (31, 256), (351, 256), (1000, 1), (1000, 128), (21841, 256)]
CASES = [
    *((f"`EGLayer` eval, {n:,} classes, batch {q}", compare_heads, n, q, False) for n, q in _SIZES),
    *((f"`EGLayer` step, {n:,} classes, batch {q}", compare_heads, n, q, True) for n, q in _SIZES),
    ("`EGLayer` step, 1,000 classes, batch 100,000", compare_heads, 1000, 100_000, True),
    ("`EGLayer` in a whole GCN training run on Cora", compare_gcn_training),
    ("`EGLayer`'s part of a ResNet-12 step, batch 64", compare_resnet12_steps),
    *(
        (f"`{k.__name__}`, {n:,} nodes, with backward", compare_convs, k, n)
        for k in (EpistemicConv, DGPConv)
        for n in (5000, 50_000)
    ),
    *((f"`GaussianEdges(k=16)`, {n:,} nodes", compare_gaussian_edges, n) for n in (1000, 10_000)),
    ("`GaussianEdges(k=16)`, 200,000 nodes of 64 channels", compare_gaussian_edges, 200_000, 64),
    *((f"`{kind.__name__}` step, 32,324 nodes", compare_propagation, kind) for kind in (DGP, SGCN, GCNZ)),
    ("`DGP` step, 300,000 nodes", compare_propagation, DGP, 300_000),
    *((f"`adapt`, {n:,} features", time_adapt, n) for n in (2817, 28_170)),
    *((f"`add_classes`, 10 onto {n:,}", time_add_classes, n) for n in (100, 1000)),
    *((f"`fit_head`, {n:,} features of separate classes", compare_fit_head, n, 0.3) for n in (2817, 28_170)),
    *((f"`fit_head`, {n:,} features of overlapping classes", compare_fit_head, n, 0.1) for n in (2817, 28_170)),
    ("`fit_head`, aligned, 1,000 classes with 16 labels each", compare_aligned_fit),
]
