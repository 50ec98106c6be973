"""From an image to a network's input, by the transforms of the library that the network comes from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import Compose, PILToTensor
from torchvision.transforms.functional import normalize

from tg_epistemic.utils.messages import check_choice

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
OPEN_CLIP_MODES = {"center": "shortest", "squash": "squash", "border": "longest"}

Transform = Callable[[Image.Image], Tensor]


@dataclass(frozen=True)
class Preprocessing:
    """Scales an image to `size / crop_fraction`, crops `size` from its centre, and standardises it.

    Attributes:
        size: The side of the network's input, or its height and width.
        crop_fraction: The fraction of the scaled image's side that is kept.
        interpolation: `bilinear`, `bicubic` or another of Pillow's filters.
        mean: The offset of each channel, on a scale of 0 to 1.
        std: The divisor of each channel.
        crop_mode: `center` scales the shorter side, `squash` scales both sides without keeping the aspect
            ratio, and `border` scales the longer side and pads the other.
        library: The library whose transforms are used: `timm`, `open_clip` or `transformers`. They round differently.
    """

    size: int | tuple[int, int] = 224
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop_mode: str = "center"
    library: str = "timm"

    def __post_init__(self) -> None:
        check_choice("crop mode", self.crop_mode, OPEN_CLIP_MODES)
        check_choice("preprocessing library", self.library, _TRANSFORM_FACTORIES)
        # Libraries and JSON give lists, and a square as a pair. Equal settings must compare and hash as equal.
        height, width = self.shape
        size = height if height == width else (height, width)
        for name, value in {"size": size, "mean": tuple(self.mean), "std": tuple(self.std)}.items():
            object.__setattr__(self, name, value)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width of the network's input."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def to_pixels(self, image: Image.Image) -> Tensor:
        """Returns the scaled and cropped `image` as `uint8`, `[3, height, width]`."""
        return _TRANSFORM_FACTORIES[self.library](self)(image)

    def standardize(self, pixels: Tensor) -> Tensor:
        """Converts `pixels` from 0 to 255, `[images, 3, height, width]`, to the network's float32 input."""
        # Convolutions run about twice as fast with the channels last.
        images = pixels.to(torch.float32, memory_format=torch.channels_last) / 255
        return normalize(images, self.mean, self.std, inplace=True)


def compute_crop_fraction(cropped: int, scaled: int) -> float:
    """Returns a fraction for which `int(cropped / fraction) == scaled` despite floating-point rounding."""
    fraction = cropped / scaled
    return fraction if int(cropped / fraction) == scaled else math.nextafter(fraction, 0)


@cache
def _create_timm_transform(preprocessing: Preprocessing) -> Transform:
    from timm.data.transforms_factory import transforms_imagenet_eval

    return transforms_imagenet_eval(
        preprocessing.shape,
        crop_pct=preprocessing.crop_fraction,
        crop_mode=preprocessing.crop_mode,
        interpolation=preprocessing.interpolation,
        mean=preprocessing.mean,
        normalize=False,
    )


@cache
def _create_open_clip_transform(preprocessing: Preprocessing) -> Transform:
    from open_clip import image_transform

    mode = OPEN_CLIP_MODES[preprocessing.crop_mode]
    transform = image_transform(
        preprocessing.shape, is_train=False, resize_mode=mode, interpolation=preprocessing.interpolation
    )
    *geometry, _to_tensor, _standardize = transform.transforms
    return Compose([*geometry, PILToTensor()])


@cache
def _create_transformers_transform(preprocessing: Preprocessing) -> Transform:
    from transformers import CLIPImageProcessor  # It scales and crops as ViT's, DINOv2's and SigLIP's do.

    height, width = (int(side / preprocessing.crop_fraction) for side in preprocessing.shape)
    processor = CLIPImageProcessor(
        size={"height": height, "width": width} if preprocessing.crop_mode == "squash" else {"shortest_edge": height},
        crop_size=dict(zip(("height", "width"), preprocessing.shape, strict=True)),
        resample=Image.Resampling[preprocessing.interpolation.upper()],
        do_rescale=False,
        do_normalize=False,
    )
    return lambda image: processor(image, return_tensors="pt").pixel_values[0].byte()


_TRANSFORM_FACTORIES = {
    "timm": _create_timm_transform,
    "open_clip": _create_open_clip_transform,
    "transformers": _create_transformers_transform,
}
