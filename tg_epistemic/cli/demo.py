"""The demo command."""

from pathlib import Path
from typing import Any

import click

from tg_epistemic.cli import options
from tg_epistemic.cli.experiments import show_node_classification
from tg_epistemic.cli.runs import run_task


@click.command("demo")
@click.option("--out", type=Path, help="The directory for the results and the plots.  [default: one in runs/]")
@options.overwrite
def run_demo_command(**arguments: Any) -> None:
    """Compare NodeClassifier with GCN and APPNP on a graph of handwritten digits, without any download."""
    from tg_epistemic.tasks.demo import run_demo

    click.echo(
        "Nodes are handwritten digits, linked to their nearest neighbours. `eg` is NodeClassifier, which knows each\n"
        "class as a seven-segment digit. Columns are labels per class; cells are the mean and deviation of 3 seeds.\n"
    )
    run_task(run_demo, show_node_classification, **arguments)
