"""Chooses DGP's number of steps on seen classes: python -m benchmarks.zero_shot_steps MINI_IMAGENET [STEPS ...]

miniImageNet's validation classes are hidden from the backbone's 1,000, and their images are classified.
"""

import sys
from dataclasses import replace

import torch

from tg_epistemic import Hierarchy
from tg_epistemic.backbones import load_backbone
from tg_epistemic.data import extract_features, read_few_shot
from tg_epistemic.tasks import ZeroShot


def main(data, *steps):
    backbone = load_backbone()
    hierarchy = Hierarchy.imagenet()
    images = read_few_shot(data)["val"]
    own = backbone.classifier
    x = extract_features(backbone, images.images)
    whole = ZeroShot(hierarchy, hierarchy.vectors(), own.wnids, own.weight, own.bias, [])
    problem = whole.without(torch.tensor([wnid in images.classes for wnid in own.wnids]))
    y = torch.tensor([problem.unseen.index(name) for name in images.classes])[images.labels]
    for count in map(int, steps or (100, 300, 600)):
        scores = replace(problem, steps=count).classifier("dgp")(x)[:, len(problem.seen) :]
        print(f"{count} steps: hit@1 {100 * (scores.argmax(1) == y).float().mean():.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
