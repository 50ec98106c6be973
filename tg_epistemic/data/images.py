"""Labelled image files, and reading them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tg_epistemic.backbones import Preprocessing
from tg_epistemic.data.labeled_samples import LabeledSamples
from tg_epistemic.utils.storage import PathLike

_SUPPORTED_FORMATS = (
    "jpg jpeg jpe jfif mpo png apng bmp dib gif tif tiff webp ppm pgm pbm pnm avif heic heif jp2 j2k tga psd"
)
# These are found too, so that they give an error and are not skipped. Of a raw file, Pillow reads the thumbnail.
_UNSUPPORTED_FORMATS = (
    "3fr arw cr2 cr3 crw dng erf iiq mrw nef nrw orf pef raf raw rw2 rwl sr2 srw x3f hif jxl dcm exr hdr svg"
)
UNSUPPORTED_EXTENSIONS = tuple(f".{name}" for name in _UNSUPPORTED_FORMATS.split())
EXTENSIONS = (*(f".{name}" for name in _SUPPORTED_FORMATS.split()), *UNSUPPORTED_EXTENSIONS)
_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)  # Of 8, 10, 12, 14 and 16 bits.

ImageSource = PathLike | np.ndarray
"""A file, or RGB bytes `[height, width, 3]`."""


@dataclass(frozen=True)
class ImageSet(LabeledSamples):
    """Labelled image files.

    Attributes:
        paths: The files.
        labels: Each image's index in `classes`.
        classes: The class names.
    """

    paths: list[str]
    labels: Tensor
    classes: list[str]

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, index: Tensor) -> Self:
        """Returns the images that the mask or the indices `index` select."""
        index = torch.arange(len(self), device=index.device)[index]
        return type(self)([self.paths[i] for i in index.tolist()], self.labels[index], self.classes)

    def replace_labels(self, labels: Tensor, classes: list[str]) -> Self:
        return type(self)(self.paths, labels, classes)


def normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents as separate characters.


def encode_labels(names: Iterable[str], extra_classes: Iterable[str] = ()) -> tuple[Tensor, list[str]]:
    """Returns the labels and the classes, given each image's class name and `extra_classes` without images.

    Classes are sorted, as in torchvision's `ImageFolder`.
    """
    names = list(map(normalize_unicode, names))
    index_by_name = {name: i for i, name in enumerate(sorted({*names, *map(normalize_unicode, extra_classes)}))}
    return torch.tensor([index_by_name[name] for name in names], dtype=torch.long, device="cpu"), list(index_by_name)


def read_image(path: ImageSource, size: int | None = None) -> Image.Image:
    """Returns an upright 8-bit RGB image, with transparent parts on white.

    A JPEG several times larger than `size` is decoded at a fraction of its resolution.
    """
    if isinstance(path, np.ndarray):
        return Image.fromarray(path)
    if os.fspath(path).lower().endswith(UNSUPPORTED_EXTENSIONS):
        raise OSError(f"Could not read the image {path}: this format is not supported. Convert it to JPEG or PNG.")
    try:
        with Image.open(path) as file:
            is_16_bit_color = file.mode.startswith("RGB") and re.search(";16[BLN]", str(file.tile))
            if size:
                file.draft(None, (3 * size, 3 * size))
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"Could not read the image {path}: {error}") from error
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        image = Image.fromarray(_scale_to_uint8(np.asarray(image), path))
    elif is_16_bit_color and 0 < np.asarray(image)[..., :3].max() < 16:  # Pillow keeps only each channel's high byte.
        raise ValueError(f"The image {path} uses at most 12 of its 16 bits per colour. Convert it to 8 bits.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scale_to_uint8(values: np.ndarray, path: PathLike) -> np.ndarray:
    """A file does not state its bit depth, so the white level is the lowest common one that no value exceeds."""
    low = values.min()
    high = values.max()
    white_levels = (1, *_WHITE_LEVELS) if values.dtype.kind == "f" else _WHITE_LEVELS
    white = next((white for white in white_levels if high <= white), None)
    if white is None or low < 0 or (values.dtype.kind == "f" and 1 < high < 16):
        raise ValueError(f"The image {path} has values from {low} to {high}, on no common scale. Convert it to 8 bits.")
    return (values * (255 / white)).round().astype(np.uint8)


def read_pixels(paths: Sequence[ImageSource], preprocessing: Preprocessing) -> Tensor:
    """Reads images on all cores, as bytes `[len(paths), 3, height, width]`."""
    pixels = torch.empty(len(paths), 3, *preprocessing.shape, dtype=torch.uint8, device="cpu")
    rows = pixels.numpy()  # NumPy's copy starts no threads of its own.
    worker_count = torch.get_num_threads()

    def read_rows(offset: int) -> None:
        for i in range(offset, len(paths), worker_count):
            rows[i] = preprocessing.to_pixels(read_image(paths[i], max(preprocessing.shape))).numpy()

    with ThreadPoolExecutor(worker_count) as pool:
        list(pool.map(read_rows, range(worker_count)))
    return pixels
