"""Joins runs into one table."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

from tg_epistemic.tasks.experiment import Experiment
from tg_epistemic.tasks.results import Result, read_results
from tg_epistemic.tasks.summaries import name_datasets
from tg_epistemic.tasks.tables import format_notes, table
from tg_epistemic.utils.messages import check_choice
from tg_epistemic.utils.storage import PathLike

Run = PathLike | Experiment
_TASKS_WITHOUT_MEAN = ("few-shot", "zero-shot")  # Their settings are different problems.
_ENCODER_KEYS = ("backbone", "weights", "image_size")
_DIFFERENCE_NOTE = (
    "A difference is paired, and has its 95% interval in brackets if there are several seeds or episodes."
)


def report(
    runs: Run | Iterable[Run],
    metrics: str | Sequence[str] = "accuracy",
    *,
    baseline: str | None = None,
    setting: str | None = None,
    format: str = "markdown",
) -> str:
    """Formats one `table` of several runs, with its footnotes. Different data sets are put side by side.

    Args:
        runs: Directories with a `results.jsonl`, such files, or what the tasks return. They must be of one task,
            and runs on the same data must have the same protocol.
        metrics: One, whose columns are the settings and their mean; or several, averaged over the settings.
        baseline: The method to take paired differences from.
        setting: Keeps only the setting of this name, or else those whose names contain this text, such as `amazon->`.
        format: `"markdown"`, `"latex"` or `"csv"`.
    """
    results = join_runs([runs] if isinstance(runs, str | os.PathLike | Experiment) else runs)
    if setting is not None:
        results = _filter_by_setting(results, setting)
    known_metrics = dict.fromkeys(metric for result in results for metric in result.metrics)
    for metric in [metrics] if isinstance(metrics, str) else metrics:
        check_choice("metric", metric, known_metrics)
    if not isinstance(metrics, str):
        _check_same_settings(results)
    methods = {result.method for result in results}
    qualified_baselines = [method for method in methods if method.startswith(f"{baseline} (")]
    if baseline not in methods and len(qualified_baselines) == 1:
        baseline = qualified_baselines[0]

    mean = results[0].config.get("protocol", {}).get("task") not in _TASKS_WITHOUT_MEAN
    text = table(results, metrics, mean=mean, baseline=baseline, format=format)
    notes = [" ".join(note.split()) for note in format_notes(results)]
    if baseline is not None:
        notes.append(_DIFFERENCE_NOTE)
    if format == "latex":
        return "\n% ".join([text, *notes])
    if format == "markdown":
        return "\n\n".join([text, *(re.sub(r"^\*", r"\\*", note) for note in notes)])
    return text


def join_runs(runs: Iterable[Run]) -> list[Result]:
    """Returns the runs' results, each once. A row's name includes its backbone or its run, where those differ."""
    results_by_run = _read_runs(runs)
    if len(results_by_run) > 1:
        _check_same_protocol(results_by_run)
    label_keys = _find_differing_encoder_keys([results[0] for results in results_by_run.values()])
    joined: dict[tuple[str, str, str, int], Result] = {}
    for run_name, results in results_by_run.items():
        label = ", ".join(str(results[0].config[key]) for key in label_keys if results[0].config.get(key))
        if label:
            results = [replace(result, method=f"{result.method} ({label})") for result in results]
        conflicts = {r.method for r in results if _get_scores(joined.get(_get_key(r), r)) != _get_scores(r)}
        for result in results:
            if result.method in conflicts:
                result = replace(result, method=f"{result.method} ({run_name})")
            joined.setdefault(_get_key(result), result)
    return list(joined.values())


def _get_key(result: Result) -> tuple[str, str, str, int]:
    return result.method, result.dataset, result.setting, result.seed


def _get_scores(result: Result) -> dict[str, float]:
    return {name: value for name, value in result.metrics.items() if not name.endswith("seconds")}


def _read_runs(runs: Iterable[Run]) -> dict[str, list[Result]]:
    """Returns each run's results by the run's name, with data set names that are consistent across the runs."""
    results_by_run = {}
    for number, run in enumerate(runs, start=1):
        if isinstance(run, Experiment):
            results_by_run[os.fspath(run.out or f"run {number}")] = run.results
        else:
            results_by_run[os.fspath(run)] = read_results(run)
    if not results_by_run:
        raise ValueError("`runs` must hold at least one run (got none).")
    for name, results in results_by_run.items():
        if not results:
            raise ValueError(f"{name} holds no results.")
    named_results = iter(name_datasets(chain(*results_by_run.values())))
    return {name: list(islice(named_results, len(results))) for name, results in results_by_run.items()}


def _find_differing_encoder_keys(results: Sequence[Result]) -> list[str]:
    """Returns the config keys that distinguish the results' encoders; only `backbone` if that suffices."""

    def count_distinct(*keys: str) -> int:
        return len({str([result.config.get(key) for key in keys]) for result in results})

    if 1 < count_distinct("backbone") == count_distinct(*_ENCODER_KEYS):
        return ["backbone"]
    return [key for key in _ENCODER_KEYS if count_distinct(key) > 1]


def _filter_by_setting(results: Sequence[Result], setting: str) -> list[Result]:
    names = dict.fromkeys(result.setting for result in results)
    pattern = re.compile(rf"(?<!\d){re.escape(setting)}")  # "1-shot" must not match "11-shot".
    matches = pattern.fullmatch if setting in names else pattern.search
    selected = [result for result in results if matches(result.setting)]
    if not selected:
        check_choice("setting", setting, names)
    return selected


def _check_same_protocol(results_by_run: Mapping[str, Sequence[Result]]) -> None:
    """Raises unless the runs have one task, and agree on each protocol entry that they record for the same data."""
    first_values: dict[tuple[str, str], tuple[str, str]] = {}
    for run_name, results in results_by_run.items():
        for result in results:
            if "protocol" not in result.config:
                raise ValueError(f"{run_name} has no fingerprint of its data, so it can only be reported alone.")
            for key, value in result.config["protocol"].items():
                # Format 2 recorded the seed count. Runs with different knowledge become separate rows.
                if key in ("seeds", "knowledge"):
                    continue
                actual = json.dumps(value)
                scope = "" if key == "task" else result.dataset
                first_run, expected = first_values.setdefault((scope, key), (run_name, actual))
                if actual != expected:
                    raise ValueError(
                        f"{first_run} and {run_name} cannot share a table, since they differ in their {key}: "
                        f"{expected:.80} against {actual:.80}."
                    )


def _check_same_settings(results: Sequence[Result]) -> None:
    settings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for result in results:
        settings[result.dataset][result.method].add(result.setting)
    if any(len(set(map(frozenset, by_method.values()))) > 1 for by_method in settings.values()):
        raise ValueError("The methods ran in different settings, so their means are not comparable. Pass `setting`.")
