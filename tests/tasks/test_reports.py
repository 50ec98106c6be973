import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from samples import NAMES, sample_clusters
from scipy.stats import ttest_rel

from tg_epistemic.tasks import (
    FeatureSet,
    Result,
    compute_curves,
    read_results,
    report,
    run_cross_domain,
    run_low_shot,
    table,
)
from tg_epistemic.tasks.tables import format_notes
from tg_epistemic.viz import plot_shots

FORMAT_1 = Path(__file__).parents[1] / "format1"


def make_features(seed=0):
    return FeatureSet(*sample_clusters(noise=2, seed=seed), NAMES[:6])


def make_results(name, values, **config):
    return [Result(name, "a->b", seed, {"accuracy": value}, config) for seed, value in enumerate(values)]


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def test_paired_interval_matches_scipy():
    ours, theirs = [52.0, 61.5, 73.0, 80.5], [50.0, 60.0, 70.0, 80.0]
    both = make_results("base", theirs) + make_results("new", ours)[::-1]
    line = parse_csv(table(both, baseline="base", format="csv"))[1]
    assert [float(line["low"]), float(line["high"])] == pytest.approx(
        ttest_rel(ours, theirs).confidence_interval(), abs=1e-3
    )
    assert table(both, baseline="base").splitlines()[-1].endswith("| +1.8 (+0.1, +3.4) |")


def test_single_seed_interval_uses_episodes():
    ours, theirs = [52.0, 61.5, 73.0], [50.0, 60.0, 70.0]
    both = [Result(name, "s", 0, {"accuracy": sum(v) / 3}, {}, v) for name, v in (("base", theirs), ("new", ours))]
    line = parse_csv(table(both, baseline="base", format="csv"))[1]
    assert float(line["low"]) == pytest.approx(ttest_rel(ours, theirs).confidence_interval().low, abs=1e-3)
    line = parse_csv(table([replace(r, episodes=[]) for r in both], baseline="base", format="csv"))[1]
    assert (line["difference"], line["low"]) == ("2.167", "")


def test_latex_and_csv_escape_names():
    rows = make_results(r"=a_b&\c", [1, 3], transductive=True) + make_results("[x]%", [2, 2], tuned=True)
    assert [" ".join(line.split()) for line in table(rows, format="latex").splitlines()] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"method & a$\rightarrow$b \\",
        r"\midrule",
        r"=a\_b\&\textbackslash{}c $^*$ & 2.0 $\pm$ 1.4 \\",
        r"{[}x{]}\% $^\dagger$ & 2.0 $\pm$ 0.0 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert parse_csv(table(rows, format="csv"))[0]["method"] == r"'=a_b&\c"


def test_mean_column_requires_all_settings():
    rows = [*make_results("whole", [10]), Result("whole", "c", 0, {"accuracy": 30}, {}), *make_results("part", [90])]
    assert [
        (c["method"], c["mean"]) for c in parse_csv(table(rows, mean=True, format="csv")) if c["column"] == "mean"
    ] == [("whole", "20.0")]


def test_notes_report_missing_seeds():
    assert format_notes(make_results("whole", [1, 2]) + make_results("part", [9]))[0].startswith(
        "Some cells of 'part' lack seeds"
    )


def test_joined_runs_equal_one_run():
    whole = run_low_shot(make_features(), "ncm,lda,bd-cspn", "1,2", seeds=3)
    run_low_shot(make_features(), "ncm,lda", "1,2", seeds=3, out="a")
    run_low_shot(make_features(), "ncm,bd-cspn", "1,2", seeds=3, out="b")
    assert report(["a", "b/results.jsonl"], baseline="ncm") == report(whole, baseline="ncm")
    assert "transductive" in report("b")
    assert "1-shot" not in report("a", setting="2-shot")


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"labelled": 0.5}, "labelled"),
        ({"tuning": 1}, "tuning"),
    ],
)
def test_report_rejects_different_protocols(change, what):
    defaults = {"data": make_features(), "methods": "ncm", "shots": 1}
    with pytest.raises(ValueError, match=f"differ in their {what}"):
        report([run_low_shot(**defaults), run_low_shot(**defaults | change)])


def test_report_rejects_different_tasks():
    first = run_cross_domain({"a": make_features(), "b": make_features(1)}, "ncm")
    with pytest.raises(ValueError, match="differ in their task"):
        report([first, run_low_shot(make_features(), "ncm", 1)])


def test_datasets_are_side_by_side():
    first = run_low_shot({"iris": make_features()}, "ncm,lda", 1)
    second = run_low_shot({"wine": make_features(1)}, "ncm,lda", 1)
    same_name = run_low_shot({"wine": make_features(2)}, "ncm", 1)
    expected = [
        (column, run.results[0].metrics["accuracy"])
        for column, run in (("iris 1-shot", first), ("wine 1-shot", second), ("wine (2) 1-shot", same_name))
    ]
    for text in (
        table(first.results + second.results + same_name.results, format="csv"),
        report([first, second, same_name], format="csv"),
    ):
        assert [(cell["column"], float(cell["mean"])) for cell in parse_csv(text)[:3]] == expected
    columns = [cell["column"] for cell in parse_csv(report([first, second], ["accuracy"], format="csv"))]
    assert columns == ["iris accuracy", "wine accuracy"] * 2


def test_domain_pairs_of_one_dataset_are_joined():
    domains = {name: make_features(seed) for seed, name in enumerate("abc")}
    runs = [run_cross_domain(domains, "ncm", pairs=pair) for pair in ("a:b", "b:c")]
    assert [cell["column"] for cell in parse_csv(report(runs, format="csv"))] == ["a->b", "b->c", "mean"]


def test_table_rejects_conflicting_results():
    with pytest.raises(ValueError, match="several of 'm' in 'a->b' at seed 0"):
        table(make_results("m", [1]) + make_results("m", [2]))


def test_report_disambiguates_backbones_and_runs():
    base = make_features()
    ids = base.y + 7
    sets = [
        replace(base, x=base.x[:, part], ids=ids, origin={"backbone": n}) for n, part in (("p", [0, 1]), ("q", [2, 3]))
    ]
    runs = [run_low_shot(part, "lda", 2) for part in sets]
    assert [cell["method"] for cell in parse_csv(report(runs, format="csv"))] == ["lda (p)", "lda (q)"]
    runs = [run_low_shot(replace(part, origin={}), "lda", 2, out=name) for part, name in zip(sets, "ab", strict=True)]
    assert [cell["method"] for cell in parse_csv(report(runs, format="csv"))] == ["lda", "lda (b)"]


def test_format_1_results_load():
    lines = [json.loads(line) for line in (FORMAT_1 / "results.jsonl").read_text().splitlines()]
    found = read_results(FORMAT_1 / "results.jsonl")
    assert [vars(r) | {"format_version": 1} for r in found] == [
        line | {"episodes": [], "dataset": ""} for line in lines
    ]
    assert "| eg          | 100.0 ± 0.0 " in report(FORMAT_1, baseline="linear")
    with pytest.raises(ValueError, match="reported alone"):
        report([FORMAT_1, run_low_shot(make_features(), "ncm", 1)])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"format_version": 4}', "newer release"),
        ('{"method": "a"', "line 2"),
        ("[1]", "line 2"),
        ('{"metrics": {"a": NaN}}', "not finite"),
    ],
)
def test_invalid_results_line_raises(line, message):
    Path("results.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match=message):
        read_results("results.jsonl")


def test_plot_shots_dashes_transductive_methods_and_averages_seeds():
    rows = make_results("_plain", [10, 20], shots=1) + make_results("looks", [30, 50], shots=1, transductive=True)
    figure = plot_shots(compute_curves(rows, "accuracy"))
    assert [(line.get_linestyle(), list(line.get_ydata())) for line in figure.axes[0].lines] == [
        ("-", [15]),
        ("--", [40]),
    ]
    (segment,) = figure.axes[0].collections[0].get_segments()
    assert segment[:, 1].tolist() == pytest.approx([15 - 63.531, 15 + 63.531], abs=1e-3)  # t(0.975, 1) = 12.7062.
    assert [text.get_text() for text in figure.legends[0].texts] == ["_plain", "looks *"]
