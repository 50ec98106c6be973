"""Runs a task from the command line, and prints its results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from tg_epistemic.tasks import Experiment, Result

_UNFINISHED_FILE = ".unfinished"


def run_task(task: Callable[..., "Experiment"], show_results: Callable[["Experiment"], None], **arguments: Any) -> None:
    """Runs a task, then reports in the first process. Arguments that are `None` keep the task's defaults."""
    from tg_epistemic.tasks.tables import format_notes
    from tg_epistemic.utils.messages import format_items, is_main_process
    from tg_epistemic.utils.storage import compute_digest, write_text

    context = click.get_current_context()
    marker = None
    if arguments["out"] is None:
        command_digest = compute_digest(sorted(arguments.items()))
        output_directory = _find_output_directory(Path("runs", str(context.command.name)), command_digest)
        arguments["out"] = output_directory
        marker = output_directory / _UNFINISHED_FILE
        if is_main_process():
            write_text(marker, command_digest)
    experiment = task(**{name: value for name, value in arguments.items() if value is not None})
    if is_main_process():
        show_results(experiment)
        notes = format_notes(experiment.results)
        if experiment.resumed_count:
            notes.append(f"Kept {experiment.resumed_count:,} earlier results. --overwrite computes them again.")
        click.echo("\n".join([*notes, f"Saved in {experiment.out}"]))
    if experiment.failures:
        if context.find_root().params.get("debug"):
            raise next(iter(experiment.failures.values()))
        raise click.ClickException(f"{format_items(experiment.failures)} failed. `tg-epistemic --debug` shows where.")
    if marker is not None:
        marker.unlink(missing_ok=True)


def _find_output_directory(path: Path, command_digest: str) -> Path:
    """Returns the directory of an unfinished run of this command, or else the first `path-N` without results."""
    from tg_epistemic.tasks.results import RESULTS_FILE
    from tg_epistemic.utils.storage import iterate_numbered_paths

    for marker in sorted(path.parent.glob(f"{path.name}*/{_UNFINISHED_FILE}")):
        if marker.read_text() == command_digest:
            return marker.parent
    return next(directory for directory in iterate_numbered_paths(path) if not (directory / RESULTS_FILE).exists())


def save_shots_plot(experiment: "Experiment", results: Sequence["Result"], metric: str) -> None:
    """Saves the plot of `metric` against the number of labels per class."""
    from tg_epistemic.tasks import compute_curves
    from tg_epistemic.viz import plot_shots

    if curves := compute_curves(results, metric):
        plot_shots(curves, experiment.get_output_path("shots.png", is_cumulative=True), metric)


def show_shots(experiment: "Experiment", metric: str, setting_prefix: str = "") -> None:
    """Prints and plots `metric` by the number of labels per class."""
    from tg_epistemic.tasks import table
    from tg_epistemic.tasks.summaries import average_by_shots

    results = [result for result in experiment.results if result.setting.startswith(setting_prefix)]
    click.echo(table(average_by_shots(results, metric), metric))
    save_shots_plot(experiment, results, metric)
