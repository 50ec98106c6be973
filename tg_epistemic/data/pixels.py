"""Decoded images for training, and their augmentation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms import v2

from tg_epistemic.backbones import Preprocessing
from tg_epistemic.data.features import encode_pixels
from tg_epistemic.data.images import ImageSource, read_pixels

MAX_CACHED_BYTES = 12 * 2**30  # Enough for tieredImageNet. Larger sets are decoded again for each batch.
_MAX_SHIFT_FRACTION = 0.1
_IMAGES_PER_CHUNK = 1024


class DecodedImageDataset:
    """Indexing with a tensor returns `uint8` images, `[len(index), 3, height, width]`. Each is decoded once.

    Args:
        images: Files or RGB arrays.
        preprocessing: How they are scaled and cropped.
    """

    def __init__(self, images: Sequence[ImageSource], preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing
        height, width = preprocessing.shape
        cache_size = len(images) if len(images) * 3 * height * width <= MAX_CACHED_BYTES else 0
        self._cache = torch.empty(cache_size, 3, height, width, dtype=torch.uint8, device="cpu")
        self._is_cached = torch.zeros(cache_size, dtype=torch.bool, device="cpu")

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Tensor) -> Tensor:
        if not len(self._cache):
            return self._read_images(index)
        index = index.cpu()
        missing_index = index[~self._is_cached[index]].unique()
        if len(missing_index):
            self._cache[missing_index] = self._read_images(missing_index)
            self._is_cached[missing_index] = True
        return self._cache[index]

    def _read_images(self, index: Tensor) -> Tensor:
        return read_pixels([self.images[i] for i in index.tolist()], self.preprocessing)

    def decode(self) -> None:
        """Fills the cache, so that a corrupt file raises an error before training starts."""
        for index in torch.arange(len(self._cache)).split(_IMAGES_PER_CHUNK):
            self[index]

    def encode(self, backbone: torch.nn.Module, precision: str = "auto", index: Tensor | None = None) -> Tensor:
        """Returns the features of all images, or of those in `index`, with `backbone` in eval mode."""
        index = torch.arange(len(self)) if index is None else index
        chunks = index.split(_IMAGES_PER_CHUNK)
        return torch.cat([encode_pixels(backbone.eval(), self[chunk], precision) for chunk in chunks])


def augment_images(pixels: Tensor, min_crop_area: float = 1.0) -> Tensor:
    """Flips and crops each image at random.

    Args:
        pixels: The images, `[images, 3, height, width]`.
        min_crop_area: The smallest fraction of an image's area that a crop keeps. At 1, images are shifted instead.
    """
    height, width = pixels.shape[2:]
    if min_crop_area < 1:
        crop = v2.RandomResizedCrop((height, width), scale=(min_crop_area, 1), ratio=(width / height,) * 2)
    else:
        padding = [round(_MAX_SHIFT_FRACTION * side) for side in (width, height)]
        crop = v2.RandomCrop((height, width), padding=padding, padding_mode="reflect")
    transform = v2.Compose([v2.RandomHorizontalFlip(), crop])
    with torch.device("cpu"):  # The transforms read each random number on the host.
        return torch.stack([transform(image) for image in pixels])
