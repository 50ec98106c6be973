"""Validation of the knowledge, features and labels that `NodeClassifier` takes."""

from numbers import Integral

import torch
from torch import Tensor
from torch_geometric.data import Data

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.relations import create_orthogonal_vectors
from tg_epistemic.utils.messages import format_items

MAX_NODES = 5_000_000
MAX_EDGES = 200_000_000
MAX_MATRIX_ENTRIES = 2**31  # Of the features, and of the logits.


def check_graph_size(node_count: int, edge_count: int, column_count: int) -> None:
    """Raises a `ValueError` past the limits. `column_count` is the larger of the channel and the class count."""
    if node_count > MAX_NODES or edge_count > MAX_EDGES or node_count * column_count > MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"A graph must have at most {MAX_NODES:,} nodes, {MAX_EDGES:,} edges and {MAX_MATRIX_ENTRIES:,} features "
            f"or logits (got {node_count:,}, {edge_count:,} and {node_count * column_count:,}). Fit on a subgraph, "
            "and predict on the batches of a `NeighborLoader`."
        )


def parse_knowledge(knowledge: KnowledgeGraph | int) -> KnowledgeGraph:
    """Returns `knowledge`, or for a class count a graph of unrelated classes."""
    if not isinstance(knowledge, KnowledgeGraph | Integral):
        raise TypeError(f"`knowledge` must be a KnowledgeGraph or a class count (got {type(knowledge).__name__}).")
    class_count = len(knowledge) if isinstance(knowledge, KnowledgeGraph) else int(knowledge)
    if class_count < 2:
        raise ValueError(f"`knowledge` must have at least 2 classes (got {class_count}).")
    if isinstance(knowledge, KnowledgeGraph):
        return knowledge
    return KnowledgeGraph.from_embeddings(create_orthogonal_vectors(class_count)).identity()


def parse_features(x: Tensor | None) -> Tensor:
    """Returns `x` as a dense matrix in at least float32."""
    if not isinstance(x, Tensor) or x.dim() != 2 or not x.size(1):
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"`x` must be a tensor of shape [nodes, channels] (got {found}).")
    check_graph_size(len(x), 0, x.size(1))
    x = x.to_dense().to(torch.promote_types(x.dtype, torch.float32))
    if invalid_rows := (~x.sum(1).isfinite()).nonzero().flatten().tolist():
        raise ValueError(f"`x` must be finite (got NaN or inf in the rows {format_items(invalid_rows)}).")
    return x


def parse_training_labels(data: Data, class_count: int) -> Tensor:
    """Returns `[nodes]` class indices, with -1 outside `data.train_mask`. No other label is read."""
    node_count = len(data.x)
    labels = torch.full((node_count,), -1, device=data.x.device)
    mask = data.get("train_mask")
    if mask is None:
        return labels
    if mask.shape == (node_count, 1):
        mask = mask.squeeze(1)
    if mask.dtype != torch.bool or mask.shape != (node_count,):
        raise ValueError(
            f"`data.train_mask` must be a boolean tensor of shape [{node_count}] (got {mask.dtype} "
            f"{list(mask.shape)}). If it has a column for each split, select one."
        )
    if not mask.any():
        return labels
    if data.y is None or data.y.shape not in ((node_count,), (node_count, 1)):
        shape = None if data.y is None else list(data.y.shape)
        raise ValueError(f"`data.y` must hold one class index for each of {node_count} nodes (got {shape}).")
    y = data.y[mask].flatten()
    is_valid = (y == y.long()) & (y.long() >= 0) & (y.long() < class_count)
    if not is_valid.all():
        found = format_items(y[~is_valid].unique().tolist())
        raise ValueError(f"`data.y[data.train_mask]` must be class indices from 0 to {class_count - 1} (got {found}).")
    labels[mask] = y.to(labels)
    return labels


def has_one_hot_ids(x: Tensor) -> bool:
    """Returns whether every node has channels of its own, which is the convention for a graph without features."""
    return x.size(1) >= len(x) and int(x.count_nonzero(0).max()) == 1


def check_training_data(x: Tensor, labels: Tensor, knowledge: KnowledgeGraph) -> None:
    """Raises a `ValueError` unless the features `x` and the training `labels` suffice for `knowledge`."""
    if len(x) < 2:
        raise ValueError(f"`data.x` must have at least 2 rows (got {len(x)}).")
    if torch.equal(x.amin(0), x.amax(0)):
        raise ValueError(
            "`data.x` must not have the same row for every node. "
            "For a graph without features, pass `torch.eye(num_nodes)`."
        )
    class_channels = knowledge.embeddings.size(1)
    if knowledge.aligned and x.size(1) != class_channels:
        raise ValueError(
            f"With aligned knowledge, `data.x` must have the class vectors' {class_channels} channels "
            f"(got {x.size(1)})."
        )
    if not knowledge.aligned and len(labels.unique()) < 2:
        raise ValueError(
            "Unless the knowledge is aligned, `data.train_mask` must select nodes of at least 2 classes "
            f"(got {len(labels.unique())})."
        )
