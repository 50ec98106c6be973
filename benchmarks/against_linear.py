"""EGLayer beside the linear head that it replaces: python -m benchmarks.against_linear features|end-to-end [CORA]

The class vectors are random, so the knowledge cannot help. CORA is the file cora.npz.
"""

import sys
from itertools import product
from statistics import fmean

import networkx as nx
import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.io import read_npz
from torch_geometric.nn import GINConv, global_mean_pool
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import from_networkx

from tg_epistemic import EGLayer, KnowledgeGraph, fit_head
from tg_epistemic.data.splits import sample_class_ranks, sample_holdout_mask
from tg_epistemic.utils.seeding import create_generator

WIDTH = 32


def compute_accuracy(logits, y):
    return 100 * (logits.argmax(1) == y).float().mean().item()


def print_row(*cells):
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def make_head(kind, channels, knowledge):
    if kind == "linear":
        return nn.Linear(channels, len(knowledge))
    return EGLayer(channels, knowledge)


def sample_knowledge(classes, seed):
    return KnowledgeGraph.from_embeddings(torch.randn(classes, 100, generator=create_generator(seed, 1)))


def from_sklearn(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return torch.tensor(x).float(), torch.tensor(y)


def sample_clusters(classes, channels, spread, each=100):
    y = torch.arange(classes).repeat(each)
    return spread * torch.randn(classes, channels)[y] + torch.randn(len(y), channels), y


def transform_features(data, change):
    return change(*data), data[1]


def replace_first_channel(x, values):
    return torch.cat([values.view(-1, 1), x[:, 1:]], 1)


FEATURES = {
    "wine": lambda: from_sklearn("wine"),
    "iris": lambda: from_sklearn("iris"),
    "digits": lambda: from_sklearn("digits"),
    "breast cancer": lambda: from_sklearn("breast_cancer"),
    "one noise channel scaled by 100": lambda: transform_features(
        sample_clusters(10, 64, 0.6), lambda x, y: replace_first_channel(x, 100 * torch.randn(len(y)))
    ),
    "five ordered grades": lambda: transform_features(
        sample_clusters(5, 16, 0), lambda x, y: replace_first_channel(x, x[:, 0] + 6 * y)
    ),
    "500 classes, 5 samples each": lambda: sample_clusters(500, 512, 0.4, each=10),
    "heavy tails": lambda: transform_features(
        sample_clusters(10, 32, 0.8), lambda x, y: x * torch.randn(len(y), 1).exp() + 3
    ),
    "three clusters per class": lambda: (lambda x, y: (x, y % 4))(*sample_clusters(12, 10, 2, each=40)),
    "sparse counts": lambda: transform_features(
        sample_clusters(8, 300, 0.7), lambda x, y: torch.poisson((x - 3).exp())
    ),
}


def compare_on_features():
    """fit_head on half of the samples, or on one or three per class."""
    print_row("Features", *(f"{kind}, {labels}" for labels in ("half", "3", "1") for kind in ("eg", "linear")))
    for title, make in FEATURES.items():
        found = {}
        for seed, shots, kind in product(range(5), (None, 3, 1), ("eg", "linear")):
            torch.manual_seed(seed)
            x, y = make()
            test = (
                sample_holdout_mask(y, 0.5, create_generator(seed))
                if shots is None
                else sample_class_ranks(y, create_generator(seed)) >= shots
            )
            head = make_head(kind, x.size(1), sample_knowledge(int(y.max()) + 1, seed))
            found.setdefault((shots, kind), []).append(
                compute_accuracy(fit_head(head, x[~test], y[~test])(x[test]), y[test])
            )
        print_row(title, *map(fmean, found.values()))


def train_modules(
    modules, head, logits, y, steps=100, make_optimizer=lambda p: torch.optim.Adam(p, 0.01, weight_decay=5e-4)
):
    model = nn.ModuleList([*modules, head])
    optimizer, loss = make_optimizer(model.parameters()), getattr(head, "loss", F.cross_entropy)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(logits(), y).backward()
        optimizer.step()
    model.eval()


def measure_propagated_logits(graph, kind, seed):
    """A @ head(dropout(relu(A @ X @ W))), with 20 labels per class."""
    torch.manual_seed(seed)
    adjacency = torch.sparse_coo_tensor(*gcn_norm(graph.edge_index), check_invariants=False).coalesce()
    known, first = (
        sample_class_ranks(graph.y, create_generator(seed)) < 20,
        nn.Linear(graph.num_features, WIDTH, bias=False),
    )
    head, x = make_head(kind, WIDTH, sample_knowledge(7, seed)), adjacency @ graph.x

    def logits():
        return adjacency @ head(F.dropout(first(x).relu(), 0.5, first.training))

    train_modules([first], head, lambda: logits()[known], graph.y[known], 100, lambda p: torch.optim.Adam(p, 0.01))
    return compute_accuracy(logits()[~known], graph.y[~known])


def measure_graph_classification(kind, seed):
    """A two-layer GIN with mean pooling tells cycles, stars, wheels and ladders apart."""
    torch.manual_seed(seed)
    makers = nx.cycle_graph, nx.star_graph, nx.wheel_graph, nx.ladder_graph
    batches = [Batch.from_data_list([from_networkx(m(n)) for n in range(k, 30, 2) for m in makers]) for k in (6, 7)]
    y = torch.arange(batches[0].num_graphs) % 4
    convs = [GINConv(nn.Sequential(nn.Linear(c, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))) for c in (1, WIDTH)]
    head = make_head(kind, WIDTH, sample_knowledge(4, seed))

    def logits(batch):
        x = torch.ones(batch.num_nodes, 1)
        for conv in convs:
            x = conv(x, batch.edge_index).relu()
        return head(global_mean_pool(x, batch.batch))

    train_modules(convs, head, lambda: logits(batches[0]), y, 200, lambda p: torch.optim.Adam(p, 0.01))
    return compute_accuracy(logits(batches[1]), y)


def measure_perceptron(kind, seed, make_optimizer):
    """A hidden layer on scikit-learn's digits, in batches of 64."""
    torch.manual_seed(seed)
    (x, y), encoder = from_sklearn("digits"), nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU())
    head, test = (
        make_head(kind, WIDTH, sample_knowledge(10, seed)),
        sample_holdout_mask(y, 0.5, create_generator(seed)),
    )
    optimizer = make_optimizer([*encoder.parameters(), *head.parameters()])
    for rows in (~test).nonzero()[torch.randint(int((~test).sum()), (400, 64), generator=create_generator(seed)), 0]:
        optimizer.zero_grad()
        getattr(head, "loss", F.cross_entropy)(head(encoder(x[rows] / 16)), y[rows]).backward()
        optimizer.step()
    return compute_accuracy(head.eval()(encoder(x[test] / 16)), y[test])


def compare_end_to_end(path):
    graph = read_npz(path)
    cases = {
        "Cora, logits propagated over the graph": lambda kind, seed: measure_propagated_logits(graph, kind, seed),
        "GIN on four kinds of graphs": measure_graph_classification,
        "Perceptron on digits, Adam": lambda *run: measure_perceptron(*run, lambda p: torch.optim.Adam(p, 3e-3)),
        "Perceptron on digits, SGD": lambda *run: measure_perceptron(
            *run, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)
        ),
    }
    print_row("Model", "eg", "linear")
    for title, run in cases.items():
        print_row(title, *(fmean(run(kind, seed) for seed in range(5)) for kind in ("eg", "linear")))


if __name__ == "__main__":
    {"features": compare_on_features, "end-to-end": compare_end_to_end}[sys.argv[1]](*sys.argv[2:])
