"""Embeds a graph's node texts and class table with one text encoder, so that the knowledge is aligned."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from tg_epistemic.data.graph_tables import ClassRow
from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph
from tg_epistemic.knowledge.names import check_descriptions, find_collisions, normalize_name, select_descriptions
from tg_epistemic.knowledge.text_encoder import encode_texts
from tg_epistemic.knowledge.vectors import Vectors, get_vectors_name
from tg_epistemic.utils.messages import format_items

MAX_TOKENS = 128
ClassPath = tuple[str, ...]


def embed_texts(texts: Sequence[str], vectors: Vectors = None) -> Tensor:
    """Returns the cached sentence embedding of each text's first 128 tokens, `[len(texts), num_channels]`."""
    return encode_texts(get_vectors_name(vectors) or vectors, texts, MAX_TOKENS, "Embedding texts", strict=False)


def get_class_names(classes: Sequence[ClassRow]) -> list[str]:
    """Returns a unique name for each class: its own, or its path if another class or ancestor has the same name."""
    paths = _find_class_paths(classes)
    names = _name_paths(paths)
    return [names[path] for path in paths]


def build_class_knowledge(
    classes: Sequence[ClassRow], vectors: Vectors = None, descriptions: Mapping[str, str] | None = None
) -> KnowledgeGraph:
    """Embeds each class as "name: description", "name, parent" or "name". Parents or paths give it a hierarchy."""
    paths = _find_class_paths(classes)
    names = _name_paths(paths)
    check_descriptions(list(names.values()), descriptions)
    all_descriptions = {names[path]: row.description for path, row in zip(paths, classes, strict=True)}
    all_descriptions |= select_descriptions(names.values(), descriptions)
    texts = [_format_class_text(path, all_descriptions.get(name)) for path, name in names.items()]
    embeddings = embed_texts(texts, vectors)
    class_names = [names[path] for path in paths]
    edges = [(name, names[path[:-1]]) for path, name in names.items() if len(path) > 1]
    if edges:
        hierarchy = Hierarchy.from_edges(edges, list(names.values()))
        knowledge = KnowledgeGraph.from_hierarchy(hierarchy, class_names, embeddings=embeddings)
    else:
        knowledge = KnowledgeGraph.from_embeddings(embeddings, class_names)
    return replace(knowledge, vectors=get_vectors_name(vectors) or vectors)


def _format_class_text(path: ClassPath, description: str | None) -> str:
    name = path[-1].replace("_", " ")
    if description:
        return f"{name}: {description}"
    return f"{name}, {path[-2].replace('_', ' ')}" if len(path) > 1 else name


def _find_class_paths(classes: Sequence[ClassRow]) -> list[ClassPath]:
    """Returns the names from each class's root to the class. A parent may be another class's label or name."""
    rows_by_key = {row.name: row for row in classes} | {row.label: row for row in classes}
    spellings = {normalize_name(row.name): row.name for row in classes}

    def unify_spelling(name: str) -> str:
        return name if name in rows_by_key else spellings.setdefault(normalize_name(name), name)

    def find_path(row: ClassRow, descendants: tuple[ClassRow, ...] = ()) -> ClassPath:
        if row in descendants:
            raise ValueError(
                f"The class table has a cycle through {format_items(known.name for known in descendants)}."
            )
        if row.path:
            ancestors = row.path.removesuffix(row.name).split(">" if ">" in row.path else "/")
            return (*(unify_spelling(name.strip()) for name in ancestors if name.strip()), row.name)
        parent = row.parent and unify_spelling(row.parent)
        parent_row = rows_by_key.get(parent)
        if parent_row is not None and parent_row is not row:
            return (*find_path(parent_row, (*descendants, row)), row.name)
        return (parent, row.name) if parent and parent_row is None else (row.name,)

    paths = [find_path(row) for row in classes]
    if duplicates := find_collisions((row.name for row in classes), paths):
        raise ValueError(f"Classes with one parent must have different names (got {format_items(duplicates)}).")
    return paths


def _name_paths(class_paths: Sequence[ClassPath]) -> dict[ClassPath, str]:
    """Returns a unique name for each class, followed by one for each of their ancestors."""
    ancestors = (path[:length] for path in class_paths for length in range(1, len(path)))
    paths = dict.fromkeys([*class_paths, *ancestors])
    name_counts = Counter(normalize_name(path[-1]) for path in paths)
    return {path: path[-1] if name_counts[normalize_name(path[-1])] == 1 else "/".join(path) for path in paths}
