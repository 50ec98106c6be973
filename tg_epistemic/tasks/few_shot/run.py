"""The few-shot experiment."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from tg_epistemic.backbones import find_pretraining_overlap
from tg_epistemic.data.class_splits import SPLITS, check_disjoint, normalize_split_name, read_class_split
from tg_epistemic.data.feature_sets import FeatureSet
from tg_epistemic.data.few_shot_sets import read_few_shot
from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.methods.few_shot.recipes import PRESETS, TrainingProcedure
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import Problem, Requirement
from tg_epistemic.methods.registry import Methods, resolve_methods, to_list
from tg_epistemic.tasks.datasets import DataSource, Samples, compute_data_protocol, read_sets, to_image_set
from tg_epistemic.tasks.execution import check_tuning_shots, filter_supported_methods, resolve_methods_or_defaults
from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.few_shot.comparison import Comparison, uses_knowledge
from tg_epistemic.tasks.few_shot.evaluation import Protocol
from tg_epistemic.tasks.inputs import Inputs, Knowledge, create_requirement_check
from tg_epistemic.tasks.shots import Shots, parse_shots
from tg_epistemic.utils.messages import check_choice, check_positive, format_items
from tg_epistemic.utils.storage import PathLike

DEFAULT_METHODS = ("classifier-baseline",)
DEFAULT_METHODS_ON_FEATURES = ("ncm", "bd-cspn", "laplacianshot")
DEFAULT_HEADS = ("linear", "lp", "eg")


def run_few_shot(
    data: DataSource,
    methods: Methods | None = None,
    heads: Methods | None = None,
    *,
    preset: str = "quick",
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    euclidean: bool = False,
    ways: int = 5,
    shots: Shots = (0, 1, 5),
    queries: int = 15,
    episodes: int = 2000,
    imbalance: float | None = None,
    split: PathLike | None = None,
    transfer: DataSource | None = None,
    knowledge: Knowledge = None,
    **options: Any,
) -> Experiment:
    """Tests all methods on the same episodes of new classes.

    Some methods, such as `protonet`, train a backbone on the base classes, once with each head. Any other method
    is fitted on each episode: on the features of each backbone so trained, or else on frozen features.

    Args:
        data: In a layout that `read_few_shot` reads. Or features: the sets `train` and `test`, or one set
            of test classes.
        methods: Names of built-in methods, and `Method` objects. The default is `classifier-baseline`, and
            on features the nearest mean and its two transductive peers.
        heads: `none`, and methods that have a head. The default is `linear`, `lp` and `eg`.
        preset: `quick` or `paper`: the default backbones and schedules.
        steps: Overrides the preset's step count. meta-baseline's second stage takes a quarter as many.
        batch_size: Overrides the preset's batch size, except in that second stage.
        lr: Overrides the preset's learning rate, except in that second stage.
        euclidean: Use that distance in protonet, and not the cosine.
        ways: The classes in an episode.
        shots: The numbers of examples per class to test with. At 0 there are only the names.
        queries: The samples to classify, for each class of an episode.
        episodes: How many to test on.
        imbalance: Also tests the methods that are fitted on each episode with imbalanced queries. The class proportions
            are drawn from a Dirichlet distribution with this concentration, for which 2 is standard.
        split: Which classes are for training, validation and testing.
        transfer: Another data set, on whose test classes to test too.
        knowledge: A `KnowledgeGraph` of all the classes, or their vectors in the order of the splits.
        **options: See `Experiment`.
    """
    check_choice("preset", preset, PRESETS)
    check_positive(episodes=episodes, steps=steps, batch_size=batch_size, lr=lr, imbalance=imbalance)
    protocol = Protocol(ways, parse_shots(shots), queries, episodes, imbalance)
    splits = _read_splits(data, split)
    on_features = isinstance(splits["test"], FeatureSet)
    selected_methods = resolve_methods_or_defaults(
        methods, DEFAULT_METHODS_ON_FEATURES if on_features else DEFAULT_METHODS
    )
    trainings = sorted(
        (m.training for m in selected_methods if m.training), key=lambda training: training.first_stage is not None
    )
    episode_methods = [method for method in selected_methods if not method.training]
    overrides = {"steps": steps, "batch_size": batch_size, "lr": lr}
    if not trainings and (heads is not None or euclidean or any(overrides.values())):
        raise ValueError(
            "`heads`, `euclidean`, `steps`, `batch_size` and `lr` require a method that trains a backbone."
        )
    if imbalance and not episode_methods:
        raise ValueError("`imbalance` requires a method that is fitted on each episode, such as ncm and eg-adapt.")
    head_specs = dict.fromkeys(to_list(DEFAULT_HEADS if heads is None else heads))
    head_methods = [None if spec == "none" else resolve_methods([spec])[0] for spec in head_specs]
    runs = _pair_heads_with_procedures(trainings, head_methods, protocol.shots)
    if trainings and not on_features and options.get("backbone") is None:
        if len(default_backbones := {training.recipes[preset].backbone for training in trainings}) > 1:
            raise ValueError(
                f"`methods` have different backbones in the preset {preset}. Pass `backbone`, or run them separately."
            )
        options["backbone"] = default_backbones.pop()

    tests = {"": splits["test"]}
    if transfer:
        tests |= _create_transfer_sets(_read_splits(transfer, None)["test"], splits.get("train"))
    for test, imbalanced in product(tests.values(), {False, bool(imbalance)}):
        protocol.create_sampler(test, max(protocol.shots), imbalanced)
    inputs = Inputs([*splits.values(), *tests.values()], knowledge, options)
    problems = {name: inputs.create_problem(test.classes, prior=not trainings) for name, test in tests.items()}
    if trainings:  # Training moves the features away from a text tower's vectors.
        problems = {name: _drop_alignment(problem) for name, problem in problems.items()}
    available = [Requirement.LABELS] * any(protocol.shots) + [Requirement.BASE_IMAGES] * inputs.has_images
    for problem in problems.values():
        checked_problem = problem if any(protocol.shots) else replace(problem, load_prior=lambda: None)
        filter_supported_methods(selected_methods, create_requirement_check(checked_problem, *available))
    check_tuning_shots(episode_methods, protocol.shots)

    names = list(dict.fromkeys(name for test in tests.values() for name in test.classes))
    overlap = find_pretraining_overlap(inputs.backbone, names) if inputs.backbone else []
    config = {"episodes": episodes, "queries": queries, "pretrained_on": overlap}
    fingerprints = compute_data_protocol({name or "test": test for name, test in tests.items()})
    experiment = inputs.start_experiment(
        data,
        [*selected_methods, *filter(None, head_methods)],
        {"task": "few-shot", "queries": queries, "episodes": episodes, **fingerprints},
        preset=preset,
        euclidean=euclidean,
        imbalance=imbalance,
        splits=compute_data_protocol(splits),
        **overrides,
    )
    comparison = Comparison(inputs, splits, tests, problems, episode_methods, protocol, config)
    if trainings:
        comparison.train_and_test(runs, preset, overrides, euclidean)
    else:
        comparison.test_frozen()
    return experiment.finish()


def _drop_alignment(problem: Problem) -> Problem:
    return replace(problem, aligned=False, load_knowledge=cache(lambda: replace(problem.knowledge, aligned=False)))


def _read_splits(data: DataSource, split: PathLike | None) -> dict[str, Samples]:
    """The splits, of which features need only `test`."""
    sets = read_sets(data, lambda root: {name: to_image_set(part) for name, part in read_few_shot(root, split).items()})
    if len(sets) == 1:
        (samples,) = sets.values()
        sets = {"test": samples}
        if split is not None:
            sets = {name: _select_classes(samples, classes) for name, classes in read_class_split(split).items()}
    sets_by_split = {
        normalize_split_name(name): part.with_classes(part.get_present_classes()) for name, part in sets.items()
    }
    if None in sets_by_split or "test" not in sets_by_split:
        raise ValueError(f"`data` must hold the sets train, val and test, or one test set (got {format_items(sets)}).")
    splits = {name: sets_by_split[name] for name in SPLITS if name in sets_by_split}
    check_disjoint({name: part.classes for name, part in splits.items()}, "The data")
    return splits


def _select_classes(samples: Samples, classes: Sequence[str]) -> Samples:
    canonical_names = {normalize_name(name): name for name in samples.classes}
    if missing := [name for name in classes if normalize_name(name) not in canonical_names]:
        raise ValueError(f"The features have no class {format_items(missing)}.")
    return samples.with_classes([canonical_names[normalize_name(name)] for name in classes])


def _pair_heads_with_procedures(
    trainings: Sequence[TrainingProcedure], heads: Sequence[Method | None], shots: Sequence[int]
) -> list[tuple[Method | None, TrainingProcedure]]:
    """Pairs each head with each procedure. Heads without knowledge come first, as they are the baselines."""
    for head in heads:
        if head is not None and head.head is None:
            raise ValueError(f"`heads` must be none, linear, lp, eg or from Method.from_head (got {head.name!r}).")
    pairs = product(sorted(heads, key=uses_knowledge), trainings)
    runs = [(head, training) for head, training in pairs if head or not training.requires_head]
    if trainings and not (runs and (any(shots) or any(map(uses_knowledge, heads)))):
        raise ValueError("There is nothing to run: classifier-baseline requires a head, and 0 shots require lp or eg.")
    return runs


def _create_transfer_sets(test: Samples, base: Samples | None) -> dict[str, Samples]:
    """Returns, by setting suffix, the other data set's test classes and those of them that are not base classes."""
    trained = set(map(normalize_name, base.classes if base else ()))
    novel_classes = [name for name in test.classes if normalize_name(name) not in trained]
    return {"transfer": test} | (
        {"transfer-unseen": test.with_classes(novel_classes)} if novel_classes != test.classes else {}
    )
