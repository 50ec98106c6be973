"""The class vectors of Eq. 3."""

import torch
import torch.nn.functional as F
from torch import Tensor


def whiten_vectors(z: Tensor, power: float = 0.25) -> Tensor:
    """Centred vectors whose principal components are damped. A `power` of 1 keeps them, and 0 whitens fully."""
    if len(z) == 1:
        return z
    left, singular_values, right = torch.linalg.svd(z - z.mean(0), full_matrices=False)
    is_significant = singular_values > 1e-5 * singular_values[0]
    return left * (singular_values**power * is_significant) @ right


def reduce_width(z: Tensor, channels: int) -> Tensor:
    """The vectors' first `channels` principal coordinates. Nothing is lost for up to `channels` vectors."""
    if z.size(1) <= channels:
        return z
    coordinates = z @ torch.linalg.svd(z, full_matrices=False).Vh[:channels].T
    return F.pad(coordinates, (0, channels - coordinates.size(1)))
