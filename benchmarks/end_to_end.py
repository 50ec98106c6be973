"""EGLayer beside nn.Linear, both trained with a GNN: python -m benchmarks.end_to_end GRAPHS [SEEDS] [PROCESSES]

GRAPHS holds `cora`, `cora70` and `arxiv2023` as `read_graph` reads them, and Cora's bag of words as `cora_words.npz`
or `cora.npz`. The encoder has two layers of width 32, and is trained for 200 steps with Adam at 0.01, a weight decay
of 5e-4 and dropout of 0.5. The last step is tested on all other nodes.
"""

import multiprocessing
import sys
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import APPNP, GATConv, GCNConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import k_hop_subgraph, to_torch_csr_tensor, to_undirected

from tg_epistemic import EGLayer, KnowledgeGraph
from tg_epistemic.data import read_graph
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.utils.seeding import create_generator

WIDTH = 32
STEP_COUNT = 200
LONG_TAIL = 0  # In place of a label count: 50 labels for the largest class, falling geometrically to 2.


class EdgelessConv(nn.Linear):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, bias=False)
        nn.init.xavier_uniform_(self.weight)

    def forward(self, x, edge_index, edge_weight):
        return super().forward(x)


HEADS = {
    "linear": lambda knowledge, seed: nn.Linear(WIDTH, len(knowledge)),
    "eg": lambda knowledge, seed: EGLayer(WIDTH, knowledge),
    "shuffled": lambda knowledge, seed: EGLayer(WIDTH, knowledge.shuffled(seed)),
    "zero kernel": lambda knowledge, seed: EGLayer(WIDTH, knowledge, kernel=lambda a, b: a.new_zeros(len(a), len(b))),
    "edgeless conv": lambda knowledge, seed: EGLayer(WIDTH, knowledge, conv=EdgelessConv),
}


class Encoder(nn.Module):
    def __init__(self, name, in_channels, has_last_relu):
        super().__init__()
        self.has_last_relu = has_last_relu
        layer = {"GCN": lambda *widths: GCNConv(*widths, normalize=False), "SAGE": SAGEConv, "GAT": GATConv}.get(
            name, nn.Linear
        )
        self.layers = nn.ModuleList([layer(in_channels, WIDTH), layer(WIDTH, WIDTH)])

    def forward(self, x, graph, select_rows):
        x = self.layers[1](F.dropout(self.layers[0](x, *graph).relu(), 0.5, self.training), *graph)
        x = select_rows(x)
        return x.relu() if self.has_last_relu else x


@cache
def load_graph(directory, name):
    candidates = {"cora_words": ["cora_words.npz", "cora.npz"]}.get(name, [name, f"{name}.npz"])
    graph = read_graph(next(path for file in candidates if (path := Path(directory, file)).exists()))
    data = graph.data
    vectors = torch.randn(7, 100, generator=create_generator(0)) if name == "cora_words" else graph.knowledge.embeddings
    knowledge = KnowledgeGraph.from_embeddings(vectors)  # Not aligned: the head reads the encoder's output.
    return data.x.float(), to_undirected(data.edge_index), data.y, knowledge


def prepare_inputs(encoder_name, x, edge_index, train, test):
    """The encoder's arguments. Those for training compute only what reaches the loss, with the same gradients."""
    graph = (edge_index,) if encoder_name in ("SAGE", "GAT") else gcn_norm(edge_index, num_nodes=len(x))
    if encoder_name == "APPNP":
        adj_t = to_torch_csr_tensor(*graph, size=len(x))
        appnp = APPNP(10, 0.1, normalize=False)
        train_rows = appnp(F.one_hot(train, len(x)).T.float().contiguous(), adj_t).T  # The matrix is symmetric.
        return (x, (), lambda hidden: train_rows @ hidden), (x, (), lambda hidden: appnp(hidden, adj_t)[test])
    subset, edges, rows, edge_mask = k_hop_subgraph(train, 2, graph[0], True, len(x), directed=True)
    subgraph = (edges, *(weight[edge_mask] for weight in graph[1:]))
    return (x[subset], subgraph, lambda hidden: hidden[rows]), (x, graph, lambda hidden: hidden[test])


def measure_accuracy(directory, name, encoder_name, has_last_relu, label_count, head_name, seed):
    """The accuracy in percent, or the balanced accuracy for long-tailed labels."""
    x, edge_index, y, knowledge = load_graph(directory, name)
    nodes = (y >= 0).nonzero().squeeze(1)
    sizes = y[nodes].bincount(minlength=len(knowledge))
    limits = torch.full_like(sizes, label_count)
    if label_count == LONG_TAIL:
        limits = (50 * 0.04 ** (sizes.argsort(descending=True).argsort() / (len(sizes) - 1))).round()
    is_train = sample_class_ranks(y[nodes], create_generator(seed)) < limits.minimum(sizes // 2)[y[nodes]]
    train, test = nodes[is_train], nodes[~is_train]
    training_inputs, test_inputs = prepare_inputs(encoder_name, x, edge_index, train, test)

    torch.manual_seed(seed)
    encoder = Encoder(encoder_name, x.size(1), has_last_relu)
    head = HEADS[head_name](knowledge, seed)
    model = nn.ModuleList([encoder, head])
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4, fused=True)
    torch.manual_seed(seed)  # Every head meets the same dropout masks.
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        getattr(head, "loss", F.cross_entropy)(head(encoder(*training_inputs)), y[train]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        is_right = (head(encoder(*test_inputs)).argmax(1) == y[test]).float()
    if label_count == LONG_TAIL:
        return 100 * fmean(is_right[y[test] == label].mean() for label in y[test].unique())
    return 100 * is_right.mean().item()


def list_cells():
    """Each graph, encoder, last ReLU and label count, with the heads to compare there."""
    for name, encoder, has_relu, count in product(
        ("cora_words", "cora70"), ("GCN", "SAGE", "GAT", "APPNP"), (False, True), (1, 3, 20)
    ):
        has_controls = name == "cora70" and encoder == "GCN" and count < 20
        yield (name, encoder, has_relu, count), list(HEADS) if has_controls else ["linear", "eg"]
    for count in (1, 3, 20):
        yield ("arxiv2023", "GCN", True, count), ["linear", "eg"]
    for name, has_relu in product(("cora_words", "cora", "cora70"), (False, True)):
        yield (name, "GCN", has_relu, LONG_TAIL), ["linear", "eg"]


def initialize_worker():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Weight decay drives unused weights towards 0.


def main(directory, seed_count=5, process_count=2):
    seeds = range(int(seed_count))
    print("| Graph | Encoder | Last ReLU | Labels |", " | ".join(HEADS), "|")
    with multiprocessing.get_context("fork").Pool(int(process_count), initialize_worker) as pool:
        jobs = [
            (
                cell,
                [
                    [pool.apply_async(measure_accuracy, (directory, *cell, head, seed)) for seed in seeds]
                    for head in heads
                ],
            )
            for cell, heads in list_cells()
        ]
        for cell, columns in jobs:
            means = [f"{fmean(job.get() for job in column):.1f}" for column in columns]
            print("|", " | ".join([*map(str, cell[:3]), str(cell[3] or "long tail"), *means]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
