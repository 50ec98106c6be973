"""The benchmarks: which data a method sees, how it is scored, and the tables of results."""

from tg_epistemic.data.feature_sets import FeatureSet
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import FitResult, Problem, Requirement
from tg_epistemic.methods.taxonomy import ZeroShot
from tg_epistemic.model.classifier import ImageClassifier, Prediction
from tg_epistemic.tasks.cross_domain import run_cross_domain
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.features import write_features
from tg_epistemic.tasks.few_shot import run_few_shot
from tg_epistemic.tasks.low_shot import run_low_shot
from tg_epistemic.tasks.node import run_node_classification
from tg_epistemic.tasks.open_set import run_open_set
from tg_epistemic.tasks.reports import report
from tg_epistemic.tasks.results import Result, read_results
from tg_epistemic.tasks.summaries import compute_curves
from tg_epistemic.tasks.tables import table
from tg_epistemic.tasks.zero_shot import load_classifier, run_zero_shot, save_classifier
from tg_epistemic.training.fitting import fit_head
from tg_epistemic.training.name_prior import name_prior

__all__ = [
    "Experiment",
    "FeatureSet",
    "FitResult",
    "ImageClassifier",
    "Method",
    "Prediction",
    "Problem",
    "Requirement",
    "Result",
    "ZeroShot",
    "compute_curves",
    "fit_head",
    "load_classifier",
    "name_prior",
    "read_results",
    "report",
    "run_cross_domain",
    "run_few_shot",
    "run_low_shot",
    "run_node_classification",
    "run_open_set",
    "run_zero_shot",
    "save_classifier",
    "table",
    "write_features",
]
