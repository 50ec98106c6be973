"""Selects a run's methods, and calls each with only the inputs that it may see."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import FitResult, Problem, Requirement, Scorer
from tg_epistemic.methods.registry import Methods, resolve_methods
from tg_epistemic.methods.rejection import fit_with_threshold
from tg_epistemic.tasks.datasets import Samples
from tg_epistemic.tasks.inputs import create_requirement_check
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.seeding import fork_seeded_rng

RequirementCheck = Callable[[Requirement], bool]


def find_unmet_requirement(method: Method, is_available: RequirementCheck) -> Requirement | None:
    """Returns the method's first unmet requirement. Knowledge is checked last, since it may be slow to load."""
    requirements = sorted(method.requirements, key=lambda requirement: requirement is Requirement.KNOWLEDGE)
    return next((requirement for requirement in requirements if not any(map(is_available, requirement))), None)


def filter_supported_methods(
    methods: Sequence[Method], is_available: RequirementCheck, optional: bool = False, hint: str = ""
) -> list[Method]:
    """Raises for a method with an unmet requirement. If `optional`, as a task's defaults are, it is omitted instead."""
    unmet = [(method, find_unmet_requirement(method, is_available)) for method in methods]
    supported = [method for method, requirement in unmet if requirement is None]
    for method, requirement in unmet:
        if requirement is not None and not (optional and supported):
            raise ValueError(f"{method.name} requires {requirement.describe()}, which this run does not have.{hint}")
    return supported


def select_methods_by_shots(
    methods: Sequence[Method],
    counts: Sequence[int | None],
    problem: Problem,
    zero_shot_problem: Problem,
    optional: bool,
) -> dict[int | None, list[Method]]:
    """Returns the methods to run at each number of labels. At 0, those that require labels are omitted."""
    is_available_at_0_shots = create_requirement_check(zero_shot_problem)
    if set(counts) == {0}:
        return {0: filter_supported_methods(methods, is_available_at_0_shots, optional)}
    supported = filter_supported_methods(methods, create_requirement_check(problem, Requirement.LABELS), optional)
    return {
        count: filter_supported_methods(supported, is_available_at_0_shots, optional=True) if count == 0 else supported
        for count in counts
    }


def check_tuning_shots(methods: Sequence[Method], shots: Sequence[int]) -> None:
    """Raises if a tuned method gets 1 shot in a task without validation samples, as it must hold out examples."""
    if tuned := [
        method.name for method in methods if method.tuned and Requirement.LABELS in method.requirements and 1 in shots
    ]:
        raise ValueError(f"`shots` must be >= 2 for {format_items(tuned)}, which hold out examples for tuning (got 1).")


def resolve_methods_or_defaults(methods: Methods | None, defaults: Sequence[str]) -> list[Method]:
    return resolve_methods(defaults if methods is None else methods)


def fit_method(method: Method, problem: Problem, test_x: Tensor, test: Samples = None) -> FitResult:
    """Fits on copies, so that a method cannot modify the data of another. `test` has the paths, for fine-tuning."""
    finetuning = problem.finetuning
    tuning = problem.tuning if method.tuned else None
    problem = replace(
        problem,
        x=problem.x.clone(),
        y=problem.y.clone(),
        unlabelled=test_x.clone() if method.transductive else None,
        tuning=tuning and (tuning[0].clone(), tuning[1].clone()),
        finetuning=replace(finetuning, unlabelled=test.paths) if finetuning and method.transductive else finetuning,
    )
    with fork_seeded_rng(problem.seed), torch.enable_grad():
        if problem.may_be_unknown and not method.has_threshold:
            return fit_with_threshold(method.fit, problem)
        return FitResult.from_scorer(method.fit(problem))


def get_method_features(fitted: FitResult, problem: Problem, frozen: Tensor, samples: Samples) -> Tensor:
    """The samples' features as the method takes them: the frozen ones, unless it trained the backbone."""
    if fitted.backbone is None or problem.finetuning is None:
        return frozen
    return problem.finetuning.extract_features(fitted.backbone, samples.paths)


def compute_logits(scorer: Scorer, x: Tensor, problem: Problem) -> Tensor:
    with fork_seeded_rng(problem.seed), torch.no_grad():
        return validate_logits(scorer(x.clone()), len(x), problem.num_classes)


def validate_logits(logits: Tensor, samples: int, classes: int) -> Tensor:
    logits = torch.as_tensor(logits).detach().float().cpu()
    if logits.shape != (samples, classes):
        raise ValueError(f"The logits must have the shape [{samples}, {classes}] (got {list(logits.shape)}).")
    if logits.isnan().any():
        raise ValueError("The logits hold NaN.")
    return logits


def score_test_sets(
    method: Method, problem: Problem, tests: Mapping[str, tuple[Samples, Tensor]]
) -> Iterator[tuple[str, FitResult, Tensor, Tensor]]:
    """For each test set: its name, the fitted method, the features and their logits.

    Only a transductive method is fitted again for each.
    """
    fitted = None
    for name, (samples, frozen) in tests.items():
        if fitted is None or method.transductive:
            fitted = fit_method(method, problem, frozen, samples)
        x = get_method_features(fitted, problem, frozen, samples)
        yield name, fitted, x, compute_logits(fitted, x, problem)
