"""Atomic file writes, safetensors files, the cache directory and content digests."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import platformdirs
import safetensors.torch
import torch
from torch import Tensor

PathLike = str | os.PathLike[str]
_TEMPORARY_FILE_NAME = re.compile(r"\.[0-9a-f]{32}(\.\w+)?")
_MAX_TEMPORARY_FILE_AGE_SECONDS = 24 * 3600


def get_cache_directory(*parts: str) -> Path:
    """Returns a subdirectory of `TG_EPISTEMIC_CACHE`, which defaults to the platform's user cache directory."""
    root = os.environ.get("TG_EPISTEMIC_CACHE") or platformdirs.user_cache_dir("tg_epistemic", appauthor=False)
    return Path(root, *parts)


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` on success, so an interrupted write leaves `path` intact."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{compute_digest(path.name)[:16]}"
    remove_temporary_files(path.parent, prefix)
    temporary_path = path.with_name(f"{prefix}{uuid.uuid4().hex[:16]}{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, prefix: str = ".") -> None:
    """Removes the temporary files of interrupted writes: those with `prefix`, and all that are older than a day.

    The others may belong to a process that is still writing.
    """
    for path in directory.glob(".*"):
        if _TEMPORARY_FILE_NAME.fullmatch(path.name):
            with suppress(OSError):
                age = time.time() - path.stat().st_mtime
                if path.name.startswith(prefix) or age > _MAX_TEMPORARY_FILE_AGE_SECONDS:
                    path.unlink()


def iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yields `a.png`, `a-2.png`, `a-3.png` and so on."""
    return (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in count(1))


def find_unused_path(path: Path, overwrite: bool) -> Path:
    """Returns the first numbered variant of `path` that does not exist, or `path` itself if `overwrite` is set."""
    return next(candidate for candidate in iterate_numbered_paths(path) if overwrite or not candidate.exists())


def write_text(path: PathLike, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Writes a safetensors file atomically. The tensors may share memory and be on any device."""
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(copies, metadata or None))


def read_tensors(path: PathLike) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the metadata of a safetensors file. They are copies, so the file is not kept mapped."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from error


def compute_digest(*values: object) -> str:
    """Hashes the contents of tensors and the `repr` of other values."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            hasher.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
            value = (tuple(value.shape), value.dtype)
        hasher.update(repr(value).encode() + b"\0")
    return hasher.hexdigest()[:32]


def get_file_identity(path: PathLike) -> tuple[str, int, int, int]:
    """Returns a key that changes whenever the file does. The ctime changes even if the mtime is restored."""
    status = os.stat(path)
    absolute_path = os.path.realpath(path) if os.path.islink(path) else os.path.abspath(path)
    return absolute_path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def get_directory_identity(path: PathLike) -> list[tuple[str, int, int, int]]:
    """Returns the identities of all files in a directory, or an empty list if it does not exist."""
    return sorted(get_file_identity(file) for file in Path(path).rglob("*") if file.is_file())
