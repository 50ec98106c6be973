"""A few labels per class from one set, tested on the rest of it."""

import warnings
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tg_epistemic.data.duplicates import count_duplicates, find_duplicate_groups
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.methods.registry import Methods
from tg_epistemic.tasks.datasets import DataSource, compute_fingerprint, merge_sets, read_any_layout, read_sets
from tg_epistemic.tasks.execution import (
    compute_logits,
    fit_method,
    resolve_methods_or_defaults,
    select_methods_by_shots,
)
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.inputs import Inputs, Knowledge
from tg_epistemic.tasks.metrics import compute_accuracy, compute_harmonic_mean
from tg_epistemic.tasks.shots import MAX_TUNING_SHOTS, Shots, count_labelled_classes, parse_shots
from tg_epistemic.utils.messages import format_items, track_progress
from tg_epistemic.utils.seeding import create_generator, sample_permutation

DEFAULT_METHODS = ("zero-shot", "linear", "ncm", "lda", "eg", "eg-shuffled", "eg-rewired", "eg-identity")
METRICS = ("accuracy", "labelled_accuracy", "unlabelled_accuracy", "h_score")


def run_low_shot(
    data: DataSource,
    methods: Methods | None = None,
    shots: Shots = (1, 4, 16),
    *,
    labelled: float = 1.0,
    tuning: int | None = None,
    knowledge: Knowledge = None,
    **options: Any,
) -> Experiment:
    """Gives each method the same few labels per class, and tests all methods on the same other samples.

    Args:
        data: Class directories, a `.npz` file or a `FeatureSet`. A few-shot data set's splits are joined.
        methods: Names of built-in methods, and `Method` objects. By default the baselines, the layer and its
            controls.
        shots: The numbers of labels per class to try. At 0 only the names are known.
        labelled: The fraction of the classes that get labels. All classes remain candidates.
        tuning: Sets aside this many further samples per class, but no more than the shots, for the tuned methods.
            No method is tested on them. The default is 4 if a method is tuned, and otherwise 0.
        knowledge: A `KnowledgeGraph`, or a vector for each class. By default it is made from the names.
        **options: See `Experiment`.
    """
    selected_methods = resolve_methods_or_defaults(methods, DEFAULT_METHODS)
    counts = parse_shots(shots)
    sets = read_sets(data, read_any_layout)
    inputs = Inputs(sets.values(), knowledge, options)
    samples = merge_sets(sets)
    samples = samples.with_classes(samples.get_present_classes())
    num_labelled = count_labelled_classes(labelled, len(samples.classes))
    if tuning is None:
        tuning = MAX_TUNING_SHOTS if any(method.tuned for method in selected_methods) else 0
    if tuning < 0:
        raise ValueError(f"`tuning` must be >= 0 (got {tuning}).")
    samples.require_samples(1 + any(counts), "the data")
    if small := samples.find_small_classes(max(counts) + 1):
        warnings.warn(
            f"There are too few samples of {format_items(small)} for {max(counts)} shots. All but one are labelled.",
            stacklevel=2,
        )
    template = inputs.create_problem(samples.classes, prior=True)
    # A name prior requires background features, and at 0 shots all samples are test samples.
    zero_shot_template = inputs.create_problem(samples.classes)
    methods_by_shots = select_methods_by_shots(selected_methods, counts, template, zero_shot_template, methods is None)

    x = inputs.load_features(samples)
    y = samples.labels
    groups = find_duplicate_groups(x, y)
    protocol = {"task": "low-shot", "data": compute_fingerprint(samples), "labelled": labelled, "tuning": tuning}
    experiment = inputs.start_experiment(data, selected_methods, protocol)
    for count, seed in track_progress(list(product(counts, experiment.seed_list)), "Comparing methods"):
        split = sample_low_shot_split(y, groups, count, min(count, tuning), num_labelled, seed)
        problem = replace(
            template if count else zero_shot_template,
            x=x[split.train_mask],
            y=y[split.train_mask],
            seed=seed,
            tuning=(x[split.tuning_mask], y[split.tuning_mask]) if split.tuning_mask.any() else None,
            shared={},
        )
        test_x = x[split.test_index]
        test_y = y[split.test_index]
        setting = f"{count}-shot"
        config = {"shots": count, "test_samples": len(test_y), "selection": "last step; no test labels"}
        config["duplicates"] = count_duplicates(groups)
        for method in methods_by_shots[count]:
            if experiment.find_result(method.name, setting, seed):
                continue
            with experiment.isolate_failure(method.name):
                fitted = fit_method(method, problem, test_x)
                logits = compute_logits(fitted, test_x, problem)
                metrics = _compute_metrics(logits, test_y, split.is_labelled_class[test_y])
                experiment.record(method, setting, seed, metrics, config | dict(fitted.config))
    return experiment.finish()


class LowShotSplit(NamedTuple):
    train_mask: Tensor
    tuning_mask: Tensor
    test_index: Tensor  # Shuffled, so that the order does not reveal the labels.
    is_labelled_class: Tensor


def sample_low_shot_split(
    y: Tensor, groups: Tensor, shots: int, tuning_shots: int, num_labelled: int, seed: int
) -> LowShotSplit:
    """Samples a split in which each class keeps at least one test sample. Training takes precedence over tuning.

    Of a group of duplicates that is drawn for training or tuning, the first sample is used and the others are dropped.
    """
    ranks = sample_class_ranks(y, create_generator(seed), groups)
    is_first_copy = groups == torch.arange(len(y))
    class_sizes = y[is_first_copy].bincount(minlength=int(y.max()) + 1)
    is_labelled_class = sample_permutation(len(class_sizes), seed, 1) < num_labelled
    is_eligible = is_labelled_class[y[groups]] & (ranks < class_sizes[y[groups]] - 1)
    is_reserved = is_eligible & (ranks < shots + tuning_shots)
    train_mask = is_reserved & is_first_copy & (ranks < shots)
    tuning_mask = is_reserved & is_first_copy & (ranks >= shots)
    order = sample_permutation(len(y), seed, 2)
    return LowShotSplit(train_mask, tuning_mask, order[~is_reserved[order]], is_labelled_class)


def _compute_metrics(logits: Tensor, y: Tensor, has_labels: Tensor) -> dict[str, float]:
    metrics = {"accuracy": compute_accuracy(logits, y)}
    if not has_labels.all():
        metrics["labelled_accuracy"] = compute_accuracy(logits[has_labels], y[has_labels])
        metrics["unlabelled_accuracy"] = compute_accuracy(logits[~has_labels], y[~has_labels])
        metrics["h_score"] = compute_harmonic_mean(metrics["labelled_accuracy"], metrics["unlabelled_accuracy"])
    return metrics
