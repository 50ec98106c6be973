"""Detects edits to a user's method, so that a resumed run does not reuse the results of other code."""

import inspect
import re
from functools import partial
from itertools import chain
from typing import Any

from tg_epistemic.utils.storage import compute_digest


def compute_source_digest(function: Any) -> str | None:
    """Hashes the source of a function or class, or a tuple of those and of literals, and what they reference.

    References are followed to the same module's functions, classes and upper-case constants. It is `None` for our
    own code, and where the source is unavailable, as in an interactive session.
    """
    sources: dict[str, None] = {}
    _collect_sources(function, sources)
    return compute_digest(*sources)[:16] if sources else None


def _collect_sources(function: Any, sources: dict[str, None]) -> None:
    if isinstance(function, tuple):
        for part in filter(callable, function):
            _collect_sources(part, sources)
        sources[repr([part for part in function if _is_literal(part)])] = None
        return
    if isinstance(function, partial):
        _collect_sources(function.func, sources)
        if sources:
            _collect_sources((*function.args, *chain(*function.keywords.items())), sources)
        return
    module = inspect.getmodule(function)
    if module is None or module.__name__.partition(".")[0] == "tg_epistemic":
        return
    try:
        source = inspect.getsource(function).strip()
    except (OSError, TypeError):
        return
    if source in sources:
        return
    sources[source] = None
    for name in re.findall(r"\w+", source):
        value = vars(module).get(name)
        if name.isupper() and _is_literal(value):
            sources[f"{name} = {value!r}"] = None
        elif callable(value) and inspect.getmodule(value) is module:
            _collect_sources(value, sources)


def _is_literal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return isinstance(value, int | float | str)
