"""Tensors in, tensors out: the convs, the memory, the heads, the propagation models and the losses."""

from tg_epistemic.nn.adaptation import Adaptation
from tg_epistemic.nn.amendment import GateAmendment, MatrixAmendment
from tg_epistemic.nn.conv.dgp_conv import DGPConv
from tg_epistemic.nn.conv.epistemic_conv import EpistemicConv
from tg_epistemic.nn.diffusion import GraphDiffusion
from tg_epistemic.nn.eg_layer import EGLayer
from tg_epistemic.nn.losses import adjacency_loss, classifier_loss, distinctness_loss
from tg_epistemic.nn.lp_layer import LPLayer
from tg_epistemic.nn.memory import PrototypeMemory
from tg_epistemic.nn.metric import Metric
from tg_epistemic.nn.options import EGOptions
from tg_epistemic.nn.posterior import GraphPosterior
from tg_epistemic.nn.propagation import DGP, GCNZ, SGCN, Propagation, regress_rows
from tg_epistemic.nn.rejection import confidence, rejection_threshold
from tg_epistemic.nn.replace import replace_classifier
from tg_epistemic.nn.scores import Scores

__all__ = [
    "DGP",
    "GCNZ",
    "SGCN",
    "Adaptation",
    "DGPConv",
    "EGLayer",
    "EGOptions",
    "EpistemicConv",
    "GateAmendment",
    "GraphDiffusion",
    "GraphPosterior",
    "LPLayer",
    "MatrixAmendment",
    "Metric",
    "Propagation",
    "PrototypeMemory",
    "Scores",
    "adjacency_loss",
    "classifier_loss",
    "confidence",
    "distinctness_loss",
    "regress_rows",
    "rejection_threshold",
    "replace_classifier",
]
