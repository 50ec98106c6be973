"""The drop-in lines inside the training scripts that people have."""

import copy
import io
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from samples import NAMES, compute_accuracy, create_filled_head, create_knowledge, sample_clusters
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GCNConv, SAGEConv, Sequential, to_hetero

from tg_epistemic import EGLayer, KnowledgeGraph, LPLayer, fit_head, replace_classifier

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
MODELS = {
    "resnet": lambda: torchvision.models.resnet18(),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2),
}


def build_model():
    return nn.Sequential(nn.Linear(16, 16), create_filled_head())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_real_models_learn_a_batch(name, device):
    model = MODELS[name]().to(device)
    head = replace_classifier(model, create_knowledge(3))
    images, y = torch.randn(6, 3, 32, 32, device=device), torch.arange(6, device=device) % 3
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = head.loss(model(images), y)
        loss.backward()
        optimizer.step()
    assert head is (model.fc if name == "resnet" else model.head)
    assert model(images).argmax(1).tolist() == y.tolist()
    assert head.memory.counts.tolist() == [16] * 3


def test_gradient_accumulation_with_one_backward():
    model, (x, y) = build_model(), sample_clusters(seed=1)
    twin = copy.deepcopy(model)
    sum(model[1].loss(model(part), labels) for part, labels in zip(x.split(30), y.split(30), strict=True)).backward()
    for part, labels in zip(x.split(30), y.split(30), strict=True):
        twin[1].loss(twin(part), labels).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert_close(model.state_dict(), twin.state_dict())


def test_an_unlabelled_pass_never_reaches_the_memory():
    head, expected, (x, y) = create_filled_head(), create_filled_head(), sample_clusters(seed=1)
    expected.update(x, y)
    logits, _ = head(x), head(x + 5)
    head.loss(logits, y)
    assert_close(head.prototypes, expected.prototypes)
    expected.update(x, y)
    logits, unlabelled = head(x), head(x + 5)
    (head.loss(logits, y, features=x) + unlabelled.mean()).backward()
    assert_close(head.prototypes, expected.prototypes)

    logits = head(x)
    with torch.no_grad():
        head(x + 5)
    head.loss(logits, y)
    expected.update(x, y)
    assert_close(head.prototypes, expected.prototypes)
    with pytest.raises(RuntimeError, match="no pass"):
        head.loss(logits, y)


def test_soft_labels():
    head, hard, (x, y) = create_filled_head(), create_filled_head(), sample_clusters(seed=1)
    hard.load_state_dict(head.state_dict())
    assert_close(head.loss(head(x), F.one_hot(y).float()), hard.loss(hard(x), y))
    assert_close(head.prototypes, hard.prototypes)
    mixed, fresh = torch.rand(60, 6).softmax(1), EGLayer(16, create_knowledge())
    fresh.loss(fresh(x), mixed)
    assert_close(fresh.prototypes, mixed.T @ x / mixed.sum(0)[:, None])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_around_the_head(reentrant):
    model = build_model()
    plain = copy.deepcopy(model)
    for seed in (1, 2):
        x, y = sample_clusters(seed=seed)
        model[1].loss(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), y).backward()
        plain[1].loss(plain(x), y).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_distances_and_the_memory_accurate(dtype, device):
    x, y = (part.to(device) for part in sample_clusters())
    x = (30 * x + 300).to(dtype)  # Squares of these overflow in float16.
    head = EGLayer(16, create_knowledge(), device=device)
    exact = copy.deepcopy(head)
    for _ in range(2):
        with torch.autocast(device, dtype):
            loss = head.loss(head(x), y)
        assert_close(loss, exact.loss(exact(x.float()), y))
    assert_close(head.prototypes, exact.prototypes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_to(dtype):
    head, (x, y) = create_filled_head().eval(), sample_clusters(seed=1)
    expected, prototypes = head(x), head.prototypes
    logits = head.to(dtype).train()(x.to(dtype))
    assert logits.dtype == dtype
    assert_close(logits.float(), expected, atol=0.2, rtol=0)
    assert_close(head.prototypes.float(), prototypes)
    head.loss(logits, y).backward()


def test_copies_in_the_middle_of_a_step():
    head, (x, _) = create_filled_head(), sample_clusters(seed=1)
    logits, file = head(x), io.BytesIO()
    torch.save(head.state_dict(), file)
    file.seek(0)
    loaded = EGLayer(16, create_knowledge())
    loaded.load_state_dict(torch.load(file, weights_only=True))
    assert_close(loaded(x), logits)
    assert_close(copy.deepcopy(head)(x), logits)


@pytest.mark.parametrize("neighbors", [0, 3])
def test_compiles_whole_and_once(neighbors):
    torch.compiler.reset()
    head, graphs = create_filled_head(neighbors=neighbors).eval(), []
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for size in (2, 7, 31, 60):
            x = torch.randn(size, 16)
            assert_close(compiled(x), head(x), atol=1e-4, rtol=0)
    assert len(graphs) == 1


def test_a_compiled_training_step_equals_an_eager_one():
    torch.compiler.reset()
    model = build_model()
    eager, compiled = (copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"))
    for step, each in enumerate((2, 3, 5, 4)):
        # The first step builds the class graph, and the later ones reuse it.
        with torch._dynamo.config.patch(error_on_recompile=step > 1):
            x, y = sample_clusters(seed=each, per_class=each)
            model[1].loss(compiled(x), y).backward()
            eager[1].loss(eager(x), y).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()], atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("neighbors", [0, 3])
def test_a_trained_head_exports(neighbors):
    head, (x, _) = create_filled_head(neighbors=neighbors).eval(), sample_clusters(seed=1)
    head.add_classes(["new"], torch.randn(1, 5))
    exported = torch.export.export(head, (x[:4],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert_close(exported.module()(x), head(x), atol=1e-4, rtol=0)


def test_forward_and_loss_never_read_a_value_on_the_host():
    """Tensors on the meta device have no values, so anything that would wait for a GPU fails there."""
    head = EGLayer(16, create_knowledge(300), device="meta")
    x, y = (torch.empty(8, 16, device="meta", requires_grad=True), torch.empty(8, dtype=torch.long, device="meta"))
    head.loss(head(x), y).backward()
    assert x.grad.shape == (8, 16)
    assert head.eval()(x).shape == (8, 300)


def train_steps(model, head, optimizer, steps=10, after_step=lambda: None):
    for seed in range(steps):
        x, y = sample_clusters(seed=seed)
        optimizer.zero_grad()
        head.loss(model(x), y).backward()
        optimizer.step()
        after_step()


@pytest.mark.parametrize("kind", [EGLayer, LPLayer])
@pytest.mark.parametrize("named", [False, True])
def test_a_state_dict_is_refused_by_classes_in_another_order(kind, named):
    z, order = create_knowledge().embeddings, [1, 0, 2, 3, 4, 5]
    head = kind(16, KnowledgeGraph.from_embeddings(z, NAMES[:6] if named else None))
    other = kind(16, KnowledgeGraph.from_embeddings(z[order], [NAMES[i] for i in order] if named else None))
    before = copy.deepcopy(other.state_dict())
    for strict in (True, False):
        with pytest.raises(ValueError, match="order"):
            nn.Sequential(other).load_state_dict(nn.Sequential(head).state_dict(), strict)
    assert_close(other.state_dict(), before)


@pytest.mark.parametrize("kind", [EGLayer, LPLayer])
def test_several_labels_per_sample_need_a_criterion(kind):
    head, x, y = kind(16, create_knowledge()), sample_clusters()[0], (torch.rand(60, 6) < 0.4).float()
    for labels in (y, y.long(), y.bool()):
        with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
            head.loss(head(x), labels)
    logits, alignment = head(x), head.alignment_loss() if kind is EGLayer else 0
    expected = F.binary_cross_entropy_with_logits(logits, y) + alignment
    assert_close(head.loss(logits, y, criterion=nn.BCEWithLogitsLoss()), expected)
    if kind is EGLayer:
        assert_close(head.prototypes, y.T @ x / y.sum(0).unsqueeze(1))


@pytest.mark.parametrize(
    "keywords",
    [
        {"weight": torch.arange(1.0, 7)},
        {"label_smoothing": 0.2},
        {"ignore_index": 2},
        {"reduction": "none"},
        {"reduction": "sum"},
        {"reduction": "sum", "ignore_index": 2},
    ],
    ids=str,
)
def test_the_keywords_of_cross_entropy(keywords):
    head, expected, (x, y) = create_filled_head(), create_filled_head(), sample_clusters(seed=1)
    kept = y != keywords.get("ignore_index", -100)
    alignment, logits = head.alignment_loss(), head(x)
    alignment = alignment * (kept.sum() if keywords.get("reduction") == "sum" else 1)
    loss = head.loss(logits, y, **keywords)
    assert_close(loss, F.cross_entropy(logits, y, **keywords) + alignment)
    loss.sum().backward()
    expected.update(x[kept], y[kept])
    assert_close(head.prototypes, expected.prototypes)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_criterion_brings_its_own_settings(reduction):
    head, (x, y) = create_filled_head(), sample_clusters(seed=1)
    twin, settings = copy.deepcopy(head), {"ignore_index": 2, "reduction": reduction}
    assert_close(head.loss(head(x), y, criterion=nn.CrossEntropyLoss(**settings)), twin.loss(twin(x), y, **settings))
    assert head.memory.counts.tolist() == [20, 20, 10, 20, 20, 20]
    with pytest.raises(ValueError, match="`criterion` replaces"):
        head.loss(head(x), y, criterion=F.cross_entropy, label_smoothing=0.1)


@pytest.mark.parametrize("options", [{}, {"neighbors": 3}, {"variant": "paper"}, {"conv": GCNConv}], ids=str)
def test_an_empty_memory_gives_finite_logits(options):
    head, (x, y) = EGLayer(16, create_knowledge(), **options), sample_clusters()
    with warnings.catch_warnings(action="error"), torch.inference_mode():
        assert head.eval()(x).isfinite().all()
        assert head.loss(head(x), y).isfinite()
    assert not head.memory.counts.any()
    head.train().loss(head(x), y).backward()
    assert head.memory.counts.tolist() == [10] * 6


def test_training_without_ever_filling_the_memory_is_noticed():
    head, (x, y) = EGLayer(16, create_knowledge()), sample_clusters()
    with pytest.warns(UserWarning, match="memory is empty"):
        for _ in range(50):
            F.cross_entropy(head(x), y).backward()
    torch.optim.SGD(head.parameters(), 0.01).step()
    with pytest.warns(UserWarning, match="memory is empty"):
        head.eval()


@pytest.mark.parametrize("options", [{}, {"neighbors": 3}, {"layers": 2}, {"conv": GCNConv}], ids=str)
def test_a_lazy_layer_is_trained_by_an_optimiser_that_was_made_first(options):
    head, (x, y) = EGLayer(-1, create_knowledge(), **options), sample_clusters(seed=20)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    train_steps(head, head, optimizer)
    assert set(head.parameters()) == set(optimizer.state)
    assert head.scores.weight.ne(0).all()
    assert compute_accuracy(head.eval(), x, y) == 1
    loaded = EGLayer(-1, create_knowledge(), **options).eval()
    loaded.load_state_dict(head.state_dict())
    assert_close(loaded(x), head(x))


def test_a_lazy_layer_may_first_be_evaluated_under_inference_mode():
    head, (x, y) = EGLayer(-1, create_knowledge()), sample_clusters(seed=20)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    with torch.inference_mode():
        head.eval()(x)
    train_steps(head.train(), head, optimizer)
    assert compute_accuracy(head.eval(), x, y) == 1


@pytest.mark.parametrize("neighbors", [0, 3])
@pytest.mark.parametrize("decay", [0.9, 0.999])
def test_a_moving_average_of_the_weights_predicts_well(neighbors, decay):
    head, (x, y) = EGLayer(16, create_knowledge(), neighbors=neighbors), sample_clusters(seed=20)
    average = timm.utils.ModelEmaV3(head, decay)
    train_steps(head, head, torch.optim.SGD(head.parameters(), 1e-4), after_step=lambda: average.update(head))
    assert compute_accuracy(average, x, y) == 1
    assert_close(average.module.local_graph().x, head.prototypes, atol=0.2, rtol=0)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_torchs_averaged_model_predicts_well(use_buffers):
    head, x, swa = EGLayer(16, create_knowledge(), neighbors=3), sample_clusters(seed=20)[0], torch.optim.swa_utils
    average = swa.AveragedModel(head, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    train_steps(
        head, head, torch.optim.SGD(head.parameters(), 1e-4), after_step=lambda: average.update_parameters(head)
    )
    assert torch.equal(average.eval()(x).argmax(1), head.eval()(x).argmax(1))
    assert_close(average.module.local_graph().x, head.prototypes, atol=0.2, rtol=0)


def test_layers_counts_the_convs():
    assert len(EGLayer(16, create_knowledge(), conv=GCNConv, layers=2).convs) == 2
    assert len(EGLayer(16, create_knowledge(), conv=[GCNConv(16, 8), GCNConv(8, 5)], layers=2).convs) == 2
    with pytest.raises(ValueError, match="`layers=2` needs as many convs"):
        EGLayer(16, create_knowledge(), conv=GCNConv(16, 5), layers=2)


def test_fill_memory_takes_no_soft_labels_for_class_numbers():
    head, (x, y) = EGLayer(16, create_knowledge()), sample_clusters()
    with pytest.raises(ValueError, match="soft labels"):
        head.fill_memory(x, torch.rand(60, 6).softmax(1))
    head.fill_memory(x, F.one_hot(y).float())
    assert_close(head.prototypes, x.view(10, 6, 16).mean(0))


@pytest.mark.parametrize("kind", [EGLayer, LPLayer])
def test_warm_start_leaves_out_ignored_labels(kind):
    head, (x, y) = kind(16, create_knowledge()), sample_clusters()
    twin = copy.deepcopy(head)
    head.warm_start(x, y.masked_fill(torch.arange(60) >= 30, -100))
    twin.warm_start(x[:30], y[:30])
    assert_close(head.state_dict(), twin.state_dict())


def test_the_papers_alignment_loss_reaches_the_backbone():
    head, (x, y) = EGLayer.paper(16, create_knowledge(), sigma=3.0), sample_clusters()
    head.update(x, y)
    logits = head(x.requires_grad_())
    (own,) = torch.autograd.grad(head.alignment_loss(), x, retain_graph=True)
    assert own.abs().max() > 1e-6
    assert_close(own, torch.autograd.grad(head.loss(logits, y, criterion=lambda out, _: 0 * out.sum()), x)[0])


def test_fit_head_starts_afresh_on_a_grown_head():
    (x, y), vector, heads = sample_clusters(7), torch.randn(1, 5), [create_filled_head(), create_filled_head()]
    heads[0].add_classes(["new"], vector)
    heads[1].add_classes(["new"], vector, x[:9] + 50, torch.zeros(9, dtype=torch.long))
    assert_close(*(fit_head(head, x, y).state_dict() for head in heads))
    assert compute_accuracy(heads[1], x, y) == 1


@pytest.mark.parametrize("neighbors", [0, 3])
def test_training_after_work_under_inference_mode(neighbors):
    head, (x, y) = create_filled_head(neighbors=neighbors), sample_clusters(seed=1)
    twin, vector = copy.deepcopy(head), torch.randn(1, 5)
    for each, mode in ((head, torch.inference_mode), (twin, torch.no_grad)):
        with mode():
            each.warm_start(x, y)
            each.eval().add_classes(["new"], vector)
            each.adapt(x + 1)
            each(x)
        train_steps(each.train(), each, torch.optim.SGD(each.parameters(), 0.1), steps=2)
        each.load_state_dict(each.state_dict())
    assert_close(head.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", [EGLayer, LPLayer])
def test_a_head_lies_on_one_device(kind):
    head = kind(16, create_knowledge(), device="meta")
    assert {tensor.device.type for tensor in (*head.parameters(), *head.buffers())} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("kind", [EGLayer, LPLayer])
def test_a_head_follows_its_class_vectors_to_the_gpu(kind):
    head = kind(16, KnowledgeGraph.from_embeddings(create_knowledge().embeddings.cuda()))
    assert {tensor.device.type for tensor in (*head.parameters(), *head.buffers())} == {"cuda"}


@pytest.mark.parametrize("options", [{}, {"neighbors": 3}, {"conv": GCNConv}], ids=str)
def test_an_explainers_masks_stay_on_the_users_graph(options):
    head, x = create_filled_head(**options), sample_clusters()[0][:6]
    model = Sequential("x, edge_index", [(GCNConv(16, 16), "x, edge_index -> x"), head])
    chain = torch.tensor([[0, 1, 2, 4], [1, 2, 3, 5]])
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(3), "model", config, edge_mask_type="object")
    for _ in range(2):
        assert (explainer(x, chain, index=3).edge_mask > 0).tolist() == [False, False, True, False]
    features = model[0](x, chain)
    assert_close(explainer.get_masked_prediction(x, chain, edge_mask=torch.ones(4)), head.eval()(features))


def test_to_hetero_gives_each_node_type_its_own_head():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = SAGEConv(-1, 8), EGLayer(8, create_knowledge())

        def forward(self, x, edge_index):
            return self.head(self.conv(x, edge_index))

    (x, y), pairs = sample_clusters(), torch.arange(60).expand(2, -1)
    edges = {("a", "to", "b"): pairs, ("b", "to", "a"): pairs}
    model = to_hetero(Model(), (["a", "b"], list(edges)))
    model.head["a"].loss(model({"a": x, "b": x[:, :3]}, edges)["a"][:6], y[:6]).backward()
    assert_close(model.head["a"].prototypes, model.conv["b__to__a"]((x[:, :3], x), pairs)[:6])
    assert not model.head["b"].memory.counts.any()
