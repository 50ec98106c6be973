import os
import warnings
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from samples import draw_pattern
from torch.testing import assert_close

from tg_epistemic.backbones import Backbone, Preprocessing, find_pretraining_overlap, load_backbone
from tg_epistemic.backbones.libraries import from_timm
from tg_epistemic.backbones.pretraining import find_supervised_datasets, labels_to_wnids
from tg_epistemic.data import extract_features


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_tiny_patch16_224"])
def test_features_equal_timms_own(name):
    backbone, model = load_backbone(name, pretrained=False), timm.create_model(name, num_classes=0).eval()
    for key, value in backbone.state_dict().items():
        if "running" in key or "bn" in key and value.is_floating_point():  # noqa: RUF021
            value.uniform_(0.5, 1)
    model.load_state_dict(backbone.network.state_dict())
    image = Image.fromarray(draw_pattern("cat", 0)).resize((300, 260))
    image.save("a.png")
    expected = model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None])
    assert_close(extract_features(backbone, ["a.png"], "float32"), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (48, 32)])
def test_every_crop_mode_and_shape_of_timm(mode, size):
    Path("net").mkdir()
    settings = {"input_size": [3, *size], "crop_mode": mode, "crop_pct": 0.9, "mean": [0.1, 0.2, 0.3]}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=settings).eval()
    timm.models._hub.save_for_hf(model, "net")
    image = Image.fromarray(draw_pattern("cat", 0)).resize((91, 60))
    image.save("a.png")
    backbone = load_backbone("local-dir:./net")
    expected = model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None])
    features = extract_features(backbone, ["a.png"], "float32")
    assert_close(features @ backbone.classifier.weight.T + backbone.classifier.bias, expected)
    assert backbone.classifier.wnids == ()  # It has 1,000 rows, but nothing says that they are ImageNet's.


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_features_equal_transformers_own(name, data):
    image = Image.fromarray(draw_pattern("cat", 0)).resize((331, 260))
    image.save("a.png")
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**pixels).last_hidden_state[:, 0]
    backbone = load_backbone(name)
    assert_close(extract_features(backbone, ["a.png"], "float32"), expected, atol=1e-3, rtol=1e-3)
    assert name.startswith("facebook") or backbone.classifier.wnids[1] == "n01443537"


def test_preprocessing_equals_torchvisions_own():
    image, steps = (
        Image.fromarray(draw_pattern("cat", 0)).resize((331, 260)),
        load_backbone("torchvision/mobilenet_v2", pretrained=False).preprocessing,
    )
    expected = torchvision.models.MobileNet_V2_Weights.DEFAULT.transforms()(image)
    assert_close(steps.standardize(steps.to_pixels(image)[None])[0], expected)


@pytest.mark.parametrize("name", ["resnetv2_50x1_bit.goog_in21k_ft_in1k", "dla46_c", "levit_128s", "repvit_m0_9"])
def test_heads_that_are_not_one_linear_layer_give_the_models_logits(name, monkeypatch):
    model, images = timm.create_model(name).eval(), torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        for key, value in model.state_dict().items():
            if key.startswith("head") and value.is_floating_point():
                value.uniform_(0.5, 1) if "var" in key else value.normal_(std=0.1)
        expected = model(images)
        monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
        network, _, classifier, _ = from_timm(name, False, None)
        assert_close(network.eval()(images) @ classifier.weight.T + classifier.bias, expected, atol=1e-4, rtol=1e-4)
    assert classifier.wnids[1] == "n01443537"


def test_distilled_deit_has_no_classifier_on_its_pooled_features():
    """Its two heads read different tokens, and the features are the mean of those tokens."""
    assert load_backbone("deit_tiny_distilled_patch16_224", pretrained=False).num_features == 192
    assert from_timm("deit_tiny_distilled_patch16_224", False, None).classifier is None


def test_clip_projection_is_kept():
    network, _, classifier, _ = from_timm("vit_base_patch32_clip_224.openai", False, None)
    assert classifier is None
    assert network.head.out_features == 512


def test_wnids_require_imagenet_labels_in_order():
    labels = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    assert labels_to_wnids(labels)[:2] == ("n01440764", "n01443537")
    assert labels_to_wnids(sorted(labels)) == labels_to_wnids([f"LABEL_{i}" for i in range(1000)]) == ()


@pytest.mark.parametrize(
    ("tag", "sets"),
    [
        ("fcmae_ft_in22k_in1k", ["in22k", "in1k"]),
        ("mim_in22k_ft_in1k", ["in1k"]),
        ("mim_in22k", []),
        ("in22k_ijepa", []),
        ("ssld_stage1_in22k_in1k", ["in22k", "in1k"]),
        ("fb_ssl_yfcc100m_ft_in1k", ["in1k"]),
        ("dino", []),
    ],
)
def test_supervised_datasets_are_parsed_from_tags(tag, sets):
    assert find_supervised_datasets(tag) == sets


def test_overlap_warning_uses_the_default_tag():
    backbone = load_backbone("convnextv2_nano", 32, pretrained=False)
    with warnings.catch_warnings(action="error"):
        assert find_pretraining_overlap(backbone, ["okapi"]) == []
    backbone.pretrained = True
    with pytest.warns(UserWarning, match="1 of the 2"):
        assert find_pretraining_overlap(backbone, ["okapi", "smurf"]) == ["okapi"]


def test_another_image_size_works_or_is_refused():
    assert load_backbone("torchvision/vit_b_32", 64, pretrained=False).num_features == 768
    Path("net").mkdir()
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), "net")
    assert load_backbone("local-dir:./net", 64).preprocessing.size == 64
    with pytest.raises(ValueError, match="multiple of 32"):
        load_backbone("torchvision/vit_b_32", 70, pretrained=False)
    with pytest.raises(ValueError, match="does not take images of the size 16"):
        Backbone("mine", torch.nn.Linear(5, 5), Preprocessing(16))
    for option in ({"image_size": 32}, {"weights": "mine.pth"}):
        with pytest.raises(ValueError, match="already built"):
            load_backbone(load_backbone("conv4", 16), **option)


@pytest.mark.parametrize(
    ("name", "size", "features", "parameters"),
    [("conv4", 84, 1600, 112_832), ("resnet12", 80, 512, 7_996_800), ("torchvision/resnet18", 224, 512, 11_176_512)],
)
def test_backbone_sizes(name, size, features, parameters):
    backbone = load_backbone(name, pretrained=False)
    assert (backbone.preprocessing.size, backbone.num_features) == (size, features)
    assert sum(parameter.numel() for parameter in backbone.parameters()) == parameters


def test_checkpoint_is_loaded_whole_and_runs_no_code():
    state = load_backbone("conv4", 16, seed=5).network.state_dict()
    torch.save({"teacher": {f"module.backbone.{name}": value for name, value in state.items()}}, "good.pth")
    assert_close(load_backbone("conv4", 16, weights="good.pth").network.state_dict(), state)
    with pytest.raises(ValueError, match="does not fit"):
        load_backbone("resnet12", 16, weights="good.pth")
    torch.save({"hook": os.getcwd}, "code.pth")
    with pytest.raises(ValueError, match="more than weights"):
        load_backbone("conv4", 16, weights="code.pth")
