"""The layer's keyword options, and the checks of its other arguments."""

from dataclasses import dataclass, fields
from typing import Any, Self

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn.losses import ADJACENCY_LOSSES, DISTINCTNESS_LOSSES
from tg_epistemic.utils.messages import check_choice

MAX_DEFAULT_DENSE_CLASSES = 256
MAX_DENSE_CLASSES = 8192
SPARSE_NEIGHBOR_COUNT = 16
# They change the logits and have no tensor of their own, so a `state_dict` holds them.
FORMULA_OPTIONS = ("sigma", "channel_mean", "normalize", "sharing", "cosine")
_PAPER_DEFAULTS = {
    "scale": 1.0,
    "similarity": 0.0,
    "sharing": False,
    "cosine": True,
    "whiten": False,
    "embedding_channels": 0,
    "alpha2": 0.01,
    "neighbors": 0,
    "refresh_interval": 1,
}


@dataclass(frozen=True)
class EGOptions:
    """The keyword options of `EGLayer`.

    Attributes:
        sigma: A fixed bandwidth for the Gaussian kernel (Eq. 7-8). By default `2 sigma^2` is the median squared
            distance from a prototype to its nearest neighbour.
        channel_mean: Average the squared distance over the channels before dividing by a fixed `sigma`.
        normalize: Scale each feature vector to length 1 first. Aligned knowledge always does that.
        beta: The weight of the past in the memory (Eq. 5).
        scale: The sum of the weights of Eq. 3's cosine and of the prototype score. By default it depends on how the
            head is trained.
        similarity: The prototype score's weight over that of Eq. 3's cosine. So does its default.
        sharing: Pass messages between the classes, so that those with few samples learn from their neighbours.
        cosine: Make the prototype score a true cosine, by dividing by each query's own distance from the centre and
            not by the mean distance. That costs a second matrix product.
        whiten: Centre and partly whiten the class vectors of Eq. 3, so that related classes can be told apart.
        embedding_channels: The most channels that the default conv maps to. Wider class vectors are reduced to their
            principal components. 0 keeps their width.
        alignment: The loss on the amended edges: `bce` (Eq. 13), `l1` (Eq. 17) or `l2` (Eq. 18).
        regularizer: The loss on the aggregated prototypes: `l2` (Eq. 14) or `l1` (Eq. 19).
        alpha1: The weight of `alignment`; 0 turns it off.
        alpha2: The weight of `regularizer`; 0 turns it off.
        layers: The number of convs. All but the last keep the input's width, and are followed by a ReLU.
        neighbors: The edges kept for each node; 0 keeps all. The default is all up to 256 classes, and then 16.
        refresh_interval: For how many training steps the graph among the classes is held constant. With 1 it is
            rebuilt in every pass, and all edges have gradients.
        route: `blocks` gives the conv blocks of the graph's matrix, and `edges` gives it `EGLayer.query_graph`. The
            values are the same. `auto` takes the faster one that the conv supports.
        variant: `paper` chooses the paper's parts and defaults: queries send messages to the prototypes, the
            amendment is a matrix, Eq. 14 includes the diagonal, and there is no residual.
    """

    sigma: float | None = None
    channel_mean: bool = False
    normalize: bool = False
    beta: float = 0.9
    scale: float | None = None
    similarity: float | None = None
    sharing: bool = True
    cosine: bool = False
    whiten: bool = True
    embedding_channels: int = 32
    alignment: str = "bce"
    regularizer: str = "l2"
    alpha1: float = 1.0
    alpha2: float = 0.0
    layers: int = 1
    neighbors: int | None = None
    refresh_interval: int = 10
    route: str = "auto"
    variant: str = "default"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            expected: Any = field.type
            if not isinstance(value, expected) and not (type(value) is int and isinstance(0.0, expected)):
                raise ValueError(f"`{field.name}` must be {getattr(expected, '__name__', expected)} (got {value!r}).")
            if isinstance(value, int | float) and not 0 <= value < float("inf"):
                raise ValueError(f"`{field.name}` must be finite and not negative (got {value}).")
            if value == 0 and field.name in ("sigma", "scale", "layers", "refresh_interval"):
                raise ValueError(f"`{field.name}` must be positive (got {value}).")
        check_choice("alignment", self.alignment, ADJACENCY_LOSSES)
        check_choice("regularizer", self.regularizer, DISTINCTNESS_LOSSES)
        check_choice("route", self.route, ("auto", "blocks", "edges"))
        check_choice("variant", self.variant, ("default", "paper"))
        if self.variant == "paper" and self.neighbors:
            raise ValueError(
                f"The paper's variant has a complete graph, so `neighbors` must be 0 (got {self.neighbors})."
            )

    @classmethod
    def from_keywords(cls, **options: Any) -> Self:
        """As the constructor, with the variant's defaults, and an error that lists the options if one is unknown."""
        for name in options:
            check_choice("option", name, [field.name for field in fields(cls)])
        if options.get("variant") == "paper":
            options = _PAPER_DEFAULTS | {name: value for name, value in options.items() if value is not None}
        return cls(**options)

    def get_neighbor_count(self, class_count: int) -> int:
        """How many edges each node keeps; 0 for all."""
        neighbor_count = self.neighbors
        if neighbor_count is None:
            neighbor_count = SPARSE_NEIGHBOR_COUNT if class_count > MAX_DEFAULT_DENSE_CLASSES else 0
        if not neighbor_count and class_count > MAX_DENSE_CLASSES:
            raise ValueError(
                f"A complete graph is limited to {MAX_DENSE_CLASSES:,} classes (got {class_count:,}). "
                "The default EGLayer keeps each class's nearest neighbours instead."
            )
        return min(neighbor_count, class_count)


def check_layer_arguments(
    in_channels: int, knowledge: KnowledgeGraph, options: EGOptions, kernel: object = None, memory: object = None
) -> None:
    if in_channels < 1 and in_channels != -1:
        raise ValueError(f"`in_channels` must be the features' width or -1 (got {in_channels}).")
    class_count, width = knowledge.embeddings.shape
    if knowledge.aligned and in_channels not in (-1, width):
        raise ValueError(
            f"Aligned class vectors lie in the features' space, so `in_channels` must be their width {width} "
            f"(got {in_channels})."
        )
    if kernel is not None and (options.sigma is not None or options.channel_mean):
        raise ValueError("`sigma` and `channel_mean` set the default kernel. Set them on your own kernel instead.")
    if memory is not None:
        shape = list(getattr(getattr(memory, "prototypes", None), "shape", ()))
        if shape[:1] != [class_count] or (in_channels != -1 and shape[1:] != [in_channels]):
            raise ValueError(f"`memory` must have prototypes of the shape {[class_count, in_channels]} (got {shape}).")
