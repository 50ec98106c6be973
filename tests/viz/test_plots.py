from itertools import combinations

import pytest
import torch
from matplotlib.colors import to_hex
from samples import create_filled_head, sample_clusters

from tg_epistemic import EGLayer, KnowledgeGraph
from tg_epistemic.viz import disagreements, plot_graphs


def make_head(names):
    head = EGLayer(16, KnowledgeGraph.from_embeddings(torch.randn(len(names), 5), names))
    head.update(*sample_clusters(len(names)))
    return head


def test_65_labels_do_not_overlap_and_share_one_layout():
    figure = plot_graphs(make_head([f"Refrigerator_Shade{i}" for i in range(65)]), "graphs.png", edges=150)
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for axes in figure.axes for text in axes.texts]
    assert len(boxes) == 195
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert len({tuple(tuple(text.get_position()) for text in axes.texts) for axes in figure.axes}) == 1
    widths = list(figure.axes[0].collections[0].get_linewidths())
    assert len(widths) == 150
    assert widths == sorted(widths, reverse=True)
    assert widths[0] > widths[-1]


def test_class_names_are_not_parsed_as_math(tmp_path):
    head = make_head(["$x^1$", r"$\bad{$", "=1+1"])
    figure = plot_graphs(head, "graphs.svg", highlight=["=1+1"])
    assert not any(text.get_parse_math() for text in figure.axes[0].texts)
    assert "$x^1$" in (tmp_path / "graphs.svg").read_text()
    assert len({text.get_color() for text in figure.axes[0].texts}) == 2
    with pytest.raises(ValueError, match="got 'cat'"):
        plot_graphs(head, highlight=["cat"])


@pytest.mark.parametrize(("n", "drawn"), [(1, 1), (2100, 120)])
def test_one_class_and_thousands(n, drawn):
    assert len(plot_graphs(create_filled_head(n)).axes[0].texts) == drawn


def test_disagreements():
    head = EGLayer(1, KnowledgeGraph.from_embeddings(torch.tensor([[1.0], [9.0], [10.0]]), list("abc")))
    head.update(torch.tensor([[1.0], [2.0], [9.0]]), torch.arange(3))
    assert {(*pair[:2], round(pair.visual), round(pair.semantic)) for pair in disagreements(head, 2)} == {
        ("a", "b", 1, 0),
        ("b", "c", 0, 1),
    }


def test_middle_panel_marks_amended_edges():
    head = EGLayer(1, KnowledgeGraph.from_embeddings(torch.tensor([[1.0], [9.0], [10.0]]), list("abc")))
    head.update(torch.tensor([[1.0], [2.0], [9.0]]), torch.arange(3))
    figure = plot_graphs(head, edges=1)
    legend = figure.legends[0]
    meaning = {
        to_hex(line.get_color()): text.get_text() for line, text in zip(legend.get_lines(), legend.texts, strict=True)
    }
    drawn = [[meaning[to_hex(color)].split()[0] for color in axes.collections[0].get_colors()] for axes in figure.axes]
    assert drawn == [["an"], ["removed", "added"], ["an"]]


def test_disagreements_skip_classes_without_samples():
    head = EGLayer(16, KnowledgeGraph.from_embeddings(torch.randn(4, 5), list("abcd")))
    head.update(*sample_clusters(3))
    assert sorted(pair[:2] for pair in disagreements(head)) == [("a", "b"), ("a", "c"), ("b", "c")]
