"""The pickles and arrays in which miniImageNet and tieredImageNet are distributed."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tg_epistemic.knowledge.wordnet import find_imagenet_id

_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}
_TIERED_SENSES = {"crane": "n02012849"}  # ImageNet has two classes of this name, and tieredImageNet has the bird.


class ImageArray(NamedTuple):
    images: np.ndarray  # RGB bytes, [count, height, width, 3].
    names: list[str]  # Each image's class.


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("numpy.core", "numpy._core"), name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only arrays are loaded")
        return super().find_class(module, name)


def read_array_pickle(path: Path) -> dict[str, Any]:
    """Reads a pickled dictionary of arrays, lists and text. Anything that could run code is refused."""
    try:
        with path.open("rb") as file:
            return {_decode_text(key): value for key, value in _ArrayUnpickler(file, encoding="latin1").load().items()}
    except (pickle.UnpicklingError, EOFError, AttributeError) as error:
        raise ValueError(f"Could not read {path}: {error}.") from error


def read_mini_imagenet(path: Path) -> ImageArray:
    """Reads one `miniImageNet_category_split_*.pickle`."""
    content = read_array_pickle(path)
    names = {int(label): _decode_text(name) for name, label in content.get("catname2label", {}).items()}
    return _create_image_array(path, content.get("data"), content.get("labels"), names, prefix="")


def read_tiered_imagenet(root: Path, split: str) -> ImageArray:
    """Reads `<split>_images.npz` and `<split>_labels.pkl`."""
    path = root / f"{split}_labels.pkl"
    content = read_array_pickle(path)
    with np.load(root / f"{split}_images.npz") as archive:
        images = archive["images"][..., ::-1]  # They were saved by OpenCV, as BGR.
    lemmas = [_decode_text(name) for name in content.get("label_specific_str", ())]
    names = {
        i: _TIERED_SENSES.get(name) or find_imagenet_id(name) or f"{name} ({split} {i})"
        for i, name in enumerate(lemmas)
    }
    return _create_image_array(path, images, content.get("label_specific", content.get("labels")), names, f"{split} ")


def _create_image_array(path: Path, images: Any, labels: Any, names: dict[int, str], prefix: str) -> ImageArray:
    if labels is None or getattr(images, "dtype", None) != np.uint8 or images.shape[::3] != (len(labels), 3):
        raise ValueError(f"{path} must come with bytes [images, height, width, 3], and a label for each image.")
    return ImageArray(images, [names.get(int(label), f"{prefix}{label}") for label in labels])


def _decode_text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
