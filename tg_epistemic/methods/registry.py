"""Resolves method specifications (names, files, functions and classes) to `Method` objects."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from tg_epistemic.knowledge.names import find_collisions
from tg_epistemic.methods.builtin import BUILTIN_METHODS
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.node_builtin import NODE_METHODS
from tg_epistemic.nn import Propagation
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import compute_digest, get_file_identity

MethodSpec = str | Method | Callable[..., Any]
Methods = MethodSpec | Iterable[MethodSpec]


def to_list(values: Any) -> list[Any]:
    """Converts an iterable, a single value or a comma-separated string to a list."""
    if isinstance(values, str):
        return [part.strip() for part in values.split(",") if part.strip()]
    return list(values) if isinstance(values, Iterable) else [values]


def resolve_methods(specs: Methods, for_graphs: bool = False) -> list[Method]:
    """Converts each specification to a `Method`.

    Args:
        specs: Built-in names, `file.py:name` strings, `Method` objects, `fit` functions, `Propagation` subclasses
            (zero-shot models) or other module classes (heads).
        for_graphs: Whether the task is node classification. Names then prefer the node methods, a function is taken
            as the `fit` of `Method.from_graph`, and a module class as the `make` of `Method.from_gnn`.
    """
    methods = [_to_method(spec, for_graphs) for spec in dict.fromkeys(to_list(specs))]
    if not methods:
        raise ValueError(f"`methods` must name at least one method (got {specs!r}).")
    names = [method.name for method in methods]
    if duplicates := find_collisions(names, names):
        raise ValueError(
            f"`methods` must have unique names (got several {format_items(group[0] for group in duplicates)})."
        )
    return methods


def _to_method(spec: Any, for_graphs: bool, name: str | None = None) -> Method:
    if isinstance(spec, Method):
        return spec
    if isinstance(spec, str) and name is None:
        registry = BUILTIN_METHODS | NODE_METHODS if for_graphs else NODE_METHODS | BUILTIN_METHODS
        return registry[spec] if spec in registry else _load_method(spec, for_graphs)
    name = name or getattr(spec, "__name__", None)
    if not callable(spec) or isinstance(spec, nn.Module) or name is None:
        raise ValueError(f"`methods` must hold Method objects, functions or module classes (got {name or spec!r}).")
    if isinstance(spec, type) and issubclass(spec, nn.Module):
        if issubclass(spec, Propagation):
            return Method.from_propagation(name, spec)  # type: ignore[arg-type]
        return Method.from_gnn(name, spec) if for_graphs else Method.from_head(name, spec)
    return Method.from_graph(name, spec) if for_graphs else Method(name, spec)


def _load_method(spec: str, for_graphs: bool) -> Method:
    file, _, name = spec.rpartition(":")
    if not file.lower().endswith(".py"):
        names = format_items(NODE_METHODS if for_graphs else BUILTIN_METHODS, 99)
        raise ValueError(f"Unknown method {spec!r}. Write FILE.py:NAME, or choose from {names}.")
    module = _import_file(get_file_identity(file))
    if not hasattr(module, name):
        raise ValueError(f"{file} defines no {name!r}.")
    return _to_method(getattr(module, name), for_graphs, name)


@cache
def _import_file(identity: tuple[Any, ...]) -> ModuleType:
    """Imports a user's file once per version. Like a script, it can import modules from its own directory."""
    path = Path(identity[0])
    module_spec = importlib.util.spec_from_file_location(f"tg_epistemic_methods_{compute_digest(str(path))}", path)
    assert module_spec is not None
    assert module_spec.loader is not None
    sys.modules[module_spec.name] = module = importlib.util.module_from_spec(module_spec)
    sys.path.insert(0, str(path.parent))
    try:
        module_spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    return module
