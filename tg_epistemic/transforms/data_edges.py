"""Reading and replacing the edges of PyG `Data`, in each of its formats."""

from collections.abc import Collection
from contextlib import suppress

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_edge_index

_EDGE_KEYS = ("edge_index", "edge_weight", "edge_attr", "edge_type", "adj_t", "adj")
# PyG recognises an edge attribute by its length, which these can have by coincidence.
_NON_EDGE_KEYS = ("x", "y", "pos", "batch", "ptr", "edge_label", "edge_label_index")


def get_edges(data: Data) -> tuple[Tensor | None, Tensor | None]:
    """Returns `edge_index` and the scalar edge weights, from `edge_index`, `adj_t` or `adj`. Either may be `None`."""
    if data.edge_index is not None:
        edge_index = data.edge_index.as_subclass(Tensor)
        weight = data.edge_attr if data.edge_weight is None else data.edge_weight
    elif "adj_t" in data:
        transposed_index, weight = _to_edge_list(data.adj_t)
        edge_index = transposed_index.flip(0)
    elif "adj" in data:
        edge_index, weight = _to_edge_list(data.adj)
    else:
        return None, None
    is_scalar = weight is not None and weight.numel() == edge_index.size(1)
    if data.edge_weight is not None and data.edge_index is not None and not is_scalar:
        raise ValueError(
            f"`edge_weight` must have one value for each of {edge_index.size(1)} edges (got {weight.numel()})."
        )
    return edge_index.long(), weight.flatten() if is_scalar else None


def _to_edge_list(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(matrix, Tensor):
        is_dense = matrix.layout == torch.strided
        matrix = matrix.to_sparse(2) if is_dense else matrix.to_sparse_coo().coalesce()
    return to_edge_index(matrix)


def find_edge_keys(data: Data) -> list[str]:
    """Returns the keys of the edges and of every attribute that has a value for each edge."""
    keys = {*data.edge_attrs(), *filter(data.__contains__, _EDGE_KEYS)}
    return sorted(keys.difference(_NON_EDGE_KEYS))


def update_edges(data: Data, attributes: dict[str, Tensor], removed_keys: Collection[str] = ()) -> Data:
    """Replaces attributes of the edges. A `Batch` is collated again, so that it can still be split into its graphs.

    Args:
        data: A graph or a batch, which is changed in place.
        attributes: Edge indices, whose keys end with `index`, and values, `[edges]`. The first is an edge index. All
            are for the same edges, which are ordered by graph.
        removed_keys: The attributes to delete first.
    """
    graphs = []
    if isinstance(data, Batch):
        with suppress(RuntimeError):  # It was not collated from a list, and so cannot be split anyway.
            graphs = data.to_data_list()
    for graph in (data, *graphs):
        for key in filter(graph.__contains__, removed_keys):
            del graph[key]
    data.update(attributes)
    if not graphs:
        return data
    sources = next(iter(attributes.values()))[0]
    edge_counts = data.batch[sources].bincount(minlength=len(graphs)).tolist()
    for key, value in attributes.items():
        for graph, part, offset in zip(graphs, value.split(edge_counts, dim=-1), data.ptr.tolist(), strict=False):
            graph[key] = part - offset if key.endswith("index") else part
    return Batch.from_data_list(graphs).update(data.to_dict())
