"""The figures of docs/adaptation.md: python -m benchmarks.adaptation STUDY [PATH ...]

`targets`, `streams` and `unknown` take directories that `tg-epistemic features` wrote for Office-31.
`names` takes feature files with aligned class vectors. `rare` and `speed` take no path.
"""

import copy
import resource
import sys
import time
from functools import partial
from itertools import permutations, product
from pathlib import Path

import torch
from sklearn import datasets

from tg_epistemic import EGLayer, KnowledgeGraph, fit_head
from tg_epistemic.data import FeatureSet
from tg_epistemic.data.splits import sample_class_ranks, sample_holdout_mask
from tg_epistemic.nn import confidence
from tg_epistemic.training.calibration import fit_calibrated
from tg_epistemic.utils.seeding import create_generator, fork_seeded_rng, sample_permutation
from tg_epistemic.utils.tables import format_markdown

TARGET_KINDS = ("3 classes", "half", "all", "20 to 1", "30 images")
TARGET_DRAWS = 6


@torch.no_grad()
def compute_recalls(head, x, y):
    """Returns the recall of each class in `y`, in percent, and its number of samples."""
    counts = y.bincount()
    recalls = 100 * y.bincount((head(x).argmax(1) == y).float()) / counts
    return recalls[counts > 0], counts[counts > 0]


def compute_accuracies(head, x, y):
    """Returns the accuracy and the macro accuracy."""
    recalls, counts = compute_recalls(head, x, y)
    return torch.stack([(recalls * counts).sum() / len(y), recalls.mean()])


def copy_adapted(head, x, prior_weight=0):
    head = copy.deepcopy(head)
    head.adaptation.prior_weight = prior_weight
    head.adapt(x)
    return head


def fit_layer(x, y, knowledge=None):
    with fork_seeded_rng(0):
        knowledge = knowledge or KnowledgeGraph.from_embeddings(torch.randn(int(y.max()) + 1, 32))
        return fit_head(EGLayer(x.size(1), knowledge), x, y)


def load_domains(directory):
    return {path.stem: FeatureSet.load(path) for path in sorted(Path(directory).glob("*.npz"))}


def iterate_settings(directories):
    """Yields the title of each row, and its heads with their targets."""
    for directory in directories:
        name = Path(directory).name
        domains = load_domains(directory)
        amazon = domains["amazon"]
        is_target = sample_holdout_mask(amazon.y, 0.7, create_generator(0), amazon.x)
        head = fit_layer(amazon.x[~is_target], amazon.y[~is_target], amazon.knowledge)
        yield f"{name}, same domain", [(head, amazon.x[is_target], amazon.y[is_target])]
        heads = {key: fit_layer(domain.x, domain.y, domain.knowledge) for key, domain in domains.items()}
        yield f"{name}, other domain", [(heads[a], domains[b].x, domains[b].y) for a, b in permutations(domains, 2)]
        if amazon.knowledge is not None and amazon.knowledge.aligned:
            head = EGLayer(amazon.x.size(1), amazon.knowledge).eval()
            yield f"{name}, no labels", [(head, domain.x, domain.y) for domain in domains.values()]


def sample_target(y, kind, seed):
    """Returns the mask of a target's samples."""
    class_count = int(y.max()) + 1
    class_ranks = sample_permutation(class_count, seed)[y]
    uniform = torch.rand(len(y), generator=create_generator(seed, 1))
    return {
        "3 classes": class_ranks < 3,
        "half": class_ranks < class_count // 2,
        "all": class_ranks >= 0,
        "20 to 1": uniform < 20 ** (-class_ranks / (class_count - 1)),
        "30 images": uniform.argsort() < 30,
    }[kind]


def measure_targets(*directories):
    """The mean change in accuracy / macro accuracy."""
    rows = [["Features", "`prior_weight`", *TARGET_KINDS]]
    for (title, cases), prior_weight in product(iterate_settings(directories), (0, 1)):
        cells = []
        for kind in TARGET_KINDS:
            gains = []
            for seed in range(len(cases) if kind == "all" else TARGET_DRAWS):
                head, x, y = cases[seed % len(cases)]
                mask = sample_target(y, kind, seed)
                adapted = copy_adapted(head, x[mask], prior_weight)
                gains.append(compute_accuracies(adapted, x[mask], y[mask]) - compute_accuracies(head, x[mask], y[mask]))
            cells.append("{:+.1f} / {:+.1f}".format(*torch.stack(gains).mean(0)))
        rows.append([title, str(prior_weight), *cells])
    return rows


def measure_streams(*directories):
    """Each batch of 128 is classified directly after the head has adapted to it."""
    rows = [["Features", "Unadapted", "One call", "Shuffled batches", "Batches sorted by class"]]
    for title, cases in iterate_settings(directories):
        results = []
        for head, x, y in cases:
            accuracies = [compute_accuracies(model, x, y)[0] for model in (head, copy_adapted(head, x))]
            for order in (sample_permutation(len(y), 0), y.argsort()):
                streamed = copy.deepcopy(head)
                total = 0
                for batch in order.split(128):
                    streamed.adapt(x[batch])
                    total += compute_accuracies(streamed, x[batch], y[batch])[0] * len(batch)
                accuracies.append(total / len(y))
            results.append(torch.stack(accuracies))
        rows.append([title, *(f"{value:.1f}" for value in torch.stack(results).mean(0))])
    return rows


def measure_names(*paths):
    """Zero-shot heads, on all images and on 12 of each class."""
    rows = [["Data set", "Zero-shot", "Adapted", "12 per class: zero-shot", "Adapted"]]
    for path in paths:
        data = FeatureSet.load(path)
        head = EGLayer(data.x.size(1), data.knowledge).eval()
        cells = []
        for subset in (data, data.subset(sample_class_ranks(data.y, create_generator(0)) < 12)):
            for model in (head, copy_adapted(head, subset.x)):
                cells.append("{:.1f} / {:.1f}".format(*compute_accuracies(model, subset.x, subset.y)))
        rows.append([Path(path).stem, *cells])
    return rows


def load_tables():
    tables = {}
    for name in ("iris", "wine", "breast_cancer", "digits"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        tables[name] = torch.tensor(x).float(), torch.tensor(y)
    for channels in (2, 8, 64, 512):
        normal = partial(torch.randn, generator=create_generator(channels))
        y = torch.arange(4).repeat(400)
        means = 2.5 * channels**-0.5 * normal(4, channels)
        tables[f"Gaussian, {channels} channels"] = means[y] + normal(len(y), channels), y
    return tables


def measure_rare(draws=8):
    """No domain shift. One class at a time is made 20 times rarer than the others, or 20 times more common."""
    rows = [["Data set", "Largest mean loss of recall", "Change in macro accuracy"]]
    for name, (x, y) in load_tables().items():
        changes = {}
        for seed in range(draws):
            is_target = sample_holdout_mask(y, 0.6, create_generator(seed), x)
            head = fit_layer(x[~is_target], y[~is_target])
            ranks = sample_class_ranks(y[is_target], create_generator(seed))
            is_kept = ranks < y[is_target].bincount().max() / 20
            for label, is_common in product(range(min(int(y.max()) + 1, 4)), (False, True)):
                mask = is_kept | ((y[is_target] == label) == is_common)
                target = x[is_target][mask], y[is_target][mask]
                change = compute_recalls(copy_adapted(head, target[0]), *target)[0] - compute_recalls(head, *target)[0]
                changes.setdefault((label, is_common), []).append(change)
        means = torch.stack([torch.stack(values).mean(0) for values in changes.values()])
        rows.append([name, f"{means.min().clamp(max=0).abs():.1f}", f"{means.mean():+.1f}"])
    return rows


def measure_unknown(*directories):
    """Fits on 20 images each of some of amazon's classes, and tests on all other images."""
    rows = [["Features", "Classes", "With images", "Known, called unknown", "Unknown, detected"]]
    for directory in directories:
        data = load_domains(directory)["amazon"]
        knowledge = data.knowledge or KnowledgeGraph.from_embeddings(torch.eye(len(data.classes)))
        for class_count, labelled_count in [(2, 2), (15, 15), *[(2, 1), (15, 1)] * knowledge.aligned]:
            results = []
            for seed in range(20 // labelled_count + 1):
                order = sample_permutation(len(knowledge), seed)
                y = order.argsort()[data.y]
                is_train = (sample_class_ranks(y, create_generator(seed), data.x) < 20) & (y < labelled_count)
                vectors = knowledge.embeddings[order[:class_count]]
                with fork_seeded_rng(seed):
                    head = EGLayer(data.x.size(1), KnowledgeGraph.from_embeddings(vectors, aligned=knowledge.aligned))
                threshold = fit_calibrated(head, data.x[is_train], y[is_train], seed).threshold
                rejected = 100 * (confidence(head(data.x)) < threshold).float()
                results.append([rejected[~is_train & (y < class_count)].mean(), rejected[y >= class_count].mean()])
            cells = (f"{value:.1f}" for value in torch.tensor(results).mean(0))
            rows.append([Path(directory).name, str(class_count), str(labelled_count), *cells])
    return rows


def measure_speed():
    """512 channels and 1,000 classes in another domain. The peak memory is the whole process's."""
    normal = partial(torch.randn, generator=create_generator(0))
    y = torch.arange(1000).repeat(10)
    centers = 0.25 * normal(1000, 512)
    head = EGLayer(512, KnowledgeGraph.from_embeddings(normal(1000, 32))).eval()
    head.warm_start(centers[y] + normal(len(y), 512), y)
    shifted = centers + 0.2 * normal(512) + 0.2 * normal(1000, 512)
    rows = [["Samples", "CPU seconds", "Peak memory", "Accuracy before", "After"]]
    for count in (5_000, 12_000, 50_000):
        y = torch.arange(count) % 1000
        x = shifted[y] + normal(count, 512)
        start = time.process_time()
        adapted = copy_adapted(head, x)
        seconds = time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        accuracies = (f"{compute_accuracies(model, x[:5000], y[:5000])[0]:.1f}" for model in (head, adapted))
        rows.append([f"{count:,}", f"{seconds:.1f}", f"{peak:.1f} GB", *accuracies])
    return rows


STUDIES = {
    "targets": measure_targets,
    "streams": measure_streams,
    "names": measure_names,
    "rare": measure_rare,
    "unknown": measure_unknown,
    "speed": measure_speed,
}

if __name__ == "__main__":
    print(format_markdown(STUDIES[sys.argv[1]](*sys.argv[2:])))
