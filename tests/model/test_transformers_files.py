"""Files with the weights of a transformers model open after that library has renamed its modules."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from samples import write_classes, write_tiny_open_clip, write_tiny_transformers_model, write_vectors
from torch.testing import assert_close

from tg_epistemic import ImageClassifier
from tg_epistemic.backbones import load_backbone
from tg_epistemic.training.loop import train
from tg_epistemic.utils.storage import read_tensors, write_tensors

FIXTURES = Path(__file__).parents[1] / "transformers_5_17"
SCRIPT = runpy.run_path(str(FIXTURES / "make.py"))
PIXELS = SCRIPT["PIXELS"]
EXPECTED_FEATURES = torch.tensor(json.loads((FIXTURES / "step-4-features.json").read_text()))


@pytest.fixture(autouse=True)
def copy_fixtures(isolate_test):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def read_model_tensors(directory):
    return read_tensors(next(Path(directory).glob("*.safetensors")))[0]


def resume_training(checkpoint, scores):
    torch.manual_seed(0)
    objective = SCRIPT["create_objective"]("dinov2")
    train(objective, SCRIPT["SCHEDULE"], 0, iter(scores).__next__, Path(checkpoint))
    return objective.backbone


def test_old_model_loads_and_is_saved_with_the_hub_keys():
    model = ImageClassifier.load("model")
    assert_close(model.backbone(PIXELS), EXPECTED_FEATURES, atol=1e-4, rtol=0)
    model.save("new")
    old_keys, new_keys = (
        {key for key in read_model_tensors(d) if key.startswith("backbone.")} for d in ("model", "new")
    )
    assert new_keys == old_keys


def test_old_checkpoint_resumes_with_its_moments():
    assert_close(resume_training("step-2.checkpoint", [2])(PIXELS), EXPECTED_FEATURES, atol=1e-4, rtol=0)


def test_new_checkpoint_has_the_hub_keys_and_resumes():
    with pytest.raises(StopIteration):
        resume_training("new", [0, 1])
    old_keys, new_keys = (
        {key for key in read_tensors(path)[0] if not key.endswith("/step")} for path in ("step-2.checkpoint", "new")
    )
    assert new_keys == old_keys
    assert_close(resume_training("new", [2]).state_dict(), resume_training("uninterrupted", [0, 1, 2]).state_dict())


def test_old_finetuned_weights_load():
    write_tensors("tuned.safetensors", read_model_tensors("model"))
    assert_close(load_backbone("dinov2", weights="tuned.safetensors")(PIXELS), EXPECTED_FEATURES, atol=1e-4, rtol=0)


@pytest.mark.parametrize("auto_class", [transformers.AutoModel, transformers.AutoModelForImageClassification])
@pytest.mark.parametrize("model_type", ["vit", "dinov2"])
def test_weights_takes_the_output_of_save_pretrained(model_type, auto_class):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers.AutoConfig.for_model(model_type, hidden_size=8, **sizes)
    config.save_pretrained("dinov2")
    model = auto_class.from_config(config).eval()
    model.save_pretrained("tuned")
    backbone = load_backbone("dinov2", weights="tuned/model.safetensors")
    expected = model.base_model(backbone.preprocessing.standardize(PIXELS)).last_hidden_state[:, 0]
    assert_close(backbone(PIXELS), expected)

    tensors = read_model_tensors("tuned")
    write_tensors("partial.safetensors", {key: value for key, value in tensors.items() if "query" not in key})
    with pytest.raises(ValueError, match="does not fit"):
        load_backbone("dinov2", weights="partial.safetensors")
    transformers.AutoConfig.for_model(model_type, hidden_size=16, **sizes).save_pretrained("dinov2")
    with pytest.raises(ValueError, match="does not fit"):
        load_backbone("dinov2", weights="tuned/model.safetensors")


def write_timm_model(directory):
    directory.mkdir()
    pretrained_config = {"input_size": [3, 32, 32], "num_classes": 5, "tag": ""}
    config = {"architecture": "test_resnet", "num_classes": 5, "pretrained_cfg": pretrained_config}
    (directory / "config.json").write_text(json.dumps(config))
    return f"local-dir:{directory}"


@pytest.mark.parametrize(
    "write_backbone",
    [
        lambda directory: str(shutil.copytree("dinov2", directory)),
        lambda directory: write_tiny_transformers_model(directory, "siglip"),
        write_tiny_open_clip,
        write_timm_model,
    ],
    ids=["dinov2", "siglip", "open_clip", "timm"],
)
def test_model_with_all_its_weights_needs_no_config_source(write_backbone, tmp_path):
    backbone = load_backbone(write_backbone(tmp_path / "source"), pretrained=False)
    photos = write_classes(tmp_path / "photos", per_class=2)
    model = ImageClassifier.fit(photos, backbone=backbone, vectors=write_vectors(tmp_path / "words.vec"))
    shutil.rmtree("source")
    model.save("first")
    ImageClassifier.load("first").save("second")
    loaded = ImageClassifier.load("second")
    assert loaded.backbone.name == backbone.name
    assert loaded.predict(photos) == model.predict(photos)
