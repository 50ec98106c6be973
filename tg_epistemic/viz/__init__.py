"""The plots. Each function returns a matplotlib `Figure`, and saves it if given a path."""

from tg_epistemic.viz.charts import plot_distance_weights, plot_scores, plot_shots, plot_sweeps
from tg_epistemic.viz.graphs import plot_graphs
from tg_epistemic.viz.nodes import plot_nodes
from tg_epistemic.viz.pairs import Disagreement, disagreements

__all__ = [
    "Disagreement",
    "disagreements",
    "plot_distance_weights",
    "plot_graphs",
    "plot_nodes",
    "plot_scores",
    "plot_shots",
    "plot_sweeps",
]
