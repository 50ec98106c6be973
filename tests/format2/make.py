"""Writes the files in this directory. Run it with commit a484c1d and its tests/ on PYTHONPATH."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from samples import create_knowledge, sample_clusters, write_classes, write_domains, write_vectors
from torch import nn
from torch_geometric.nn import GATConv

from tg_epistemic import EGLayer, ImageClassifier, KnowledgeGraph, LPLayer, fit_head

DIRECTORY = Path(__file__).parent
# By name: the class count, the width of the class vectors, and the options.
HEADS = {
    "default": (6, 5, {}),
    "one-label": (30, 40, {}),
    "options": (6, 5, {"normalize": True, "sigma": 0.7, "scale": 9.0, "similarity": 2.0, "whiten": False}),
    "cosine": (6, 5, {"cosine": True, "sharing": False, "embedding_channels": 0}),
    "sparse": (12, 5, {"neighbors": 3}),
    "two-layers": (6, 12, {"layers": 2}),
    "middle": (6, 5, {"out_channels": 7}),
    "gat": (6, 5, {"conv": "gat"}),
    "paper": (6, 5, {"paper": True, "sigma": 2.5}),
    "masked-training": (6, 5, {}),
    "missing-class": (6, 5, {}),
    "grown": (6, 12, {}),
    "adapted": (6, 12, {}),
    "zero-shot": (6, 16, {"aligned": True}),
    "aligned": (6, 16, {"aligned": True}),
    "aligned-grown": (6, 16, {"aligned": True}),
    "lp": (6, 5, {"lp": True}),
    "from-format1": (6, 12, {}),
    "from-format1-adapted": (6, 12, {}),
}


def build_head(class_count, width, options):
    options = dict(options)
    graph = replace(create_knowledge(class_count, width), aligned=options.pop("aligned", False))
    if options.get("conv"):
        options["conv"] = GATConv(16, width, edge_dim=1)
    if options.pop("paper", False):
        return EGLayer.paper(16, graph, **options)
    if options.pop("lp", False):
        return LPLayer(16, graph)
    return EGLayer(16, graph, **options)


def train_head(name, head, class_count, width):
    x, y = sample_clusters(class_count + 2, per_class=1 if name == "one-label" else 10, noise=1)
    labelled = y < class_count - (name in ("missing-class", "aligned"))
    if name.startswith("from-format1"):
        from safetensors.torch import load_file

        saved = load_file(DIRECTORY.parent / "format1" / ("adapted.head" if "adapted" in name else "grown.head"))
        head.load_state_dict({key[6:]: value for key, value in saved.items() if key.startswith("state.")})
    elif name == "masked-training":
        optimizer = torch.optim.Adam(head.parameters(), 0.05)
        for _ in range(20):
            optimizer.zero_grad()
            head.loss(head(x)[:6], y[:6]).backward()
            optimizer.step()
    elif name == "middle":
        head.update(x[labelled], y[labelled])
    elif name != "zero-shot":
        fit_head(head, x[labelled], y[labelled])
    if name.endswith("grown"):
        examples = (y == class_count).nonzero()[:3, 0]
        head.add_classes(["shown"], torch.randn(1, width), x[examples], y[examples])
        head.add_classes(["named"], torch.randn(1, width))
    if name == "adapted":
        head.adapt(sample_clusters(class_count, per_class=30, noise=1, seed=2)[0] + 0.5)


def write_heads():
    for name, (class_count, width, options) in HEADS.items():
        torch.manual_seed(0)
        head = build_head(class_count, width, options)
        train_head(name, head, class_count, width)
        queries = sample_clusters(class_count + 2, per_class=2, noise=1, seed=1)[0][:16]
        tensors = head.eval().state_dict(prefix="state.") | {"x": queries, "logits": head(queries)}
        tensors = {key: value.detach().contiguous().clone() for key, value in tensors.items()}
        save_file(tensors, DIRECTORY / f"{name}.head")


def write_files(scratch):
    from tg_epistemic.tasks import run_cross_domain
    from tg_epistemic.training.classification import Classification
    from tg_epistemic.training.loop import Schedule, train

    vectors = write_vectors(scratch / "words.vec")
    options = {"backbone": "conv4", "image_size": 16, "vectors": vectors, "precision": "float32"}
    model = ImageClassifier.fit(write_classes(scratch / "photos"), **options)
    model.add_classes(["lynx"], write_classes(scratch / "more", ["jay"]))
    model.head.trained_knowledge = KnowledgeGraph(model.classes[:4], model.head.trained_knowledge.embeddings)
    model.save(DIRECTORY / "model", overwrite=True)
    predictions = model.predict([scratch / "photos", scratch / "more"], top=6)
    (DIRECTORY / "predictions.json").write_text(json.dumps([[p.classes, p.unknown] for p in predictions]))

    run_cross_domain(write_domains(scratch / "domains"), "linear,eg", seeds=2, out=scratch / "run", **options)
    shutil.copy(scratch / "run/results.jsonl", DIRECTORY)
    torch.manual_seed(0)
    (path := DIRECTORY / "eg.checkpoint").unlink(missing_ok=True)
    objective = Classification(EGLayer(16, create_knowledge()), *sample_clusters(), nn.Linear(16, 16))
    train(objective, Schedule(6, 0.05, 16, "adamw", check_every=3), 0, iter([0, 2, 1]).__next__, path)


if __name__ == "__main__":
    write_heads()
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory))
