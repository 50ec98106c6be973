"""What a backbone's own classifier says about a class that is known by name.

Its rows are regressed on their classes' vectors. That gives any name a direction in feature space, which is worth
about as much as a labelled image or two.
"""

import warnings

import torch
from torch import Tensor

from tg_epistemic.backbones import Backbone
from tg_epistemic.knowledge import KnowledgeGraph, class_vectors
from tg_epistemic.nn.functional import normalize_rows
from tg_epistemic.nn.regression import predict_kernel_ridge, select_anchors
from tg_epistemic.training.linear import compute_class_means

_MAX_NAME_SAMPLE_COUNT = 5.0
_DECAY_EXPONENT = 2 / 3  # The power of a class's number of images by which its name's weight falls.


def name_prior(backbone: Backbone, knowledge: KnowledgeGraph, added_vectors: Tensor | None = None) -> Tensor | None:
    """A unit direction for each class, `[classes, num_features]`, for `fit_head`.

    It is `None` unless the backbone came with an ImageNet classifier and the knowledge was made from names.

    Args:
        backbone: Supplies the classifier.
        knowledge: The classes.
        added_vectors: The vectors of other classes. The result then has their directions, for `EGLayer.add_classes`.
    """
    classifier = backbone.classifier
    if classifier is None or not classifier.wnids or knowledge.vectors is None:
        return None
    with warnings.catch_warnings():  # A small vector file lacks many ImageNet words, which only weakens the prior.
        warnings.simplefilter("ignore")
        known = class_vectors(classifier.wnids, knowledge.vectors, optional=classifier.wnids, inherit=False).values
    named = known.any(1).nonzero().squeeze(1)
    if len(named) < 2:
        return None
    queries = knowledge.embeddings if added_vectors is None else torch.cat([knowledge.embeddings, added_vectors])
    used = named[select_anchors(known[named], queries)]
    rows = normalize_rows(classifier.weight - classifier.weight.mean(0)).cpu()
    predicted = normalize_rows(predict_kernel_ridge(known[used], rows[used], queries)[0])
    directions = normalize_rows(predicted - predicted[: len(knowledge)].mean(0))
    return directions if added_vectors is None else directions[len(knowledge) :]


def estimate_name_sample_count(predicted: Tensor, observed: Tensor) -> float:
    """How many examples a name counts for. It grows with the rows' agreement, so misleading names count for none."""
    return _MAX_NAME_SAMPLE_COUNT * float((predicted * normalize_rows(observed)).sum(1).mean().relu())


def synthesize_features(prior: Tensor, unlabelled: Tensor) -> Tensor:
    """A synthetic feature vector for each class: from the mean of the unlabelled ones, along its prior direction."""
    center = unlabelled.mean(0)
    return center + prior * (unlabelled - center).norm(dim=1).mean() / 2


def shift_along_prior(prior: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Moves each class's features along its prior direction."""
    counts = y.bincount(minlength=len(prior))
    means = compute_class_means(x, y, len(prior))
    offsets = means - means[counts > 0].mean(0)
    steps = (
        estimate_name_sample_count(prior[counts > 0], offsets[counts > 0])
        * offsets.norm(dim=1)
        / counts.clamp(min=1) ** _DECAY_EXPONENT
    )
    return torch.addcmul(x, steps[y].unsqueeze(1), prior[y])
