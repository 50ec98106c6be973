import json
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from samples import write_classes, write_tiny_open_clip, write_vectors
from torch.testing import assert_close

from tg_epistemic import ImageClassifier
from tg_epistemic.backbones import load_backbone
from tg_epistemic.cli import main
from tg_epistemic.knowledge import text_tower
from tg_epistemic.model.classifier import DEFAULT_BACKBONE
from tg_epistemic.model.evaluation import Evaluation, infer_directory_labels

SMALL = "--backbone conv4 --image-size 32 --vectors words.vec --precision float32"
CLASSES = ["ant", "bee", "cat"]


def run(line, fails=False):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result


@pytest.fixture(autouse=True)
def vectors(tmp_path):
    write_vectors(tmp_path / "words.vec")


@pytest.fixture
def clip(tmp_path):
    return write_tiny_open_clip(tmp_path / "clip")


def test_fit_default_backbone_matches_image_classifier():
    assert (
        next(option for option in main.commands["fit"].params if option.name == "backbone").default == DEFAULT_BACKBONE
    )


def test_fit_from_names_and_predict_without_the_text_tower(clip, monkeypatch):
    output = run(f"fit --classes ant,Big_Bee --backbone {clip} --prompt 'a {{}} texture' --out model").stdout
    assert "2 classes, 2 of them by name alone, on 0 images" in output
    write_classes(Path("new"), ["ant"], 1)
    with monkeypatch.context() as patch:
        patch.setattr(text_tower.TextTower, "embed", None)
        (entry,) = json.loads(run("predict model new --format json").stdout)
    assert set(entry["classes"]) == {"ant", "Big_Bee"}

    run("predict model new --add cat --out grown")
    expected = load_backbone(clip).knowledge(["ant", "big bee", "cat"], "a {} texture").embeddings
    grown = ImageClassifier.load("grown")
    assert grown.head.trained_knowledge.aligned
    assert grown.backbone.has_text_tower
    assert_close(grown.head.knowledge.embeddings, expected)


def test_empty_directory_is_class_without_samples(clip):
    (write_classes(Path("data"), ["ant", "cat"]) / "bee").mkdir()
    assert (
        "4 classes, 2 of them by name alone, on 12"
        in run(f"fit data --classes dog,Ant --backbone {clip} --out m").stdout
    )
    model = ImageClassifier.load("m")
    assert model.classes == [*CLASSES, "dog"]
    assert model.head.memory.counts.tolist() == [6, 0, 6, 0]
    assert "no images of 'bee'" in run(f"fit data {SMALL} --out other", fails=True).stderr
    assert "--classes" in run("fit --out other", fails=True).stderr


@pytest.mark.filterwarnings("default:.*are duplicates of training images")
def test_fit_reports_held_out_accuracy():
    write_classes(Path("data/train"), CLASSES, 10)
    assert "Accuracy on 6 held-out images: 100.0%" in run(f"fit data/train {SMALL} --out a").stdout
    write_classes(Path("data/val"), CLASSES, 3)
    shutil.copy("data/val/cat/0.png", "data/val/ant/misfiled.png")
    output = run(f"fit data {SMALL} --out b").stdout
    assert "on 30 images" in output
    assert "10 val images: 90.0%.\nMost confused: ant as cat (1)." in output

    write_classes(Path("data/val"), ["fox"], 2)
    result = run("predict b data/val --format json")
    assert len(json.loads(result.stdout)) == 12
    assert "10 labelled images: 90.0%. Another 2 are in no directory" in result.stderr
    assert "ant as cat (1)" in result.stderr
    assert "Accuracy" not in run("predict b data/val/fox data/val/ant/0.png").output


def test_model_directory_inside_data_is_ignored():
    write_classes(Path("data"), CLASSES)
    run(f"fit data {SMALL} --out data/model")
    run("plot data/model")
    assert "3 classes on 18 images" in run(f"fit data {SMALL} --out data/model --overwrite").stdout
    assert "holds images of the data" in run(f"fit data {SMALL} --out data/cat", fails=True).stderr


def test_labels_are_inferred_below_given_directories():
    Path("cat/new/Dog/2020").mkdir(parents=True)
    paths = ["cat/new/Dog/2020/a.png", "cat/new/b.png"]
    assert infer_directory_labels(paths, ["cat/new"], ["cat", "dog"]) == ["dog", None]
    assert Evaluation.from_predictions("aaab", "abba") == (25, 4, {("a", "b"): 2, ("b", "a"): 1})
