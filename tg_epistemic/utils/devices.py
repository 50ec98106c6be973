"""Device selection and floating-point precision."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tg_epistemic.utils.messages import check_choice

PRECISIONS = ("auto", "float32", "bfloat16")
_FULL_PRECISION_VALUES = ("ieee", "none")


def get_default_device() -> torch.device:
    """Returns this process's GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cpu")


def resolve_precision(precision: str) -> torch.dtype:
    """Returns the dtype of `precision`. `auto` is bfloat16 only on hardware that supports it natively."""
    check_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return getattr(torch, precision)
    if torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16"))
    return torch.bfloat16 if is_native else torch.float32


def use_precision(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Returns a context that enables bfloat16 autocast or, for `float32`, disables both autocast and TF32."""
    if resolve_precision(precision) == torch.float32:
        return _use_float32(device.type)
    return torch.autocast(device.type, torch.bfloat16)


def disable_mixed_precision(x: Tensor) -> AbstractContextManager[object]:
    """Returns a context that disables autocast and TF32 matrix products on the device of `x`.

    A squared distance is a difference of large numbers, so reduced precision causes cancellation errors.
    """
    if x.is_meta:
        return nullcontext()
    if not torch.compiler.is_compiling():
        _, matmul, _ = _get_precision_settings(x.device.type)
        if matmul.fp32_precision not in _FULL_PRECISION_VALUES:
            return _use_float32(x.device.type)
    return torch.autocast(x.device.type, enabled=False)


@contextmanager
def disable_tf32(device_type: str) -> Iterator[None]:
    """Runs float32 matrix products and convolutions in full precision, and restores the settings on exit."""
    settings = _get_precision_settings(device_type)
    with ExitStack() as stack:
        if any(setting.fp32_precision not in _FULL_PRECISION_VALUES for setting in settings):
            # A getter returns the inherited value, and assigning it back would end the inheritance. Parents are
            # therefore set first: a setting that still differs afterwards has a value of its own.
            root: Any = torch.backends
            for setting in (root, *settings):
                if setting.fp32_precision != "ieee":
                    stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                    setting.fp32_precision = "ieee"
        yield


@contextmanager
def _use_float32(device_type: str) -> Iterator[None]:
    with disable_tf32(device_type), torch.autocast(device_type, enabled=False):
        yield


def _get_precision_settings(device_type: str) -> tuple[Any, Any, Any]:
    """Returns the objects whose `fp32_precision` applies to the backend, its matrix products and its convolutions."""
    backends: Any = torch.backends
    if device_type == "cuda":
        return backends.cudnn, backends.cuda.matmul, backends.cudnn.conv
    return backends.mkldnn, backends.mkldnn.matmul, backends.mkldnn.conv


def to_float64(x: Tensor) -> Tensor:
    """Converts `x` to float64. MPS has no float64, so an MPS tensor moves to the CPU; move results back with `to`."""
    return (x.cpu() if x.is_mps else x).double()
