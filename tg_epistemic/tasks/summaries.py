"""Means, intervals and paired differences of results."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from tg_epistemic.tasks.results import Result, get_fingerprints

MARKS = {
    "transductive": ("*", "transductive: it saw the unlabelled test samples"),
    "tuned": ("†", "tuned: it chose its settings on further labelled samples"),
}


class Estimate(NamedTuple):
    """A mean, and a standard deviation or the half-width of a 95% interval. `error` is NaN for one sample."""

    mean: float
    error: float


def format_method_name(results: Sequence[Result]) -> str:
    """Returns the name of the results' method, with a mark for each extra input that it received in any of them."""
    marks = [mark for key, (mark, _) in MARKS.items() if any(result.config.get(key) for result in results)]
    return " ".join([results[0].method, *marks])


def name_datasets(results: Iterable[Result]) -> list[Result]:
    """Returns the results with `dataset` names that are equal exactly if their data are.

    Two results have the same data if they share a fingerprint, such as one domain's, and differ in none.
    """
    fingerprints_by_name: dict[str, dict[str, str]] = {}
    named_results = []
    for result in results:
        fingerprints = get_fingerprints(result)
        if not fingerprints:
            named_results.append(result)
            continue
        matches = (name for name, known in fingerprints_by_name.items() if _is_same_data(known, fingerprints))
        name = next(matches, None) or _find_unused_name(result.dataset or "data", fingerprints_by_name)
        fingerprints_by_name.setdefault(name, {}).update(fingerprints)
        named_results.append(replace(result, dataset=name))
    return named_results


def _is_same_data(first: dict[str, str], second: dict[str, str]) -> bool:
    shared_keys = first.keys() & second.keys()
    return bool(shared_keys) and all(first[key] == second[key] for key in shared_keys)


def _find_unused_name(name: str, used_names: Iterable[str]) -> str:
    candidates = (name if number == 1 else f"{name} ({number})" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _average_by_seed(results: Iterable[Result], metric: str) -> list[float]:
    values_by_seed = defaultdict(list)
    for result in results:
        if metric in result.metrics:
            values_by_seed[result.seed].append(result.metrics[metric])
    return [statistics.fmean(values) for values in values_by_seed.values()]


def _estimate_interval(values: Sequence[float]) -> Estimate:
    """Returns the mean and the half-width of its 95% interval, by Student's t."""
    from scipy.stats import t

    if len(values) < 2:
        return Estimate(values[0], math.nan)
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(statistics.fmean(values), float(t.ppf(0.975, len(values) - 1)) * standard_error)


def summarize_metric(results: Iterable[Result], metric: str) -> Estimate | None:
    """Returns the mean over the results, and the standard deviation of that mean over the seeds."""
    means = _average_by_seed(results, metric)
    if not means:
        return None
    return Estimate(statistics.fmean(means), statistics.stdev(means) if len(means) > 1 else math.nan)


def compute_paired_difference(results: Sequence[Result], baseline: Sequence[Result], metric: str) -> Estimate | None:
    """Returns the mean difference from `baseline` and its 95% interval, or `None` if a result has no counterpart.

    The interval is over the seeds. With one seed it is over the episodes, if there are any.
    """
    counterparts = {(other.dataset, other.setting, other.seed): other for other in baseline if metric in other.metrics}
    keys = [(result.dataset, result.setting, result.seed) for result in results]
    if not keys or not all(key in counterparts for key in keys):
        return None
    pairs = [(result, counterparts[key]) for result, key in zip(results, keys, strict=True)]
    differences = [replace(a, metrics={metric: a.metrics[metric] - b.metrics[metric]}) for a, b in pairs]
    by_seed = _average_by_seed(differences, metric)
    episode_counts = {len(result.episodes) for pair in pairs for result in pair}
    if len(by_seed) > 1 or metric != "accuracy" or len(episode_counts) > 1 or episode_counts == {0}:
        return _estimate_interval(by_seed)
    by_setting = ([x - y for x, y in zip(a.episodes, b.episodes, strict=True)] for a, b in pairs)
    by_episode = [statistics.fmean(values) for values in zip(*by_setting, strict=True)]
    return Estimate(by_seed[0], _estimate_interval(by_episode).error)


def average_by_shots(results: Iterable[Result], metric: str) -> list[Result]:
    """Averages `metric` over the settings with the same number of shots, such as the pairs of domains."""
    groups = defaultdict(list)
    for result in sorted(name_datasets(results), key=lambda result: result.config["shots"] or 0):
        groups[result.dataset, result.method, result.config["shots"] or 0, result.seed].append(result)
    return [
        replace(group[0], setting=f"{shots}-shot", metrics={metric: mean})
        for (_, _, shots, _), group in groups.items()
        for mean in _average_by_seed(group, metric)
    ]


def compute_curves(results: Iterable[Result], metric: str = "accuracy") -> dict[str, dict[str, dict[int, Estimate]]]:
    """Computes the input of `plot_shots`: `{data set: {method: {shots: (mean, half-width of the 95% interval)}}}`.

    Args:
        results: Results of a task that takes `shots`.
        metric: The metric to average over the seeds.
    """
    by_method = defaultdict(list)
    for result in average_by_shots(results, metric):
        by_method[result.method].append(result)
    curves: dict[str, dict[str, dict[int, Estimate]]] = {}
    for method_results in by_method.values():
        name = format_method_name(method_results)
        values = defaultdict(list)
        for result in method_results:
            values[result.dataset, result.config["shots"] or 0].append(result.metrics[metric])
        for (dataset, shots), seed_values in values.items():
            curves.setdefault(dataset, {}).setdefault(name, {})[shots] = _estimate_interval(seed_values)
    return curves
