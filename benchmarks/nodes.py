"""Measures `NodeClassifier`: python -m benchmarks.nodes speed GRAPH ... | scaling | controls

A GRAPH is anything that `read_graph` reads. Times are CPU seconds, so run with one thread.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn.models import GCN

from tg_epistemic import KnowledgeGraph, NodeClassifier
from tg_epistemic.data import read_graph
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.tasks import run_node_classification
from tg_epistemic.utils.seeding import create_generator
from tg_epistemic.utils.tables import format_markdown

GCN_STEPS = 200
CONTROL_METHODS = ("mlp", "appnp", "eg", "eg-no-edges", "eg-shuffled")
# Nodes, directed edges and channels: arxiv2023's size, ogbn-arxiv's, and ten times arxiv2023's.
SIZES = ((34_000, 306_000, 384), (170_000, 1_200_000, 128), (340_000, 3_060_000, 384))


def measure_seconds(function, repeats):
    """Returns the shortest CPU time of several calls."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def select_shots(data, shots):
    ranks = sample_class_ranks(data.y + 1, create_generator(0))
    return Data(x=data.x, edge_index=data.edge_index, y=data.y, train_mask=(ranks < shots) & (data.y >= 0))


def measure_gcn_seconds(data, class_count):
    """Extrapolates from the fastest step of a two-layer GCN of width 64 with cached normalisation."""
    model = GCN(data.num_features, 64, 2, class_count, dropout=0.5, cached=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

    def run_step():
        optimizer.zero_grad()
        F.cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()

    return GCN_STEPS * measure_seconds(run_step, repeats=8)


def measure_speed(*paths):
    rows = [["Graph", "Nodes", "GCN, 200 steps", "`fit`, 1 label per class", "5", "20"]]
    for path in paths:
        graph = read_graph(path)
        gcn_seconds = measure_gcn_seconds(select_shots(graph.data, 20), len(graph.classes))
        model = NodeClassifier(graph.knowledge or len(graph.classes))
        row = [Path(path).stem, f"{graph.data.num_nodes:,}", f"{gcn_seconds:.1f} s"]
        for data in (select_shots(graph.data, shots) for shots in (1, 5, 20)):
            seconds = measure_seconds(lambda: model.fit(data), repeats=3 if data.num_nodes < 10_000 else 1)  # noqa: B023
            row.append(f"{seconds:.2f} s ({gcn_seconds / seconds:.1f}x)")
        rows.append(row)
    return rows


def sample_graph(node_count, edge_count, channels, class_count, homophily, class_radius=2.0, name_noise=0.0):
    """Returns a contextual stochastic block model with unit noise, and aligned vectors that are noisy class means."""
    generator = create_generator(0)
    means, errors = torch.randn(2, class_count, channels, generator=generator) * class_radius / channels**0.5
    y = torch.arange(node_count) % class_count
    x = torch.randn(node_count, channels, generator=generator)
    x.view(-1, class_count, channels).add_(means)
    sources, targets = torch.randint(node_count, (2, edge_count), generator=generator)
    is_within_class = torch.rand(edge_count, generator=generator) < homophily
    targets = torch.where(is_within_class, targets - y[targets] + y[sources], targets)
    knowledge = KnowledgeGraph.from_embeddings(means + name_noise * errors, aligned=True)
    return Data(x=x, y=y, edge_index=torch.stack([sources, targets])), knowledge


def measure_controls(shots=(0, 1, 5)):
    """Accuracy with 120 classes and few edges within them, beside baselines that have 500 validation labels."""
    rows = [["Homophily", "Method", *map(str, shots)]]
    for homophily in (0.0, 0.2):
        data, knowledge = sample_graph(2400, 12_000, 64, 120, homophily, class_radius=3.5, name_noise=1.0)
        for method in CONTROL_METHODS:
            cells = []
            for count in shots:
                if not count and method in ("mlp", "appnp", "eg-shuffled"):
                    cells.append("")
                    continue
                (result,) = run_node_classification(data, [method], [count], knowledge=knowledge).results
                cells.append(f"{result.metrics['accuracy']:.1f}")
            rows.append([str(homophily), method, *cells])
    return rows


def measure_synthetic_graph(node_count, edge_count, channels):
    """40 classes with 20 labels each, and a homophily of 0.6."""
    data, knowledge = sample_graph(node_count, edge_count, channels, class_count=40, homophily=0.6)
    data = select_shots(data, 20)
    model = NodeClassifier(knowledge)
    seconds = measure_seconds(lambda: model.fit(data), repeats=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{node_count:,}", f"{edge_count:,}", str(channels), f"{seconds:.1f} s", f"{peak:.1f} GB"]


def measure_scaling():
    """Each size runs in its own process, whose peak memory includes the libraries and the data."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [pool.submit(measure_synthetic_graph, *size).result() for size in SIZES]
    return [["Nodes", "Edges", "Channels", "`fit`", "Peak memory"], *rows]


if __name__ == "__main__":
    studies = {"speed": measure_speed, "scaling": measure_scaling, "controls": measure_controls}
    print(format_markdown(studies[sys.argv[1]](*sys.argv[2:])))
