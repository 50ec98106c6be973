"""The commands that build and use a classifier: fit, predict and plot."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tg_epistemic.cli import options
from tg_epistemic.cli.options import COUNT, DIRECTORY, FILE, PATH, CommaSeparated
from tg_epistemic.cli.predictions import FORMATTERS, format_evaluation, get_answer

if TYPE_CHECKING:
    from tg_epistemic.model.classifier import Prediction


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Importing torch creates many long-lived objects, which the collector would scan repeatedly."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _reject_options(names: Sequence[str], data_kind: str) -> None:
    """Raises if the user gave one of the options `names`, which do not apply to this kind of data."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in names and context.get_parameter_source(parameter.name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{parameter.opts[0]} does not apply to {data_kind}.")


@click.command()
@click.argument("data", type=PATH, required=False)
@click.option("--out", type=Path, required=True, help="The directory to save the model in.")
@click.option("--classes", type=CommaSeparated(), default=(), help="Classes that are known by name alone.")
@options.add_encoder_options("open_clip/ViT-B-32-quickgelu/openai")
@options.layer
@click.option("--hierarchy", type=FILE, help="For images: child-parent pairs of the classes, as CSV or JSON.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
@options.overwrite
def fit(data: Path | None, out: Path, classes: list[str], overwrite: bool, **arguments: Any) -> None:
    """Make a classifier of nodes, texts or images, from labels, from class names, or from both.

    DATA is a directory with the tables nodes, edges and classes, a .npz graph, a table of texts, or a directory of
    class directories of images.
    """
    if data is None and not classes:
        raise click.UsageError("Give DATA, or name the classes of images with --classes.")
    from tg_epistemic.cli import node_models
    from tg_epistemic.model.files import check_output_directory

    check_output_directory(out, overwrite)
    if data is None or not node_models.is_graph(data):
        return _fit_image_model(data, out, classes, overwrite, **arguments)
    _reject_options(("backbone", "weights", "image_size", "precision", "prompts", "hierarchy"), "graphs and texts")
    node_arguments = {name: arguments[name] for name in ("vectors", "descriptions", "layer", "seed")}
    node_models.fit_node_model(data, classes, **node_arguments).save(out, overwrite)
    click.echo(f"Saved in {out}")


def _fit_image_model(
    directory: Path | None, out: Path, classes: list[str], overwrite: bool, hierarchy: Path | None, **arguments: Any
) -> None:
    from tg_epistemic import Hierarchy, ImageClassifier
    from tg_epistemic.data.directories import check_not_data
    from tg_epistemic.utils.messages import is_main_process

    class_hierarchy = Hierarchy.from_file(hierarchy) if hierarchy else None
    if directory is None:
        model = ImageClassifier.from_names(classes, class_hierarchy, **arguments)
    else:
        check_not_data(out, directory)
        model = ImageClassifier.fit(directory, class_hierarchy, classes=classes, **arguments)
    if not is_main_process():
        return
    model.save(out, overwrite)
    counts = model.head.memory.counts
    by_name = f", {int((counts == 0).sum())} of them by name alone," if (counts == 0).any() else ""
    click.echo(f"Fitted {len(model.classes)} classes{by_name} on {int(counts.sum())} images. Saved in {out}")
    if model.duplicate_count:
        click.echo(f"{model.duplicate_count:,} images are duplicates, and were kept on one side of each split.")
    for title, evaluation in model.evaluations.items():
        click.echo(format_evaluation(evaluation, f"{title} images"))
    if counts.any() and not model.evaluations:
        click.echo("There are too few images to hold any out, so the accuracy was not measured.")
    if counts.any():
        click.echo(_format_unknown_rate(model.calibration.rate))


def _format_unknown_rate(rate: float | None) -> str:
    from tg_epistemic.nn.rejection import UNKNOWN_RATE

    if rate is None:
        return "With so few images, the fraction of known images that predict --unknown rejects cannot be stated."
    if rate > UNKNOWN_RATE:
        return (
            f"There are too few images to hold predict --unknown to {UNKNOWN_RATE:.0%} of known images. "
            f"It may reject about {rate:.0%} of them."
        )
    return f"predict --unknown will reject about {rate:.0%} of known images like these. --unknown-rate changes that."


@click.command()
@click.argument("directory", metavar="MODEL", type=DIRECTORY)
@click.argument("inputs", metavar="DATA...", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--top", type=COUNT, default=3, help="How many classes to list.")
@click.option("--format", "output_format", type=click.Choice(list(FORMATTERS)), default="table")
@click.option("--unknown", is_flag=True, help='Answer "unknown" for samples that seem to be of none of the classes.')
@click.option(
    "--unknown-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="The fraction of known samples that may be called unknown. It implies --unknown.  [default: 0.05]",
)
@click.option("--adapt", is_flag=True, help="For images: adapt to them first.")
@click.option("--estimate-priors", is_flag=True, help="With --adapt: also estimate how frequent each class is.")
@click.option("--explain", is_flag=True, help="List the prototypes, or in a graph the nodes, that contribute most.")
@click.option("--nodes", type=CommaSeparated(), default=(), help="For graphs: list only the nodes with these ids.")
@click.option("--add", type=CommaSeparated(), default=(), help="Classes to add by name.")
@click.option("--add-folder", "add_directory", type=DIRECTORY, help="Class directories of images of classes to add.")
@options.vectors
@options.precision
@click.option("--out", type=Path, help="Save the model, with the added classes and the adaptation, in this directory.")
@options.overwrite
def predict(directory: Path, output_format: str, unknown: bool, **arguments: Any) -> None:
    """Classify a graph's nodes, a table's texts, or images. If the data have labels, report the accuracy too.

    DATA is one graph or table, as for fit; or image files and directories.
    """
    with _disable_garbage_collection():
        from tg_epistemic.model.node_files import is_node_model

    unknown = unknown or arguments["unknown_rate"] is not None
    is_graph = is_node_model(directory)
    predictions, summary = (_predict_nodes if is_graph else _predict_images)(directory, unknown, **arguments)
    click.echo(FORMATTERS[output_format](predictions, "id" if is_graph else "image", unknown, arguments["explain"]))
    if summary:  # CSV and JSON are read by programs, so there the summary goes to the standard error.
        click.echo(summary, err=output_format != "table")


def _predict_nodes(
    directory: Path,
    unknown: bool,
    inputs: tuple[str, ...],
    top: int,
    unknown_rate: float | None,
    explain: bool,
    nodes: list[str],
    add: list[str],
    vectors: str | None,
    descriptions: dict[str, str] | None,
    out: Path | None,
    overwrite: bool,
    **_: Any,
) -> tuple[list["Prediction"], str | None]:
    from tg_epistemic import NodeClassifier
    from tg_epistemic.cli import node_models
    from tg_epistemic.utils.devices import get_default_device

    _reject_options(("adapt", "estimate_priors", "add_directory", "precision"), "graphs and texts")
    if len(inputs) > 1:
        raise click.UsageError(f"A node classifier takes one graph or table (got {len(inputs)}).")
    model = NodeClassifier.load(directory).to(get_default_device())
    if add:
        model.add_classes(add, descriptions=descriptions)
    if out:
        model.save(out, overwrite)
    graph = node_models.read_model_graph(model, Path(inputs[0]), vectors)
    predictions = node_models.predict_nodes(model, graph, nodes, top, unknown_rate, explain)
    if nodes:
        return predictions, None
    answers = [get_answer(prediction, unknown) for prediction in predictions]
    if "test_mask" in graph.data:
        test_mask = graph.data.test_mask.view(len(answers), -1)[:, 0]
        return predictions, node_models.evaluate_answers(graph, model.classes, answers, test_mask, "test")
    summary = node_models.evaluate_answers(graph, model.classes, answers, graph.data.y >= 0, "labelled")
    return predictions, summary and f"{summary}\nThat includes any nodes that the model was fitted on."


def _predict_images(
    directory: Path,
    unknown: bool,
    inputs: tuple[str, ...],
    top: int,
    unknown_rate: float | None,
    adapt: bool,
    estimate_priors: bool,
    add: list[str],
    add_directory: Path | None,
    vectors: str | None,
    descriptions: dict[str, str] | None,
    precision: str,
    out: Path | None,
    overwrite: bool,
    **_: Any,
) -> tuple[list["Prediction"], str | None]:
    _reject_options(("nodes",), "images")
    if estimate_priors and not adapt:
        raise click.UsageError("--estimate-priors requires --adapt.")
    with _disable_garbage_collection():
        from tg_epistemic import ImageClassifier
        from tg_epistemic.model.evaluation import Evaluation, infer_directory_labels

        model = ImageClassifier.load(directory, precision)
    if add or add_directory:
        model.add_classes(add, add_directory, vectors=vectors, descriptions=descriptions)
    if estimate_priors:
        model.head.adaptation.prior_weight = 1
    if out:
        (model.adapted(inputs, unknown, unknown_rate) if adapt else model).save(out, overwrite)
    predictions = model.predict(inputs, top, adapt, unknown, unknown_rate)
    labels = infer_directory_labels((prediction.path for prediction in predictions), inputs, model.classes)
    evaluation = Evaluation.from_predictions(labels, (get_answer(prediction, unknown) for prediction in predictions))
    if evaluation is None:
        return predictions, None
    return predictions, format_evaluation(evaluation, "labelled images", excluded_count=labels.count(None))


@click.command()
@click.argument("directory", metavar="MODEL", type=DIRECTORY)
@click.argument("data", type=PATH, required=False)
@click.option("--out", type=Path, help="A .png, .pdf or .svg file.  [default: a new .png file in MODEL]")
@click.option("--max-nodes", type=COUNT, default=400, help="With DATA: how many nodes to draw.")
@click.option("--edges", type=COUNT, help="How many edges of each class graph to draw.  [default: two a class]")
@click.option("--highlight", type=CommaSeparated(), default=(), help="Classes to mark in the class graphs.")
@click.option("--top", type=COUNT, default=10, help="How many pairs of classes to list.")
@options.overwrite
def plot(
    directory: Path, data: Path | None, out: Path | None, max_nodes: int, overwrite: bool, **arguments: Any
) -> None:
    """Draw a sample of the graph DATA with its predicted classes.

    Without DATA, draw the model's three class graphs, and list where feature and semantic similarity disagree.
    """
    from tg_epistemic.utils.storage import find_unused_path

    if out and out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another `out`, or pass `overwrite=True`.")
    out = out or find_unused_path(directory / ("nodes.png" if data else "graphs.png"), overwrite)
    if data is None:
        _plot_class_graphs(directory, out, **arguments)
    else:
        from tg_epistemic import NodeClassifier
        from tg_epistemic.cli import node_models
        from tg_epistemic.viz import plot_nodes

        _reject_options(tuple(arguments), "a plot of nodes")
        model = NodeClassifier.load(directory)
        graph = node_models.read_model_graph(model, data)
        plot_nodes(graph.data, node_models.predict_labels(model, graph), model.classes, out, max_nodes)
    click.echo(f"Saved {out}")


def _plot_class_graphs(directory: Path, out: Path, edges: int | None, highlight: list[str], top: int) -> None:
    from tg_epistemic import NodeClassifier
    from tg_epistemic.knowledge.wordnet import get_display_name
    from tg_epistemic.model.files import read_head
    from tg_epistemic.model.node_files import is_node_model
    from tg_epistemic.utils.tables import format_markdown
    from tg_epistemic.viz import disagreements, plot_graphs

    head = NodeClassifier.load(directory).head if is_node_model(directory) else read_head(directory)[0]
    plot_graphs(head, out, edges, highlight)
    rows = [
        [get_display_name(first), get_display_name(second), f"{visual:.2f}", f"{semantic:.2f}"]
        for first, second, visual, semantic in disagreements(head, top)
    ]
    click.echo(format_markdown([["first class", "second class", "visual similarity", "semantic similarity"], *rows]))


COMMANDS = fit, predict, plot
