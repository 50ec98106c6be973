"""The statistical constants of `Adaptation`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdaptationConstants:
    """One set of values serves images, texts and graphs."""

    iterations: int = 6
    smoothing_steps: int = 2
    max_mixture_weight: float = 0.65  # The source logits keep the rest, which ties each cluster to its class.
    logit_tempering: float = 0.65  # The scores' errors have heavier tails than a Gaussian's.
    min_relative_prior: float = 0.05  # No class is ever ruled out.
    max_prior: float = 0.25
    head_dispersion: float = 0.15  # The squared coefficient of variation of a biased head's counts of equal classes.
    centering_margin: float = 0.5  # In nats per sample.
    rejection_steepness: float = 20  # A confidence 10% above the threshold is known with a probability of 0.9.


CONSTANTS = AdaptationConstants()
