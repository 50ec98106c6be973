"""Graphs in `.npz` files."""

import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.io import parse_npz

from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph
from tg_epistemic.utils.storage import PathLike, write_atomically

FORMAT_VERSION = 3
MASK_NAMES = ("train_mask", "val_mask", "test_mask")


def read_graph_file(path: PathLike) -> tuple[Data, KnowledgeGraph | None]:
    """Reads the arrays `x`, `edge_index` and `y`, or the layout of `torch_geometric.io.read_npz`.

    `edge_weight`, the masks, `class_names` and `node_ids` are optional, and become attributes of the `Data`. So are
    `vectors`, with a row for each class, and `aligned`. Pickled arrays are never loaded.
    """
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a .npz file, or is truncated.")
    try:
        with np.load(path) as archive:
            if int(archive.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
                raise ValueError("It was written by a newer release of tg_epistemic.")
            data = parse_npz(archive) if "adj_data" in archive else _parse_arrays(archive)
            for name in ("class_names", "classes", "node_ids"):
                if name in archive:
                    data[name] = archive[name].astype(str).ravel().tolist()
            return data, _parse_knowledge(archive, data.get("class_names", data.get("classes")))
    except (KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"Could not read the graph in {path}. {error}") from error


def write_graph_file(path: PathLike, data: Data, classes: list[str], knowledge: KnowledgeGraph | None) -> None:
    """Writes the file that `read_graph_file` reads. Of the knowledge, it keeps the vectors and the hierarchy."""
    tensor_names = [name for name in ("x", "edge_index", "edge_weight", "y", *MASK_NAMES) if name in data]
    arrays: dict[str, Any] = {name: data[name].cpu().numpy() for name in tensor_names}
    arrays |= {"class_names": classes, "format_version": FORMAT_VERSION}
    if "node_ids" in data:
        arrays["node_ids"] = data.node_ids
    if knowledge is not None:
        arrays |= {"vectors": knowledge.embeddings.cpu().numpy(), "aligned": knowledge.aligned}
        if isinstance(knowledge.vectors, str):
            arrays["encoder"] = knowledge.vectors
        if knowledge.hierarchy is not None and knowledge.hierarchy_embeddings is not None:
            arrays["hierarchy_names"] = knowledge.hierarchy.names
            arrays["hierarchy_edge_index"] = knowledge.hierarchy.edge_index.numpy()
            arrays["hierarchy_vectors"] = knowledge.hierarchy_embeddings.cpu().numpy()
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _parse_arrays(archive: np.lib.npyio.NpzFile) -> Data:
    if "x" not in archive:
        raise ValueError(f"It must hold the arrays x, edge_index and y, or adj_data (got {archive.files}).")
    names = [name for name in ("x", "edge_index", "edge_weight", "y", *MASK_NAMES) if name in archive]
    arrays = {name: archive[name] for name in names}
    return Data(**{name: torch.tensor(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()})


def _parse_knowledge(archive: np.lib.npyio.NpzFile, classes: list[str] | None) -> KnowledgeGraph | None:
    if "vectors" not in archive:
        return None
    if "hierarchy_names" in archive:
        hierarchy = Hierarchy(archive["hierarchy_names"].tolist(), torch.from_numpy(archive["hierarchy_edge_index"]))
        embeddings = torch.from_numpy(archive["hierarchy_vectors"])
        knowledge = KnowledgeGraph.from_hierarchy(hierarchy, classes, embeddings=embeddings)
    else:
        knowledge = KnowledgeGraph.from_embeddings(torch.from_numpy(archive["vectors"]).float(), classes)
    encoder = str(archive["encoder"]) if "encoder" in archive else None
    return replace(knowledge, aligned=bool(archive.get("aligned", False)), vectors=encoder)
