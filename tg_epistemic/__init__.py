"""Knowledge about classes for node and image classifiers: the Epistemic Graph Layer and Dense Graph Propagation."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph
    from tg_epistemic.model.classifier import ImageClassifier
    from tg_epistemic.model.node_classifier import NodeClassifier
    from tg_epistemic.model.pretrained import load_pretrained
    from tg_epistemic.nn import DGP, GCNZ, SGCN, EGLayer, LPLayer, replace_classifier
    from tg_epistemic.training.fitting import fit_head

__all__ = [
    "DGP",
    "GCNZ",
    "SGCN",
    "EGLayer",
    "Hierarchy",
    "ImageClassifier",
    "KnowledgeGraph",
    "LPLayer",
    "NodeClassifier",
    "fit_head",
    "load_pretrained",
    "replace_classifier",
]
__version__ = "0.3.0"

_LAZY_MODULES = {
    "Hierarchy": "knowledge",
    "ImageClassifier": "model.classifier",
    "KnowledgeGraph": "knowledge",
    "NodeClassifier": "model.node_classifier",
    "fit_head": "training.fitting",
    "load_pretrained": "model.pretrained",
}


def _import_submodule(name: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{name}")
    except AttributeError as error:  # Python would replace it with "cannot import name", which omits the cause.
        raise ImportError(f"Importing {__name__}.{name} failed: {error}") from error


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `tg-epistemic --help` does not wait for torch.
    if name in __all__:
        return getattr(_import_submodule(_LAZY_MODULES.get(name, "nn")), name)
    if name in ("backbones", "data", "knowledge", "methods", "nn", "tasks", "transforms", "viz"):
        return _import_submodule(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
