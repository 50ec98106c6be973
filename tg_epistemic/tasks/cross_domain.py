"""Train on one domain, test on the others (the paper's Tables 1 and 2)."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.data.domains import keep_common_classes, require_same_classes
from tg_epistemic.data.duplicates import count_duplicates, find_duplicate_groups
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.methods.registry import Methods
from tg_epistemic.tasks.datasets import DataSource, compute_data_protocol, read_by_domain
from tg_epistemic.tasks.execution import resolve_methods_or_defaults, score_test_sets, select_methods_by_shots
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.inputs import Inputs, Knowledge
from tg_epistemic.tasks.metrics import compute_accuracy
from tg_epistemic.tasks.pairs import Pairs, group_targets_by_source
from tg_epistemic.tasks.shots import MAX_TUNING_SHOTS, Shots, append_shots, parse_shots
from tg_epistemic.utils.messages import format_items, track_progress
from tg_epistemic.utils.seeding import create_generator

DEFAULT_METHODS = (
    "zero-shot",
    "linear",
    "ncm",
    "lda",
    "lp",
    "eg",
    "eg-paper",
    "eg-shuffled",
    "eg-rewired",
    "eg-identity",
)


def run_cross_domain(
    data: DataSource,
    methods: Methods | None = None,
    *,
    pairs: Pairs = None,
    shots: Shots | None = None,
    finetune: bool = False,
    steps: int | None = None,
    common_classes: bool = False,
    knowledge: Knowledge = None,
    **options: Any,
) -> Experiment:
    """Trains each method on each domain of `data`, and tests it on all samples of the others.

    Args:
        data: `<domain>/[images/]<class>/` directories, `<domain>.txt` lists of "path label" lines, `<domain>.npz`
            files, or a `FeatureSet` for each domain's name.
        methods: Names of built-in methods, and `Method` objects. By default the baselines, the layer and its
            controls.
        pairs: Only these, as `source:target`.
        shots: Train on this many samples per class, for each number. At 0 only the names are known.
        finetune: Train the backbone too, with the methods that have a head.
        steps: The length of fine-tuning.
        common_classes: Keep the classes that every domain has. Otherwise a difference is an error.
        knowledge: A `KnowledgeGraph`, or a vector for each class. By default it is made from the names.
        **options: See `Experiment`.
    """
    selected_methods = resolve_methods_or_defaults(methods, DEFAULT_METHODS)
    counts: Sequence[int | None] = [None] if shots is None else parse_shots(shots)
    if steps is not None and not finetune:
        raise ValueError(f"`steps` is the length of fine-tuning, so it requires `finetune=True` (got {steps}).")
    if finetune and 0 in counts:
        raise ValueError(f"`shots` must be >= 1 with `finetune=True` (got {counts}).")
    domains, listed_classes = read_by_domain(data)
    inputs = Inputs(domains.values(), knowledge, options, listed_classes)
    targets = group_targets_by_source(domains, pairs)
    if finetune:
        inputs.require_images("Fine-tuning")
    used_domains = set(targets).union(*targets.values())
    domains = {name: part for name, part in domains.items() if name in used_domains}
    domains = keep_common_classes(domains) if common_classes else require_same_classes(domains)
    for source in targets:
        if small := domains[source].find_small_classes(max(count or 0 for count in counts)):
            warnings.warn(
                f"{source} has too few images of {format_items(small)} for all shots, so all are used.", stacklevel=2
            )
    template = inputs.create_problem(next(iter(domains.values())).classes, prior=True)
    methods_by_shots = select_methods_by_shots(selected_methods, counts, template, template, methods is None)

    features = {name: inputs.load_features(part) for name, part in domains.items()}
    protocol = {"task": "cross-domain", "finetune": finetune, **compute_data_protocol(domains)}
    experiment = inputs.start_experiment(data, selected_methods, protocol, steps=steps)
    groups = {name: find_duplicate_groups(features[name], domains[name].labels) for name in targets}
    trials = list(product(counts, targets, experiment.seed_list))
    for count, source, seed in track_progress(trials, "Comparing methods"):
        x = features[source]
        y = domains[source].labels
        train_mask, tuning_mask = _sample_masks(y, groups[source], count, seed)
        problem = replace(
            template,
            x=x if count is None else x[train_mask],
            y=y[train_mask],
            seed=seed,
            tuning=(x[tuning_mask], y[tuning_mask]) if tuning_mask.any() else None,
            background=x if count == 0 else None,
            finetuning=inputs.create_finetuning(domains[source].subset(train_mask), steps) if finetune else None,
            shared={},
        )
        settings = {name: append_shots(f"{source}->{name}", count) for name in targets[source]}
        config = {"shots": count, "finetuning": None, "selection": "last step; no target labels"}
        config["duplicates"] = count_duplicates(groups[source])
        for method in methods_by_shots[count]:
            pending = [name for name in settings if not experiment.find_result(method.name, settings[name], seed)]
            tests = {name: (domains[name], features[name]) for name in pending}
            with experiment.isolate_failure(method.name):
                for name, fitted, _, logits in score_test_sets(method, problem, tests):
                    metrics = {"accuracy": compute_accuracy(logits, domains[name].labels)}
                    experiment.record(method, settings[name], seed, metrics, config | dict(fitted.config))
                    experiment.artifacts = dict(fitted.artifacts) | experiment.artifacts
    return experiment.finish()


def _sample_masks(y: Tensor, groups: Tensor, shots: int | None, seed: int) -> tuple[Tensor, Tensor]:
    """Returns the masks of the source's training and tuning samples. Without `shots`, all are training samples."""
    if shots is None:
        return torch.ones_like(y, dtype=torch.bool), torch.zeros_like(y, dtype=torch.bool)
    ranks = sample_class_ranks(y, create_generator(seed), groups)
    is_drawn = (groups == torch.arange(len(y))) & (ranks < shots + min(shots, MAX_TUNING_SHOTS))
    return is_drawn & (ranks < shots), is_drawn & (ranks >= shots)
