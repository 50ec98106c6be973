"""Propagation of node features over a graph."""

import torch
from torch import Tensor, nn

from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.conv import EpistemicConv

DEFAULT_DIFFUSION_WEIGHT = 0.85


class GraphDiffusion(StatefulModule):
    r"""Personalised PageRank of node features, as in APPNP (Gasteiger et al. 2019).

    $$\mathbf{H}^{(t+1)} = (1 - \alpha) \, \mathbf{X} + \alpha \operatorname{conv}(\mathbf{H}^{(t)}),
    \qquad \mathbf{H}^{(0)} = \mathbf{X}$$

    Args:
        steps: The number of iterations.
        weight: The neighbours' weight $\alpha$, from 0 to 1. With `None`, `NodeClassifier.fit` estimates it.
        conv: One step. It must keep the width of `x`. The default is an `EpistemicConv` without a linear map.

    Shapes:
        - input: `x` `[nodes, channels]`, and `edge_index` and `edge_weight` as the conv takes them
        - output: `[nodes, channels]`
    """

    weight: Tensor

    def __init__(self, steps: int = 10, weight: float | None = None, conv: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(steps, int) or steps < 0:
            raise ValueError(f"`steps` must be an integer >= 0 (got {steps!r}).")
        if weight is not None and not 0 <= weight <= 1:
            raise ValueError(f"`weight` must be between 0 and 1 (got {weight}).")
        self.steps = steps
        self.is_weight_fixed = weight is not None
        self.conv = conv or EpistemicConv(-1, None)
        self.register_buffer("weight", torch.tensor(float(DEFAULT_DIFFUSION_WEIGHT if weight is None else weight)))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        weight = float(self.weight)
        out = x
        for _ in range(self.steps if weight else 0):
            out = x.lerp(self.conv(out, edge_index, edge_weight), weight)
        return out

    def extra_repr(self) -> str:
        return f"steps={self.steps}, weight={float(self.weight):.2f}"
