"""A saved model: `model.json` and the safetensors file that it names."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from tg_epistemic.backbones import Backbone
from tg_epistemic.model.backbone_files import compute_probe_features, describe_backbone, restore_backbone
from tg_epistemic.model.head_files import describe_head, filter_by_prefix, restore_head
from tg_epistemic.nn import EGLayer
from tg_epistemic.training.calibration import Calibration
from tg_epistemic.utils.storage import PathLike, read_tensors, remove_temporary_files, write_tensors, write_text
from tg_epistemic.utils.tables import read_text

FORMAT_VERSION = 3
_DESCRIPTION_FILE_NAME = "model.json"
_TENSOR_FILE_NAME = re.compile(r"tensors-[0-9a-f]{8}\.safetensors")


def check_output_directory(directory: PathLike, overwrite: bool) -> None:
    """Raises a `FileExistsError` if `directory` is a file, or holds a model that must not be overwritten."""
    if not overwrite and Path(directory, _DESCRIPTION_FILE_NAME).exists():
        raise FileExistsError(f"{directory} holds a model. Choose another directory, or pass `overwrite=True`.")
    if Path(directory).is_file():
        raise FileExistsError(f"A model is saved as a directory, but {directory} is a file.")


def write_model_files(
    directory: PathLike, description: dict[str, Any], tensors: dict[str, Tensor], overwrite: bool
) -> None:
    """Writes a JSON description and its tensors. An earlier model in `directory` stays intact if that fails."""
    check_output_directory(directory, overwrite)
    # The new tensors get a new file name, so replacing model.json is the single step that switches models.
    file_name = f"tensors-{uuid.uuid4().hex[:8]}.safetensors"
    description = {"format_version": FORMAT_VERSION, "tensors": file_name, **description}
    text = json.dumps(description, indent=1, ensure_ascii=False)
    write_tensors(Path(directory, file_name), tensors)
    write_text(Path(directory, _DESCRIPTION_FILE_NAME), text)
    remove_temporary_files(Path(directory))
    for path in Path(directory).iterdir():
        if _TENSOR_FILE_NAME.fullmatch(path.name) and path.name != file_name:
            path.unlink()


def read_model_files(directory: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the description and the tensors that `write_model_files` wrote, in any format."""
    path = Path(directory, _DESCRIPTION_FILE_NAME)
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a saved model: it has no {_DESCRIPTION_FILE_NAME}.")
    with report_damaged_model(directory):
        description = json.loads(read_text(path))
        version = description["format_version"]
        if version > FORMAT_VERSION:
            raise ValueError(f"{directory} has format {version}, so it needs a newer tg_epistemic.")
        if version == 1:
            description = _migrate_format_1(description)
        return description, read_tensors(Path(directory, Path(description["tensors"]).name))[0]


@contextmanager
def report_damaged_model(directory: PathLike) -> Iterator[None]:
    """Converts the errors that a missing or malformed entry causes to a `ValueError` that names `directory`."""
    try:
        yield
    except (json.JSONDecodeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"The model in {directory} is damaged: {error!r}") from error


def write_model(
    directory: PathLike, backbone: Backbone, head: EGLayer, calibration: Calibration, overwrite: bool
) -> None:
    """Saves the parts of an `ImageClassifier`."""
    check_output_directory(directory, overwrite)
    probe_features = compute_probe_features(backbone)
    if not probe_features.isfinite().all():
        raise ValueError(f"{backbone.name} gives NaN or infinite features, so the model was not saved.")
    head_description, tensors = describe_head(head, backbone.num_features)
    backbone_description, weights = describe_backbone(backbone, probe_features)
    tensors |= {"probe": probe_features} | {f"backbone.{name}": value for name, value in weights.items()}
    description = {"backbone": backbone_description, **head_description, "calibration": calibration._asdict()}
    write_model_files(directory, description, tensors, overwrite)


def read_model(directory: PathLike, backbone: Backbone | None = None) -> tuple[Backbone, EGLayer, Calibration]:
    """Loads the parts of an `ImageClassifier`. `backbone` supplies a network that cannot be built from its name."""
    description, tensors = _read_image_model_files(directory)
    with report_damaged_model(directory):
        head, calibration = _restore_calibrated_head(description, tensors)
        weights = filter_by_prefix("backbone.", tensors)
        return restore_backbone(description["backbone"], weights, tensors["probe"], backbone), head, calibration


def read_head(directory: PathLike) -> tuple[EGLayer, Calibration]:
    """Loads the head and the calibration of an `ImageClassifier`, without its backbone."""
    description, tensors = _read_image_model_files(directory)
    with report_damaged_model(directory):
        return _restore_calibrated_head(description, tensors)


def _read_image_model_files(directory: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description, tensors = read_model_files(directory)
    if description.get("kind") == "nodes":
        raise ValueError(f"The model in {directory} classifies nodes, not images. Open it with NodeClassifier.load.")
    return description, tensors


def _restore_calibrated_head(description: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[EGLayer, Calibration]:
    calibration = Calibration(**description["calibration"])
    head = restore_head(description, tensors, tensors["probe"].size(1))
    return head, calibration._replace(confidences=tuple(calibration.confidences))


def _migrate_format_1(description: dict[str, Any]) -> dict[str, Any]:
    """Format 1 cropped every image's centre as timm does, whichever library the network came from."""
    preprocessing = description["backbone"] | {"crop_mode": "center", "library": "timm"}
    name = preprocessing.pop("name")
    source = "name" if preprocessing.pop("pretrained") else "name and weights"
    backbone = {"name": name, "source": source, "preprocessing": preprocessing, "text_tower": None}
    return description | {"backbone": backbone, "aligned": False}
