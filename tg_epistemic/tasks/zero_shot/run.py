"""The zero-shot experiment."""

import inspect
import os
import re
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from tg_epistemic.backbones import find_pretraining_overlap
from tg_epistemic.data.attribute_sets import has_attribute_splits, read_attribute_splits
from tg_epistemic.data.class_splits import read_lines
from tg_epistemic.data.directories import read_class_folders
from tg_epistemic.data.duplicates import count_duplicates, find_duplicate_groups
from tg_epistemic.data.feature_sets import FeatureSet
from tg_epistemic.data.zero_shot_sets import find_mammal_id, is_awa2, read_unseen
from tg_epistemic.knowledge import Hierarchy
from tg_epistemic.knowledge.names import check_descriptions, normalize_name
from tg_epistemic.methods.problem import Requirement
from tg_epistemic.methods.registry import Methods, to_list
from tg_epistemic.methods.taxonomy import DEFAULT_LR, DEFAULT_STEPS
from tg_epistemic.methods.zero_shot import SECOND_STAGE_SCHEDULE
from tg_epistemic.nn import Propagation
from tg_epistemic.tasks.datasets import DataSource, Samples, compute_fingerprint, merge_sets, read_sets
from tg_epistemic.tasks.execution import (
    check_tuning_shots,
    filter_supported_methods,
    find_unmet_requirement,
    resolve_methods_or_defaults,
)
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.inputs import Inputs, Knowledge
from tg_epistemic.tasks.shots import Shots, append_shots, parse_shots
from tg_epistemic.tasks.zero_shot.classes import ClassPartition, SeenSamples
from tg_epistemic.tasks.zero_shot.trial import CALIBRATED_METRICS, HIT_RANKS, Trial
from tg_epistemic.utils.messages import check_positive, format_items
from tg_epistemic.utils.storage import PathLike, compute_digest

DEFAULT_METHODS = ("zero-shot", "dgp", "conse", "ridge", "eg", "ncm")
_HIT_METRICS = (*(f"hit@{k}" for k in HIT_RANKS), "accuracy")
# The setting and the metrics of each table that summarises a run.
TABLES = {
    "unseen": ("unseen", _HIT_METRICS),
    "generalized, uncalibrated, on samples of unseen classes": ("generalized", _HIT_METRICS),
    "generalized, calibrated": ("generalized", (*CALIBRATED_METRICS, "ausuc")),
}
_HINT = " Pass `seen` for a classifier, `hierarchy` for a hierarchy, or `shots` for examples."


def run_zero_shot(
    data: DataSource,
    methods: Methods | None = None,
    *,
    hierarchy: Hierarchy | PathLike | None = None,
    classes: PathLike | None = None,
    seen: DataSource | None = None,
    shots: Shots | None = None,
    steps: int = DEFAULT_STEPS,
    lr: float = DEFAULT_LR,
    finetune: bool = False,
    finetune_steps: int = SECOND_STAGE_SCHEDULE.steps,
    knowledge: Knowledge = None,
    **options: Any,
) -> Experiment:
    """Classifies the samples in `data`, whose classes are known only by their names or vectors.

    Args:
        data: Class directories named by WordNet id or class name, AwA2's images, a `.npz` file or a
            `FeatureSet`. Or a directory with `res101.mat` and `att_splits.mat`, which has seen classes too.
        methods: Names of built-in methods, `Method` objects and `Propagation` subclasses. By default
            those of DGP, its baselines and the layer that suit the backbone.
        hierarchy: A `Hierarchy` or its file. The default is ImageNet's, from WordNet.
        classes: A file that lists the classes to test on.
        seen: Samples of seen classes, for the harmonic mean, and to learn from if the backbone lacks those classes.
        shots: Gives this many examples per unseen class, for each number, to the methods that can use them.
        steps: The number of training steps of a propagation model.
        lr: The learning rate of a propagation model.
        finetune: Then train the backbone on `seen`, against each method's predicted rows.
        finetune_steps: The length of that stage.
        knowledge: A `KnowledgeGraph`, or a vector for each seen and then each unseen class.
        **options: See `Experiment`.
    """
    selected_methods = resolve_methods_or_defaults(methods, DEFAULT_METHODS)
    counts = sorted(parse_shots(0 if shots is None else shots))
    _check_module_classes(methods)
    check_positive(steps=steps, lr=lr, finetune_steps=finetune_steps)
    unseen, sampled_seen, seen_test = _read_samples(data, seen, classes)
    unseen.require_samples(counts[-1] + 1, "the unseen data")
    if sampled_seen is not None:
        sampled_seen.require_samples(3, "the seen data")
        if len(sampled_seen.classes) < 3:
            raise ValueError(f"`seen` must have at least 3 classes, to calibrate on (got {len(sampled_seen.classes)}).")
        if duplicates := [
            name for name in sampled_seen.classes if normalize_name(name) in map(normalize_name, unseen.classes)
        ]:
            raise ValueError(f"The seen and unseen classes must be disjoint (got {format_items(duplicates)} in both).")
    inputs = Inputs([part for part in (sampled_seen, unseen) if part is not None], knowledge, options)
    experiment = inputs.experiment
    if finetune:
        inputs.require_images("Fine-tuning")
        if sampled_seen is None:
            raise ValueError("`finetune=True` requires `seen`, with images of seen classes.")
    graph = hierarchy if hierarchy is None or isinstance(hierarchy, Hierarchy) else Hierarchy.from_file(hierarchy)
    inputs.classes += graph.names if graph and inputs.given_knowledge is None else []
    check_descriptions(inputs.classes, experiment.descriptions)
    if inputs.has_images and is_awa2(data) and not isinstance(hierarchy, Hierarchy):  # type: ignore[arg-type]
        senses = {name: find_mammal_id(name) for name in unseen.classes}
        experiment.descriptions = senses | dict(experiment.descriptions or {})

    partition = ClassPartition(inputs, unseen.classes, sampled_seen.classes if sampled_seen else [], graph)

    def is_available(requirement: Requirement, labels: bool = counts[-1] > 0) -> bool:
        if requirement is Requirement.CLASSIFIER:  # A text tower's costs 1,000 more class vectors, so it is opt-in.
            return not (inputs.aligned and methods is None) and bool(partition.sampled_seen or partition.pretrained)
        availability = {
            Requirement.LABELS: labels,
            Requirement.ALIGNED: inputs.aligned,
            Requirement.HIERARCHY: partition.has_hierarchy,
        }
        return requirement is Requirement.KNOWLEDGE or availability.get(requirement, False)

    is_available_at_0_shots = partial(is_available, labels=False)
    selected_methods = [
        method for method in selected_methods if methods is not None or method.uses_labels or not counts[0]
    ]
    selected_methods = filter_supported_methods(selected_methods, is_available, methods is None, _HINT)
    check_tuning_shots(selected_methods, counts)
    if counts[0] and (label_free := [method.name for method in selected_methods if not method.uses_labels]):
        raise ValueError(f"{format_items(label_free)} take no examples, so `shots` must include 0 (got {counts}).")
    partition.has_classifier = is_available(Requirement.CLASSIFIER) and (
        not inputs.aligned or any(Requirement.CLASSIFIER in method.requirements for method in selected_methods)
    )
    names = partition.get_wordnet_ids() if partition.has_classifier else unseen.classes
    overlap = find_pretraining_overlap(backbone, names) if (backbone := inputs.backbone) else []
    config = {"seen_classes": len(partition.seen), "pretrained_on": overlap}
    seen_data = [compute_fingerprint(part) for part in (sampled_seen, seen_test) if part is not None]
    inputs.start_experiment(
        data,
        selected_methods,
        {"task": "zero-shot", "data": compute_fingerprint(unseen), "finetune": finetune},
        steps=steps,
        lr=lr,
        finetune_steps=finetune_steps,
        max_shots=counts[-1],
        seen_data=seen_data,
        hierarchy=graph and compute_digest(graph.names, graph.edge_index),
    )
    seen_groups = torch.empty(0)
    if sampled_seen is not None:
        seen_groups = find_duplicate_groups(inputs.load_features(sampled_seen), sampled_seen.labels)
    config["duplicates"] = count_duplicates(seen_groups)
    for seed in experiment.seed_list:
        parts = None if sampled_seen is None else SeenSamples.split(sampled_seen, seen_groups, seen_test, seed)
        trial = Trial(
            partition, unseen, parts, seed, steps, lr, finetune_steps if finetune else None, config, seen_data
        )
        for method, count in product(selected_methods, counts):
            is_supported = method.uses_labels if count else not find_unmet_requirement(method, is_available_at_0_shots)
            if is_supported and not experiment.find_result(method.name, append_shots("unseen", count or None), seed):
                with experiment.isolate_failure(method.name):
                    trial.run(method, count, counts[-1])
    return experiment.finish()


def _check_module_classes(methods: Methods | None) -> None:
    """Raises for a module class that is neither a `Propagation` nor constructible as a head."""
    for spec in to_list(methods or ()):
        if not isinstance(spec, type) or not issubclass(spec, nn.Module) or issubclass(spec, Propagation):
            continue
        parameters = list(inspect.signature(spec).parameters)
        if parameters[1:2] != ["knowledge"] and len(parameters) != 2:
            raise TypeError(
                "A module class in `methods` must subclass Propagation, or be a head that takes "
                f"(in_channels, knowledge) (got {spec.__name__}, which takes {format_items(parameters)})."
            )


def _read_samples(
    data: DataSource, seen: DataSource | None, classes: PathLike | None
) -> tuple[Samples, Samples | None, Samples | None]:
    """The unseen samples, any seen ones, and the seen test samples if the data set names them."""
    sampled_seen: Samples
    seen_test: Samples
    if isinstance(data, str | os.PathLike) and has_attribute_splits(data):
        if seen is not None:
            raise ValueError(f"{data} has its own seen classes, so `seen` must not be given (got {seen}).")
        sampled_seen, seen_test, unseen = read_attribute_splits(data)
    else:
        unseen = merge_sets(read_sets(data, lambda root: {"": read_unseen(root, classes)}))
        seen_test = None
        sampled_seen = (
            None if seen is None else merge_sets(read_sets(seen, lambda root: {"": read_class_folders(root)}))
        )
    if isinstance(unseen, FeatureSet):
        present = {normalize_name(name): name for name in unseen.get_present_classes()}
        requested = (
            present.values() if classes is None else [re.sub(r"^\d+\s+", "", line) for line in read_lines(classes)]
        )
        if missing := [name for name in requested if normalize_name(name) not in present]:
            raise ValueError(f"The features have no samples of the classes {format_items(missing)}.")
        unseen = unseen.with_classes(list(dict.fromkeys(present[normalize_name(name)] for name in requested)))
    return unseen, sampled_seen and sampled_seen.with_classes(sampled_seen.get_present_classes()), seen_test
