"""Loading weight files, and storing weights under names that stay valid when transformers renames its modules."""

import argparse
import copy
import pickle
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.seeding import fork_seeded_rng
from tg_epistemic.utils.storage import PathLike, read_tensors

_CONTAINER_KEYS = ("teacher", "state_dict", "model")  # As DINO, iBOT, SMKD and timm save them.
_WRAPPER_PREFIXES = ("module.", "backbone.", "network.", "model.")


def load_weights(network: nn.Module, path: PathLike, optional_names: Collection[str] = ()) -> None:
    """Loads a safetensors or PyTorch file into `network`. No code in the file is run.

    Args:
        network: The module to load into.
        path: The file. It must have every tensor of `network`, and may have others.
        optional_names: The names of tensors that the file may lack.
    """
    content = _read_state_dict(Path(path))
    saved = {_strip_prefixes(name): value for name, value in content.items() if isinstance(value, Tensor)}
    state = network.state_dict()
    try:
        saved = from_checkpoint_format(network, saved)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit the backbone: its tensors have other shapes.") from error
    mismatched_names = []
    for name, current in state.items():
        value = saved.get(_strip_prefixes(name))
        if value is not None and value.shape == current.shape:
            state[name] = value
        elif name not in optional_names:
            mismatched_names.append(name)
    if mismatched_names:
        raise ValueError(
            f"{path} does not fit the backbone. It lacks, or has another shape for, "
            f"{format_items(mismatched_names, 3)}."
        )
    network.load_state_dict(state)


def to_checkpoint_format(network: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts the tensors of the transformers models in `network` to the names and shapes of `save_pretrained`.

    transformers changes its in-memory names between releases, and converts only from that format.
    """
    converted = dict(tensors)
    for prefix, model in _find_transformers_models(network):
        from transformers.core_model_loading import revert_weight_conversion

        model_tensors = revert_weight_conversion(model, _pop_prefixed(converted, prefix))
        converted |= {prefix + name: value for name, value in model_tensors.items()}
    return converted


def from_checkpoint_format(network: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Inverts `to_checkpoint_format`. Tensors that already have the in-memory names are unchanged."""
    converted = dict(tensors)
    for prefix, model in _find_transformers_models(network):
        model_tensors = _pop_prefixed(converted, prefix)
        if not model_tensors.keys() <= model.state_dict().keys():
            with fork_seeded_rng(0), _silence_transformers():
                loaded_model, report = type(model).from_pretrained(
                    None, config=copy.deepcopy(model.config), state_dict=model_tensors, output_loading_info=True
                )
            state = loaded_model.state_dict()
            model_tensors = {name: state[name] for name in state.keys() - set(report["missing_keys"])}
        converted |= {prefix + name: value for name, value in model_tensors.items()}
    return converted


def _find_transformers_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the outermost transformers models with their key prefixes, without importing transformers."""
    if hasattr(module, "save_pretrained") and hasattr(module, "base_model_prefix"):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _find_transformers_models(child, f"{prefix}{name}.")


def _pop_prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppresses the report on missing and unused keys, which the caller checks itself."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if path.suffix.lower() == ".safetensors":
        return read_tensors(path)[0]
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or holds more than weights. Save it as a state_dict.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a state_dict (got a {type(content).__name__}).")
    return next((content[key] for key in _CONTAINER_KEYS if isinstance(content.get(key), dict)), content)


def _strip_prefixes(name: str) -> str:
    for prefix in _WRAPPER_PREFIXES:
        name = name.removeprefix(prefix)
    return name
