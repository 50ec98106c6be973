"""Added classes beside a head that is fitted again: python -m benchmarks.added_classes FEATURES

FEATURES is what `tg-epistemic features` wrote for several domains with ResNet-50. A quarter of the classes is added to
a head that was fitted on the rest, and all classes compete. Each figure is a mean over the pairs of domains and seeds.
"""

import copy
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean

import torch

from tg_epistemic import EGLayer, KnowledgeGraph, fit_head
from tg_epistemic.backbones import load_backbone
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.tasks import FeatureSet, name_prior
from tg_epistemic.utils.seeding import create_generator
from tg_epistemic.utils.tables import format_markdown

SEED_COUNT = 3


def build_heads(backbone, names, old_count, x, y, seed):
    def fit_on(mask, class_count):
        knowledge = KnowledgeGraph.from_names(names[:class_count])
        return fit_head(EGLayer(x.size(1), knowledge), x[mask], y[mask], seed, name_prior(backbone, knowledge))

    is_old, ranks = y < old_count, sample_class_ranks(y, create_generator(seed))
    head = fit_on(is_old, old_count)
    prior = name_prior(backbone, head.knowledge, head.knowledge.embed(names[old_count:]))
    heads = {"Before adding": head}
    for shots, directions in ((0, None), (0, prior), (1, None), (5, None), (10, None)):
        title = f"Added with {shots} examples" + ("" if directions is None else " and `name_prior`")
        mask = ~is_old & (ranks < shots)
        heads[title] = copy.deepcopy(head)
        heads[title].add_classes(names[old_count:], None, x[mask], y[mask], directions=directions)
    heads["Fitted again, with those 10 examples"] = fit_on(is_old | (ranks < 10), len(names))
    heads["Fitted again, with all examples"] = fit_on(ranks >= 0, len(names))
    return heads


@torch.no_grad()
def main(directory):
    backbone = load_backbone()
    domains = [FeatureSet.load(path) for path in sorted(Path(directory).glob("*.npz"))]
    accuracies = defaultdict(list)
    for seed, source in product(range(SEED_COUNT), domains):
        order = torch.randperm(len(source.classes), generator=create_generator(seed))
        old_count = len(order) - len(order) // 4
        names = [source.classes[index] for index in order]
        heads = build_heads(backbone, names, old_count, source.x, order.argsort()[source.y], seed)
        for (title, head), target in product(heads.items(), (domain for domain in domains if domain is not source)):
            y = order.argsort()[target.y]
            is_right = (head(target.x).argmax(1) == y).float()
            accuracies[title].append([100 * is_right[mask].mean() for mask in (y < old_count, y >= old_count)])
    rows = [
        [title, *(f"{fmean(column):.1f}" for column in zip(*runs, strict=True))] for title, runs in accuracies.items()
    ]
    print(format_markdown([["Head", "Old classes", "New classes"], *rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
