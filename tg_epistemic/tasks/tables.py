"""Tables of results, in Markdown, LaTeX or CSV."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from tg_epistemic.tasks.formats import format_csv, format_latex
from tg_epistemic.tasks.results import Result
from tg_epistemic.tasks.summaries import (
    MARKS,
    Estimate,
    compute_paired_difference,
    format_method_name,
    name_datasets,
    summarize_metric,
)
from tg_epistemic.utils.messages import check_choice, format_items
from tg_epistemic.utils.tables import format_markdown

FORMATS = ("markdown", "latex", "csv")
Cells = Mapping[str, Sequence[Estimate | None]]


class _Column(NamedTuple):
    """A metric, averaged over some `(dataset, setting)` pairs."""

    title: str
    metric: str
    settings: frozenset[tuple[str, str]]
    requires_all: bool = False  # A mean over fewer settings would not be comparable between rows.

    def select_results(self, results: Sequence[Result]) -> list[Result]:
        selected = [r for r in results if (r.dataset, r.setting) in self.settings and self.metric in r.metrics]
        if self.requires_all and {(result.dataset, result.setting) for result in selected} != self.settings:
            return []
        return selected


def table(
    results: Sequence[Result],
    metrics: str | Sequence[str] = "accuracy",
    mean: bool = False,
    *,
    baseline: str | None = None,
    format: str = "markdown",
) -> str:
    """Formats a table with a row for each method. A cell has the mean and the standard deviation over the seeds.

    Different data sets get separate columns. `*` marks a method that saw the unlabelled test samples, and `†` one
    that was tuned on further labels.

    Args:
        results: The results of one run, or of several runs on different data sets.
        metrics: For one metric, the columns are the settings. For several, they are the metrics, each averaged over
            the settings.
        mean: Whether to add a column with the mean of the other columns.
        baseline: A method's name. Adds a row for each other method, with its paired difference from that one and
            the 95% interval of the difference.
        format: `"markdown"`, `"latex"`, or `"csv"`, which has a line for each cell.
    """
    check_choice("format", format, FORMATS)
    results = name_datasets(results)
    _check_unique(results)
    rows: dict[str, list[Result]] = {}
    for result in results:
        rows.setdefault(result.method, []).append(result)
    if baseline is not None:
        check_choice("baseline", baseline, rows)
    columns = _create_columns(results, metrics, mean)

    means = {}
    differences = {}
    for name, method_results in rows.items():
        selections = [(column.select_results(method_results), column.metric) for column in columns]
        if not any(selected for selected, _ in selections):
            continue
        means[name] = [summarize_metric(selected, metric) for selected, metric in selections]
        if baseline not in (None, name):
            differences[name] = [
                compute_paired_difference(selected, rows[str(baseline)], metric) for selected, metric in selections
            ]
    if format == "csv":
        return _format_cells_as_csv(rows, columns, means, differences)

    header = [["method", *(column.title for column in columns)]]
    mean_rows = [
        [format_method_name(rows[name]), *map(_format_mean, cells, (column.metric for column in columns))]
        for name, cells in means.items()
    ]
    difference_rows = [
        [f"{format_method_name(rows[name])} \N{MINUS SIGN} {baseline}", *map(_format_difference, cells)]
        for name, cells in differences.items()
        if any(cells)
    ]
    if format == "latex":
        return format_latex(header, mean_rows, difference_rows)
    return format_markdown(header + mean_rows + difference_rows)


def format_notes(results: Sequence[Result]) -> list[str]:
    """Returns the footnotes of a table: its marks, missing seeds, calibration, duplicates and pretraining overlap."""
    results = name_datasets(results)
    notes = [f"{mark} {meaning}" for key, (mark, meaning) in MARKS.items() if any(r.config.get(key) for r in results)]
    seeds_by_column = defaultdict(set)
    for result in results:
        seeds_by_column[result.dataset, result.setting].add(result.seed)
    seed_counts = Counter((result.method, (result.dataset, result.setting)) for result in results)
    incomplete = [method for (method, column), count in seed_counts.items() if count < len(seeds_by_column[column])]
    if incomplete:
        names = format_items(dict.fromkeys(incomplete))
        notes.append(f"Some cells of {names} lack seeds, so they cannot be compared with the others.")
    calibrated = dict.fromkeys(name for result in results for name in result.config.get("calibrated_metrics", ()))
    if calibrated:
        notes.append(f"Only {', '.join(calibrated)} are calibrated, by an offset on the seen classes' scores.")
    duplicate_counts: Counter[str] = Counter()
    for result in results:
        duplicate_counts |= Counter({result.dataset: result.config.get("duplicates", 0)})
    if duplicate_counts:
        counts = ", ".join(f"{count:,} in {dataset}" for dataset, count in duplicate_counts.items())
        notes.append(f"Duplicate samples were kept on one side of each split: {counts}.")
    backbones = dict.fromkeys(str(r.config.get("backbone")) for r in results if r.config.get("pretrained_on"))
    notes += [f"The pretraining of {name} may cover test classes, so they are not new to it." for name in backbones]
    return notes


def _check_unique(results: Sequence[Result]) -> None:
    """Raises if two different results belong to one cell and seed, since their mean would be meaningless."""
    first_results: dict[tuple[str, str, str, int], Result] = {}
    for result in results:
        first = first_results.setdefault((result.method, result.dataset, result.setting, result.seed), result)
        if first.metrics != result.metrics:
            raise ValueError(
                f"`results` must hold one result per method, setting and seed (got several of {result.method!r} in "
                f"{result.setting!r} at seed {result.seed}). `report` joins such runs as separate rows."
            )


def _create_columns(results: Sequence[Result], metrics: str | Sequence[str], mean: bool) -> list[_Column]:
    datasets = list(dict.fromkeys(result.dataset for result in results))

    def find_settings(dataset: str, metric: str) -> list[tuple[str, str]]:
        names = list(dict.fromkeys(r.setting for r in results if r.dataset == dataset and metric in r.metrics))
        if all(name.removesuffix("-shot").isdecimal() for name in names):
            names.sort(key=lambda name: int(name.removesuffix("-shot")))
        return [(dataset, name) for name in names]

    def format_title(dataset: str, title: str) -> str:
        return f"{dataset} {title}" if len(datasets) > 1 else title

    if not isinstance(metrics, str):
        columns = [
            _Column(format_title(dataset, metric), metric, frozenset(find_settings(dataset, metric)))
            for dataset, metric in product(datasets, metrics)
        ]
        return [column for column in columns if column.settings]
    settings = [setting for dataset in datasets for setting in find_settings(dataset, metrics)]
    columns = [_Column(format_title(*setting), metrics, frozenset([setting])) for setting in settings]
    if mean and len(columns) > 1:
        columns.append(_Column("mean", metrics, frozenset(settings), requires_all=True))
    return columns


def _format_cells_as_csv(
    rows: Mapping[str, Sequence[Result]], columns: Sequence[_Column], means: Cells, differences: Cells
) -> str:
    lines: list[list[object]] = [["method", *MARKS, "column", "metric", "mean", "std", "difference", "low", "high"]]
    for name, cells in means.items():
        flags = [any(result.config.get(key) for result in rows[name]) for key in MARKS]
        for column, cell, difference in zip(columns, cells, differences.get(name, [None] * len(cells)), strict=True):
            if cell is not None:
                numbers = [*cell, *_get_bounds(difference or Estimate(math.nan, math.nan))]
                rounded = ["" if math.isnan(number) else round(number, 3) for number in numbers]
                lines.append([name, *flags, column.title, column.metric, *rounded])
    return format_csv(lines)


def _get_bounds(estimate: Estimate) -> tuple[float, float, float]:
    return estimate.mean, estimate.mean - estimate.error, estimate.mean + estimate.error


def _format_mean(cell: Estimate | None, metric: str) -> str:
    if cell is None:
        return ""
    digits = 3 if metric.endswith("seconds") else 1
    return f"{cell.mean:.{digits}f} ± {cell.error:.{digits}f}".removesuffix(" ± nan")


def _format_difference(difference: Estimate | None) -> str:
    if difference is None:
        return ""
    mean, low, high = (f"{number:+z.1f}".replace("-", "\N{MINUS SIGN}") for number in _get_bounds(difference))
    return mean if math.isnan(difference.error) else f"{mean} ({low}, {high})"
