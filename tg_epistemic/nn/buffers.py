"""How the layer's parts keep and load their state."""

import json
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class StatefulModule(nn.Module):
    """A module whose own buffers stay in at least float32, and whose `resizable` buffers load in any shape."""

    resizable: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            converted = getattr(self, name)
            if converted.dtype in (torch.float16, torch.bfloat16):
                setattr(self, name, buffer.to(converted.device, torch.float32))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self.resizable:
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, getattr(self, name).new_empty(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setattr__(self, name: str, value: Any) -> None:
        # A buffer that was made under inference_mode could never again take part in training.
        if isinstance(value, Tensor) and not torch.compiler.is_compiling() and value.is_inference():
            with torch.inference_mode(False):
                value = value.clone()
        super().__setattr__(name, value)


def encode_json(value: Any) -> Tensor:
    """JSON as bytes, so that a `state_dict` holds only tensors."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def decode_json(encoded: Tensor) -> Any:
    return json.loads(bytes(encoded.tolist()))
