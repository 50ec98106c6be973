"""Message passing between classes: a class with few samples is shrunk towards its neighbours."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tg_epistemic.nn.conv import EpistemicConv
from tg_epistemic.nn.conv.dispatch import accepts_blocks, apply_conv
from tg_epistemic.nn.edges import Edges
from tg_epistemic.nn.functional import average_rows, divide_or_zero
from tg_epistemic.transforms.kernel import compute_squared_norms


@dataclass(frozen=True)
class PosteriorConstants:
    noise_fraction: float = 0.7  # Of the unexplained variance, if one sample per class cannot show the noise.
    min_class_fraction: float = 0.1  # Of the unexplained variance, that belongs to the classes themselves.
    loop_fraction: float = 0.1  # Of the mean degree. It damps the messages to a class that has only weak edges.
    fold_count: int = 8  # For a conv that may read a node's own features.


CONSTANTS = PosteriorConstants()


class ClassEstimate(NamedTuple):
    """Where the classes lie, relative to their centre."""

    offsets: Tensor
    uncertainty: Tensor  # The expected squared error of each offset.
    noise: Tensor  # The expected squared distance of a sample from its class.


class GraphPosterior(nn.Module):
    r"""Treats each class mean $m_k$ as a noisy observation of the class, and returns its posterior mean.

    $$\mu_k = \pi_k + \frac{b}{b + s^2 / n_k} (m_k - \pi_k), \qquad \pi = \rho \, \operatorname{conv}(m, A')$$

    The prior $\pi_k$ is the sum of the messages from the class's neighbours in the amended graph. The class has $n_k$
    distinct samples of variance $s^2$. The strength $\rho$ and the unexplained variance $b$ come from predicting each
    class's mean from the others, so useless knowledge gets a strength near 0. On aligned knowledge the class vectors
    join the prior, and the messages carry what those leave unexplained.

    Args:
        conv: Passes the messages, and must keep the width. The default is an `EpistemicConv` without a linear map.

    Shapes:
        - `means`: `[classes, channels]`, centred, and zero without samples. Rows beyond the graph's are added classes.
        - `counts`: `[classes]`.
        - `edges`: the amended and the global graph, or `None` for no messages.
        - `vectors`: the class vectors `[classes, channels]` if they are aligned.
    """

    def __init__(self, conv: nn.Module | None = None) -> None:
        super().__init__()
        self.conv = EpistemicConv(-1, None) if conv is None else conv

    def forward(
        self,
        means: Tensor,
        counts: Tensor,
        noise: Tensor,
        is_present: Tensor,
        edges: tuple[Edges, Edges] | None,
        vectors: Tensor | None,
    ) -> ClassEstimate:
        class_count = is_present.size(0)
        present = is_present.to(means)
        prior = torch.zeros_like(means)
        if vectors is not None:
            vectors = vectors - average_rows(vectors, present)
            prior = vectors * _estimate_slope(vectors[:class_count], means[:class_count], present)
        if edges is not None:
            amended, target = edges
            unexplained = (means - prior)[:class_count] * present.unsqueeze(1)
            # Local edges are made from the very means that they would predict, so global ones set the strength.
            strength = _estimate_slope(self.pass_messages(unexplained, target, present), unexplained, present)
            messages = strength * self.pass_messages(unexplained, amended, present)
            prior = prior + F.pad(messages, (0, 0, 0, means.size(0) - class_count))

        error = average_rows(compute_squared_norms(means - prior), present)
        is_noise_known = (noise > 0) | (counts[:class_count] >= 2).any()
        noise = torch.where(is_noise_known, noise, CONSTANTS.noise_fraction * error)
        noise_of_means = average_rows(divide_or_zero(noise, counts), present)
        class_variance = (error - noise_of_means).maximum(CONSTANTS.min_class_fraction * error)
        data_weight = divide_or_zero(class_variance * counts, class_variance * counts + noise)
        data_weight = torch.where(error > 0, data_weight, counts.sign())
        return ClassEstimate(prior.lerp(means, data_weight.unsqueeze(1)), class_variance * (1 - data_weight), noise)

    def pass_messages(self, values: Tensor, edges: Edges, present: Tensor) -> Tensor:
        """Predicts each class's centred row of `values` from the other classes' rows, up to a common factor."""
        edges = edges.with_weight(edges.weight * edges.gather_sources(present)).with_loops(torch.zeros_like(present))
        if accepts_blocks(self.conv) and self.conv.out_channels is None:
            degree = edges.weight.sum(1)
            # Centring puts a little of each class, negated, into all the others. This self-loop cancels that.
            edges = edges.with_loops(divide_or_zero(degree, present.sum() - 1))
            mean_degree = average_rows(degree, present).clamp(min=1e-12)
            messages = self.conv(
                (values, None),
                *edges.to_conv_arguments(),
                size=(values.size(0), values.size(0)),
                source_degree=mean_degree.expand_as(degree),
                loop_weight=CONSTANTS.loop_fraction * mean_degree,
            )
        else:
            messages = self._cross_predict(values, edges)
        return messages - average_rows(messages, present)

    def _cross_predict(self, values: Tensor, edges: Edges) -> Tensor:
        """Zeroes the rows that are being predicted, so that a self-loop or a root weight cannot copy them."""
        edge_list = edges.to_edge_list()
        folds = torch.arange(len(values), device=values.device).unsqueeze(1) % CONSTANTS.fold_count
        messages = torch.zeros_like(values)
        for fold in range(min(CONSTANTS.fold_count, len(values))):
            out = apply_conv(self.conv, values * (folds != fold), *edge_list, len(values))
            if out.shape != values.shape:
                raise ValueError(f"`class_conv` must keep the width {values.size(1)} (got {out.size(1)} channels).")
            messages = torch.where(folds == fold, out, messages)
        return messages


def _estimate_slope(predictors: Tensor, values: Tensor, present: Tensor) -> Tensor:
    """The least-squares factor, not negative, and shrunk to 0 unless it is significant over the classes."""
    products = (predictors * values).sum(1)
    mean = average_rows(products, present)
    # Each pair of classes occurs twice, which doubles the variance of the mean.
    variance = 2 * divide_or_zero(average_rows((products - mean).square(), present), present.sum() - 1)
    slope = divide_or_zero(mean.relu(), average_rows(compute_squared_norms(predictors), present))
    return slope * (1 - divide_or_zero(variance, mean.square())).relu()
