"""Calling any head: ours, `nn.Linear` or a user's."""

import torch
from torch import Tensor, nn

from tg_epistemic.nn.losses import compute_supervised_loss


@torch.no_grad()
def predict_logits(head: nn.Module, x: Tensor) -> Tensor:
    """In batches of a training step's size, since in the paper's variant a batch's samples affect each other."""
    device = next(head.eval().parameters()).device
    return torch.cat([head(batch.to(device)) for batch in x.split(128)]).cpu()


def compute_head_loss(head: nn.Module, logits: Tensor, y: Tensor, features: Tensor) -> Tensor:
    """The head's own loss if it has one, and cross-entropy otherwise."""
    loss = getattr(head, "loss", None)
    return loss(logits, y, features) if loss else compute_supervised_loss(logits, y)
