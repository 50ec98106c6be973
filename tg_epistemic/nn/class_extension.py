"""Added classes: prototypes predicted from their names, and the factor that lets inexact prototypes compete."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn.functional import divide_or_zero, normalize_rows
from tg_epistemic.nn.memory import MemoryState
from tg_epistemic.nn.metric import Metric
from tg_epistemic.nn.propagation import DGP, regress_rows
from tg_epistemic.nn.regression import predict_kernel_ridge, select_anchors
from tg_epistemic.utils.seeding import fork_seeded_rng


@dataclass(frozen=True)
class ExtensionConstants:
    name_sample_count: float = 2.0  # How many examples a prototype that is predicted from a name counts for.
    max_gain: float = 2.0  # Above it, random cosines start to win.
    max_measured_classes: int = 512


CONSTANTS = ExtensionConstants()


def check_new_classes(
    knowledge: KnowledgeGraph, names: list[str], embeddings: Tensor, directions: Tensor | None, channels: int
) -> None:
    shape = [len(names), knowledge.embeddings.size(1)]
    if list(embeddings.shape) != shape:
        raise ValueError(f"`embeddings` must have the shape {shape} (got {list(embeddings.shape)}).")
    if directions is not None and (directions.shape != (len(names), channels) or not directions.isfinite().all()):
        raise ValueError(
            f"`directions` must be finite, of the shape {[len(names), channels]} (got {list(directions.shape)})."
        )
    # The constructor refuses repeated names and vectors.
    KnowledgeGraph(knowledge.names + names, torch.cat([knowledge.embeddings, embeddings.to(knowledge.embeddings)]))


def predict_prototypes(
    knowledge: KnowledgeGraph,
    memory: MemoryState,
    metric: Metric,
    names: list[str],
    embeddings: Tensor,
    directions: Tensor | None,
    name_sample_count: float,
) -> tuple[Tensor, Tensor]:
    """The new classes' prototypes, and their statistics for `compute_gains`.

    Kernel ridge regression predicts each one's direction from its vector, and so does DGP if the hierarchy has the
    class. Given `directions` replace both.
    """
    prototypes = memory.prototypes
    known = memory.is_present.nonzero().squeeze(1)
    center = prototypes[known].mean(0)
    radius = (prototypes[known] - center).norm(dim=1).mean()
    known_directions = normalize_rows(prototypes[known] - center)
    vectors = knowledge.embeddings.to(prototypes)[known]
    anchors = select_anchors(vectors, embeddings)
    predicted, left_out = map(
        normalize_rows, predict_kernel_ridge(vectors[anchors], known_directions[anchors], embeddings)
    )
    if directions is None:
        directions = predicted + _predict_by_hierarchy(knowledge, known, known_directions, names)
    directions = normalize_rows(directions.to(prototypes))

    # Classes that are added together share their statistics, or else their gains would decide among them.
    sample = slice(None, None, -(-len(anchors) // CONSTANTS.max_measured_classes))
    rows = anchors[sample]
    name_cosine = (left_out[sample] * known_directions[rows]).sum(1).mean()
    name_rival = torch.cat([(block @ known_directions.T).amax(1) for block in directions.split(1024)]).mean()
    example_rival = (known_directions[rows] @ known_directions.T).scatter(1, rows.unsqueeze(1), -1).amax(1).mean()
    # The scores are cosines in the metric, which damps the differences between classes more than it damps the noise.
    offsets = (prototypes[known] - center) * metric.channel_scale
    noise = divide_or_zero(metric.estimate_squared_norm(memory.variances), (metric(offsets) * offsets).sum(1).mean())
    statistics = torch.stack([name_cosine, name_rival, example_rival, noise.where(noise > 0, 1)]).clamp(min=0.1)
    statistics = torch.cat([statistics, statistics.new_tensor([name_sample_count])])
    return center + radius * directions, statistics.expand(len(names), -1)


def compute_gains(statistics: Tensor, counts: Tensor) -> Tensor:
    """The factor on each added class's cosine, given its number of samples, the name's included.

    An inexact prototype has a lower cosine with its own samples than an exact one. With too small a gain the class
    loses them to its nearest trained class, the rival, and with too large a one it takes the rival's. The gain is the
    geometric mean of those limits, but leaves the rival half of its margin. It tends to 1 as examples arrive.
    """
    name_cosine, name_rival, example_rival, noise, name_count = statistics.unbind(1)
    examples = (counts - name_count).clamp(0, 1000)
    length = (name_count**2 + 2 * name_count * examples * name_cosine + examples**2 + examples * noise).sqrt()
    own = name_count * name_cosine + examples
    rival = name_count * name_rival + examples * example_rival
    balanced = (example_rival / (own * rival)).sqrt()
    harmless = (1 + example_rival) / (2 * rival)
    return (length * balanced.minimum(harmless)).clamp(max=CONSTANTS.max_gain)


def resolve_example_labels(y: Tensor, example_count: int, old_count: int, new_count: int) -> Tensor:
    """Labels for examples of new classes, whether they count from the first new class or from the first of all."""
    if y.shape != (example_count,) or y.is_floating_point():
        raise ValueError(f"`y` must be {example_count} integer labels (got {y.dtype} {list(y.shape)}).")
    y = y.long()
    is_relative = ((y >= 0) & (y < new_count)).all()
    is_absolute = ((y >= old_count) & (y < old_count + new_count)).all()
    if is_relative and is_absolute and example_count:
        raise ValueError(
            "The labels in `y` fit both the new names and the extended head. Add the classes first, then pass the "
            "examples to `head.update` with the extended head's labels."
        )
    if not is_relative and not is_absolute:
        raise ValueError(
            f"Examples must be of the new classes: labels 0 to {new_count - 1}, or {old_count} to "
            f"{old_count + new_count - 1}."
        )
    return y + old_count if is_relative else y


def _predict_by_hierarchy(knowledge: KnowledgeGraph, known: Tensor, directions: Tensor, names: list[str]) -> Tensor:
    """DGP's unit directions for the `names` that the hierarchy has, and zeros for the others."""
    predicted = directions.new_zeros(len(names), directions.size(1))
    hierarchy = knowledge.hierarchy
    if hierarchy is None or knowledge.hierarchy_embeddings is None:
        return predicted
    if inside := [index for index, name in enumerate(names) if name in hierarchy]:
        nodes = knowledge.hierarchy_embeddings.to(directions)
        with torch.inference_mode(False), fork_seeded_rng(0):
            model = DGP(nodes.size(1), directions.size(1), hierarchy, min(2048, 8 * len(known))).to(directions)
            known_nodes = hierarchy.index(knowledge.names[index] for index in known.tolist())
            regress_rows(model, nodes.clone(), known_nodes, directions.clone())
        predicted[inside] = model(nodes, hierarchy.index(names[index] for index in inside))
    return predicted
