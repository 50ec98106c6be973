"""Checking that saved weights are loaded into a head with the classes that they were trained for."""

import zlib
from typing import Any

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.knowledge.names import normalize_name
from tg_epistemic.utils.messages import format_items

ORDER_HINT = "Build the head with the classes in the order in which it was trained."


def describe_classes(knowledge: KnowledgeGraph) -> dict[str, Any]:
    """The classes' names, and a checksum of each one's vector."""
    if not isinstance(knowledge, KnowledgeGraph):
        raise TypeError(
            f"`knowledge` must be a KnowledgeGraph (got {type(knowledge).__name__}). Make one with "
            "KnowledgeGraph.from_names, from_embeddings, from_hierarchy, from_networkx or from_data."
        )
    checksums = [zlib.crc32(row.tobytes()) for row in knowledge.embeddings.float().cpu().numpy()]
    return {"classes": knowledge.names, "checksums": checksums}


def check_classes(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Refuses a description of other classes, or of the same ones in another order."""
    saved_names = list(map(normalize_name, saved["classes"]))
    own_names = list(map(normalize_name, own["classes"]))
    indices = list(map(str, range(len(own_names))))
    is_one_unnamed = indices in (saved_names, own_names) and sorted(saved_names) != sorted(own_names)
    if len(saved_names) != len(own_names) or (saved_names != own_names and not is_one_unnamed):
        raise ValueError(
            f"The state_dict is for the classes {format_items(saved['classes'], 5)}, but this head has "
            f"{format_items(own['classes'], 5)}. {ORDER_HINT}"
        )
    if saved["checksums"] != own["checksums"] and sorted(saved["checksums"]) == sorted(own["checksums"]):
        raise ValueError(f"The state_dict has this head's class vectors in another order. {ORDER_HINT}")
