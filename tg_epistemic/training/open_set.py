"""Thresholds for the open-set protocol, which weighs the errors on known and on unknown samples equally."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from tg_epistemic.nn.rejection import MIN_THRESHOLD, confidence

_DENSITY_BANDWIDTH = 1 / 3  # In standard deviations of the confidences.


@torch.no_grad()
def compute_halfway_threshold(head: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> float:
    """Returns the midpoint between the correct classes' median score and that of pseudo-unknown samples.

    Two things stand for an unknown sample: a sample's best wrong class, and the sample without its class's mean.

    Args:
        head: Maps features to logits.
        x: Held-out features, `[samples, channels]`.
        y: Their class indices, `[samples]`.
    """
    classes, inverse = y.unique(return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"`y` must hold at least two classes (got {len(classes)}).")
    logits = head(x)
    centered = logits - logits.mean(1, keepdim=True)
    correct = centered.gather(1, y.unsqueeze(1)).median()
    best_wrong = centered.scatter(1, y.unsqueeze(1), -torch.inf).amax(1).median()
    means = scatter(x, inverse, reduce="mean")
    without_class = confidence(head(x - means[inverse] + means.mean(0))).median()
    return max(float(correct + best_wrong.maximum(without_class)) / 2, MIN_THRESHOLD)


def find_density_minimum(confidences: Tensor, threshold: float) -> float:
    """Descends the density of `confidences` from `threshold` to the gap between known and unknown samples.

    If the descent finds no interior minimum, as when all samples are known, `threshold` is returned.
    """
    if len(confidences) < 2 or not confidences.std() > 0:
        return threshold
    grid = torch.linspace(float(confidences.min()), float(confidences.max()), 100).to(confidences)
    distances = (grid.unsqueeze(1) - confidences) / (_DENSITY_BANDWIDTH * confidences.std())
    density = (-distances.square() / 2).exp().sum(1).tolist()
    index = int((grid - threshold).abs().argmin())
    while 0 < index < len(grid) - 1:
        lowest = min((index, index - 1, index + 1), key=density.__getitem__)
        if lowest == index:
            return float(grid[index])
        index = lowest
    return threshold
