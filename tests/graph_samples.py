"""Small graphs and a text encoder for the tests of node classification."""

import numpy as np
import torch
from torch_geometric.data import Data

from tg_epistemic import KnowledgeGraph

CLASSES = ["ant", "bee", "cat", "dog"]


def make_graph(class_size=30, noise=1.0, seed=0):
    """Returns a homophilous graph and its aligned knowledge. Feature 0 identifies the node."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(4).repeat(class_size)
    centers = torch.eye(12)[1:5] * 2
    x = centers[y] + noise * torch.randn(len(y), 12, generator=generator)
    x[:, 0] = torch.arange(len(y)) / 1000
    probabilities = torch.where(y[:, None] == y, 4 / class_size, 0.1 / class_size)
    edge_index = (torch.rand(probabilities.shape, generator=generator) < probabilities).nonzero().T
    return Data(x, edge_index, y=y), KnowledgeGraph.from_embeddings(centers, CLASSES, aligned=True)


def get_node_ids(x):
    return set((x[:, 0] * 1000).round().long().tolist())


class WordEncoder:
    """Embeds a text as the sum of a fixed random vector for each of its words, and records the texts."""

    max_seq_length = 128

    def __init__(self):
        self.texts = []

    def encode(self, texts, **_):
        self.texts += texts
        words = (text.lower().replace(",", " ").replace(":", " ").split() or ["-"] for text in texts)
        return np.array([sum(np.random.default_rng(list(w.encode())).normal(size=32) for w in row) for row in words])


def write_graph_tables(directory, class_size=12, with_edges=True):
    """Writes a graph whose texts contain their class's name. Every fourth node of a class has a label."""
    directory.mkdir(parents=True)
    nodes = [
        (f"{name}-{i}", name if i % 4 == 0 else "", f"{name} word{i}") for name in CLASSES for i in range(class_size)
    ]
    (directory / "nodes.csv").write_text("id,label,text\n" + "".join(f"{','.join(row)}\n" for row in nodes))
    if with_edges:
        edges = [f"{name}-{i},{name}-{i + 1}\n" for name in CLASSES for i in range(class_size - 1)]
        (directory / "edges.csv").write_text("source,target\n" + "".join(edges))
    return directory
