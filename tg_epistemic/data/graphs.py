"""Graphs for node classification, from PyG objects, `.npz` files or tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, Dataset

from tg_epistemic.data.graph_files import MASK_NAMES, read_graph_file, write_graph_file
from tg_epistemic.data.graph_knowledge import build_class_knowledge, embed_texts, get_class_names
from tg_epistemic.data.graph_tables import ClassRow, GraphTables, has_graph_tables, read_graph_tables
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.relations import create_orthogonal_vectors
from tg_epistemic.knowledge.vectors import Vectors, get_vectors_name
from tg_epistemic.nn.neighborhood import to_undirected_edges
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike, compute_digest

MAX_CLASSES = 100_000


@dataclass(frozen=True, eq=False)
class LabelledGraph:
    """A graph with its classes, as `read_graph` returns it.

    Attributes:
        data: Has `x`, an undirected `edge_index` and `y`, which is -1 for an unlabelled node. It may have
            `edge_weight`, `val_mask` and `test_mask`. Its `train_mask` by default marks all other labelled nodes.
        classes: The class names, in the order of the labels.
        knowledge: The classes' vectors, if there are any. They are aligned if `x` embeds the nodes' texts.
        node_ids: The nodes' ids, in the order of `x`.
        fingerprint: A digest of the source's contents.
        encoder: The text encoder that was passed for the nodes' texts.
    """

    data: Data
    classes: list[str]
    knowledge: KnowledgeGraph | None
    node_ids: list[str]
    fingerprint: str
    encoder: Vectors = None

    def get_knowledge(self) -> KnowledgeGraph:
        """Returns `knowledge` or, if there is none, a graph of the classes with orthogonal vectors and no edges."""
        if self.knowledge is not None:
            return self.knowledge
        identity = KnowledgeGraph(self.classes, create_orthogonal_vectors(len(self.classes))).identity()
        return replace(identity, vectors=self.encoder)

    def save(self, path: PathLike) -> None:
        """Writes a `.npz` file that `read_graph` reads without a text encoder.

        Args:
            path: The file. It is replaced if it exists.
        """
        write_graph_file(path, Data(**self.data.to_dict(), node_ids=self.node_ids), self.classes, self.knowledge)


type GraphSource = Data | Dataset | LabelledGraph | PathLike


def read_graph(
    source: GraphSource,
    vectors: Vectors = None,
    descriptions: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
) -> LabelledGraph:
    """Reads and validates a graph. Node texts and class names are embedded by one encoder, and cached.

    Args:
        source: A `Data`, a data set of one graph, a `.npz` file, a directory with the tables `nodes`, `edges` and
            `classes`, or a single table of nodes. The class names of a `Data` are its attribute `class_names`.
        vectors: A sentence-transformers model or its name. For texts the default is `all-MiniLM-L6-v2`. For numeric
            features, the class names are embedded only if it is given.
        descriptions: A description for some class names, in place of those in the class table.
        classes: For tables: further classes, which are known only by name.
    """
    if isinstance(source, LabelledGraph):
        return source
    if isinstance(source, str | os.PathLike) and not Path(source).exists():
        raise FileNotFoundError(f"There is no file or directory {source}.")
    if isinstance(source, str | os.PathLike) and (Path(source).is_dir() or has_graph_tables(source)):
        return _embed_tables(read_graph_tables(source, classes), vectors, descriptions)
    if classes:
        raise ValueError(f"`classes` applies only to a graph that is read from tables (got {classes}).")
    data, knowledge = read_graph_file(source) if isinstance(source, str | os.PathLike) else (_get_data(source), None)
    validated = _validate_graph(data)
    names = _get_class_names(data, validated.y, knowledge)
    if vectors is not None:
        knowledge = _embed_classes([ClassRow(name, name) for name in names], vectors, descriptions)
    node_ids = list(map(str, data.get("node_ids", range(len(validated.x)))))
    fingerprint = compute_digest(*(validated[key] for key in sorted(validated.keys())))[:16]
    return LabelledGraph(validated, names, knowledge, node_ids, fingerprint)


def find_graphs(path: PathLike) -> dict[str, Path]:
    """Returns the graph at `path`, or else the graphs in that directory, by name."""
    path = Path(os.path.abspath(path))
    if not path.is_dir() or has_graph_tables(path):
        return {path.name if path.is_dir() else path.name.partition(".")[0]: path}
    directories = {child.name: child for child in path.glob("[!.]*/") if has_graph_tables(child)}
    files = {file.name if file.stem in directories else file.stem: file for file in path.glob("[!.]*.npz")}
    if not directories and not files:
        raise FileNotFoundError(f"{path} holds no table of nodes, such as nodes.csv, and no graphs.")
    return dict(sorted((directories | files).items()))


def _embed_tables(tables: GraphTables, vectors: Vectors, descriptions: Mapping[str, str] | None) -> LabelledGraph:
    names = get_class_names(tables.classes)
    knowledge = None
    if tables.texts is not None or vectors is not None:
        knowledge = _embed_classes(tables.classes, vectors, descriptions)
    x = tables.x if tables.texts is None else embed_texts(tables.texts, vectors)
    if knowledge is not None and tables.texts is not None:
        knowledge = replace(knowledge, aligned=True)
    data = _validate_graph(Data(x, tables.edge_index, y=tables.y, edge_weight=tables.edge_weight, **tables.masks))
    # The texts are hashed instead of their embeddings, whose last bits depend on the hardware.
    contents = [x] if tables.texts is None else [tables.texts, get_vectors_name(vectors) or x]
    fingerprint = compute_digest(*contents, *(data[key] for key in sorted(data.keys()) if key != "x"))[:16]
    encoder = None if vectors is None else get_vectors_name(vectors) or vectors
    return LabelledGraph(data, names, knowledge, tables.node_ids, fingerprint, encoder)


def _embed_classes(
    classes: Sequence[ClassRow], vectors: Vectors, descriptions: Mapping[str, str] | None
) -> KnowledgeGraph | None:
    """Returns `None` for classes that are only numbered, since their vectors would be noise."""
    if descriptions or any(row.description or not row.name.isdecimal() for row in classes):
        return build_class_knowledge(classes, vectors, descriptions)
    return None


def _get_data(source: Any) -> Data:
    if isinstance(source, Dataset):
        if len(source) != 1:
            raise ValueError(f"A data set for node classification must hold 1 graph (got {len(source)}).")
        source = source[0]
    if not isinstance(source, Data):
        raise TypeError(f"A graph must be a homogeneous Data, a data set or a path (got {type(source).__name__}).")
    return source


def _get_class_names(data: Data, y: Tensor, knowledge: KnowledgeGraph | None) -> list[str]:
    names = data.get("class_names", data.get("classes", knowledge and knowledge.names))
    class_count = int(y.max()) + 1
    max_count = MAX_CLASSES if names is None else len(names)
    if class_count > max_count:
        raise ValueError(f"`y` must hold class indices below {max_count:,} (got {class_count - 1:,}).")
    return list(map(str, range(class_count) if names is None else names))


def _validate_graph(data: Data) -> Data:
    """Returns the attributes that node classification reads: on the CPU, dense, and in canonical dtypes."""
    if not isinstance(data.x, Tensor) or data.x.dim() != 2 or not data.x.numel():
        raise ValueError(f"`x` must be a tensor [num_nodes, num_channels] (got {getattr(data.x, 'shape', data.x)}).")
    x = data.x.detach().cpu().to_dense().float()
    if invalid_rows := (~x.isfinite().all(1)).nonzero().flatten().tolist():
        raise ValueError(f"`x` must be finite (got NaN or inf in the rows {format_items(invalid_rows)}).")
    edges = data.get("edge_index", data.get("adj_t"))
    edge_index, edge_weight = to_undirected_edges(x, edges, data.get("edge_weight"))
    weights = None if (edge_weight == 1).all() else edge_weight.detach()
    y = _validate_labels(data.y, len(x))
    masks = {name: _validate_mask(name, data[name], len(x)) for name in MASK_NAMES if name in data}
    if "train_mask" not in masks:
        held_out_masks = [mask.view(len(x), -1) for mask in masks.values()]
        masks["train_mask"] = ~torch.cat([(y < 0).unsqueeze(1), *held_out_masks], 1).any(1)
    return Data(x, edge_index, y=y, edge_weight=weights, **masks)


def _validate_labels(y: Tensor | None, num_nodes: int) -> Tensor:
    if y is None:
        return torch.full((num_nodes,), -1)
    if y.shape not in ((num_nodes,), (num_nodes, 1)):
        raise ValueError(
            f"`y` must hold one class index for each of {num_nodes} nodes (got the shape {list(y.shape)})."
        )
    y = y.detach().cpu().flatten().double().nan_to_num(-1).clamp(min=-1)
    if (y != y.round()).any():
        raise ValueError(f"`y` must hold integers (got {float(y[y != y.round()][0])}).")
    return y.long()


def _validate_mask(name: str, mask: Tensor, num_nodes: int) -> Tensor:
    if mask.dim() not in (1, 2) or len(mask) != num_nodes or (mask != mask.bool()).any():
        raise ValueError(
            f"`{name}` must be a boolean mask [{num_nodes}] or [{num_nodes}, num_splits] "
            f"(got {mask.dtype} of the shape {list(mask.shape)})."
        )
    return mask.cpu().bool()
