import json
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from samples import draw_pattern, write_tiny_open_clip, write_tiny_transformers_model, write_vectors
from torch.testing import assert_close

from tg_epistemic import Hierarchy, KnowledgeGraph
from tg_epistemic.backbones import find_pretraining_overlap, load_backbone
from tg_epistemic.data import Encoders, FeatureSet, extract_features
from tg_epistemic.knowledge import text_tower
from tg_epistemic.knowledge.text_tower import DEFAULT_PROMPTS

NAMES, PHRASES = ["Alarm_Clock", "backPack", "cat"], ["alarm clock", "back pack", "cat"]


@pytest.fixture
def image():
    image = Image.fromarray(draw_pattern("cat", 0)).resize((331, 260))
    image.save("a.png")
    return image


def average_over_prompts(encode, phrases=PHRASES, prompts=DEFAULT_PROMPTS):
    with torch.no_grad():
        return F.normalize(torch.stack([F.normalize(encode([p.format(n) for p in prompts])).mean(0) for n in phrases]))


def check_against_open_clip(name, open_clip_arguments, image):
    backbone = load_backbone(name)
    model, _, transform = open_clip.create_model_and_transforms(*open_clip_arguments)
    expected = model.eval().encode_image(transform(image)[None])
    assert_close(extract_features(backbone, ["a.png"], "float32"), expected, atol=1e-4, rtol=1e-4)
    knowledge, tokenizer = backbone.knowledge(NAMES), open_clip.get_tokenizer(open_clip_arguments[0])
    assert knowledge.aligned
    assert knowledge.names == NAMES
    assert_close(knowledge.embeddings, average_over_prompts(lambda texts: model.encode_text(tokenizer(texts))))


def check_against_transformers(name, image):
    def tensor(out):
        return getattr(out, "pooler_output", out)

    backbone, model = load_backbone(name), transformers.AutoModel.from_pretrained(name)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    expected = tensor(model.get_image_features(**pixels))
    assert_close(extract_features(backbone, ["a.png"], "float32"), expected, atol=1e-4, rtol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(texts):
        tokens = tokenizer(texts, padding="max_length", return_tensors="pt").input_ids
        return tensor(model.get_text_features(tokens))

    expected = average_over_prompts(encode, prompts=["a {}."])
    assert_close(backbone.knowledge(NAMES, "A {}.").embeddings, expected)
    return backbone


@pytest.mark.parametrize("mode", ["shortest", "squash", "longest"])
def test_open_clip_gives_its_own_features_and_text_vectors(mode, image, tmp_path):
    name = write_tiny_open_clip(tmp_path / "clip", mode)
    check_against_open_clip(name, [name.removeprefix("open_clip/")], image)


def test_openais_weights_get_quick_gelu_under_either_name(data, image):
    check_against_open_clip("open_clip/ViT-B-32/openai", ["ViT-B-32-quickgelu", "openai"], image)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_transformers_gives_its_own_features_and_text_vectors(kind, image, tmp_path):
    name = write_tiny_transformers_model(tmp_path / kind, kind)
    backbone = check_against_transformers(name, image)
    for vectors in (name, backbone):
        knowledge = KnowledgeGraph.from_names(NAMES, vectors)
        assert not knowledge.aligned
        assert torch.equal(knowledge.embeddings, backbone.knowledge(NAMES).embeddings)
    assert load_backbone(name, image_size=48).num_features == backbone.num_features


def test_pretrained_siglip_matches_transformers(data, image):
    backbone = check_against_transformers("google/siglip-base-patch16-224", image)
    assert backbone.zero_shot_scale == pytest.approx(117.3, abs=0.05)


def test_zero_shot_scale_is_kept_by_the_controls_and_feature_files(tmp_path):
    knowledge = load_backbone(write_tiny_open_clip(tmp_path / "clip")).knowledge(NAMES)
    FeatureSet(torch.ones(3, 24), torch.arange(3), NAMES, knowledge=knowledge).save("features.npz")
    for graph in (knowledge, knowledge.shuffled(), knowledge.rewired(), FeatureSet.load("features.npz").knowledge):
        assert graph.zero_shot_scale == pytest.approx(1 / 0.07, abs=1e-3)  # open_clip's initial value.


def test_prompts_descriptions_further_classes_and_the_cache(tmp_path, monkeypatch):
    backbone = load_backbone(write_tiny_open_clip(tmp_path / "clip"))
    knowledge = backbone.knowledge(["a", "n01443537"], "a {} texture", {"A": "wavy, thin"})
    expected = backbone.text_tower.with_prompts("{}").embed(["a wavy, thin texture", "a goldfish texture"])
    assert_close(knowledge.embeddings, expected)
    monkeypatch.setattr(text_tower, "_load_encoder", None)
    assert_close(knowledge.embed(["Goldfish"]), expected[1:])
    with pytest.raises(ValueError, match="where the name goes"):
        backbone.knowledge(NAMES, "a photo")
    with pytest.raises(ValueError, match="no text tower"):
        load_backbone("conv4", 16).knowledge(NAMES)


def test_two_senses_of_a_word_get_different_vectors(tmp_path):
    cranes = load_backbone(write_tiny_open_clip(tmp_path / "clip")).knowledge(["n02012849", "n03126707"])
    assert not torch.allclose(*cranes.embeddings)


def test_custom_weights_are_used_in_both_towers(image, tmp_path):
    name, other = write_tiny_open_clip(tmp_path / "one"), write_tiny_open_clip(tmp_path / "other")
    tuned, expected = load_backbone(name, weights="other/open_clip_model.safetensors"), load_backbone(other)
    assert_close(extract_features(tuned, ["a.png"]), extract_features(expected, ["a.png"]))
    assert_close(tuned.knowledge(NAMES).embeddings, expected.knowledge(NAMES).embeddings)
    assert not torch.allclose(tuned.knowledge(NAMES).embeddings, load_backbone(name).knowledge(NAMES).embeddings)


def test_encoders_default_to_the_text_tower(tmp_path):
    name, vectors = write_tiny_open_clip(tmp_path / "clip"), write_vectors(tmp_path / "words.vec")
    backbone, animals = load_backbone(name), ["cat", "dog"]
    knowledge = Encoders(backbone=backbone, prompts=["a {}"]).knowledge(animals)
    assert knowledge.aligned
    assert torch.equal(knowledge.embeddings, backbone.knowledge(animals, "a {}").embeddings)
    assert Encoders(backbone=backbone, vectors=name).knowledge(animals).aligned
    in_tree = Encoders(backbone=backbone).knowledge(animals, Hierarchy.from_edges([("cat", "pet"), ("dog", "pet")]))
    assert in_tree.aligned
    assert in_tree.edges[0].tolist() in ([[1, 0], [0, 1]], [[0, 1], [1, 0]])
    assert not Encoders(backbone=backbone, vectors=vectors).knowledge(animals).aligned
    assert not Encoders(backbone="conv4", vectors=name).knowledge(animals).aligned
    with pytest.raises(ValueError, match="Prompts need"):
        Encoders(backbone=backbone, vectors=vectors, prompts="a {}").knowledge(animals)
    with pytest.raises(ValueError, match="are numbers"):
        Encoders(backbone=backbone).knowledge(["0", "1"])
    with pytest.warns(UserWarning, match="any test class"):
        assert find_pretraining_overlap(backbone, animals) == animals


def test_other_vision_language_models_are_refused():
    Path("blip").mkdir()
    Path("blip/config.json").write_text(json.dumps({"model_type": "blip", "vision_config": {}}))
    with pytest.raises(ValueError, match="Choose from 'clip', 'siglip'"):
        KnowledgeGraph.from_names(NAMES, "blip")
    with pytest.raises(ValueError, match="one of the weights 'openai'"):
        load_backbone("open_clip/ViT-B-32")
