"""Classifiers for classes that are known only by name."""

from tg_epistemic.tasks.zero_shot.classifiers import load_classifier, save_classifier
from tg_epistemic.tasks.zero_shot.run import run_zero_shot

__all__ = ["load_classifier", "run_zero_shot", "save_classifier"]
