"""Node classification with few or no labels."""

from tg_epistemic.tasks.node.run import run_node_classification

__all__ = ["run_node_classification"]
