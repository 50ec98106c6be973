"""Writes this directory's files. Run it here, with release 0.2.0 and transformers 5.17, whose DINOv2 has other keys."""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from samples import write_classes, write_vectors
from torch import nn

from tg_epistemic import ImageClassifier
from tg_epistemic.backbones import load_backbone
from tg_epistemic.training.classification import Classification
from tg_epistemic.training.loop import Schedule, train

SCHEDULE = Schedule(4, 0.01, 8, "adamw", check_every=2)
PIXELS = (torch.arange(8 * 3 * 16 * 16).square() % 251).view(8, 3, 16, 16).byte()


def create_objective(backbone_directory):
    backbone = load_backbone(str(backbone_directory), pretrained=False)
    return Classification(nn.Linear(8, 2), PIXELS, torch.arange(8) % 2, backbone)


def main():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    transformers.Dinov2Config(**sizes, use_swiglu_ffn=True, initializer_range=0.3).save_pretrained("dinov2")
    square = {"height": 16, "width": 16}
    transformers.BitImageProcessor(size={"shortest_edge": 16}, crop_size=square).save_pretrained("dinov2")

    objectives = []
    for scores, checkpoint in (([0, 1], Path("step-2.checkpoint")), ([0, 1, 2], None)):
        torch.manual_seed(0)
        objectives.append(create_objective("dinov2"))
        with suppress(StopIteration):  # The first run stops at its third validation.
            train(objectives[-1], SCHEDULE, 0, iter(scores).__next__, checkpoint)
    backbone = objectives[-1].backbone
    Path("step-4-features.json").write_text(json.dumps(backbone(PIXELS).tolist()))

    with TemporaryDirectory() as directory:
        photos = write_classes(Path(directory, "photos"))
        vectors = write_vectors(Path(directory, "words.vec"))
        ImageClassifier.fit(photos, backbone=backbone, vectors=vectors, precision="float32").save("model")
    description = json.loads(Path("model/model.json").read_text())
    description["backbone"]["name"] = "./dinov2"
    Path("model/model.json").write_text(json.dumps(description | {"vectors": None}))


if __name__ == "__main__":
    main()
