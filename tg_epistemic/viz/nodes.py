"""A sample of a graph's nodes, coloured by class."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import networkx as nx
import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.sparse import csr_array
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import to_scipy_sparse_matrix

from tg_epistemic.nn.neighborhood import to_undirected_edges
from tg_epistemic.utils.messages import check_positive
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.viz.canvas import COLORS, create_figure

MAX_DRAWN_NODES = 2000
_MAX_SAMPLED_NEIGHBORS = 4
_OTHER_COLOR = "#c8c8c8"


def plot_nodes(
    data: Data, labels: Tensor, classes: Sequence[str], path: PathLike | None = None, max_nodes: int = 400
) -> Figure:
    """Draws a connected sample of a graph, with a colour for each of the sample's 18 most frequent classes.

    The layout is t-SNE of the shortest-path distances or, for a graph without edges, of the features.

    Args:
        data: Has `x`, and optionally `edge_index`. The nodes in its `train_mask`, if any, are outlined.
        labels: Each node's class index, such as the predicted one, `[num_nodes]`.
        classes: The class names.
        path: The file to save the figure in.
        max_nodes: The size of the sample, at most 2,000.
    """
    check_positive(max_nodes=max_nodes)
    if max_nodes > MAX_DRAWN_NODES:
        raise ValueError(f"`max_nodes` must be <= {MAX_DRAWN_NODES} (got {max_nodes}).")
    if labels.shape != (len(data.x),):
        raise ValueError(f"`labels` must have the shape [{len(data.x)}] (got {list(labels.shape)}).")
    edge_index = to_undirected_edges(data.x, data.get("edge_index"), None)[0].cpu()
    adjacency = csr_array(to_scipy_sparse_matrix(edge_index, num_nodes=len(labels)))
    nodes = _sample_nodes(adjacency, max_nodes)
    graph = nx.from_scipy_sparse_array(adjacency[nodes][:, nodes])
    positions = _compute_graph_layout(graph) if adjacency.nnz else _compute_feature_layout(data.x[nodes])
    node_labels = labels.cpu().numpy()[nodes]
    train_mask = data.get("train_mask", torch.zeros(len(labels), dtype=torch.bool))
    is_training_node = train_mask.view(len(labels), -1)[nodes, 0].cpu().numpy()

    with create_figure(path, 10, 7) as figure:
        axes = figure.subplots()
        segments = [positions[list(edge)] for edge in graph.edges]
        axes.add_collection(LineCollection(segments, colors="#9aa5b1", linewidths=0.5, alpha=0.5, zorder=1))
        frequent_labels = [label for label, _ in Counter(node_labels.tolist()).most_common(len(COLORS))]
        handles = []
        titles = []

        def draw_nodes(mask: np.ndarray, title: str, **style: Any) -> None:
            if mask.any():
                handles.append(axes.scatter(positions[mask, 0], positions[mask, 1], s=34, zorder=2, **style))
                titles.append(title)

        for label, color in zip(frequent_labels, COLORS, strict=False):
            draw_nodes(node_labels == label, classes[label], color=color)
        draw_nodes(~np.isin(node_labels, frequent_labels), "other classes", color=_OTHER_COLOR)
        if not is_training_node.all():
            draw_nodes(is_training_node, "a labelled node", facecolors="none", edgecolors="k")
        axes.set(title=f"{len(nodes):,} of {len(labels):,} nodes")
        axes.set_axis_off()
        figure.legend(handles, titles, loc="outside right upper")
    return figure


def _sample_nodes(adjacency: csr_array, max_nodes: int) -> list[int]:
    """Breadth-first search that follows a few edges of each node, and restarts at a random node when it is stuck."""
    rng = np.random.default_rng(0)
    degrees = np.diff(adjacency.indptr)
    roots = rng.permutation(len(degrees))
    # Roots of above-average degree come first, since they are rarely in a small component.
    roots = roots[np.argsort(degrees[roots] < degrees.mean(), kind="stable")]
    sampled: dict[int, None] = {}
    for root in roots.tolist():
        queue = deque([root])
        while queue and len(sampled) < max_nodes:
            node = queue.popleft()
            if node not in sampled:
                sampled[node] = None
                neighbors = rng.permutation(adjacency.indices[adjacency.indptr[node] : adjacency.indptr[node + 1]])
                queue.extend([other for other in neighbors.tolist() if other not in sampled][:_MAX_SAMPLED_NEIGHBORS])
        if len(sampled) == max_nodes:
            break
    return list(sampled)


def _compute_graph_layout(graph: nx.Graph) -> np.ndarray:
    """Embeds the shortest-path distances. Different components are one step further apart than any two nodes."""
    from scipy.sparse.csgraph import shortest_path

    distances = shortest_path(nx.to_scipy_sparse_array(graph), unweighted=True)
    distances[np.isinf(distances)] = distances[np.isfinite(distances)].max() + 1
    return _embed_distances(distances)


def _compute_feature_layout(x: Tensor) -> np.ndarray:
    points = x.detach().cpu().to_dense().float()
    return _embed_distances(torch.cdist(points, points).numpy())


def _embed_distances(distances: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE

    if len(distances) < 2:
        return np.zeros((len(distances), 2))
    perplexity = min(30, len(distances) / 2)
    return TSNE(perplexity=perplexity, metric="precomputed", init="random", random_state=0).fit_transform(distances)
