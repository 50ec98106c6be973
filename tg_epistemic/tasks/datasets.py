"""What a task's `data` may be: images in one of the known layouts, or features in memory or in files."""

import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tg_epistemic.data.class_splits import SPLITS, normalize_split_name
from tg_epistemic.data.directories import find_images, list_subdirectories, read_class_folders
from tg_epistemic.data.domains import align_classes, read_domains
from tg_epistemic.data.feature_sets import FeatureSet, find_feature_files
from tg_epistemic.data.few_shot_sets import Split, read_few_shot
from tg_epistemic.data.images import ImageSet
from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike, compute_digest

DataSource = PathLike | FeatureSet | Mapping[str, FeatureSet | PathLike]
Samples = Any
"""An `ImageSet` or a `FeatureSet`. The sets of one run are all of one kind."""


def read_sets(data: DataSource, read_images: Callable[[Any], Mapping[str, Samples]]) -> dict[str, Samples]:
    """The feature sets in `data` by name, or else what `read_images` finds in that directory."""
    if isinstance(data, FeatureSet):
        data = {"features": data}
    if not isinstance(data, Mapping | str | os.PathLike):
        raise ValueError(
            f"`data` must be a directory, a .npz file, a FeatureSet or a dict of them (got {type(data).__name__})."
        )
    sources = data if isinstance(data, Mapping) else find_feature_files(data)
    if not sources and not isinstance(data, Mapping):
        return dict(read_images(data))
    sets = {
        str(name): part if isinstance(part, FeatureSet) else FeatureSet.load(part) for name, part in sources.items()
    }
    if not sets or not all(map(len, sets.values())):
        raise ValueError("`data` must hold at least one set, and every set at least one sample.")
    return sets


def get_dataset_name(data: object) -> str:
    """Returns the name for tables: that of a directory, a file's stem, a dict's only key, or else `"data"`."""
    if isinstance(data, str | os.PathLike):
        path = Path(os.path.abspath(data))
        return path.name if path.is_dir() else path.stem
    return str(next(iter(data))) if isinstance(data, Mapping) and len(data) == 1 else "data"


def read_by_domain(data: DataSource) -> tuple[dict[str, Samples], list[str]]:
    """Reads at least two sets with one class order, and returns them with the classes in their original order."""
    domains = read_sets(data, read_domains)
    if len(domains) < 2:
        raise ValueError(f"`data` must hold at least 2 domains (got {format_items(domains)}).")
    original_names: dict[str, str] = {}
    for name in chain(*(part.classes for part in domains.values())):
        original_names.setdefault(normalize_name(name), name)
    if len({tuple(part.classes) for part in domains.values()}) > 1:
        return align_classes(domains), list(original_names.values())
    return domains, next(iter(domains.values())).classes


def read_any_layout(root: PathLike) -> dict[str, ImageSet]:
    """The images of a few-shot data set by split, of several domains by domain, or of one directory of classes."""
    root = Path(root)
    directories = list_subdirectories(root)
    patterns = (
        "train.csv",
        "split*.csv",
        "split*.tsv",
        "split*.json",
        "*_split_*.pickle",
        "*_images.npz",
        "cifar-100-*",
    )
    if set(SPLITS) <= {normalize_split_name(directory.name) for directory in directories} or any(
        chain(*map(root.glob, patterns))
    ):
        return {name: to_image_set(split) for name, split in read_few_shot(root).items()}
    holds_images = (Path(path).parent == directory for directory in directories for path in find_images(directory))
    if (
        any(directory.name.lower() == "images" for directory in directories)
        or len(directories) < 2
        or any(holds_images)
    ):
        return {root.resolve().name: read_class_folders(root)}
    return read_domains(root)


def to_image_set(split: Split) -> ImageSet:
    return ImageSet(list(split.images), split.labels, split.classes)  # type: ignore[arg-type]


def merge_sets(sets: Mapping[str, Samples]) -> Samples:
    """The only set, or the union of splits that have no class in common."""
    parts = list(sets.values())
    classes = [name for part in sets.values() for name in part.classes]
    if len(parts) == 1:
        return parts[0]
    if len(set(map(normalize_name, classes))) < len(classes):
        raise ValueError(f"`data` must hold one set, or sets with disjoint classes (got {format_items(sets)}).")
    labels = torch.cat([part.with_classes(classes).labels for part in parts])
    if isinstance(parts[0], ImageSet):
        return ImageSet([path for part in parts for path in part.paths], labels, classes)
    x = torch.cat([part.x for part in parts])
    ids = torch.cat(list(map(compute_sample_ids, parts)))
    return replace(parts[0], x=x, y=labels, classes=classes, ids=ids)


def compute_sample_ids(samples: Samples) -> Tensor:
    """Returns a checksum per sample. An image's checksum is machine-independent, and is stored with its features."""
    if isinstance(samples, FeatureSet):
        return samples.x.view(torch.int32).sum(1, dtype=torch.int32) if samples.ids is None else samples.ids
    signatures = (
        image[::4, ::4].tobytes()
        if isinstance(image, np.ndarray)
        else os.fsencode(f"{os.path.basename(image)} {os.path.getsize(image)}")
        for image in samples.paths
    )
    return torch.tensor(list(map(zlib.crc32, signatures)))


def compute_fingerprint(samples: Samples) -> str:
    """Returns a digest of the samples, their order and their class names."""
    names = torch.tensor([zlib.crc32(normalize_name(name).encode()) for name in samples.classes])
    return compute_digest(compute_sample_ids(samples).long(), names[samples.labels])[:16]


def compute_data_protocol(sets: Mapping[str, Samples]) -> dict[str, str]:
    """Returns the protocol entries that identify the data of a run."""
    return {f"data {name}": compute_fingerprint(part) for name, part in sets.items()}
