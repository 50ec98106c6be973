import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from samples import NAMES, create_pooling_backbone, write_classes, write_tiny_open_clip, write_vectors
from torch import nn
from torch.testing import assert_close
from torch_geometric.nn import GraphConv

from tg_epistemic import Hierarchy, ImageClassifier
from tg_epistemic.backbones import Backbone, Preprocessing, load_backbone
from tg_epistemic.data import extract_features, read_class_folders
from tg_epistemic.model import backbone_files
from tg_epistemic.model import files as model_files
from tg_epistemic.nn import EpistemicConv, PrototypeMemory
from tg_epistemic.training.calibration import fit_temperature
from tg_epistemic.transforms import GaussianKernel
from tg_epistemic.utils.storage import read_tensors

FORMAT_1 = Path(__file__).parents[1] / "format1"


def fit_model(tmp_path, per_class=10, **options):
    data, vectors = write_classes(tmp_path / "data", per_class=per_class), write_vectors(tmp_path / "words.vec")
    return ImageClassifier.fit(data, backbone="conv4", image_size=32, vectors=vectors, precision="float32", **options)


@pytest.mark.parametrize("hierarchy", [None, [("ant", "eel"), ("bee", "eel"), ("cat", "fox"), ("dog", "fox")]])
def test_extended_model_loads_without_the_vector_file(hierarchy, tmp_path):
    model = fit_model(tmp_path, hierarchy=hierarchy and Hierarchy.from_edges(hierarchy))
    model.add_classes(["lynx"], write_classes(tmp_path / "more", ["jay"]))
    model.save("model")
    os.remove("words.vec")
    loaded = ImageClassifier.load("model", "float32")
    assert loaded.classes == [*NAMES[:4], "jay", "lynx"]
    assert (predictions := loaded.predict(["data", "more"])) == model.predict(["data", "more"])
    assert sum(next(iter(p.classes)) == Path(p.path).parent.name for p in predictions) >= 45
    assert_close(loaded.head.trained_knowledge.adjacency(), model.head.trained_knowledge.adjacency())
    assert sorted(file.suffix for file in Path("model").iterdir()) == [".json", ".safetensors"]


def test_one_image_per_class_gives_probabilities_below_1(tmp_path):
    predictions = fit_model(tmp_path, per_class=1).predict("data", top=4)
    assert [next(iter(p.classes)) for p in predictions] == NAMES[:4]
    assert not any(p.unknown for p in predictions)
    assert all(sum(p.classes.values()) == pytest.approx(1) and max(p.classes.values()) < 0.99 for p in predictions)


def test_temperature_recovers_the_true_probabilities():
    logits = 2 * torch.randn(5000, 4)
    assert fit_temperature(7 * logits, logits.softmax(1).multinomial(1)[:, 0]) == pytest.approx(7, rel=0.1)


@pytest.mark.parametrize("failing_write", [1, 2])
def test_full_disk_leaves_the_earlier_model(failing_write, tmp_path, monkeypatch):
    model, calls = fit_model(tmp_path), iter(range(1, 9))
    model.save("model")
    before = model.predict("data")
    model.add_classes(["lynx"])
    with pytest.raises(FileExistsError, match="`overwrite=True`"):
        model.save("model")

    def fsync(_):
        if next(calls) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        model.save("model", overwrite=True)
    assert ImageClassifier.load("model", "float32").predict("data") == before
    model.save("model", overwrite=True)
    assert len(os.listdir("model")) == 2
    assert ImageClassifier.load("model").classes[-1] == "lynx"


@pytest.fixture
def pretrained_seed(monkeypatch):
    """Conv-4 at the seed that this list holds stands in for a pretrained model."""
    published = [0]

    def load(name, size, pretrained):
        backbone = load_backbone(name, size, seed=published[0] if pretrained else 99)
        backbone.pretrained = pretrained
        return backbone

    monkeypatch.setattr(backbone_files, "load_backbone", load)
    return published


def read_saved_names(directory):
    return list(read_tensors(next(Path(directory).glob("*.safetensors")))[0])


def test_other_weights_and_newer_formats_are_refused(tmp_path, pretrained_seed):
    model = fit_model(tmp_path)
    model.backbone.pretrained = True
    model.save("model")
    assert not any(name.startswith("backbone.") for name in read_saved_names("model"))
    pretrained_seed[0] = 1
    with pytest.raises(ValueError, match="not those that the model"):
        ImageClassifier.load("model")
    description = json.loads(Path("model/model.json").read_text())
    Path("model/model.json").write_text(json.dumps(description | {"format_version": 4}))
    with pytest.raises(ValueError, match="newer tg_epistemic"):
        ImageClassifier.load("model")


@pytest.mark.parametrize("factor", [1.0001, 2])
def test_pretrained_backbone_that_was_trained_in_place_keeps_its_weights(factor, tmp_path, pretrained_seed):
    model = fit_model(tmp_path)
    model.backbone.pretrained = True
    model.backbone.network[0].weight.data.mul_(factor)
    model.save("model")
    assert_close(ImageClassifier.load("model").backbone.state_dict(), model.backbone.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["mine", "conv4"])
def test_custom_backbone_weights_are_restored(name, tmp_path):
    def build():
        network = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, 20))
        return Backbone(name, network, Preprocessing(16, 1.0), pretrained=True)

    data, vectors = write_classes(tmp_path / "data"), write_vectors(tmp_path / "words.vec")
    model, fresh = ImageClassifier.fit(data, backbone=build(), vectors=vectors, precision="float32"), build()
    model.save("model")
    before = fresh.compute_weights_digest()
    assert ImageClassifier.load("model", "float32", fresh).predict(data) == model.predict(data)
    assert fresh.compute_weights_digest() == before
    with pytest.raises(ValueError, match=r"backbone=\.\.\."):
        ImageClassifier.load("model")
    with pytest.raises(ValueError, match="not the one that the model"):
        ImageClassifier.load("model", backbone=create_pooling_backbone())


def test_unrestorable_head_is_refused_before_writing(tmp_path):
    class Louder(EpistemicConv):
        pass

    model = fit_model(tmp_path)
    model.head.conv.__class__ = Louder
    with pytest.raises(ValueError, match="parts of your own"):
        model.save("model")
    model.head.conv.__class__ = EpistemicConv
    model.head.register_forward_hook(lambda _head, _inputs, logits: 2 * logits)
    with pytest.raises(ValueError, match="parts of your own"):
        model.save("model")
    assert not os.path.exists("model")


@pytest.mark.parametrize(
    "part",
    [
        lambda: {"kernel": lambda a, b: torch.cdist(a, b).neg().exp()},
        lambda: {"kernel": GaussianKernel(100.0)},
        lambda: {"memory": PrototypeMemory(4, 256, beta=0.5)},
        lambda: {"conv": GraphConv},
    ],
)
def test_custom_parts_are_refused(part, tmp_path):
    with pytest.raises(ValueError, match="parts of your own"):
        fit_model(tmp_path, per_class=2, layer=part()).save("model")


@pytest.mark.parametrize("layer", [{"sigma": 3.0, "beta": 0.5}, {"variant": "paper"}, {"layers": 2}, {"neighbors": 2}])
def test_options_and_adaptation_round_trip(layer, tmp_path):
    model = fit_model(tmp_path, per_class=2, layer=layer)
    if "variant" not in layer:
        model.head.adapt(extract_features(model.backbone, read_class_folders("data").paths, "float32"))
    model.save("model")
    assert ImageClassifier.load("model", "float32").predict("data") == model.predict("data")


def test_model_from_names_gives_the_zero_shot_probabilities(tmp_path):
    backbone = load_backbone(write_tiny_open_clip(tmp_path / "clip"))
    backbone.zero_shot_scale = 100.0
    data = write_classes(tmp_path / "data", per_class=1)
    ImageClassifier.from_names(NAMES[:3], backbone=backbone).save("model")
    model = ImageClassifier.load("model", "float32")
    model.add_classes(NAMES[3:4])
    x = F.normalize(extract_features(backbone, read_class_folders(data).paths, "float32"))
    expected = (100 * x @ backbone.knowledge(NAMES[:4]).embeddings.T).softmax(1)
    with pytest.warns(UserWarning, match="no labelled images"):
        found = [[p.classes[name] for name in NAMES[:4]] for p in model.predict(data, 4, may_be_unknown=True)]
    assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)


def test_save_removes_files_of_interrupted_saves(tmp_path):
    Path("model").mkdir()
    for name in (f".{'a' * 32}.safetensors", "tensors-00000000.safetensors"):
        Path("model", name).touch()
    fit_model(tmp_path).save("model")
    assert len(os.listdir("model")) == 2


def test_format_1_gives_the_predictions_it_was_saved_with_and_can_be_saved_again(tmp_path):
    write_classes(tmp_path / "photos"), write_classes(tmp_path / "more", ["jay"])
    ImageClassifier.load(FORMAT_1 / "model").save("again")
    for directory in (FORMAT_1 / "model", "again"):
        predictions = ImageClassifier.load(directory, "float32").predict(["photos", "more"], top=6)
        for found, (classes, unknown) in zip(
            predictions, json.loads((FORMAT_1 / "predictions.json").read_text()), strict=True
        ):
            assert found.classes == pytest.approx(classes, abs=1e-3)
            assert found.unknown == unknown


def test_format_1_keeps_its_centre_crop_for_a_network_that_now_squashes():
    network = nn.Sequential(nn.AvgPool2d(8), nn.Flatten())
    squashing = Backbone("pooling", network, Preprocessing(16, 1.0, crop_mode="squash", library="transformers"))
    model = ImageClassifier.load(FORMAT_1 / "head-only-model", backbone=squashing)
    wide = np.random.default_rng(0).integers(256, size=(16, 48, 3), dtype=np.uint8)
    assert (
        model.backbone.preprocessing.to_pixels(Image.fromarray(wide)).permute(1, 2, 0).numpy() == wide[:, 16:32]
    ).all()


def test_format_1_opens_and_gives_the_logits_it_was_saved_with(tmp_path):
    shutil.copytree(FORMAT_1 / "head-only-model", "model")
    head, calibration = model_files.read_head("model")
    expected = json.loads(Path("model/logits.json").read_text())
    assert head.names == [*NAMES[:4], "lynx"]
    assert calibration.threshold > 0
    assert_close(head(torch.tensor(expected["features"])), torch.tensor(expected["logits"]), atol=1e-3, rtol=0)


def test_format_1s_clip_from_timm_stays_without_its_projection():
    name = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"
    network = timm.create_model(name, num_classes=0, img_size=32)
    old = Backbone(name, network, Preprocessing(32))
    features = backbone_files.compute_probe_features(old)
    description, weights = backbone_files.describe_backbone(old, features)
    assert description["source"] == "name and weights"
    assert load_backbone(name, 32, False).num_features == 512
    assert backbone_files.restore_backbone(description, weights, features).num_features == 256


def test_duplicated_images_do_not_raise_the_held_out_accuracy(tmp_path):
    """The images are noise, so only a leak can give an accuracy far above 50%."""
    noise = np.random.default_rng(0).integers(250, size=(120, 4, 4, 3), dtype=np.uint8)
    for index, pixels in enumerate(noise.repeat(4, 1).repeat(4, 2)):
        Path("data", NAMES[index % 2]).mkdir(parents=True, exist_ok=True)
        for brightness in (0, 2):
            Image.fromarray(pixels + brightness).save(f"data/{NAMES[index % 2]}/{index}-{brightness}.png")
    options = {
        "backbone": create_pooling_backbone(),
        "vectors": write_vectors(tmp_path / "words.vec"),
        "precision": "float32",
    }
    model = ImageClassifier.fit("data", **options)
    assert model.duplicate_count == 120
    assert model.evaluations["held-out"].images == 48
    assert model.evaluations["held-out"].accuracy < 70

    for split in ("train", "test"):
        shutil.copytree("data", f"split/{split}")
    with pytest.warns(UserWarning, match="240 of the 240 test images are duplicates"):
        ImageClassifier.fit("split", **options)
