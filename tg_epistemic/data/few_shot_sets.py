"""Few-shot data sets, in their published layouts."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tg_epistemic.data import arrays
from tg_epistemic.data.class_splits import SPLITS, check_disjoint, normalize_split_name, read_class_split
from tg_epistemic.data.directories import list_subdirectories, read_class_folders
from tg_epistemic.data.images import ImageSet, ImageSource, encode_labels
from tg_epistemic.data.lists import read_list
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike, compute_digest, get_file_identity

_CIFAR_FS = {  # Bertinetto et al. 2019. The other 64 classes of CIFAR-100 are for training.
    "val": "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea shark "
    "television tractor",
    "test": "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper "
    "table telephone wardrobe whale woman worm",
}
_MINI_PICKLES = {"train": "train_phase_train", "val": "val", "test": "test"}


class Split(NamedTuple):
    """Images, as files or arrays, and their labels, which index `classes`."""

    images: Sequence[ImageSource]
    labels: Tensor
    classes: list[str]

    def compute_digest(self) -> str:
        """Returns a hash that changes when the images or the labels do."""
        images = (
            image[::8, ::8].tobytes() if isinstance(image, np.ndarray) else get_file_identity(image)
            for image in self.images
        )
        return compute_digest(self.labels, self.classes, *images)


def read_few_shot(root: PathLike, split_file: PathLike | None = None) -> dict[str, Split]:
    """Reads the `train`, `val` and `test` splits, whose classes must not overlap. The layouts are:

    - class directories, with `split_file` or a `split.csv`, `.tsv` or `.json` beside them;
    - `train.csv`, `val.csv` and `test.csv` beside `images/`;
    - `train/`, `val/` and `test/`, each with class directories;
    - `miniImageNet_category_split_*.pickle`;
    - `{split}_images.npz` with `{split}_labels.pkl`;
    - torchvision's `cifar-100-python`, which is split as CIFAR-FS.

    Args:
        root: The data set's directory.
        split_file: For class directories, the file that assigns the classes to the splits.
    """
    root = Path(root)
    directories = {normalize_split_name(directory.name): directory for directory in list_subdirectories(root)}
    split_files = [file for suffix in ("csv", "tsv", "json") for file in sorted(root.glob(f"split*.{suffix}"))]
    if len(split_files) > 1 and not split_file:
        raise ValueError(
            f"{root} has several split files: {format_items(file.name for file in split_files)}. Pass one as `split`."
        )
    if split_file := split_file or next(iter(split_files), None):
        splits = {
            name: _split_from_files(read_class_folders(root, only))
            for name, only in read_class_split(split_file).items()
        }
    elif (root / "train.csv").is_file():
        splits = {name: _split_from_files(read_list(root / f"{name}.csv", root / "images")) for name in SPLITS}
    elif all(name in directories for name in SPLITS):
        splits = {name: _split_from_files(read_class_folders(directories[name])) for name in SPLITS}
    elif any(root.glob("miniImageNet_category_split_*.pickle")):
        paths = {name: root / f"miniImageNet_category_split_{part}.pickle" for name, part in _MINI_PICKLES.items()}
        splits = {name: _split_from_arrays(arrays.read_mini_imagenet(path)) for name, path in paths.items()}
    elif (root / "train_images.npz").is_file():
        splits = {name: _split_from_arrays(arrays.read_tiered_imagenet(root, name)) for name in SPLITS}
    elif (root / "cifar-100-python").is_dir() or root.name == "cifar-100-python":
        splits = _read_cifar_fs(root.parent if root.name == "cifar-100-python" else root)
    else:
        raise ValueError(
            f"{root} has no train, val and test splits as directories, CSV files, pickles or arrays. "
            "For plain class directories, pass `split`: a table with the columns class and split."
        )
    check_disjoint({name: split.classes for name, split in splits.items()}, root)
    return splits


def _split_from_files(images: ImageSet) -> Split:
    return Split(images.paths, images.labels, images.classes)


def _split_from_arrays(array: arrays.ImageArray) -> Split:
    return Split(list(array.images), *encode_labels(array.names))


def _read_cifar_fs(root: Path) -> dict[str, Split]:
    from torchvision.datasets import CIFAR100

    try:  # torchvision checks each file's hash before it unpickles it.
        parts = [CIFAR100(root, train=train) for train in (True, False)]
    except RuntimeError as error:
        raise ValueError(f"{root} does not hold CIFAR-100 as torchvision downloads it: {error}") from error
    images = np.concatenate([part.data for part in parts])
    names = np.array([part.classes[label] for part in parts for label in part.targets])
    masks = {split: np.isin(names, classes.split()) for split, classes in _CIFAR_FS.items()}
    masks = {"train": ~masks["val"] & ~masks["test"]} | masks
    return {
        split: _split_from_arrays(arrays.ImageArray(images[mask], names[mask].tolist()))
        for split, mask in masks.items()
    }
