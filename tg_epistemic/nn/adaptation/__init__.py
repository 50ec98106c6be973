"""Adapting a head to a new domain from unlabelled features."""

from tg_epistemic.nn.adaptation.module import Adaptation

__all__ = ["Adaptation"]
