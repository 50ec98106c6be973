"""Universal domain adaptation (the paper's Section 4.2)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.data.open_splits import OpenSplit
from tg_epistemic.methods.problem import Requirement
from tg_epistemic.methods.registry import Methods, to_list
from tg_epistemic.tasks.datasets import DataSource, compute_data_protocol, read_by_domain
from tg_epistemic.tasks.execution import filter_supported_methods, resolve_methods_or_defaults, score_test_sets
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.inputs import Inputs, Knowledge, create_requirement_check
from tg_epistemic.tasks.metrics import compute_open_set_metrics
from tg_epistemic.tasks.pairs import Pairs, group_targets_by_source
from tg_epistemic.tasks.summaries import format_method_name
from tg_epistemic.utils.messages import track_progress
from tg_epistemic.utils.seeding import fork_seeded_rng

DEFAULT_METHODS = ("source-linear", "source-eg", "uan-linear", "uan-lp", "uan-eg", "eg-adapt")
METRICS = ("accuracy", "h_score", "auroc", "known_accuracy", "unknown_accuracy")
Names = str | Sequence[str] | None


def run_open_set(
    data: DataSource,
    methods: Methods | None = None,
    *,
    split: str | None = None,
    shared: Names = None,
    source_private: Names = None,
    target_private: Names = None,
    threshold: float | None = None,
    pairs: Pairs = None,
    finetune: bool = False,
    steps: int | None = None,
    knowledge: Knowledge = None,
    **options: Any,
) -> Experiment:
    """Trains on each domain's source classes, and tests on the others' target classes, some of them unknown.

    A method without a threshold of its own is fitted on four fifths of the source, and the rest sets one.

    Args:
        data: As for `run_cross_domain`.
        methods: Names of built-in methods, and `Method` objects. By default a linear head and the layer,
            alone and inside UAN, and the adapted layer.
        split: `office31`, `office-home`, or counts such as `10/10/11`. By default the classes tell.
        shared: The classes of both domains, in place of `split`.
        source_private: With `shared`: those of the source alone.
        target_private: With `shared`: those of the target alone; by default the rest.
        threshold: Makes UAN reject by its own score at this value, as its paper does at -0.5.
        pairs: Only these, as `source:target`.
        finetune: Train the backbone too, with the methods that have a head.
        steps: The length of UAN's training, and of fine-tuning.
        knowledge: A `KnowledgeGraph` with the source's classes, or a vector for each class of the data.
        **options: See `Experiment`.
    """
    selected_methods = resolve_methods_or_defaults(methods, DEFAULT_METHODS)
    if threshold is not None and not any("threshold" in method.option_names for method in selected_methods):
        raise ValueError("`threshold` applies to UAN's score, but `methods` holds no UAN method.")
    domains, listed_classes = read_by_domain(data)
    inputs = Inputs(domains.values(), knowledge, options, listed_classes)
    targets = group_targets_by_source(domains, pairs)
    if finetune:
        inputs.require_images("Fine-tuning")
    parts = _resolve_split(next(iter(domains.values())).classes, split, shared, source_private, target_private)
    sources = {name: domains[name].with_classes(parts.source) for name in targets}
    tests = {name: domains[name].with_classes(parts.target) for names in targets.values() for name in names}
    for sets, min_count in ((sources, 2), (tests, 1)):
        for name, part in sets.items():
            part.require_samples(min_count, name)
    tests = {name: part.with_classes(parts.source + parts.target_private) for name, part in tests.items()}
    template = inputs.create_problem(
        parts.source, may_be_unknown=True, options={"steps": steps, "threshold": threshold}
    )
    selected_methods = filter_supported_methods(
        selected_methods, create_requirement_check(template, Requirement.LABELS), methods is None
    )

    frozen = {name: (part, inputs.load_features(part)) for name, part in tests.items()}
    fingerprints = compute_data_protocol({name: domains[name] for name in (*sources, *tests)})
    protocol = {"task": "open-set", "finetune": finetune, "split": asdict(parts), **fingerprints}
    experiment = inputs.start_experiment(data, selected_methods, protocol, steps=steps, threshold=threshold)
    config = {"split": asdict(parts), "commonality": parts.commonality, "finetune": finetune, "steps": steps}
    config["selection"] = "last step; threshold from held-out source images"
    margins_by_method: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    trials = list(product(sources.items(), experiment.seed_list))
    for (source, samples), seed in track_progress(trials, "Comparing methods"):
        finetuning = inputs.create_finetuning(samples, steps) if finetune else None
        source_x = inputs.load_features(samples)
        problem = replace(template, x=source_x, y=samples.labels, seed=seed, finetuning=finetuning, shared={})
        settings = {name: f"{source}->{name}" for name in targets[source]}
        for method in selected_methods:
            pending = [name for name in settings if not experiment.find_result(method.name, settings[name], seed)]
            with experiment.isolate_failure(method.name):
                for name, fitted, x, logits in score_test_sets(method, problem, {key: frozen[key] for key in pending}):
                    if fitted.margins is None:
                        raise ValueError("A method with `has_threshold=True` must return a FitResult with `margins`.")
                    with fork_seeded_rng(seed):
                        margins = fitted.margins(logits, x)
                    metrics = compute_open_set_metrics(logits, margins, tests[name].labels)
                    experiment.record(method, settings[name], seed, metrics, config | dict(fitted.config))
                    is_known = tests[name].labels < len(parts.source)
                    title = format_method_name(experiment.results[-1:])
                    margins_by_method[title].append((margins[is_known], margins[~is_known]))
    scores = {name: tuple(map(torch.cat, zip(*margins, strict=True))) for name, margins in margins_by_method.items()}
    experiment.artifacts.update(split=parts, scores=scores)
    return experiment.finish()


def _resolve_split(classes: list[str], name: str | None, shared: Names, source: Names, target: Names) -> OpenSplit:
    if (name and shared) or (not shared and (source or target)):
        raise ValueError("Pass either `split`, or `shared` with optional `source_private` and `target_private`.")
    if not shared:
        return OpenSplit.from_name(classes, name)
    return OpenSplit.from_lists(
        classes, to_list(shared), to_list(source or ()), None if target is None else to_list(target)
    )
