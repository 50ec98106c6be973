"""The graph of unlabelled samples and classes, and the messages that pass over it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from tg_epistemic.nn.functional import divide_or_zero
from tg_epistemic.utils.seeding import sample_permutation

_CLASS_BLOCK_SIZE = 128  # Bounds the memory of labels as dense node features.
_MIN_LABEL_WEIGHT = 1e-3


class TargetGraph(NamedTuple):
    """Each sample has edges from its neighbours, and edges to a few candidate classes.

    Soft labels have the shape of `candidates`, and are the weights of the edges to the classes.
    """

    x: Tensor  # [samples, channels]
    edge_index: Tensor
    edge_weight: Tensor
    candidates: Tensor  # [samples, candidates], the most probable first.
    class_count: int
    conv: nn.Module

    def smooth_labels(self, labels: Tensor, steps: int) -> Tensor:
        """Mixes each sample's soft label with those of its neighbours."""
        smoothed = torch.zeros_like(labels)
        for start in range(0, self.class_count, _CLASS_BLOCK_SIZE):
            width = min(_CLASS_BLOCK_SIZE, self.class_count - start)
            in_block = (self.candidates >= start) & (self.candidates < start + width)
            columns = (self.candidates - start) * in_block
            dense = labels.new_zeros(len(labels), width).scatter_add_(1, columns, labels * in_block)
            for _ in range(steps):
                dense = self.conv(dense, self.edge_index, self.edge_weight)
            smoothed += dense.gather(1, columns) * in_block
        return F.threshold(F.normalize(smoothed, p=1), _MIN_LABEL_WEIGHT, 0)

    def count_labels(self, labels: Tensor) -> Tensor:
        """Returns the weight that arrives at each class."""
        return labels.new_zeros(self.class_count).index_add_(0, self.candidates.flatten(), labels.flatten())

    def average_features(self, labels: Tensor) -> Tensor:
        """Returns each class's mean. The aggregate of a constant message cancels the conv's normalisation."""
        edges = self._build_class_edges(labels)
        size = (len(self.x), self.class_count)
        sums = self.conv((self.x, None), *edges, size=size)
        return divide_or_zero(sums, self.conv((torch.ones_like(self.x[:, :1]), None), *edges, size=size))

    def multiply_candidates(self, rows: Tensor) -> Tensor:
        """Returns the dot product of each sample with the `rows` of its candidates."""
        blocks = zip(self.x.split(1024), self.candidates.split(1024), strict=True)
        return torch.cat([(x @ rows.T).gather(1, candidates) for x, candidates in blocks])

    def to_data(self, labels: Tensor, class_features: Tensor) -> Data:
        (samples, classes), weight = self._build_class_edges(labels)
        x = torch.cat([self.x, class_features])
        return Data(
            x=x,
            edge_index=torch.cat([self.edge_index, torch.stack([samples, classes + len(self.x)])], 1),
            edge_weight=torch.cat([self.edge_weight, weight]),
            is_class=torch.arange(len(x), device=x.device) >= len(self.x),
        )

    def _build_class_edges(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        samples, columns = labels.nonzero(as_tuple=True)
        return torch.stack([samples, self.candidates[samples, columns]]), labels[samples, columns]


def subsample_rows(x: Tensor, row_count: int = 1024) -> Tensor:
    """Returns a fixed random subset of at most `row_count` rows."""
    return x if len(x) <= row_count else x[sample_permutation(len(x), 0)[:row_count].to(x.device)]
