"""A head's three graphs as weights on pairs of classes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from tg_epistemic.nn import EGLayer


class ClassPairs(NamedTuple):
    classes: Tensor  # [2, pairs], the smaller class number first.
    weights: Tensor  # [pairs, 3]: in the local, the enhanced and the global graph. Each one's strongest is 1.


class Disagreement(NamedTuple):
    """Two classes, and how similar they are. The most similar pair has a similarity of 1.

    Attributes:
        first: The name of one class.
        second: The name of the other.
        visual: Their visual similarity, which is their edge in the local graph.
        semantic: Their semantic similarity, which is their edge in the global graph.
    """

    first: str
    second: str
    visual: float
    semantic: float


@torch.no_grad()
def compute_class_pairs(head: EGLayer) -> ClassPairs:
    graphs: list[Data] = [
        head.local_graph(),
        head.enhanced_graph(),
        head.knowledge.to_data(head.neighbor_lists.sources.size(1) or None),
    ]
    indices = []
    weights = []
    for column, graph in enumerate(graphs):
        index = graph.edge_index.cpu()
        weight = graph.edge_weight.float().cpu()
        is_off_diagonal = index[0] != index[1]
        indices.append(index[:, is_off_diagonal].sort(0).values)
        weights.append(weight[is_off_diagonal].unsqueeze(1) * torch.eye(3)[column])
    index, weight = coalesce(torch.cat(indices, 1), torch.cat(weights), len(head.prototypes), reduce="max")
    return ClassPairs(index, (weight / weight.amax(0)).nan_to_num() if len(weight) else weight)


def disagreements(head: EGLayer, count: int = 10) -> list[Disagreement]:
    """Returns the pairs of classes whose visual and semantic similarity differ most.

    Args:
        head: A trained head. Its classes without samples are ignored.
        count: The number of pairs.
    """
    index, weights = compute_class_pairs(head)
    names = head.names
    with_samples = (head.memory.counts.cpu()[index] > 0).all(0)
    index = index[:, with_samples]
    weights = weights[with_samples]
    top = (weights[:, 0] - weights[:, 2]).abs().topk(min(count, len(weights))).indices
    pairs = zip(index.T[top].tolist(), weights[top].tolist(), strict=True)
    return [Disagreement(names[i], names[j], visual, semantic) for (i, j), (visual, _, semantic) in pairs]
