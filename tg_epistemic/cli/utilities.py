"""The commands around the benchmarks: features, methods and report."""

from pathlib import Path
from typing import Any

import click

from tg_epistemic.cli import options
from tg_epistemic.cli.options import DIRECTORY, PATH, CommaSeparated


@click.command("features")
@click.argument("data", type=DIRECTORY)
@click.option("--out", type=Path, required=True, help="The directory for the .npz files, or the file for one set.")
@options.add_encoder_options("resnet50.tv_in1k")
@options.overwrite
def write_features_command(**arguments: Any) -> None:
    """Write the images' features, which every benchmark takes in their place.

    DATA holds class directories, domains, or the splits of a few-shot data set. Each set gets a file.
    """
    from tg_epistemic.tasks import write_features
    from tg_epistemic.utils.messages import is_main_process

    for path, written in write_features(**arguments).items():
        if is_main_process():
            click.echo(
                f"{path}: {len(written):,} samples, {written.x.size(1)} channels, {len(written.classes)} classes"
            )


@click.command("methods")
def list_methods() -> None:
    """List the built-in methods."""
    from tg_epistemic.methods.builtin import BUILTIN_METHODS
    from tg_epistemic.methods.node_builtin import NODE_METHODS
    from tg_epistemic.utils.tables import format_markdown

    for title, registry in {"All tasks": BUILTIN_METHODS, "node-classification": NODE_METHODS}.items():
        rows = [
            [name, "yes" if method.transductive else "no", "yes" if method.tuned else "no", method.summary]
            for name, method in registry.items()
        ]
        click.echo(f"{title}\n{format_markdown([['method', 'transductive', 'tuned', 'description'], *rows])}\n")


@click.command("report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--format", "output_format", type=click.Choice(["markdown", "latex", "csv"]), default="markdown")
@click.option("--baseline", help="Add each method's paired difference from this one, with its 95% interval.")
@click.option(
    "--metric",
    "metrics",
    type=CommaSeparated(),
    default="accuracy",
    help="With one, the columns are the settings. Several are averaged over the settings.",
)
@click.option("--setting", help="Keep this setting, or else those whose names hold this text, such as amazon->.")
def print_report(runs: tuple[Path, ...], output_format: str, metrics: list[str], **arguments: Any) -> None:
    """Join runs into one table for a paper.

    A RUN is a directory that a benchmark wrote. Different data sets are put side by side.
    """
    from tg_epistemic import tasks

    click.echo(tasks.report(runs, metrics[0] if len(metrics) == 1 else metrics, format=output_format, **arguments))


COMMANDS = write_features_command, list_methods, print_report
