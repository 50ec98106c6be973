"""Access to the Hugging Face Hub that does not wait for an unreachable server."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

_SHORT_TIMEOUT_SECONDS = 2
_LONG_TIMEOUT_SECONDS = 20
_GATEWAY_ERRORS = (502, 503, 504)


def load_with_offline_fallback[T](load: Callable[[], T], name: str) -> T:
    """Calls `load`, in the Hub's offline mode if the Hub is unreachable.

    The Hub's clients otherwise retry each file with backoff, for minutes in all, before they use their cache.
    Offline mode is not tried first, since they would treat an optional file that is not cached as nonexistent.

    Args:
        load: Loads a model through transformers, sentence-transformers, timm or open_clip.
        name: The model's name. A local directory needs no connection.
    """
    is_local = "local-dir:" in name or os.path.isabs(name)
    if is_local or huggingface_hub.is_offline_mode() or _is_reachable(_SHORT_TIMEOUT_SECONDS):
        return load()
    constants.HF_HUB_OFFLINE = True
    try:
        return load()
    except (OSError, RuntimeError, ValueError):
        constants.HF_HUB_OFFLINE = False
        if not _is_reachable(_LONG_TIMEOUT_SECONDS):
            raise
    finally:
        constants.HF_HUB_OFFLINE = False
    return load()  # The model is not cached, and the connection is only slow.


def read_cached_file(repository: str, file_name: str) -> str | None:
    """Returns the text of a file in a local directory or in the Hub's cache, or `None`. Nothing is downloaded."""
    path: object = os.path.join(repository, file_name)
    if not os.path.isdir(repository):
        repository, _, revision = repository.partition("@")
        with suppress(ValueError):  # It is not a valid repository name.
            path = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision or None)
    return Path(path).read_text("utf-8") if isinstance(path, str) and os.path.isfile(path) else None


def _is_reachable(timeout: float) -> bool:
    try:
        return (
            huggingface_hub.get_session().head(constants.ENDPOINT, timeout=timeout).status_code not in _GATEWAY_ERRORS
        )
    except Exception:  # The exception types are those of the client's HTTP library, which differs between releases.
        return False
