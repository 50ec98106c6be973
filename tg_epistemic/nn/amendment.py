"""The global graph, and the amendment of the local graph towards it (Eq. 11 and 13)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn.buffers import StatefulModule
from tg_epistemic.nn.edges import Edges
from tg_epistemic.nn.kernel import BoundKernel, Kernel, find_strongest_neighbors
from tg_epistemic.nn.losses import adjacency_loss

Amendment = Callable[[Tensor, Tensor], Tensor]
GATE_OFFSET = 3.0  # sigmoid(3)^2 = 0.91. Edges between noisy prototypes say little that is not in the prototypes.


class GateAmendment(nn.Module):
    r"""The default amendment: each class has a learned gate $g$ between 0 and 1.

    $$a'_{ij} = (1 - g_i g_j) \, a^s_{ij} + g_i g_j \, a_{ij}$$

    Here $a^s$ is the local edge and $a$ the global one. The result stays between 0 and 1, and can gain edges that only
    the global graph has. An edge starts nine tenths of the way to the global one.

    Args:
        num_classes: The number of gates.

    Shapes:
        - `local`, `target` and the output: `[classes, classes]`, or `[classes, k]` with `sources` of that shape.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.gates = nn.Parameter(torch.zeros(num_classes))  # Relative to the offset, to which weight decay pulls.

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gates)

    def forward(self, local: Tensor, target: Tensor, sources: Tensor | None = None) -> Tensor:
        gates = torch.sigmoid(self.gates.to(local.dtype) + GATE_OFFSET)
        return local.lerp(target, gates.unsqueeze(1) * Edges(local, sources).gather_sources(gates))


class MatrixAmendment(nn.Module):
    r"""The paper's amendment, $A' = W_a A^s$. The learned matrix $W_a$ starts as the identity.

    Args:
        num_classes: The size of the matrix.

    Shapes:
        - `local`, `target` and the output: `[classes, classes]`.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(num_classes))

    def reset_parameters(self) -> None:
        nn.init.eye_(self.weight)

    def forward(self, local: Tensor, target: Tensor) -> Tensor:
        return self.weight.to(local.dtype) @ local


class GlobalGraph(StatefulModule):
    """The knowledge graph's edges: all of them, or each class's `k` strongest.

    Unless the knowledge has edges, Eq. 7 makes them from the class vectors, with `kernel` if that is given.
    """

    resizable = ("weight", "sources")
    weight: Tensor
    sources: Tensor

    def __init__(self, knowledge: KnowledgeGraph, k: int, sigma: float | None, kernel: Kernel | None) -> None:
        super().__init__()
        z = knowledge.embeddings
        sources = torch.zeros(len(z), 0, dtype=torch.long)
        if kernel is not None and knowledge.edges is None:
            bound = BoundKernel(kernel, z, torch.ones_like(z[:, 0], dtype=torch.bool))
            if k:
                weight, sources = find_strongest_neighbors(bound, torch.arange(len(z), device=z.device), k)
            else:
                weight = bound(z)
            weight = weight.detach() / weight.detach().max().clamp(min=1)
        elif k:
            sources, weight = knowledge.neighbors(k, sigma)
        else:
            weight = knowledge.adjacency(sigma)
        self.register_buffer("weight", weight)
        self.register_buffer("sources", sources)

    def forward(self, local: Edges) -> tuple[Edges, Edges]:
        """The local and the global graph, with the same `sources`."""
        if local.sources is None:
            return local, Edges(self.weight)
        # A global edge that the local graph has too goes to the local graph's column.
        is_same = local.sources.unsqueeze(2) == self.sources.unsqueeze(1)
        common = (is_same * self.weight.unsqueeze(1)).sum(2)
        sources = torch.cat([local.sources, self.sources], 1)
        target = Edges(torch.cat([common, self.weight * ~is_same.any(1)], 1), sources)
        padded = torch.cat([local.weight, torch.zeros_like(self.weight)], 1)
        return Edges(padded, sources), target.with_loops(torch.ones_like(common[:, 0]))


def amend_edges(amendment: Amendment, local: Edges, target: Edges) -> Edges:
    """Eq. 11."""
    sources = (local.sources,) if isinstance(amendment, GateAmendment) else ()
    weight = amendment(local.weight, target.weight, *sources)
    if weight.shape != local.weight.shape:
        raise ValueError(f"`amendment` must give weights {list(local.weight.shape)} (got {list(weight.shape)}).")
    return local.with_weight(weight)


def compute_amendment_loss(amendment: Amendment, amended: Edges, target: Edges, mask: Tensor, kind: str) -> Tensor:
    """Eq. 13. A matrix's product is unbounded, so it has the paper's sigmoid. Otherwise only edges in `mask` count."""
    if isinstance(amendment, MatrixAmendment):
        return adjacency_loss(amended.weight, target.weight, kind, sigmoid=True)
    return adjacency_loss(amended.weight, target.weight, kind, weight=mask)
