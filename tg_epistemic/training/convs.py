"""Fitting the conv of an `EGLayer` on fixed features, by one procedure for every conv."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tg_epistemic.nn import EGLayer, GateAmendment, MatrixAmendment
from tg_epistemic.utils.seeding import sample_permutation

_MAX_ROWS = 2048
_TARGET_GAIN = 30  # Eq. 3 ignores lengths. Long targets make the random initial weights a small part of the result.


@torch.enable_grad()
def fit_convs(head: EGLayer, x: Tensor, y: Tensor, iterations: int = 12) -> None:
    """Ridge regression from the embeddings of `x` to the class vectors of `y`, by L-BFGS from the present weights.

    A kernel, an amendment or a `class_conv` with weights of the user's is fitted along with the convs. The last is to
    predict each prototype from its neighbours.
    """
    assert head.scores is not None
    rows = sample_permutation(len(x), 0)[:_MAX_ROWS].to(x.device)
    x, y = x[rows], y[rows]
    graph_parameters = [
        parameter
        for part in (head.kernel, head.amendment, head.class_conv)
        if isinstance(part, nn.Module) and not isinstance(part, GateAmendment | MatrixAmendment)
        for parameter in part.parameters()
    ]
    with _cache_class_graph(head, enabled=not graph_parameters):
        with torch.no_grad():
            length = _TARGET_GAIN * head.embed(x).float().norm(dim=1).mean()
        conv_parameters = [parameter for conv in head.convs for parameter in conv.parameters()]
        parameters = [parameter for parameter in conv_parameters + graph_parameters if parameter.requires_grad]
        if not parameters or not length > 0:
            return
        initial = [parameter.detach().clone() for parameter in conv_parameters]
        penalty = x.var(0, correction=0).sum() / (len(x) * length**2)  # So it has no scale.
        optimizer = torch.optim.LBFGS(
            parameters, max_iter=iterations, tolerance_grad=0, tolerance_change=1e-4, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = (head.embed(x) / length - head.scores.class_vectors[y]).square().sum(1).mean()  # type: ignore[union-attr]
            for parameter, start in zip(conv_parameters, initial, strict=True):
                loss = loss + penalty * (parameter - start).square().sum()
            if next(head.class_conv.parameters(), None) is not None:
                errors = (head.estimate_prototypes() - head.prototypes)[y]
                loss = loss + errors.square().mean() / x.var(0, correction=0).mean().clamp(min=1e-30)
            loss.backward(inputs=parameters)
            return loss

        optimizer.step(compute_loss)
        optimizer.zero_grad()


@contextmanager
def _cache_class_graph(head: EGLayer, enabled: bool) -> Iterator[None]:
    previous, head.cached = head.cached, enabled
    try:
        head.train().eval()  # A change of mode discards the cached graph.
        yield
    finally:
        head.cached = previous
        head.train().eval()
