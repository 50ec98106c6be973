"""Writes the files in this directory. Run it with commit 0198c41 and `tests/` on PYTHONPATH."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from samples import create_knowledge, sample_clusters, write_classes, write_domains, write_vectors
from torch import nn
from torch_geometric.nn import GATConv

from tg_epistemic import EGLayer, ImageClassifier, KnowledgeGraph, LPLayer, fit_head
from tg_epistemic.tasks import run_cross_domain, save_classifier

HERE = Path(__file__).parent
# By name: the number of classes, the width of their vectors, and the options.
HEADS = {
    "default": (6, 5, {}),
    "wide-vectors": (6, 12, {}),
    "options": (6, 5, {"normalize": True, "sigma": 0.7, "scale": 9.0, "similarity": 2.0, "whiten": False}),
    "sparse": (6, 5, {"neighbors": 3}),
    "many": (260, 5, {}),
    "two-layers": (6, 12, {"layers": 2}),
    "middle": (6, 5, {"out_channels": 7}),
    "gat": (6, 5, {"conv": "gat"}),
    "paper": (6, 5, {"paper": True, "sigma": 2.5}),
    "grown": (6, 12, {}),
    "adapted": (6, 12, {}),
    "lp": (6, 5, {"lp": True}),
}


def build(classes, width, options):
    options = dict(options)
    if options.get("conv"):
        options["conv"] = GATConv(16, width, edge_dim=1)
    make = EGLayer.paper if options.pop("paper", False) else LPLayer if options.pop("lp", False) else EGLayer
    return make(16, create_knowledge(classes, width), **options)


def write_heads():
    for name, (classes, width, options) in HEADS.items():
        torch.manual_seed(0)
        head, (x, y) = build(classes, width, options), sample_clusters(classes + 2, noise=1)
        old = y < classes
        if name == "middle":
            head.update(x[old], y[old])
        else:
            fit_head(head, x[old], y[old])
        queries, labels = sample_clusters(classes + 2, per_class=30 if classes < 10 else 1, noise=1, seed=1)
        if name == "grown":
            shown = (y == classes).nonzero()[:3, 0]
            head.add_classes(["shown"], torch.randn(1, width), x[shown], y[shown])
            head.add_classes(["named"], torch.randn(1, width))
        if name == "adapted":
            head.adapt(queries[labels < classes] + 0.5)
        kept = slice(None if name == "grown" else 16)
        tensors = head.eval().state_dict(prefix="state.") | {"x": queries[kept], "y": labels[kept]}
        tensors["logits"] = head(queries[kept])
        if name == "adapted":
            head.reset_adaptation()
            tensors["source_logits"] = head(queries[kept])
        save_file({key: value.detach().contiguous().clone() for key, value in tensors.items()}, HERE / f"{name}.head")


def write_files(scratch):
    from tg_epistemic.tasks.classification import Classification
    from tg_epistemic.tasks.training import Schedule, train

    vectors = write_vectors(scratch / "words.vec")
    options = {"backbone": "conv4", "image_size": 16, "vectors": vectors, "precision": "float32"}
    model = ImageClassifier.fit(write_classes(scratch / "photos"), **options)
    model.add_classes(["lynx"], write_classes(scratch / "more", ["jay"]))
    model.head.trained_knowledge = KnowledgeGraph(model.classes[:4], model.head.trained_knowledge.embeddings)
    model.save(HERE / "model", overwrite=True)
    predictions = model.predict([scratch / "photos", scratch / "more"], top=6)
    (HERE / "predictions.json").write_text(json.dumps([[p.classes, p.unknown] for p in predictions]))

    run_cross_domain(write_domains(scratch / "domains"), "linear,eg", seeds=2, out=scratch / "run", **options)
    shutil.copy(scratch / "run/results.jsonl", HERE)
    torch.manual_seed(0)
    save_classifier(HERE / "classifier.safetensors", nn.Linear(4, 3), ["a", "b", "c"])
    for name, head in {"linear": nn.Linear(16, 6), "eg": EGLayer(16, create_knowledge())}.items():
        (path := HERE / f"{name}.checkpoint").unlink(missing_ok=True)
        objective = Classification(head, *sample_clusters(), nn.Linear(16, 16))
        train(objective, Schedule(6, 0.05, 16, "adamw", check_every=3), 0, iter([0, 2, 1]).__next__, path)


if __name__ == "__main__":
    write_heads()
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory))
