"""The `tg-epistemic` command. Commands import torch only when they run, so that `--help` is quick."""

import ctypes
import os
import platform
import re
import warnings
from typing import Any

import click

from tg_epistemic import __version__
from tg_epistemic.cli import demo, experiments, models, utilities


class _ErrorReportingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            warnings.filterwarnings("ignore", category=FutureWarning)
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ValueError, OSError) as error:
                if ctx.params["debug"]:
                    raise
                command = self.commands.get(ctx.invoked_subcommand or "", self)
                raise click.ClickException(_replace_parameters_with_flags(str(error), command)) from error


def _replace_parameters_with_flags(message: str, command: click.Command) -> str:
    """Rewrites the parameters that a library error names, such as `overwrite=True`, as the command's flags."""
    flags = {parameter.name: parameter.opts[0] for parameter in command.params if isinstance(parameter, click.Option)}
    return re.sub(r"`(\w+)(?:=True)?`", lambda match: flags.get(match[1], match[0]), message)


@click.group(cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
@click.option("--debug", is_flag=True, help="Show an error's traceback.")
def main(debug: bool) -> None:
    """Knowledge about classes for graph and image models."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if os.isatty(2) else "1")
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Stops glibc from returning large freed blocks to the system. The page faults can double a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        for parameter in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(parameter, 2**30)


for _command in (demo.run_demo_command, *models.COMMANDS, *experiments.COMMANDS, *utilities.COMMANDS):
    main.add_command(_command)
