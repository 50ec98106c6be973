"""Saving and restoring the state of a training run."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tg_epistemic.nn import EGLayer
from tg_epistemic.utils.storage import read_tensors, write_tensors
from tg_epistemic.utils.weights import from_checkpoint_format, to_checkpoint_format

FORMAT_VERSION = 3
# The submodules of an EGLayer that had parameters in format 1, in the order in which it listed them.
_FORMAT_1_SUBMODULES = ("conv.", "later_convs.", "amendment.")


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file.

    Attributes:
        sections: The tensors, by section (`model`, `best` or `moments`) and then by name.
        position: JSON of the step, the best step and the validation scores.
        version: The file's format version.
    """

    sections: dict[str, dict[str, Tensor]]
    position: str
    version: int


def read_checkpoint(path: Path, broadcast: bool = False) -> Checkpoint | None:
    """Reads a checkpoint, or returns `None` if there is no file.

    Args:
        path: The file.
        broadcast: Whether rank 0 reads it for all processes, which then need no shared disk.
    """
    is_reader = not broadcast or torch.distributed.get_rank() == 0
    result = [_read_file(path) if is_reader and path.exists() else None]
    if broadcast:
        torch.distributed.broadcast_object_list(result, 0)
    return result[0]


def _read_file(path: Path) -> Checkpoint:
    tensors, metadata = read_tensors(path)
    version = metadata.get("format_version", "")
    if not version.isdecimal() or int(version) > FORMAT_VERSION or "position" not in metadata:
        raise ValueError(f"{path} is not a checkpoint of format {FORMAT_VERSION} or older. Is it from a newer release?")
    sections: dict[str, dict[str, Tensor]] = {"best": {}, "moments": {}}
    for key, value in tensors.items():
        section, name = (f"moments/{key}" if key[0].isdigit() else key).split("/", 1)
        sections.setdefault(section, {})[name] = value
    return Checkpoint(sections, metadata["position"], int(version))


class TrainingState:
    """The model, the optimiser, the step, and the weights with the best validation score so far."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer
        self.step = 0
        self.best_state: dict[str, Tensor] = {}
        self.best_step = 0
        self.scores: list[float] = []

    def record_score(self, score: float) -> None:
        """Appends a validation score, and copies the weights if it is the best."""
        self.scores.append(score)
        if score >= max(self.scores):
            self.best_state = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
            self.best_step = self.step

    def restore_best(self) -> None:
        """Loads the weights with the best validation score, if any score was recorded."""
        if self.best_state:
            self.model.load_state_dict(self.best_state)
            self.step = self.best_step

    def save(self, path: Path) -> None:
        """Writes the checkpoint atomically."""
        moments_by_kind: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self.model.named_parameters():
            for kind, value in self.optimizer.state.get(parameter, {}).items():
                moments_by_kind[kind][name] = value
        tensors: dict[str, Tensor] = {}
        for section, state in {"model": self.model.state_dict(), "best": self.best_state}.items():
            tensors |= {f"{section}/{name}": value for name, value in to_checkpoint_format(self.model, state).items()}
        for kind, moments in moments_by_kind.items():
            moments = moments if kind == "step" else to_checkpoint_format(self.model, moments)
            tensors |= {f"moments/{name}/{kind}": value for name, value in moments.items()}
        position = json.dumps([self.step, self.best_step, self.scores])
        write_tensors(path, tensors, format_version=str(FORMAT_VERSION), position=position)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads a checkpoint of any format."""
        self.model.load_state_dict(from_checkpoint_format(self.model, checkpoint.sections["model"]))
        self.best_state = from_checkpoint_format(self.model, checkpoint.sections["best"])
        self.step, self.best_step, self.scores = json.loads(checkpoint.position)
        names_by_index = dict(enumerate(self._get_format_1_names(checkpoint))) if checkpoint.version == 1 else None
        moments_by_kind: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in checkpoint.sections["moments"].items():
            name, kind = key.rsplit("/", 1)
            moments_by_kind[kind][name if names_by_index is None else names_by_index.get(int(name), name)] = value
        self._restore_moments(moments_by_kind)

    def _restore_moments(self, moments_by_kind: dict[str, dict[str, Tensor]]) -> None:
        """Restores the optimiser's state. A parameter that the file's release did not have starts without history."""
        step_counts = moments_by_kind.pop("step", {})
        for kind, saved_moments in moments_by_kind.items():
            moments = from_checkpoint_format(self.model, saved_moments)
            for name, parameter in self.model.named_parameters():
                # Fused optimisers assume that a moment has its parameter's strides.
                if name in moments and moments[name].shape == parameter.shape:
                    self.optimizer.state[parameter][kind] = torch.empty_like(parameter).copy_(moments[name])
                    if step_counts:  # A renamed parameter was updated at every step.
                        step_count = step_counts.get(name, torch.tensor(float(self.step)))
                        self.optimizer.state[parameter]["step"] = step_count.to(parameter.device)
                elif kind == "momentum_buffer" and parameter.requires_grad:  # Fused SGD needs all or none.
                    self.optimizer.state[parameter][kind] = torch.zeros_like(parameter)

    def _get_format_1_names(self, checkpoint: Checkpoint) -> list[str]:
        """Format 1 numbered the moments by parameter group, and within a group in the model's order."""
        groups = self.optimizer.param_groups
        group_indices = {parameter: index for index, group in enumerate(groups) for parameter in group["params"]}
        parameters = self.model.named_parameters()
        group_by_name = {name: group_indices[parameter] for name, parameter in parameters if parameter in group_indices}
        names = list(group_by_name)
        for prefix in (f"{name}." for name, module in self.model.named_modules() if isinstance(module, EGLayer)):
            indices = [index for index, name in enumerate(names) if name.startswith(prefix)]
            reordered = [name for child in _FORMAT_1_SUBMODULES for name in names if name.startswith(prefix + child)]
            if reordered and (scale := f"{prefix}classifier.log_scale") in checkpoint.sections["model"]:
                # The layer no longer has this parameter. It had a learning rate of its own whenever the gates had.
                has_own_rate = group_by_name[reordered[-1]] != group_by_name[reordered[0]]
                group_by_name[scale] = -1 if has_own_rate else group_by_name[reordered[0]]
                reordered.append(scale)
            names[min(indices, default=0) : max(indices, default=-1) + 1] = reordered
        group_order = list(dict.fromkeys(group_by_name[name] for name in names))
        return sorted(names, key=lambda name: group_order.index(group_by_name[name]))
