"""Metrics, in percent."""

import torch
from torch import Tensor
from torch_geometric.utils import scatter


def compute_accuracy(logits: Tensor, y: Tensor) -> float:
    return 100 * float((logits.argmax(1) == y).float().mean())


def compute_class_accuracies(correct: Tensor, y: Tensor) -> Tensor:
    """Returns the accuracy of each class that occurs in `y`, in the order of the labels."""
    return 100 * scatter(correct.float(), y.unique(return_inverse=True)[1], reduce="mean")


def compute_harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def compute_ranks(scores: Tensor, y: Tensor) -> Tensor:
    """Returns the 1-based rank of the true class. Ties and NaN rank it lower."""
    return (~(scores < scores.gather(1, y.unsqueeze(1)))).sum(1)


def compute_open_set_metrics(logits: Tensor, margins: Tensor, y: Tensor) -> dict[str, float]:
    """For images whose label is a column of `logits`, or larger if unknown. A negative margin rejects an image.

    `accuracy` is the paper's score: the mean over the known classes and one class for all unknown images.
    """
    from sklearn.metrics import roc_auc_score

    unknown = logits.size(1)
    y = y.clamp(max=unknown)
    accuracies = compute_class_accuracies(torch.where(margins >= 0, logits.argmax(1), unknown) == y, y)
    if y.max() < unknown:
        return {"accuracy": float(accuracies.mean()), "known_accuracy": float(accuracies.mean())}
    known = float(accuracies[:-1].mean())
    rejected = float(accuracies[-1])
    return {
        "accuracy": float(accuracies.mean()),
        "h_score": compute_harmonic_mean(known, rejected),
        "auroc": 100 * roc_auc_score(y < unknown, margins),
        "known_accuracy": known,
        "unknown_accuracy": rejected,
    }
