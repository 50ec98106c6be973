"""Training a head on fixed features, and then its backbone."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from tg_epistemic.backbones import Backbone
from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.nn import EGLayer, GateAmendment, LPLayer
from tg_epistemic.nn.checks import check_labels, squeeze_label_column
from tg_epistemic.training.classification import Classification
from tg_epistemic.training.convs import fit_convs
from tg_epistemic.training.linear import fit_logistic_regression
from tg_epistemic.training.loop import Schedule, train
from tg_epistemic.training.name_prior import shift_along_prior
from tg_epistemic.training.stacking import HeldOutLogits, fit_scores
from tg_epistemic.utils.devices import disable_mixed_precision
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.seeding import fork_seeded_rng

# A learning rate of 1 would move each weight by about its own size in a step.
WARM_START_SCHEDULE = Schedule(steps=100, lr=0.01, optimizer="adamw", weight_decay=0)
COLD_START_SCHEDULE = replace(WARM_START_SCHEDULE, steps=500, lr=0.05)
FINETUNING_SCHEDULE = replace(WARM_START_SCHEDULE, steps=300, lr=1e-3, batch_size=32, check_every=100)
BACKBONE_LR = 1e-5
_GATE_LR = 0.03
_ALIGNED_GATE = 2.0  # About where training on Eq. 13 takes the gates. It leaves local edges 1% of the weight.
_SCALE_LR = 0.003


def fit_head[Head: nn.Module](head: Head, x: Tensor, y: Tensor, seed: int = 0, prior: Tensor | None = None) -> Head:
    """Trains a head from scratch on fixed features, and returns it in eval mode.

    An `EGLayer` gets its prototypes and its metric in closed form, its conv by least squares, and its residual by
    logistic regression. Held-out samples then decide how much each term counts. On aligned knowledge, some or all
    classes may have no samples. An `nn.Linear` becomes a logistic regression on standardised channels, whose settings
    are cross-validated. Any other module is trained on its `loss` method, or else on cross-entropy.

    Args:
        head: Maps features to logits.
        x: Features as the backbone gives them, `[samples, channels]`, at any scale.
        y: Class indices, `[samples]` or `[samples, 1]`.
        seed: The same seed gives the same head.
        prior: A direction for each class, from `name_prior`. It matters most for classes with few samples.
    """
    fit_head_with_held_out_logits(head, x, y, seed, prior)
    return head


def fit_head_with_held_out_logits(
    head: nn.Module, x: Tensor, y: Tensor, seed: int = 0, prior: Tensor | None = None
) -> HeldOutLogits:
    """As `fit_head`. For an `EGLayer`, the result has the logits of the rows that its folds held out, if any."""
    reference = next(head.parameters())
    x = torch.as_tensor(x).detach().to(reference.device, torch.promote_types(reference.dtype, torch.float32))
    y = squeeze_label_column(torch.as_tensor(y))
    _check_samples(head, x, y)
    y = y.to(reference.device, torch.long)
    held_out = None
    with disable_mixed_precision(x), torch.inference_mode(False):
        x, y = (tensor.clone() if tensor.is_inference() else tensor for tensor in (x, y))
        if isinstance(head, EGLayer):
            held_out = _fit_layer(head.eval(), x, y, seed, prior)
        elif type(head) is nn.Linear and head.bias is not None:
            head.load_state_dict(fit_logistic_regression(_shift(prior, x, y), y, head.out_features, seed).state_dict())
        else:
            x = _shift(prior, x, y)
            with fork_seeded_rng(seed):
                reset(head)
            schedule = COLD_START_SCHEDULE
            if isinstance(head, LPLayer):
                head.warm_start(x, y)
                schedule = WARM_START_SCHEDULE
            _train_on_features(head, x.to(reference.dtype), y, schedule, seed)
    head.eval()
    return held_out or HeldOutLogits(y[:0], x.new_zeros(0, 0))


def fill_with_exact_prototypes(head: EGLayer, prototypes: Tensor) -> None:
    """For a row per class that is no noisy sample, such as a classifier's weights."""
    head.eval().fill_memory(prototypes, torch.arange(len(prototypes)), exact=True)


def _shift(prior: Tensor | None, x: Tensor, y: Tensor) -> Tensor:
    return x if prior is None else shift_along_prior(prior.to(x), x, y)


def _fit_layer(head: EGLayer, x: Tensor, y: Tensor, seed: int, prior: Tensor | None) -> HeldOutLogits | None:
    """A head with added classes is fitted as it was built, and then gets those classes again."""
    added_names, added_embeddings = head.added_names, head.added_embeddings
    is_added = y >= len(head.trained_knowledge)
    with fork_seeded_rng(seed), torch.no_grad():
        head.embed(x[:0])  # A lazy layer gets its weights.
        head.reset_parameters()
    if not added_names:
        return _fit_parts(head, x, y, seed, prior) if len(x) else None
    if not is_added.all():
        _fit_parts(head, x[~is_added], y[~is_added], seed, prior)
    head.add_classes(added_names, added_embeddings)
    with head.without_process_group():
        head.update(x[is_added], y[is_added])
    return None


def _fit_parts(head: EGLayer, x: Tensor, y: Tensor, seed: int, prior: Tensor | None) -> HeldOutLogits | None:
    def fit_graph(x: Tensor, y: Tensor, with_convs: bool) -> None:
        with fork_seeded_rng(seed):
            head.reset_parameters()
            if isinstance(head.amendment, GateAmendment) and head.options.alpha1:
                nn.init.constant_(head.amendment.gates, _ALIGNED_GATE)
            head.warm_start(x, y, None if prior is None else _shift(prior, x, y))
            if with_convs:  # The other terms fit the samples, so the prototypes are enough here.
                classes = y.unique()
                fit_convs(head, head.prototypes[classes], classes)

    shifted = _shift(prior, x, y)
    if head.options.variant != "paper":
        return fit_scores(head, x, y, shifted, fit_graph, seed)
    fit_graph(x, y, with_convs=False)
    fit_convs(head, shifted, y, iterations=50)  # Here the conv is the whole classifier, so it has to converge.
    _train_on_features(head, shifted, y, WARM_START_SCHEDULE, seed)
    head.fill_memory(shifted, y)
    return None


def _train_on_features(head: nn.Module, x: Tensor, y: Tensor, schedule: Schedule, seed: int) -> None:
    with ExitStack() as stack:
        for module in head.modules():
            if isinstance(module, EGLayer):  # The other processes of a group may not be fitting.
                stack.enter_context(module.without_process_group())
        objective = Classification(head, x, y, lr_multipliers=compute_lr_multipliers(head, schedule))
        train(objective, schedule, seed, description="Fitting")
    head.to(x.device)


def finetune(
    backbone: Backbone,
    head: nn.Module,
    pixels: DecodedImageDataset,
    y: Tensor,
    schedule: Schedule = FINETUNING_SCHEDULE,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> Backbone:
    """Trains a fitted head, in place, together with a copy of the backbone, and returns that copy."""
    trained = backbone.copy_for_training()
    rates = compute_lr_multipliers(head, schedule) | {"backbone.": BACKBONE_LR / FINETUNING_SCHEDULE.lr}
    train(Classification(head, pixels, y, trained, rates, 0.5), schedule, seed, None, checkpoint, "Fine-tuning")
    head.cpu()
    if isinstance(head, EGLayer):
        head.fill_memory(pixels.encode(trained, schedule.precision), y)
    return trained


def compute_lr_multipliers(head: nn.Module, schedule: Schedule) -> dict[str, float]:
    """Adam's steps do not know the weights' size, which follows the features' scale. These factors correct that."""
    rates = {}
    for name, parameter in head.named_parameters(prefix="head"):
        if name.endswith(("amendment.gates", "log_scale")) and parameter.dim() < 2:
            rates[name] = (_GATE_LR if parameter.dim() else _SCALE_LR) / schedule.lr
        else:
            rates[name] = float(parameter.detach().float().square().mean().sqrt()) or 0.02
    return rates


def _check_samples(head: nn.Module, x: Tensor, y: Tensor) -> None:
    aligned = isinstance(head, EGLayer) and head.trained_knowledge.aligned
    if x.dim() != 2 or not (len(x) or aligned) or (y.is_floating_point() and len(y)):
        raise ValueError(
            f"`x` must be features [samples, channels] and `y` integer labels (got {list(x.shape)} and {y.dtype})."
        )
    if bad_rows := (~x.sum(1).isfinite()).nonzero().flatten().tolist():
        raise ValueError(f"These rows of `x` hold NaN or inf: {format_items(bad_rows)}.")
    width = getattr(head, "in_channels", getattr(head, "in_features", x.size(1)))
    if width not in (-1, x.size(1)):
        raise ValueError(f"The head takes {width} channels, but `x` has {x.size(1)}.")
    if isinstance(head, EGLayer) and head.out_channels:
        raise ValueError("A middle layer has no logits. Fit it with a classifier after it, as MiddleLayerHead does.")
    knowledge = getattr(head, "knowledge", None)
    class_count = len(knowledge) if knowledge else getattr(head, "out_features", int(y.max()) + 1)
    if ((y < 0) | (y >= class_count)).any():
        raise ValueError(f"A label in `y` is out of range: it must be 0 to {class_count - 1}.")
    check_labels(y.long(), len(x), class_count)
