"""Speed cases for the loaders and the commands. Each returns the functions to compare, ours first."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import networkx as nx
import numpy as np
import torch

from benchmarks.speed_layers import get_data_directory, random_hierarchy
from tg_epistemic import Hierarchy, KnowledgeGraph
from tg_epistemic.backbones import load_backbone
from tg_epistemic.data.directories import read_class_folders
from tg_epistemic.data.episodes import EpisodeSampler
from tg_epistemic.data.features import extract_features
from tg_epistemic.methods.few_shot.matching import compute_episode_accuracies
from tg_epistemic.transforms import DenseHierarchy


def create_vector_file_case(rows):
    values = [" ".join(f"{v:.5f}" for v in row) for row in np.random.default_rng(0).normal(size=(1009, 299))]
    with open("vectors.txt", "w") as file:
        file.write(f"{rows} 300\n")
        file.writelines(f"word{i} {i / rows:.5f} {values[i % 1009]}\n" for i in range(rows))
    names = [f"word{i}" for i in range(0, rows, rows // 1000)]
    return {
        "ours": lambda: KnowledgeGraph.from_names(names, "vectors.txt"),
        "`numpy.loadtxt`": lambda: np.loadtxt("vectors.txt", np.float32, skiprows=1, usecols=range(1, 301)),
    }


def create_closure_case(nodes):
    pairs = random_hierarchy(nodes)
    return {
        "ours": lambda: DenseHierarchy()(Hierarchy.from_edges(pairs).to_data()),
        "networkx": lambda: dict(nx.all_pairs_shortest_path_length(nx.DiGraph(pairs))),
    }


def create_listing_case(images):
    from torchvision.datasets import ImageFolder

    for number in range(images):
        Path(f"images/class{number % 100}").mkdir(parents=True, exist_ok=True)
        Path(f"images/class{number % 100}/{number}.jpg").touch()
    return {"ours": lambda: read_class_folders("images"), "`ImageFolder`": lambda: ImageFolder("images")}


def load_baseline_model(backbone):
    names = {}
    exec(_BASELINE_SCRIPTS[backbone], names)
    return names["model"], names["transform"]


@torch.no_grad()
def extract_baseline_features(root, model, transform):
    from torchvision.datasets import ImageFolder

    return torch.cat([model(images) for images, _ in torch.utils.data.DataLoader(ImageFolder(root, transform), 32)])


def create_extraction_case(name, cached):
    root, backbone = get_data_directory() / "office31/dslr/images", load_backbone(name)

    def extract(precision="auto"):
        return extract_features(backbone, read_class_folders(root).paths, precision, cache=cached)

    if cached:
        extract()
        return {"ours": extract}
    plain = partial(extract_baseline_features, root, *load_baseline_model(name))
    return {"ours": extract, "ours in float32": partial(extract, "float32"), "a plain loop": plain}


def create_episode_case(count, shots):
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import SimpleShot
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    y = torch.arange(12_000) % 20
    x = 0.2 * torch.randn(20, 512)[y] + torch.randn(len(y), 512)
    sampler, dataset = (EpisodeSampler(y, list(map(str, range(20))), 5, shots), FeaturesDataset(y.tolist(), x, []))
    # easyfsl passes an argument that torch dropped.
    with patch("torch.utils.data.Sampler.__init__", return_value=None):
        tasks = TaskSampler(dataset, 5, shots, 15, count)

    def run_easyfsl(batches):
        loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, collate_fn=tasks.episodic_collate_fn)
        return 100 * evaluate(SimpleShot(), loader, device="cpu", use_tqdm=False)

    shared = sampler.sample(300)
    same = torch.cat([shared.support, shared.query], 2).flatten(1).tolist()
    assert abs(run_easyfsl(same) - compute_episode_accuracies(x, shared).mean()) < 0.01, "The accuracies differ."
    return {
        "ours": lambda: compute_episode_accuracies(x, sampler.sample(count)),
        "easyfsl": partial(run_easyfsl, tasks),
    }


def create_python_runner(*arguments):
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def create_import_case():
    return {
        "ours": create_python_runner("-c", "from tg_epistemic import EGLayer"),
        "PyG": create_python_runner("-c", "import torch_geometric"),
    }


def create_command_case(line):
    """With the features and class vectors cached by a first run."""
    arguments = line.replace("DATA", str(get_data_directory())).split()
    if "MODEL" in arguments:
        source = get_data_directory() / ("graphs/cora" if "graphs" in line else "office31/dslr")
        create_python_runner("-m", "tg_epistemic", "fit", source, "--out", "MODEL")()
    run = create_python_runner("-m", "tg_epistemic", *arguments)
    run()
    return {"ours": lambda: (shutil.rmtree("out", ignore_errors=True), run())}


_BASELINE_SCRIPTS = {
    "resnet50.tv_in1k": """
import timm
model = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=0).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
""",
    "open_clip/ViT-B-32-quickgelu/openai": """
import open_clip
both, transform = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
model = both.eval().visual
""",
}
_SINGLE_IMAGE_SCRIPT = """
import sys, torch, PIL.Image
with torch.no_grad():
    print(model(transform(PIL.Image.open(sys.argv[1]))[None]).argmax())
"""


def create_single_image_case(backbone):
    """Process for process. The plain scripts stop at the image's features, and encode no text."""
    root = get_data_directory() / "office31/dslr"
    image = read_class_folders(root).paths[0]
    create_python_runner("-m", "tg_epistemic", "fit", root, "--backbone", backbone, "--out", "MODEL")()
    return {
        "ours": create_python_runner("-m", "tg_epistemic", "predict", "MODEL", image),
        "a plain script": create_python_runner("-c", _BASELINE_SCRIPTS[backbone] + _SINGLE_IMAGE_SCRIPT, image),
    }


_COMMANDS = (
    "--help",
    "demo",
    "fit DATA/office31/dslr --out out",
    "predict MODEL DATA/office31/dslr",
    "plot MODEL",
    "fit DATA/graphs/cora --out out",
    "predict MODEL DATA/graphs/cora",
    "node-classification DATA/graphs/cora --methods eg --out out",
    "cross-domain DATA/office31 --pairs dslr:webcam --out out",
    "open-set DATA/office31 --pairs dslr:webcam --methods eg-adapt --out out",
    "zero-shot DATA/unseen34 --methods conse,ridge --out out",
    "few-shot DATA/mini-imagenet --heads eg --image-size 42 --steps 100 --out out",
)
CASES = [
    *((f"Word vectors, 1,000 names of {n:,} x 300", create_vector_file_case, n) for n in (40_000, 400_000)),
    *((f"`Hierarchy` and its closure, {n:,} nodes", create_closure_case, n) for n in (30_000, 300_000)),
    *((f"Listing {n:,} images", create_listing_case, n) for n in (10_000, 100_000)),
    ("ResNet-50 features of 498 images", create_extraction_case, "resnet50.tv_in1k", False),
    ("CLIP ViT-B/32 features of 498 images", create_extraction_case, "open_clip/ViT-B-32-quickgelu/openai", False),
    ("ResNet-50 features of 498 images, cached", create_extraction_case, "resnet50.tv_in1k", True),
    *((f"{n:,} 5-way {k}-shot episodes", create_episode_case, n, k) for n, k in ((1000, 1), (10_000, 1), (10_000, 5))),
    ("`from tg_epistemic import EGLayer`", create_import_case),
    *(
        (f"`tg-epistemic predict`, one image through `{name}`", create_single_image_case, name)
        for name in _BASELINE_SCRIPTS
    ),
    *((f"`tg-epistemic {line}`", create_command_case, line) for line in _COMMANDS),
]
