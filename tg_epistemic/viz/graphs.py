"""The local, the enhanced and the global graph side by side (the paper's Figures 2 and 4)."""

import math
import textwrap
from collections.abc import Sequence

import networkx as nx
import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.knowledge.wordnet import get_display_name
from tg_epistemic.nn import EGLayer
from tg_epistemic.utils.messages import check_positive, format_items
from tg_epistemic.utils.storage import PathLike
from tg_epistemic.viz.canvas import create_figure
from tg_epistemic.viz.pairs import compute_class_pairs

MAX_NODES = 120
_TITLES = ("Local graph: visual similarity", "The local graph after its amendment", "Global graph: semantic similarity")
_CELL_SIZE = (0.98, 0.62)  # The width and height reserved for a label, in inches.
_HIGHLIGHT_COLOR = "#d9541e"
# By their text in the legend: the colour and the dashes of a kind of edge.
_STYLES = {
    "an edge, as wide as it is strong": ("#4878a8", "solid"),
    "added by the amendment": ("#1b9e77", "solid"),
    "removed by the amendment": ("#8a8a8a", "dashed"),
    "an edge of a highlighted class": (_HIGHLIGHT_COLOR, "solid"),
}
_PLAIN, _ADDED, _REMOVED, _HIGHLIGHTED = _STYLES
_Edge = tuple[int, int, float]


def plot_graphs(
    head: EGLayer, path: PathLike | None = None, edges: int | None = None, highlight: Sequence[str] = ()
) -> Figure:
    """Draws the head's three graphs in one layout. An edge's width follows its weight.

    The middle panel marks the edges that the amendment has added to the strongest ones, and those that it has removed.

    Args:
        head: A trained head. Of more than 120 classes, those with the strongest edges are drawn.
        path: Where to save the plot, in the format of its extension.
        edges: How many of each graph's strongest edges to draw. The default is twice the number of classes drawn.
        highlight: Classes to mark, with their edges.
    """
    check_positive(edges=edges)
    names = head.names
    index, weights = compute_class_pairs(head)
    highlighted = _find_class_indices(names, highlight)
    strongest = index[:, weights.amax(1).argsort(descending=True)[: 20 * MAX_NODES]].T.flatten().tolist()
    nodes = list(dict.fromkeys([*highlighted, *strongest, *range(len(names))]))[:MAX_NODES]
    is_drawn = torch.isin(index, torch.tensor(nodes)).all(0)
    index = index[:, is_drawn]
    weights = weights[is_drawn]
    panels = []
    for column in weights.T:
        top = column.topk(min(edges or 2 * len(nodes), int((column > 0).sum()))).indices
        panels.append(list(zip(*index[:, top].tolist(), column[top].tolist(), strict=True)))
    positions, (columns, rows) = _compute_layout(sorted(nodes), [edge for panel in panels for edge in panel])

    edge_types = [[_PLAIN] * len(panel) for panel in panels]
    panels[1], edge_types[1] = _classify_amended_edges(panels[0], panels[1])

    with create_figure(path, 3 * _CELL_SIZE[0] * (columns + 0.7), _CELL_SIZE[1] * rows + 0.9) as figure:
        legend = {text: style for text, style in _STYLES.items() if highlighted or text != _HIGHLIGHTED}
        handles = [Line2D([], [], color=color, linestyle=dashes, linewidth=2) for color, dashes in legend.values()]  # type: ignore[arg-type]
        figure.legend(handles, list(legend), loc="outside lower center", ncols=len(legend))
        for axes, title, panel, edge_type in zip(figure.subplots(1, 3), _TITLES, panels, edge_types, strict=True):
            styles = [
                _STYLES[
                    _HIGHLIGHTED if default_type == _PLAIN and (i in highlighted or j in highlighted) else default_type
                ]
                for (i, j, _), default_type in zip(panel, edge_type, strict=True)
            ]
            lines = LineCollection(
                [_compute_arc(positions[i], positions[j]) for i, j, _ in panel],
                linewidths=[0.3 + 3.2 * weight**2 for _, _, weight in panel],
                colors=[color for color, _ in styles],
                linestyles=[dashes for _, dashes in styles] or "solid",  # type: ignore[arg-type]
                alpha=0.55,
            )
            axes.add_collection(lines)
            for node, position in positions.items():
                label = textwrap.fill(get_display_name(names[node]).replace("_", " "), 12, max_lines=3, placeholder="…")
                box = {
                    "boxstyle": "round,pad=0.2",
                    "fc": "white",
                    "ec": _HIGHLIGHT_COLOR if node in highlighted else "#c4ccd4",
                }
                axes.text(
                    *position,
                    label,
                    ha="center",
                    va="center",
                    size=8,
                    bbox=box,
                    c=_HIGHLIGHT_COLOR if node in highlighted else "k",
                )
            axes.set(
                xlim=(-0.6, columns + 0.1), ylim=(-0.5, rows - 0.5), title=title if panel else f"{title} (no edges)"
            )
            axes.set_axis_off()
    return figure


def _classify_amended_edges(local: list[_Edge], amended: list[_Edge]) -> tuple[list[_Edge], list[str]]:
    """The amended edges and the local ones that they lack, and the kind of each."""
    before, after = ({edge[:2] for edge in edges} for edges in (local, amended))
    removed = [edge for edge in local if edge[:2] not in after]
    return removed + amended, [_REMOVED] * len(removed) + [_PLAIN if e[:2] in before else _ADDED for e in amended]


def _find_class_indices(names: list[str], requested: Sequence[str]) -> list[int]:
    position = {normalize_name(text): i for i, name in enumerate(names) for text in (get_display_name(name), name)}
    if unknown := [name for name in requested if normalize_name(name) not in position]:
        raise ValueError(f"`highlight` must name classes among {format_items(names)} (got {format_items(unknown)}).")
    return [position[normalize_name(name)] for name in requested]


def _compute_layout(nodes: list[int], edges: list[_Edge]) -> tuple[dict[int, np.ndarray], tuple[int, int]]:
    """A spring layout, snapped to a staggered grid so that no two labels overlap."""
    graph = nx.Graph()
    graph.add_nodes_from(nodes)
    graph.add_weighted_edges_from(sorted(edges, key=lambda edge: edge[2]))
    points = np.array(list(nx.spring_layout(graph, iterations=300, seed=0).values()))
    columns = max(3, round(math.sqrt(len(nodes) * 0.85)))
    rows = math.ceil(1.25 * len(nodes) / columns)
    cells = np.array([(column + row % 2 / 2, row) for row in range(rows) for column in range(columns)])
    targets = (points.argsort(0).argsort(0) + 0.5) / len(nodes) * cells.max(0)
    cell_index = linear_sum_assignment(cdist(targets, cells, "sqeuclidean"))[1]
    return dict(zip(nodes, cells[cell_index], strict=True)), (columns, rows)


def _compute_arc(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Returns a slight arc. On a grid, a straight edge would appear to connect the labels that it crosses."""
    t = np.linspace(0, 1, 16)[:, None]
    return start + t * (end - start) + 0.45 * t * (1 - t) * (end - start)[::-1] * (1, -1)
