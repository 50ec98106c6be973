"""Options that several commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PATH = click.Path(exists=True, path_type=Path)


class CommaSeparated(click.ParamType):
    """A comma-separated list of values of `item_type`, without duplicates."""

    name = "a,b"

    def __init__(self, item_type: click.ParamType = click.STRING) -> None:
        self.item_type = item_type

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
        return list(dict.fromkeys(self.item_type.convert(part, param, ctx) for part in parts if part != ""))


COUNT = click.IntRange(min=1)
SHOTS = CommaSeparated(click.IntRange(min=0))


def compose_decorators(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _parse_layer_options(_ctx: click.Context, _param: click.Parameter, settings: tuple[str, ...]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for setting in (part for text in settings for part in text.split(",")):
        name, equals, value = map(str.strip, setting.partition("="))
        if not equals:
            raise click.BadParameter(f"expected NAME=VALUE, not {setting!r}.")
        try:
            options[name] = json.loads(value.lower().replace("none", "null"))
        except json.JSONDecodeError:
            options[name] = float(value) if value.replace(".", "", 1).isdecimal() else value
    return options


def _read_descriptions(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> dict[str, str] | None:
    if path is None:
        return None
    from tg_epistemic.knowledge.vectors import read_descriptions

    return read_descriptions(path)


precision = click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "bfloat16"]),
    default="auto",
    help="Of the backbone. auto is bfloat16 where the hardware has it.",
)
vectors = compose_decorators(
    click.option(
        "--vectors",
        help="A word-vector file or a text encoder.  [default: the backbone's text tower, or else all-MiniLM-L6-v2]",
    ),
    click.option(
        "--descriptions", type=FILE, callback=_read_descriptions, help="A table of classes and text to use for them."
    ),
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace earlier work at --out.")
finetune = compose_decorators(
    click.option("--finetune", is_flag=True, help="Train the backbone too."),
    click.option("--steps", type=COUNT, help="The number of training steps."),
)
pairs = click.option("--pairs", type=CommaSeparated(), help="Only these pairs of domains, as source:target.")


prompts = click.option(
    "--prompt",
    "prompts",
    multiple=True,
    callback=lambda _ctx, _param, values: list(values) or None,
    help='For a text tower: a sentence with {} for the name, such as "a {} texture". Repeatable.',
)


def add_encoder_options(default_backbone: str | None, displayed_default: str | None = None) -> Decorator:
    """The backbone, and where class vectors come from."""
    backbone_help = (
        "A timm model, torchvision/NAME, open_clip/ARCHITECTURE/WEIGHTS, a Hugging Face model, conv4 or resnet12."
    )
    return compose_decorators(
        click.option(
            "--backbone",
            default=default_backbone,
            help=f"{backbone_help}  [default: {displayed_default}]" if displayed_default else backbone_help,
        ),
        click.option("--weights", type=FILE, help="Your own checkpoint for the backbone."),
        click.option("--image-size", type=COUNT, help="The side of the input, if not the backbone's own."),
        precision,
        vectors,
        prompts,
    )


layer = click.option(
    "--layer",
    multiple=True,
    callback=_parse_layer_options,
    metavar="NAME=VALUE",
    help="An option of EGLayer, such as sigma=0.1, alignment=l1, alpha2=0 or layers=2. Repeatable.",
)


def add_run_options(default_methods: str) -> Decorator:
    """Adds the options of every task. The task selects the default methods; the argument is shown in the help."""
    methods_help = f"Names from `tg-epistemic methods`, or your own as FILE.py:NAME.  [default: {default_methods}]"
    out_help = "The directory for results.jsonl and plots. A run there is resumed.  [default: one in runs/]"
    return compose_decorators(
        click.option("--methods", type=CommaSeparated(), help=methods_help),
        click.option("--seeds", default="1", metavar="N|a,b", help="The number of seeds, or a list such as 5,6 or 5,"),
        click.option("--out", type=Path, help=out_help),
        overwrite,
    )


def add_experiment_options(default_methods: str, default_backbone: str = "resnet50.tv_in1k") -> Decorator:
    """Adds the argument and the options of every image task."""
    return compose_decorators(
        click.argument("data", type=PATH),
        add_run_options(default_methods),
        add_encoder_options(None, default_backbone),
        layer,
    )
