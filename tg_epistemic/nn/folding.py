"""The default layer's formula for inference, with all that does not depend on the queries multiplied out."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from tg_epistemic.nn.conv import EpistemicConv
from tg_epistemic.nn.conv.sparse_products import multiply_endpoints
from tg_epistemic.nn.edges import to_edge_index
from tg_epistemic.nn.graph import ClassGraph
from tg_epistemic.nn.kernel import BoundGaussian
from tg_epistemic.nn.scores import Classifier
from tg_epistemic.transforms.kernel import select_largest

_COLUMN_MULTIPLE = 32  # Matrix products are fastest at such widths.


class FoldedLayer(NamedTuple):
    """One matrix product gives the linear terms, the conv's map of the queries and, in a complete graph, Eq. 8."""

    center: Tensor
    weight: Tensor
    bias: Tensor
    widths: list[int]  # Of those three results, and of the padding.
    prototypes: Tensor  # The log of Eq. 8 is `x @ prototypes.T + log_bias + |x|^2 * norm_factor`.
    log_bias: Tensor
    norm_factor: Tensor
    messages: Tensor  # The conv's map of the prototypes, over the roots of their degrees.
    loop: Tensor
    class_vectors: Tensor  # Transposed, and times the weight of Eq. 3.
    neighbor_count: int

    def __call__(self, x: Tensor) -> Tensor:
        x = x - self.center
        logits, mapped, log_edges, _ = torch.addmm(self.bias, x, self.weight).split(self.widths, 1)
        if self.neighbor_count:
            sources = select_largest(logits, self.neighbor_count)[1]
            products = multiply_endpoints(x, self.prototypes, *to_edge_index(sources)).view_as(sources)
            log_edges = products + self.log_bias[sources]
        squared_norms = torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
        edges = torch.addcmul(log_edges, squared_norms, self.norm_factor).clamp(max=0).exp()
        if self.neighbor_count:
            messages = (edges.unsqueeze(1) @ self.messages[sources]).squeeze(1)
        else:
            messages = edges @ self.messages
        # Eq. 10 without its last factor, which is the same for all channels and so does not change the cosine.
        embedded = torch.addcmul(messages, mapped, (edges.sum(1, keepdim=True) + self.loop).rsqrt())
        length = torch.linalg.vector_norm(embedded, dim=1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
        return torch.addmm(logits, embedded / length, self.class_vectors)


def fold_layer(graph: ClassGraph, classifier: Classifier, conv: EpistemicConv) -> FoldedLayer | None:
    """`None` unless the kernel is Gaussian, the conv is a plain linear map, and the other terms are linear."""
    kernel = graph.kernel
    if not isinstance(kernel, BoundGaussian) or classifier.is_cosine or conv.bias is not None:
        return None
    if conv.out_channels is None or is_lazy(conv.lin.weight):
        return None
    conv_weight = conv.lin.weight.to(kernel.center)
    neighbor_count = graph.memory.neighbors.size(1)
    loop = graph.loop + 1
    prototypes = kernel.centered * (2 / kernel.width)
    log_bias = -kernel.squared_norms / kernel.width

    weights = [classifier.weight, loop * conv_weight, prototypes[: 0 if neighbor_count else None]]
    biases = [
        F.linear(kernel.center, weights[0], classifier.bias),
        weights[1] @ kernel.center,
        log_bias[: len(weights[2])],
    ]
    widths = [len(weight) for weight in weights]
    padding = -sum(widths) % _COLUMN_MULTIPLE
    return FoldedLayer(
        center=kernel.center,
        weight=F.pad(torch.cat(weights), (0, 0, 0, padding)).T,
        bias=F.pad(torch.cat(biases), (0, padding)),
        widths=[*widths, padding],
        prototypes=prototypes,
        log_bias=log_bias,
        norm_factor=-loop.new_ones(()) / kernel.width,
        messages=graph.prototypes @ conv_weight.T * graph.degree.rsqrt().unsqueeze(1),
        loop=loop,
        class_vectors=classifier.class_vectors,
        neighbor_count=neighbor_count,
    )
