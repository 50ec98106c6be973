"""Labelled features, and their files."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import subgraph

from tg_epistemic.data.labeled_samples import LabeledSamples
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.names import NameIndex, check_unique, to_name_list
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike, write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSet(LabeledSamples):
    """Labelled features from any encoder: of images, nodes, text or sound. Tasks take one in place of a directory.

    Attributes:
        x: The features, `[samples, channels]`, as a tensor or an array. They are kept in float32 on the CPU.
        y: Each sample's index in `classes`.
        classes: The classes' names.
        knowledge: Class vectors that belong with these features. A task uses them unless it is given others.
        origin: How the `features` command made them, such as the backbone's name.
        ids: A number for each sample that tells it from others, whichever encoder made its features.
    """

    x: Tensor
    y: Tensor
    classes: list[str]
    _: KW_ONLY
    knowledge: KnowledgeGraph | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)
    ids: Tensor | None = None

    def __post_init__(self) -> None:
        x = _to_numeric_tensor(self.x, "x")
        y = _to_numeric_tensor(self.y, "y")
        classes = to_name_list(self.classes)
        if x.dim() != 2 or not x.size(1) or y.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"Expected x [samples, channels] and y [samples], not {list(x.shape)} and {list(y.shape)}."
            )
        x = x.float().contiguous()
        y = y.flatten()
        if not x.sum().isfinite() and (invalid_rows := (~x.isfinite().all(1)).nonzero().flatten().tolist()):
            raise ValueError(f"These rows of x hold NaN or inf: {format_items(invalid_rows)}.")
        if len(invalid_labels := y[(y != y.long()) | (y.long() < 0) | (y.long() >= len(classes))]):
            shown = format_items(dict.fromkeys(invalid_labels.tolist()))
            raise ValueError(f"y must hold positions in classes, from 0 to {len(classes) - 1}, not {shown}.")
        check_unique(classes)
        if self.ids is not None and self.ids.shape != y.shape:
            raise ValueError(f"Expected an id for each of {len(y)} samples, not {list(self.ids.shape)}.")
        for name, value in {"x": x, "y": y.long(), "labels": y.long(), "classes": classes}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads a `.npz` file with the arrays `x`, `y` and `classes`.

        It may also hold `vectors`, a row for each class, and `aligned`, if those lie in the features' space.

        Args:
            path: The file.
        """
        arrays = _read_arrays(path)
        try:
            if int(arrays.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
                raise ValueError("It was written by a newer release of tg_epistemic.")
            if missing := [name for name in ("x", "y", "classes") if name not in arrays]:
                raise ValueError(f"It lacks the arrays {format_items(missing)}.")
            classes = [
                name.decode() if isinstance(name, bytes) else name for name in arrays["classes"].ravel().tolist()
            ]
            knowledge = None
            if "vectors" in arrays:
                vectors = _to_numeric_tensor(arrays["vectors"], "vectors").float()
                knowledge = KnowledgeGraph.from_embeddings(vectors, classes, bool(arrays.get("aligned", False)))
                if "zero_shot_scale" in arrays:
                    knowledge = replace(knowledge, zero_shot_scale=float(arrays["zero_shot_scale"].item()))
            origin = json.loads(str(arrays.get("origin", "{}")))
            ids = _to_numeric_tensor(arrays["sample_ids"], "sample_ids") if "sample_ids" in arrays else None
            return cls(arrays["x"], arrays["y"], classes, knowledge=knowledge, origin=origin, ids=ids)
        except ValueError as error:
            raise ValueError(f"Could not read the features in {path}. {error}") from error

    def save(self, path: PathLike) -> None:
        """Writes the file that `load` reads. It keeps the vectors of `knowledge`, but not its edges.

        Args:
            path: The file.
        """
        arrays: dict[str, Any] = {"x": self.x.numpy(), "y": self.y.numpy(), "classes": np.array(self.classes)}
        arrays |= {"origin": json.dumps(dict(self.origin)), "format_version": FORMAT_VERSION}
        if self.knowledge is not None:
            vectors = select_classes(self.knowledge, self.classes).embeddings
            arrays |= {"vectors": vectors.cpu().numpy(), "aligned": self.knowledge.aligned}
            arrays["zero_shot_scale"] = self.knowledge.zero_shot_scale
        if self.ids is not None:
            arrays["sample_ids"] = self.ids.numpy()
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    def subset(self, index: Tensor) -> Self:
        """Returns the samples that the mask or the indices `index` select."""
        return replace(self, x=self.x[index], y=self.y[index], ids=None if self.ids is None else self.ids[index])

    def replace_labels(self, labels: Tensor, classes: list[str]) -> Self:
        return replace(self, y=labels, classes=classes)

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        return f"FeatureSet({len(self)} samples, {self.x.size(1)} channels, {len(self.classes)} classes)"


def _to_numeric_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().to_dense()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    return torch.from_numpy(np.require(array, np.float32 if array.dtype.kind == "f" else np.int64, ["C", "W"]))


def _read_arrays(path: PathLike) -> dict[str, Any]:
    if Path(path).is_file() and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a .npz file, or is truncated.")
    try:
        with np.load(path) as archive:
            return {name.lower(): archive[name] for name in archive.files}
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except ValueError as error:
        raise ValueError(
            f"Could not read {path}: {error}. Objects could run code, so save names as np.array(names, dtype=str)."
        ) from error


def find_feature_files(path: PathLike) -> dict[str, Path]:
    """Returns `path`, or the `.npz` files in it, by their stems. tieredImageNet's image arrays are skipped."""
    if not (path := Path(path)).exists():
        raise FileNotFoundError(f"There is no file or directory {path}.")
    if path.is_file():
        return {path.stem: path}
    files = (file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".npz")
    return {file.stem: file for file in files if not file.stem.endswith("_images")}


def select_classes(knowledge: KnowledgeGraph, classes: Sequence[str]) -> KnowledgeGraph:
    """Returns the subgraph of `classes`, in that order. Letter case and separators may differ."""
    if list(classes) == knowledge.names:
        return knowledge
    indices = list(map(NameIndex(knowledge.names).get, classes))
    if missing := [name for name, index in zip(classes, indices, strict=True) if index is None]:
        raise ValueError(
            f"The knowledge has no class {format_items(missing)}. It has {format_items(knowledge.names, limit=5)}."
        )
    index = torch.tensor(indices, device="cpu")
    edges = knowledge.edges
    if edges is not None:
        edges = subgraph(index.to(edges[0].device), *edges, relabel_nodes=True, num_nodes=len(knowledge))
    return replace(knowledge, names=list(classes), embeddings=knowledge.embeddings[index], edges=edges)
