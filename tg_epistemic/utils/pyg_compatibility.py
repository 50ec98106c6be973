"""A workaround for torch-geometric 2.8.1, which cannot build a `MessagePassing` on Python 3.15."""

import types
import typing
import warnings
from typing import Any

from torch_geometric import inspector
from torch_geometric.nn import sequential


def patch_pyg_eval_type() -> None:
    """Replaces PyG's `eval_type` if it fails. It calls `typing._eval_type`, whose signature changed in Python 3.15."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            inspector.eval_type("int", {})
    except TypeError:
        inspector.eval_type = _evaluate_type
        sequential.eval_type = _evaluate_type


def _evaluate_type(value: Any, namespace: dict[str, Any]) -> Any:
    holder = types.SimpleNamespace(__annotations__={"value": value})
    return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
