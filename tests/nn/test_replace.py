"""replace_classifier swaps the layer that gives the logits, or refuses by name and changes nothing."""

import pytest
import timm
import torch
import torch_geometric.nn as gnn
from samples import create_knowledge
from torch import nn
from torch.testing import assert_close
from torchvision import models

from tg_epistemic import EGLayer, replace_classifier
from tg_epistemic.nn.replace import find_final_linear


def build_module(**children):
    parent = nn.Module()
    for name, child in children.items():
        parent.add_module(name, child)
    return parent


def build_vit(representation_size=None, without=None):
    model = models.VisionTransformer(16, 8, 1, 1, 8, 8, representation_size=representation_size)
    if without:
        model.set_submodule(without, nn.Identity())
    return model


@pytest.mark.parametrize(
    "name, options",
    [
        ("resnetv2_50x1_bit", {"channels": (128, 128, 128, 128)}),
        ("dla46_c", {}),
        ("test_convnext", {}),
        ("levit_128s", {"distilled": False, "img_size": 64, "depth": (1, 1, 1)}),
    ],
)
def test_the_memory_gets_what_the_old_classifier_got(name, options):
    model = timm.create_model(name, **options).eval()
    images, y, seen = torch.randn(3, 3, 64, 64), torch.tensor([2, 0, 1]), []
    old = [layer for layer in model.get_classifier().modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    old.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1)))
    model(images)
    head = replace_classifier(model, create_knowledge(3))
    assert not head.training
    assert model.num_classes == 3
    head.train().loss(model(images), y).backward()
    assert_close(head.prototypes[y], seen[0])
    assert_close(model.eval()(images), head(seen[0]))
    assert model(images).argmax(1).tolist() == y.tolist()


def test_a_convolution_classifies_each_position():
    model, x, y = nn.Sequential(nn.Conv2d(4, 9, 1)), torch.randn(2, 4, 5, 6), torch.randint(3, (2, 5, 6))
    head = replace_classifier(model, create_knowledge(3))
    head.loss(model(x), y)
    assert_close(head.prototypes, torch.stack([x.movedim(1, -1)[y == k].mean(0) for k in range(3)]))


FOUND = {
    "heads.head": lambda: build_vit(representation_size=8),
    "classifier.6": lambda: models.alexnet(),
    "fc": lambda: models.googlenet(aux_logits=False, init_weights=False),
    "head": lambda: timm.create_model("volo_d1_224", use_aux_head=False),
    "network.fc": lambda: build_module(network=models.resnet18(), loss=nn.CrossEntropyLoss()),
    "fc.0": lambda: build_module(fc=nn.Sequential(nn.Linear(4, 2), nn.LogSoftmax(1))),
    "fc2": lambda: build_module(fc=nn.Linear(4, 4), fc2=nn.Linear(4, 2)),
    "lin": lambda: build_module(conv=gnn.GCNConv(4, 4), lin=gnn.Linear(4, 2), dropout=nn.Dropout()),
    "lins.1": lambda: build_module(lins=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 2)])),
    "lazy": lambda: build_module(lazy=nn.LazyLinear(2)),
}


@pytest.mark.parametrize("name", FOUND)
def test_the_classifier_is_found(name):
    with torch.device("meta"):
        model = FOUND[name]()
    assert replace_classifier(model, create_knowledge(3)) is model.get_submodule(name)
    with pytest.raises(ValueError, match="already has"):
        replace_classifier(model, create_knowledge(3))


REFUSED = [
    (lambda: timm.create_model("deit_tiny_distilled_patch16_224", depth=1), "several classifiers.*head_dist"),
    (lambda: timm.create_model("levit_128s", depth=(1, 1, 1)), "several classifiers.*head_dist"),
    (lambda: timm.create_model("volo_d1_224"), "VOLO has several classifiers.*aux_head"),
    (lambda: timm.create_model("inception_v3", aux_logits=True), "several classifiers.*AuxLogits.fc"),
    (lambda: timm.create_model("crossvit_tiny_240"), "several classifiers.*head.0"),
    (lambda: models.googlenet(init_weights=False), "GoogLeNet has several classifiers.*aux1.fc2"),
    (lambda: models.inception_v3(init_weights=False), "Inception3 has several classifiers.*AuxLogits.fc"),
    (lambda: build_module(fc=nn.Linear(4, 8), out=nn.Linear(8, 2)), "several classifiers.*out"),
    (lambda: build_vit(without="heads"), "VisionTransformer does not end in"),
    (lambda: build_vit(representation_size=8, without="heads.head"), "VisionTransformer does not end in"),
    (lambda: timm.create_model("test_vit", num_classes=0), "VisionTransformer does not end in"),
    (lambda: models.squeezenet1_1(), "SqueezeNet does not end in"),
    (lambda: nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 1)), "does not end in"),
    (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()), "does not end in"),
    (lambda: nn.Sequential(nn.Conv2d(4, 4, 3)), "does not end in"),
    (lambda: nn.Linear(4, 4), "Linear does not end in"),
]


@pytest.mark.parametrize("make, message", REFUSED)
def test_other_models_are_refused_by_name(make, message):
    with torch.device("meta"):
        model = make()
    with pytest.raises(ValueError, match=message):
        replace_classifier(model, create_knowledge(3))
    assert not any(isinstance(part, EGLayer) for part in model.modules())


def test_a_backbone_may_have_auxiliary_classifiers():
    with torch.device("meta"):
        model = models.googlenet(init_weights=False)
    assert find_final_linear(model) == ("fc", model.fc)


@pytest.mark.parametrize("model_type", [gnn.GCN, gnn.GraphSAGE, gnn.GAT, gnn.GIN])
@pytest.mark.parametrize("options", [{}, {"out_channels": 3}, {"out_channels": 9, "jk": "cat"}], ids=str)
def test_pygs_models(model_type, options):
    model, x, y = model_type(4, 8, 2, **options), torch.randn(3, 4), torch.arange(3)
    edge_index = torch.tensor([[0, 1], [1, 2]])
    head = replace_classifier(model, create_knowledge(3))
    head.loss(model(x, edge_index), y).backward()
    assert head.memory.counts.tolist() == [1, 1, 1]
    hidden = model.eval().inference_per_layer(0, x, edge_index, 3)
    if "jk" not in options:
        assert_close(model.inference_per_layer(1, hidden, edge_index, 3), model(x, edge_index))
    model.reset_parameters()
    assert not head.memory.counts.any()


def test_pygs_mlp():
    model = gnn.MLP([4, 8, 9])
    head = replace_classifier(model, create_knowledge(3))
    assert head is model.lins[-1]
    assert model(torch.randn(5, 4)).shape == (5, model.out_channels) == (5, 3)
