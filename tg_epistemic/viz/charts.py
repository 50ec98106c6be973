"""Charts of results."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from tg_epistemic.utils.storage import PathLike
from tg_epistemic.viz.canvas import COLORS, create_figure

Curves = Mapping[str, Mapping[int, tuple[float, float]]]
_MARKERS = "osD^vPX"
_MAX_COLUMNS = 3


def plot_shots(curves: Mapping[str, Curves], path: PathLike | None = None, metric: str = "accuracy") -> Figure:
    """Plots a metric against the number of labels per class, with a panel per data set and a line per method.

    A line is dashed if its name has the mark `*` of a transductive method.

    Args:
        curves: `{data set: {method: {shots: (mean, half-width of the interval)}}}`, as `compute_curves` returns.
        path: The file to save the figure in.
        metric: The label of the vertical axis.
    """
    methods = list(dict.fromkeys(method for panel in curves.values() for method in panel))
    columns = min(_MAX_COLUMNS, len(curves))
    rows = math.ceil(len(curves) / columns)
    with create_figure(path, 4.2 * columns + 2.2, max(3.6 * rows, 0.23 * len(methods))) as figure:
        lines = {}
        for panel_number, (dataset, panel) in enumerate(curves.items(), start=1):
            axes = figure.add_subplot(rows, columns, panel_number)
            shots = sorted({count for curve in panel.values() for count in curve})
            for method, curve in panel.items():
                index = methods.index(method)
                # The lines are offset horizontally, or their intervals would hide each other.
                shift = 0.16 * ((index + 0.5) / len(methods) - 0.5)
                positions = [shots.index(count) + shift for count in sorted(curve)]
                means, errors = np.array([curve[count] for count in sorted(curve)]).T
                color = COLORS[index % len(COLORS)]
                linestyle = "--" if "*" in method.split() else "-"
                marker = _MARKERS[index % len(_MARKERS)]
                (lines[method],) = axes.plot(positions, means, color=color, linestyle=linestyle, marker=marker, ms=4)
                axes.vlines(positions, means - errors, means + errors, color=color, alpha=0.5)
            axes.set_xticks(range(len(shots)), [str(count) for count in shots])
            axes.set(title=dataset, xlabel="labels per class", ylabel=f"{metric} (%)")
        figure.legend([lines[method] for method in methods], methods, loc="outside right upper")
    return figure


def plot_sweeps(sweeps: Mapping[str, Mapping[str, Mapping[float, float]]], path: PathLike | None = None) -> Figure:
    """Plots each metric against the value of each option (the paper's Figure 3).

    Args:
        sweeps: `{option: {metric: {value: score}}}`. Each option gets a panel.
        path: The file to save the figure in.
    """
    with create_figure(path, 4.5 * len(sweeps), 3.5) as figure:
        for axes, (option, curves) in zip(
            figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps.items(), strict=True
        ):
            for label, curve in curves.items():
                axes.plot(range(len(curve)), list(curve.values()), "o-", label=label)
                axes.set_xticks(range(len(curve)), [f"{value:g}" for value in curve])
            axes.set(xlabel=option, ylabel="%")
            axes.legend()
    return figure


def plot_distance_weights(weights: Sequence[Sequence[float]], path: PathLike | None = None) -> Figure:
    """Plots DGP's learned weight for each distance in the hierarchy.

    Args:
        weights: The weights of descendants and of ancestors, `[2, num_distances]`.
        path: The file to save the figure in.
    """
    with create_figure(path, 5.5, 3.5) as figure:
        axes = figure.subplots()
        groups = np.arange(len(weights[0]))
        for offset, label, values in zip((-0.2, 0.2), ("descendants", "ancestors"), weights, strict=True):
            axes.bar(groups + offset, values, 0.4, label=label)
        axes.set_xticks(groups, [*map(str, groups[:-1]), f"{groups[-1]} or more"])
        axes.set(xlabel="distance in the hierarchy", ylabel="weight")
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def plot_scores(margins: Mapping[str, tuple[Tensor, Tensor]], path: PathLike | None = None) -> Figure:
    """Plots histograms of the margins (score minus threshold) of known and of unknown samples.

    Args:
        margins: For each panel's title, the margins of the known and of the unknown samples.
        path: The file to save the figure in.
    """
    columns = min(_MAX_COLUMNS, len(margins))
    rows = -(-len(margins) // columns)
    with create_figure(path, 4.2 * columns, 2.8 * rows) as figure:
        for index, (title, (known, unknown)) in enumerate(margins.items(), start=1):
            axes = figure.add_subplot(rows, columns, index)
            bins = np.histogram_bin_edges(np.concatenate([known, unknown]), 40).tolist()
            for label, values in (("known", known), ("unknown", unknown)):
                axes.hist(values.numpy(), bins, alpha=0.6, label=label)
            axes.axvline(0, color="k", linestyle="--", label="threshold")
            axes.set(title=title, xlabel="score - threshold", ylabel="samples")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
