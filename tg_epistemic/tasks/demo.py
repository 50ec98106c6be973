"""A node-classification run that requires no data directory and no download."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from tg_epistemic.data.graphs import LabelledGraph, read_graph
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.node import run_node_classification

_METHODS = ("gcn", "appnp", "zero-shot-propagated", "eg", "eg-no-edges")
_NUM_NEIGHBORS = 5
# The lit segments of each digit on a seven-segment display: clockwise from the top, then the middle one.
_SEGMENTS = {
    "zero": "abcdef",
    "one": "bc",
    "two": "abdeg",
    "three": "abcdg",
    "four": "bcfg",
    "five": "acdfg",
    "six": "acdefg",
    "seven": "abc",
    "eight": "abcdefg",
    "nine": "abcdfg",
}
# Each segment's rows and columns in an 8 x 8 image.
_SEGMENT_PIXELS = {
    "a": (slice(0, 2), slice(2, 6)),
    "b": (slice(1, 4), slice(5, 7)),
    "c": (slice(4, 7), slice(5, 7)),
    "d": (slice(6, 8), slice(2, 6)),
    "e": (slice(4, 7), slice(1, 3)),
    "f": (slice(1, 4), slice(1, 3)),
    "g": (slice(3, 5), slice(2, 6)),
}


def _draw_digit(segments: str) -> Tensor:
    image = torch.zeros(8, 8)
    for segment in segments:
        image[_SEGMENT_PIXELS[segment]] = 1
    return image.flatten()


def build_digits_graph() -> LabelledGraph:
    """Links each of scikit-learn's handwritten digits to its 5 nearest neighbours.

    A class's vector is its digit on a seven-segment display, so the knowledge is aligned with the pixels.
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    x = torch.tensor(digits.data).float() / 16
    neighbors = torch.cdist(x, x).fill_diagonal_(torch.inf).topk(_NUM_NEIGHBORS, largest=False).indices
    edge_index = torch.stack([neighbors.flatten(), torch.arange(len(x)).repeat_interleave(_NUM_NEIGHBORS)])
    graph = read_graph(Data(x, edge_index, y=torch.tensor(digits.target), class_names=list(_SEGMENTS)))
    vectors = torch.stack([_draw_digit(segments) for segments in _SEGMENTS.values()])
    return replace(graph, knowledge=KnowledgeGraph.from_embeddings(vectors, _SEGMENTS, aligned=True))


def run_demo(**options: Any) -> Experiment:
    """Compares `NodeClassifier` with standard node classifiers on the graph of `build_digits_graph`."""
    return run_node_classification({"digits": build_digits_graph()}, _METHODS, (0, 1, 5), seeds=3, **options)
