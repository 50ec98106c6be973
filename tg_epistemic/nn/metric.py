"""The metric in which features are compared with prototypes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.functional import divide_or_zero
from tg_epistemic.transforms.kernel import compute_squared_norms
from tg_epistemic.utils.seeding import fork_seeded_rng, sample_permutation


@dataclass(frozen=True)
class MetricConstants:
    max_axes: int = 256
    max_samples: int = 8192
    max_ledoit_wolf_samples: int = 1024
    prior_sample_count: int = 20  # The weight of the prior that all channels have the same variance.
    # A class's first sample mixes the variance within classes with that between them. It counts for little, and for
    # less in few channels, where damping its residual would remove the very differences between the classes.
    first_sample_weight: float = 0.25
    channels_per_first_sample: int = 5


CONSTANTS = MetricConstants()


class Metric(StatefulModule):
    r"""The inverse of the covariance within the classes, as in linear discriminant analysis.

    $$P = D (I - V \operatorname{diag}(d) V^\top) D$$

    $D$ standardises the channels, and $d$ damps the axes $V$ along which the samples of one class differ most. It is
    the identity until `fit` is called.

    Args:
        channels: The width of the features.

    Shapes:
        - input: `[rows, channels]`, already multiplied by `channel_scale`.
        - output: the same shape, with the axes damped.
    """

    resizable = ("channel_scale", "axes", "damping")
    channel_scale: Tensor
    axes: Tensor
    damping: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("channel_scale", torch.ones(channels))
        self.register_buffer("axes", torch.zeros(channels, 0))
        self.register_buffer("damping", torch.zeros(0))

    def reset_parameters(self) -> None:
        """Makes the metric the identity."""
        self.channel_scale = torch.ones_like(self.channel_scale)
        self.axes = self.axes[:, :0].clone()
        self.damping = self.damping[:0].clone()

    def forward(self, standardized: Tensor) -> Tensor:
        if not self.damping.size(0):
            return standardized
        return standardized - (standardized @ self.axes * self.damping) @ self.axes.T

    def estimate_squared_norm(self, variances: Tensor) -> Tensor:
        """The expected squared length, in the metric, of residuals that have these `variances` `[channels]`."""
        # An axis has 1 / (1 - damping) times the variance of an undamped one, and the metric makes them all equal.
        relative_total = len(variances) + (1 / (1 - self.damping) - 1).sum()
        return variances @ self.channel_scale.square() * len(variances) / relative_total

    def fit_classes(self, x: Tensor, y: Tensor, prototypes: Tensor) -> None:
        """`fit` on the residuals of the features `x` `[samples, channels]` about the `prototypes` of their labels."""
        class_count = len(y.unique())
        first_sample_count = min(class_count, x.size(1) / CONSTANTS.channels_per_first_sample)
        degrees_of_freedom = len(x) - class_count + CONSTANTS.first_sample_weight * first_sample_count
        if len(x) > CONSTANTS.max_samples:
            rows = sample_permutation(len(x), 0)[: CONSTANTS.max_samples].to(x.device)
            x, y = x[rows], y[rows]
        self.fit(x - prototypes[y], min(degrees_of_freedom, CONSTANTS.max_samples))

    def fit(self, residuals: Tensor, degrees_of_freedom: float) -> None:
        """Shrinks the variances towards their median, and the correlations towards zero.

        Each is shrunk as a prior of some samples' weight would, or further if sampling noise explains what is observed
        (Ledoit and Wolf 2004).

        Args:
            residuals: Samples minus their means, `[samples, channels]`.
            degrees_of_freedom: How many independent samples they are equivalent to.
        """
        self.reset_parameters()
        sample_count, channels = residuals.shape
        squares = residuals.square()
        variances = squares.mean(0)
        if not variances.any():
            return
        median = variances[variances > 0].median()
        sampling_variance = squares.var(0, correction=0).median() / sample_count
        signal_fraction = 1 - divide_or_zero(sampling_variance, (variances - median).square().mean())
        max_fraction = degrees_of_freedom / (degrees_of_freedom + CONSTANTS.prior_sample_count)
        self.channel_scale = median.lerp(variances, signal_fraction.clamp(0, max_fraction)).rsqrt()

        standardized = residuals * self.channel_scale
        eigenvalues, self.axes = compute_principal_axes(standardized)
        squared_norms = compute_squared_norms(standardized)
        mean_eigenvalue = squared_norms.mean() / channels
        other_eigenvalue = (squared_norms.mean() - eigenvalues.sum()).relu() / max(channels - len(eigenvalues), 1)
        covariance_norm = _estimate_squared_covariance_norm(standardized)
        noise = (squared_norms.square().mean() - covariance_norm) / sample_count
        structure = (covariance_norm - channels * mean_eigenvalue**2).relu()
        shrinkage = divide_or_zero(noise, noise + structure).clamp(channels / (channels + degrees_of_freedom), 1)
        self.damping = 1 - other_eigenvalue.lerp(mean_eigenvalue, shrinkage) / eigenvalues.lerp(
            mean_eigenvalue, shrinkage
        )


def _estimate_squared_covariance_norm(x: Tensor) -> Tensor:
    """An unbiased estimate, from the products of different rows."""
    x = x[:: -(-len(x) // CONSTANTS.max_ledoit_wolf_samples)]
    return (x @ x.T).square_().fill_diagonal_(0).sum() / max(len(x) * (len(x) - 1), 1)


def compute_principal_axes(x: Tensor, count: int = CONSTANTS.max_axes) -> tuple[Tensor, Tensor]:
    """The mean squares of the rows along their first `count` principal axes, and those axes as columns."""
    with fork_seeded_rng(0):
        _, singular_values, axes = torch.svd_lowrank(x, min(count, *x.shape), niter=1)
    return singular_values.square() / len(x), axes.contiguous()
