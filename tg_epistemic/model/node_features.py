"""Normalisation of node features before they are propagated."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tg_epistemic.nn.adaptation.graph import subsample_rows
from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.functional import normalize_rows, rsqrt_or_zero
from tg_epistemic.nn.metric import compute_principal_axes
from tg_epistemic.utils.seeding import create_generator

MIN_CHANNELS = 16
MAX_CHANNELS = 512
PROJECTED_CHANNELS = 256
_MAX_PROJECTION_ROWS = 8192


class FeatureNormalizer(StatefulModule):
    r"""Turns embeddings, bags of words or tabular features into centred rows of length 1. It uses no labels.

    A channel with standard deviation $\sigma$ that is nonzero in a fraction $p$ of the rows is multiplied by
    $(1 - \log p) \sqrt{p} / \sigma$. That is tf-idf for a bag of words, and standardisation for a dense channel.
    More than 512 channels are then projected onto their 256 principal axes. In fewer than 16 channels a row's
    length matters as much as its direction, so they get a constant channel, whose normalised value preserves it.

    Args:
        keep_space: Neither rescale nor project the channels, so that aligned class vectors stay in their space.

    Shapes:
        - input: `[nodes, channels]`
        - output: `[nodes, channels]`, or `[nodes, 256]` after a projection, or `[nodes, channels + 1]`
    """

    resizable = ("channel_scale", "center", "axes")
    channel_scale: Tensor
    center: Tensor
    axes: Tensor  # Empty unless the channels are projected.

    def __init__(self, keep_space: bool = False) -> None:
        super().__init__()
        self.keep_space = keep_space
        for name in self.resizable:
            self.register_buffer(name, torch.zeros(0))

    @torch.no_grad()
    def fit(self, x: Tensor) -> None:
        """Estimates the channels' scales, the centre and the axes from the features `x` of all nodes."""
        self.channel_scale = x.new_ones(x.size(1))
        self.axes = x.new_zeros(0)
        if not self.keep_space:
            density = x.count_nonzero(0).clamp(min=1).to(x) / len(x)
            self.channel_scale = (1 - density.log()) * density.sqrt() * rsqrt_or_zero(x.var(0, correction=0))
        x = self._scale(x)
        self.center = x.mean(0)
        if not self.keep_space and x.size(1) > MAX_CHANNELS:
            centered = subsample_rows(x, _MAX_PROJECTION_ROWS) - self.center
            axes = compute_principal_axes(centered, PROJECTED_CHANNELS)[1]
            # Later parts standardise the channels. In the eigenbasis that would whiten the features completely.
            noise = torch.randn(axes.size(1), axes.size(1), generator=create_generator(0), device="cpu")
            self.axes = axes @ torch.linalg.qr(noise).Q.to(axes)

    def forward(self, x: Tensor) -> Tensor:
        if x.size(1) != len(self.center):
            raise ValueError(f"`x` must have the {len(self.center)} channels that were fitted (got {x.size(1)}).")
        x = self._scale(x) - self.center
        if self._is_narrow(x):
            x = F.pad(x, (0, 1), value=2 * x.size(1) ** 0.5)  # Twice the typical length of a standardised row.
        return normalize_rows(x @ self.axes if len(self.axes) else x)

    def _scale(self, x: Tensor) -> Tensor:
        x = x * self.channel_scale
        return x if self._is_narrow(x) else normalize_rows(x)

    def _is_narrow(self, x: Tensor) -> bool:
        return not self.keep_space and x.size(1) < MIN_CHANNELS
