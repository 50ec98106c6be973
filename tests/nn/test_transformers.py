"""Models from transformers, which compute their own loss, after replace_classifier."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState, GradientState
from samples import NAMES, create_knowledge
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageClassification, Trainer, TrainingArguments

from tg_epistemic import KnowledgeGraph, load_pretrained, replace_classifier

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "vit": LAYERS | {"image_size": 16, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
}
KNOWLEDGE = KnowledgeGraph.from_embeddings(create_knowledge(3).embeddings, NAMES[:3])
LABELS = torch.arange(12) % 3
IMAGES = (
    torch.randn(12, 3, 16, 16, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(3)[LABELS, :, None, None]
)


def swapped(kind="vit", **options):
    model = AutoModelForImageClassification.from_config(AutoConfig.for_model(kind, **CONFIGS[kind]))
    return model, replace_classifier(model.train(), KNOWLEDGE, **options)


@pytest.fixture
def trainer():
    def make(model, **arguments):
        samples = [{"pixel_values": image, "labels": label} for image, label in zip(IMAGES, LABELS, strict=True)]
        usual = {"per_device_train_batch_size": 6, "use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = TrainingArguments("run", **(usual | arguments))
        return Trainer(model, arguments, train_dataset=samples, eval_dataset=samples)

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)  # Trainer leaves it set for the whole process.
    GradientState._reset_state()


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_models_loss_is_the_heads(kind):
    (model, head), features = swapped(kind), []
    assert model.config.id2label == {0: "ant", 1: "bee", 2: "cat"}
    assert model.config.label2id["cat"] == 2
    assert model.config.num_labels == model.num_labels == 3
    head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
    model(IMAGES, labels=LABELS)
    assert_close(head.prototypes, features[0].view(4, 3, -1).mean(0))
    alignment, out = head.alignment_loss(), model(IMAGES, labels=LABELS)
    assert alignment > 0.01
    assert_close(out.loss, F.cross_entropy(out.logits, LABELS) + alignment)
    assert out["loss"] is out[0] is out.loss
    assert model(IMAGES).loss is None
    loss = model.eval()(IMAGES, labels=LABELS).loss
    assert_close(model(IMAGES, LABELS, return_dict=False)[0], loss)
    assert head.memory.counts.tolist() == [8] * 3


def test_several_labels_per_image():
    (model, head), labels = swapped(), (torch.rand(12, 3) < 0.5).float()
    alignment, out = head.alignment_loss(), model(IMAGES, labels=labels)
    assert_close(out.loss, F.binary_cross_entropy_with_logits(out.logits, labels) + alignment)
    assert_close(head.memory.counts, labels.sum(0))


def test_a_text_model_that_names_no_loss_function():
    model = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=9, **LAYERS))
    head = replace_classifier(model, KNOWLEDGE)
    model(torch.randint(9, (2, 3)), labels=torch.tensor([[0, 1, -100], [1, -100, -100]]))
    assert head.memory.counts.tolist() == [1, 2, 0]


def test_a_copy_trains_its_own_head():
    model, head = swapped()
    twin = copy.deepcopy(model)
    twin(IMAGES, labels=LABELS)
    assert twin.classifier.memory.counts.tolist() == [4] * 3
    assert not head.memory.counts.any()


@pytest.mark.parametrize("kind", ["ViTModel", "DeiTForImageClassificationWithTeacher"])
def test_headless_and_distilled_models_are_refused(kind):
    model_class = getattr(transformers, kind)
    with pytest.raises(ValueError, match=kind):
        replace_classifier(model_class(model_class.config_class(**CONFIGS["vit"])), KNOWLEDGE)


@pytest.mark.parametrize("kind", CONFIGS)
def test_trainer_fills_the_memory_and_its_checkpoints_load(kind, trainer):
    model, head = swapped(kind, normalize=True)
    settings = {"num_train_epochs": 2, "save_strategy": "epoch", "learning_rate": 1e-3}
    trainer(model, eval_on_start=True, **settings).train()
    logits = model.eval()(IMAGES).logits
    assert head.memory.counts.tolist() == [8] * 3
    assert kind == "resnet" or logits.argmax(1).tolist() == LABELS.tolist()  # Batch norms need more steps.

    loaded, loaded_head = load_pretrained(AutoModelForImageClassification, "run/checkpoint-4", KNOWLEDGE)
    assert_close(loaded(IMAGES).logits, logits)
    loaded.train()(IMAGES, labels=LABELS)
    assert loaded_head.memory.counts.tolist() == [12] * 3

    resumed, resumed_head = swapped(kind, normalize=True)
    trainer(resumed, **settings).train("run/checkpoint-2")
    assert resumed_head.memory.counts.tolist() == [8] * 3


@pytest.mark.parametrize("kind", CONFIGS)
def test_accumulated_batches_weigh_as_one(kind, trainer):
    model, _ = swapped(kind, alpha1=0, alpha2=0, similarity=0, scale=1e-6)  # Every sample's loss is log 3.
    result = trainer(model, max_steps=1, gradient_accumulation_steps=2, save_strategy="no").train()
    assert result.training_loss == pytest.approx(1.0986, abs=1e-3)


def test_a_grown_head_is_saved_in_shards_and_other_classes_are_refused():
    model, head = swapped()
    model(IMAGES, labels=LABELS)
    head.add_classes(["dog"], torch.randn(1, 5))
    model.eval().save_pretrained("saved", max_shard_size="10KB")
    loaded, _ = load_pretrained(AutoModelForImageClassification, "saved", KNOWLEDGE)
    assert loaded.config.id2label[3] == "dog"
    assert_close(loaded(IMAGES, labels=LABELS + 1).loss, model(IMAGES, labels=LABELS + 1).loss)
    reordered = KnowledgeGraph.from_embeddings(KNOWLEDGE.embeddings.flip(0), NAMES[2::-1])
    with pytest.raises(ValueError, match="order"):
        load_pretrained(AutoModelForImageClassification, "saved", reordered)
    with pytest.raises(FileNotFoundError, match="save_pretrained"):
        load_pretrained(AutoModelForImageClassification, "elsewhere", KNOWLEDGE)


def test_trainer_in_bfloat16_returns_its_best_model(trainer):
    model, head = swapped()
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "epoch", "greater_is_better": False}
    run = trainer(model, bf16=True, **each_epoch, **best)
    run.compute_metrics = lambda _: {"epoch": run.state.epoch}
    run.train()
    assert head.memory.counts.tolist() == [4] * 3
    assert head.prototypes.dtype == torch.float32


def test_labels_in_a_column():
    model, head = swapped()
    model(IMAGES, labels=LABELS.unsqueeze(1))
    assert head.memory.counts.tolist() == [4] * 3
