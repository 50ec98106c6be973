"""The benchmark commands."""

from typing import TYPE_CHECKING, Any

import click

from tg_epistemic.cli import options
from tg_epistemic.cli.options import COUNT, FILE, PATH, SHOTS, CommaSeparated
from tg_epistemic.cli.runs import run_task, save_shots_plot, show_shots

if TYPE_CHECKING:
    from tg_epistemic.tasks import Experiment


def show_cross_domain(experiment: "Experiment") -> None:
    from tg_epistemic.tasks import table
    from tg_epistemic.viz import plot_graphs

    if experiment.results[0].config["shots"] is None:
        click.echo(table(experiment.results, mean=True))
    else:
        show_shots(experiment, "accuracy")
    if (head := experiment.artifacts.get("head")) is not None:
        plot_graphs(head, experiment.get_output_path("graphs.png"))


@click.command("low-shot")
@options.add_experiment_options("the baselines, the layer and its controls")
@click.option("--shots", type=SHOTS, default="1,4,16", help="The numbers of labels per class.")
@click.option("--labelled", type=float, default=1.0, help="The fraction of the classes that get labels.")
@click.option(
    "--tuning",
    type=click.IntRange(min=0),
    help="Set aside this many further samples per class for tuned methods.  [default: 4 if there is one]",
)
def run_low_shot_command(**arguments: Any) -> None:
    """Train on a few labels per class, and test on the rest of the set.

    DATA is a directory of class directories, a few-shot data set, or a .npz file of features.
    """
    from tg_epistemic.tasks import run_low_shot, table
    from tg_epistemic.tasks.low_shot import METRICS

    def show_results(experiment: "Experiment") -> None:
        if arguments["labelled"] == 1:
            return show_shots(experiment, "accuracy")
        for setting in dict.fromkeys(result.setting for result in experiment.results):
            click.echo(f"{setting}\n{table([r for r in experiment.results if r.setting == setting], METRICS)}\n")
        click.echo("h_score")
        show_shots(experiment, "h_score")

    run_task(run_low_shot, show_results, **arguments)


@click.command("cross-domain")
@options.add_experiment_options("the baselines, the layer and its controls")
@options.pairs
@click.option("--shots", type=SHOTS, help="Train on this many samples per class, such as 0,1,2,5,10.")
@options.finetune
@click.option("--common-classes", is_flag=True, help="Keep the classes that every domain has.")
def run_cross_domain_command(**arguments: Any) -> None:
    """Train on each domain, and test on the others.

    DATA holds <domain>/[images/]<class>/ directories, <domain>.txt lists of "path label" lines, or <domain>.npz files.
    """
    from tg_epistemic.tasks import run_cross_domain

    run_task(run_cross_domain, show_cross_domain, **arguments)


@click.command("open-set")
@options.add_experiment_options("source-linear,source-eg,uan-linear,uan-lp,uan-eg,eg-adapt")
@click.option("--split", help="office31, office-home, or counts such as 10/10/11.  [default: told by the classes]")
@click.option("--shared", type=CommaSeparated(), help="The classes of both domains, in place of --split.")
@click.option("--source-private", type=CommaSeparated(), help="With --shared: those of the source alone.")
@click.option(
    "--target-private", type=CommaSeparated(), help="With --shared: those of the target alone.  [default: the rest]"
)
@click.option("--threshold", type=float, help="Reject by UAN's own score at this fixed value, such as -0.5.")
@options.pairs
@options.finetune
def run_open_set_command(**arguments: Any) -> None:
    """Adapt to a domain that has unknown classes, and reject those.

    DATA is as for cross-domain.
    """
    from tg_epistemic.tasks import run_open_set, table
    from tg_epistemic.tasks.open_set import METRICS
    from tg_epistemic.viz import plot_scores

    def show_results(experiment: "Experiment") -> None:
        click.echo(f"{experiment.artifacts['split']}\n\naccuracy\n{table(experiment.results, mean=True)}")
        click.echo(f"\nMean over the pairs\n{table(experiment.results, METRICS)}")
        if experiment.artifacts["scores"]:
            plot_scores(experiment.artifacts["scores"], experiment.get_output_path("scores.png"))

    run_task(run_open_set, show_results, **arguments)


@click.command("few-shot")
@options.add_experiment_options("classifier-baseline, or on features ncm,bd-cspn,laplacianshot", "the preset's")
@click.option("--heads", type=CommaSeparated(), help="none, and methods that have a head.  [default: linear,lp,eg]")
@click.option("--preset", type=click.Choice(["quick", "paper"]), default="quick", help="The backbones and schedules.")
@click.option("--steps", type=COUNT, help="The number of training steps, if not the preset's.")
@click.option("--batch-size", type=COUNT, help="The batch size, if not the preset's.")
@click.option("--lr", type=float, help="The learning rate, if not the preset's.")
@click.option("--euclidean", is_flag=True, help="protonet's distance, in place of the cosine.")
@click.option("--ways", type=COUNT, default=5)
@click.option("--shots", type=SHOTS, default="0,1,5")
@click.option("--queries", type=COUNT, default=15)
@click.option("--episodes", type=COUNT, default=2000)
@click.option(
    "--imbalance", type=float, help="Also test with uneven queries, at this Dirichlet concentration, such as 2."
)
@click.option("--split", type=PATH, help="Which class directories are train, val and test.")
@click.option("--transfer", type=PATH, help="Also test on this data set's test classes.")
def run_few_shot_command(**arguments: Any) -> None:
    """Train on base classes, and test on episodes of new ones.

    DATA is miniImageNet, tieredImageNet, CIFAR-100, class directories with a split file, or features. Methods that do
    not train a backbone are fitted on each episode.
    """
    from tg_epistemic.tasks import run_few_shot, table

    def show_results(experiment: "Experiment") -> None:
        click.echo(f"accuracy (± its spread over the seeds)\n{table(experiment.results)}")
        click.echo(f"\n95% interval over the episodes\n{table(experiment.results, 'interval')}")
        if any("gain" in result.metrics for result in experiment.results):
            click.echo(f"\nGain over the baseline head, on the same episodes\n{table(experiment.results, 'gain')}")
            click.echo(f"\nIts paired 95% interval\n{table(experiment.results, 'gain_interval')}")

    run_task(run_few_shot, show_results, **arguments)


@click.command("zero-shot")
@options.add_experiment_options("dgp,conse,ridge,eg, or zero-shot,eg with a text tower; and ncm with --shots")
@click.option(
    "--hierarchy", type=FILE, help="Child-parent pairs as CSV or JSON, or WordNet ids.  [default: ImageNet's]"
)
@click.option("--classes", type=FILE, help="Test only on the classes in this list.")
@click.option("--seen", type=PATH, help="Class directories of seen classes, or their features.")
@click.option("--shots", type=SHOTS, help="Give the methods this many examples per class, such as 0,1,2,5,10.")
@click.option("--steps", type=COUNT, help="The number of steps that regress the classifier rows.")
@click.option("--lr", type=float, help="The learning rate of that regression.  [default: 0.001]")
@click.option("--finetune", is_flag=True, help="Then train the backbone on --seen against the predicted rows.")
@click.option("--finetune-steps", type=COUNT, help="The length of that stage.")
def run_zero_shot_command(**arguments: Any) -> None:
    """Classify images of classes that are known only by name.

    DATA holds class directories named by WordNet id or class name, AwA2's images, features, or res101.mat with
    att_splits.mat.
    """
    from tg_epistemic.tasks import run_zero_shot, table
    from tg_epistemic.tasks.zero_shot.run import TABLES
    from tg_epistemic.viz import plot_distance_weights

    def show_results(experiment: "Experiment") -> None:
        for title, (setting, metrics) in TABLES.items():
            results = [result for result in experiment.results if result.setting == setting]
            if any(metrics[0] in result.metrics for result in results):
                click.echo(f"{title}\n{table(results, metrics)}\n")
        if arguments["shots"]:
            click.echo("unseen, hit@1")
            show_shots(experiment, "hit@1", "unseen")
        if weights := experiment.artifacts.get("distance_weights"):
            plot_distance_weights(weights, experiment.get_output_path("distance-weights.png"))

    run_task(run_zero_shot, show_results, **arguments)


def show_node_classification(experiment: "Experiment") -> None:
    """Prints a table for each graph, and saves the plot and the side-by-side table as Markdown and LaTeX."""
    from tg_epistemic.tasks import report, table
    from tg_epistemic.utils.storage import write_text

    results = experiment.results
    metric = "h_score" if any("h_score" in result.metrics for result in results) else "accuracy"
    for dataset in dict.fromkeys(result.dataset for result in results):
        own_results = [result for result in results if result.dataset == dataset]
        click.echo(f"{dataset}, {metric}\n{table(own_results, metric)}\n")
    for name, output_format in {"table.md": "markdown", "table.tex": "latex"}.items():
        if path := experiment.get_output_path(name, is_cumulative=True):
            write_text(path, report(experiment, metric, format=output_format) + "\n")
    save_shots_plot(experiment, [result for result in results if result.config["shots"] is not None], metric)


@click.command("node-classification")
@click.argument("data", nargs=-1, required=True, type=PATH)
@options.add_run_options("the standard node classifiers, and eg with its controls")
@click.option("--shots", type=SHOTS, help="The numbers of labels per class.  [default: 0,1,5,20]")
@click.option("--masks", is_flag=True, help="Use the graphs' own splits instead.")
@click.option("--labelled", type=float, default=1.0, help="The fraction of the classes that get labels.")
@click.option("--inductive", is_flag=True, help="Remove the test nodes from the graph in training.")
@options.vectors
@options.layer
def run_node_classification_command(**arguments: Any) -> None:
    """Classify a graph's nodes from few or no labels.

    DATA is a .npz graph, a directory with the tables nodes, edges and classes, a table of texts, or a directory of
    such graphs. The tables of all graphs, side by side, are saved as Markdown and LaTeX.
    """
    from tg_epistemic.tasks import run_node_classification

    run_task(run_node_classification, show_node_classification, **arguments)


COMMANDS = (
    run_node_classification_command,
    run_low_shot_command,
    run_cross_domain_command,
    run_open_set_command,
    run_few_shot_command,
    run_zero_shot_command,
)
