"""Linear heads to compare with: logistic regression and the nearest class mean."""

import torch
from torch import Tensor, nn
from torch_geometric.utils import scatter

from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.training.folds import select_folds
from tg_epistemic.training.logistic import DesignMatrix, fit_coefficients

_ABSENT_CLASS_BIAS = -1e4
_DEFAULT_PENALTY = 0.05  # For centred features of length 1.
_PENALTIES = (1.0, _DEFAULT_PENALTY, 0.002)
_MIN_Z_SCORE = 1.5  # Of the held-out errors that another setting must save.


def to_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.size(1), weight.size(0), device="meta")
    layer.load_state_dict({"weight": weight.detach().clone(), "bias": bias.detach().clone()}, assign=True)
    return layer


def compute_class_means(x: Tensor, y: Tensor, num_classes: int) -> Tensor:
    return scatter(x, y, dim_size=num_classes, reduce="mean")


def fit_nearest_class_mean(x: Tensor, y: Tensor, num_classes: int) -> nn.Linear:
    """Picks the class mean with the largest cosine, relative to the mean of the means."""
    means = compute_class_means(x, y, num_classes)
    weight = normalize_rows(means - means.mean(0))
    return to_linear(weight, -weight @ means.mean(0))


def fit_logistic_regression(x: Tensor, y: Tensor, num_classes: int, seed: int = 0) -> nn.Linear:
    """Standardises the channels, unless cross-validation clearly favours one scale for all. Likewise the penalty."""
    classes, labels = y.unique(return_inverse=True)
    zeros = x.new_zeros(len(classes), x.size(1) + 1)
    default = best = DesignMatrix(x, standardize=True), _DEFAULT_PENALTY

    if folds := select_folds(x, labels, seed):
        errors: dict[tuple[DesignMatrix, float], list[Tensor]] = {}
        for design in (default[0], DesignMatrix(x)):
            for train, held_out in folds:
                coefficients = zeros
                for penalty in _PENALTIES:
                    coefficients = fit_coefficients(
                        design, design.x[train], labels[train], zeros, penalty, coefficients
                    )
                    is_wrong = (design.x[held_out] @ coefficients.T).argmax(1) != labels[held_out]
                    errors.setdefault((design, penalty), []).append(is_wrong.float())
        savings = {setting: torch.cat(errors[default]) - torch.cat(rows) for setting, rows in errors.items()}
        candidate = max(savings, key=lambda setting: float(savings[setting].sum()))
        if savings[candidate].sum() > _MIN_Z_SCORE * savings[candidate].norm():
            best = candidate

    design, penalty = best
    weight = x.new_zeros(num_classes, x.size(1))
    bias = x.new_full((num_classes,), _ABSENT_CLASS_BIAS)
    weight[classes], bias[classes] = design.to_weight_and_bias(
        fit_coefficients(design, design.x, labels, zeros, penalty, zeros)
    )
    return to_linear(weight, bias)
