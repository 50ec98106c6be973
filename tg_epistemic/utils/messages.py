"""Argument validation, error formatting and progress bars."""

import math
import os
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

from tqdm.auto import tqdm


def format_items(items: Iterable[object], limit: int = 10) -> str:
    """Formats up to `limit` items, as in `'a', 'b' and 3 more`."""
    items = list(items)
    text = ", ".join(map(repr, items[:limit]))
    return text if len(items) <= limit else f"{text} and {len(items) - limit:,} more"


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raises a `ValueError` if the parameter `name` has a `value` that is not among `choices`."""
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from {format_items(choices, limit=30)}.")


def check_positive(**values: float | None) -> None:
    """Raises a `ValueError` for the first keyword argument that is neither `None` nor a positive, finite number."""
    for name, value in values.items():
        is_scalar = isinstance(value, Real) or getattr(value, "ndim", None) == 0
        if value is not None and not (is_scalar and 0 < value < math.inf):
            raise ValueError(f"`{name}` must be a positive number (got {value!r}).")


def is_main_process() -> bool:
    """Returns whether this process has rank 0, the only one that reports progress and writes files."""
    return os.environ.get("RANK", "0") == "0"


def track_progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Returns a progress bar that appears after one second, on a terminal and in the main process only."""
    disable = None if is_main_process() else True
    return tqdm(items, desc=description, leave=False, delay=1, disable=disable, **options)
