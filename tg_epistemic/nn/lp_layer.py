from typing import Any

import torch
from torch import Tensor, nn

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn.buffers import StatefulModule, decode_json, encode_json
from tg_epistemic.nn.checks import check_features, select_labelled_rows
from tg_epistemic.nn.class_order import check_classes, describe_classes
from tg_epistemic.nn.class_vectors import whiten_vectors
from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.nn.losses import Criterion, compute_supervised_loss
from tg_epistemic.nn.migration import FORMAT_VERSION, migrate_lp_state, replace_entries
from tg_epistemic.nn.regression import fit_ridge

_INITIAL_SCALE = 16.0


class CosineClassifier(StatefulModule):
    """Eq. 3: the scaled cosines with fixed class vectors."""

    class_vectors: Tensor
    base_scale: Tensor

    def __init__(self, vectors: Tensor, scale: float, learn_scale: bool) -> None:
        super().__init__()
        self.register_buffer("class_vectors", normalize_rows(vectors))
        self.register_buffer("base_scale", torch.tensor(float(scale), dtype=vectors.dtype))
        # Relative to `base_scale`, so that weight decay does not pull the scale towards 1.
        self.log_scale = nn.Parameter(torch.zeros(())) if learn_scale else None

    def reset_parameters(self) -> None:
        if self.log_scale is not None:
            nn.init.zeros_(self.log_scale)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.base_scale if self.log_scale is None else self.base_scale * self.log_scale.exp()
        return normalize_rows(x) @ self.class_vectors.T * scale


class LPLayer(nn.Module):
    r"""The paper's baseline (Eq. 2-3): a linear map into the class vectors' space, and cosines with them.

    $$\text{logit}_k = s \cos(\mathbf{W} x, z_k)$$

    Args:
        in_channels: The width of the features.
        knowledge: The classes.
        scale: A fixed $s$. By default it is learned. `scale=1.0, whiten=False` gives the paper's equations.
        whiten: Centre and partly whiten the class vectors, as `EGLayer` does.
        device: As in `nn.Linear`. The default is the device of the class vectors.
        dtype: As in `nn.Linear`.

    Shapes:
        - input: `[..., in_channels]`
        - output: logits `[..., classes]`
    """

    def __init__(
        self,
        in_channels: int,
        knowledge: KnowledgeGraph,
        scale: float | None = None,
        whiten: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._class_description = describe_classes(knowledge)
        self.in_channels = in_channels
        self.knowledge = knowledge
        self.lin = nn.Linear(in_channels, knowledge.embeddings.size(1), bias=False)
        vectors = whiten_vectors(knowledge.embeddings) if whiten else knowledge.embeddings
        self.classifier = CosineClassifier(vectors, scale or _INITIAL_SCALE, learn_scale=scale is None)
        self.to(device=device or knowledge.embeddings.device, dtype=dtype or torch.get_default_dtype())

    def reset_parameters(self) -> None:
        """Initialises the linear map and the scale again."""
        self.lin.reset_parameters()
        self.classifier.reset_parameters()

    def embed(self, x: Tensor) -> Tensor:
        """The features `[..., in_channels]` in the class vectors' space."""
        check_features(x, self.in_channels)
        return self.lin(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.embed(x)).to(self.lin.weight.dtype)

    def loss(
        self, logits: Tensor, y: Tensor, features: Tensor | None = None, *, criterion: Criterion = None, **keywords: Any
    ) -> Tensor:
        """Cross-entropy. It takes the arguments of `EGLayer.loss`, so that the heads can be swapped."""
        return compute_supervised_loss(logits, y, criterion, **keywords)

    @torch.no_grad()
    def warm_start(self, x: Tensor, y: Tensor) -> None:
        """Sets the linear map by ridge regression from the features to their classes' vectors.

        Args:
            x: Features, `[samples, in_channels]`.
            y: Class indices, `[samples]`.
        """
        vectors = self.classifier.class_vectors
        x, y = select_labelled_rows(x, y, self.in_channels, len(vectors))
        self.lin.weight.copy_(fit_ridge(x.to(vectors), vectors[y]))

    def get_extra_state(self) -> Tensor:
        return encode_json({"format_version": FORMAT_VERSION} | self._class_description)

    def set_extra_state(self, state: Tensor) -> None:
        """It was checked before any weight was loaded."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state = replace_entries(state_dict, prefix, lambda saved: migrate_lp_state(saved, self.knowledge))
        if "_extra_state" in state:
            check_classes(decode_json(state["_extra_state"]), self._class_description)
        super()._load_from_state_dict(state_dict, prefix, *args)
