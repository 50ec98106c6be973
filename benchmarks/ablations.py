"""The paper's Table 7 and Figure 3: python -m benchmarks.ablations table7|figure3 DATA [SOURCE:TARGET ...]"""

import sys

from tg_epistemic.cli import keep_freed_memory
from tg_epistemic.tasks import run_open_set
from tg_epistemic.tasks.summaries import summarize_metric
from tg_epistemic.utils.tables import format_markdown
from tg_epistemic.viz import plot_sweeps

STEPS = 250
METRICS = ("accuracy", "h_score", "auroc")
# A title, the head, its options, and the paper's mean over the six pairs.
TABLE_7 = [
    ("Default layer", "eg", {}, "89.06"),
    ("L1 alignment", "eg", {"alignment": "l1"}, "88.56"),
    ("L2 alignment", "eg", {"alignment": "l2"}, "87.88"),
    ("No alignment", "eg", {"alpha1": 0}, "88.25"),
    ("L1 regulariser", "eg", {"regularizer": "l1"}, "60.78"),
    ("No regulariser", "eg", {"alpha2": 0}, "88.87"),
    ("Neither loss", "eg", {"alpha1": 0, "alpha2": 0}, "88.00"),
    ("Two layers", "eg", {"layers": 2}, "85.43"),
    ("Middle layer", "eg", {"middle": True}, "88.80"),
    *(
        (
            f"Paper's variant, sigma {sigma}{', unit features' * unit}",
            "eg-paper",
            {"sigma": sigma, "normalize": unit},
            paper,
        )
        for unit in (False, True)
        for sigma, paper in ((0.05, "89.06"), (0.1, "88.09"), (0.5, "20.38"))
    ),
]
FIGURE_3 = {"alpha1": (0.01, 0.05, 0.1, 0.5, 1, 5, 10), "alpha2": (0.001, 0.005, 0.01, 0.05, 0.1, 0.5)}


def measure_scores(data, pairs, head, layer):
    results = run_open_set(data, f"uan-{head}", pairs=pairs or None, layer=layer, steps=STEPS).results
    return [summarize_metric(results, metric)[0] for metric in METRICS]


def run_table7(data, *pairs):
    rows = [
        [title, *(f"{value:.1f}" for value in measure_scores(data, pairs, head, layer)), paper]
        for title, head, layer, paper in TABLE_7
    ]
    print(format_markdown([["Variant", *METRICS, "paper's accuracy"], *rows]))


def run_figure3(data, *pairs):
    sweeps = {}
    for option, values in FIGURE_3.items():
        scores = {value: measure_scores(data, pairs, "eg", {option: value}) for value in values}
        sweeps[option] = {metric: {value: row[i] for value, row in scores.items()} for i, metric in enumerate(METRICS)}
        print(option, {value: [round(score, 1) for score in row] for value, row in scores.items()})
    plot_sweeps(sweeps, "figure3.png")


if __name__ == "__main__":
    keep_freed_memory()
    {"table7": run_table7, "figure3": run_figure3}[sys.argv[1]](*sys.argv[2:])
