"""The coordinates in which unlabelled samples are compared."""

import torch
from torch import Tensor

from tg_epistemic.nn.adaptation.graph import subsample_rows
from tg_epistemic.nn.metric import Metric

_MAX_SAMPLES = 4096
_SAMPLES_PER_DEGREE_OF_FREEDOM = 4  # Images of one object, and neighbouring nodes, are not independent samples.


class Whitening:
    """Centres the features `x`, standardises the channels, and damps the axes along which they vary most.

    It uses no labels, so a wrong label cannot shape the metric in its own favour.
    """

    def __init__(self, x: Tensor) -> None:
        self.mean = x.mean(0)
        sample = subsample_rows(x, _MAX_SAMPLES)
        with torch.device(x.device):
            metric = Metric(x.size(1)).to(x)
        metric.fit(sample - self.mean, min(len(sample) / _SAMPLES_PER_DEGREE_OF_FREEDOM, x.size(1)))
        self.channel_scale = metric.channel_scale
        self.axes = metric.axes
        self.gains = (1 - metric.damping).sqrt()

    def __call__(self, x: Tensor) -> Tensor:
        return self.damp((x - self.mean).mul_(self.channel_scale))

    def damp(self, standardized: Tensor, power: int = 1) -> Tensor:
        return torch.addmm(standardized, standardized @ self.axes * (self.gains**power - 1), self.axes.T)

    def invert(self, whitened: Tensor) -> Tensor:
        return self.damp(whitened, power=-1) / self.channel_scale + self.mean
