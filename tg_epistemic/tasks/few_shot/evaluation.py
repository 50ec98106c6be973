"""Testing a learner on episodes of new classes."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from tg_epistemic.data.episodes import (
    EpisodeSampler,
    MixedEpisodes,
    sample_dirichlet_counts,
    shuffle_queries,
)
from tg_epistemic.data.few_shot_sets import Split
from tg_epistemic.data.pixels import DecodedImageDataset
from tg_epistemic.data.splits import sample_class_ranks
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.methods.few_shot.learners import Learner
from tg_epistemic.methods.few_shot.matching import compute_episode_accuracies
from tg_epistemic.nn import EGLayer
from tg_epistemic.tasks.datasets import Samples
from tg_epistemic.utils.seeding import create_generator
from tg_epistemic.utils.storage import compute_digest

NAME_SAMPLE_COUNT = 2.0  # The weight of the prototype predicted from a class's name, in examples.
_MAX_IMAGES_PER_BASE_CLASS = 100
_VALIDATION_EPISODES = 1000


@dataclass(frozen=True)
class Protocol:
    ways: int
    shots: Sequence[int]
    queries: int
    episodes: int
    imbalance: float | None = None  # The Dirichlet concentration of the queries' class proportions.

    def create_sampler(self, split: Samples, shots: int, imbalanced: bool = False) -> EpisodeSampler:
        """In an imbalanced episode one class may have all the queries."""
        queries = self.queries * (self.ways if imbalanced else 1)
        return EpisodeSampler(split.labels, split.classes, self.ways, shots, queries)

    def sample_mixed_episodes(self, split: Samples, shots: int, imbalanced: bool, seed: int) -> MixedEpisodes:
        episodes = self.create_sampler(split, shots, imbalanced).sample(self.episodes, create_generator(seed))
        counts = torch.full((self.episodes, self.ways), self.queries)
        if imbalanced and self.imbalance:
            counts = sample_dirichlet_counts(self.episodes, self.ways, self.ways * self.queries, self.imbalance, seed)
        return shuffle_queries(episodes, counts, create_generator(seed, 2))

    def format_setting(self, shots: int, *suffixes: str) -> str:
        return " ".join([f"{self.ways}-way {shots}-shot", *filter(None, suffixes)])


def sample_base_index(labels: Tensor) -> Tensor:
    """Returns the indices of the base-class images that estimate the class means."""
    return (sample_class_ranks(labels, create_generator(0)) < _MAX_IMAGES_PER_BASE_CLASS).nonzero().squeeze(1)


class EpisodeScores(NamedTuple):
    shots: int
    names: bool
    accuracies: Tensor  # One per episode.
    uncentered: Tensor | None = None  # One per episode, without centring.


class Validation:
    """Fixed 1-shot episodes of the validation classes."""

    def __init__(self, split: Split, pixels: DecodedImageDataset, protocol: Protocol, precision: str) -> None:
        self.split = split
        self.pixels = pixels
        self.precision = precision
        self.episodes = protocol.create_sampler(split, 1).sample(_VALIDATION_EPISODES, create_generator(0, 1))

    def compute_digest(self) -> str:
        return compute_digest(self.split.compute_digest(), self.episodes.query)

    @torch.no_grad()
    def compute_accuracies(self, learner: Learner, center: Tensor | None = None) -> list[float]:
        """Returns the accuracies without and with centring. `center` defaults to the validation features' mean."""
        x = learner.extract_features(self.pixels, self.precision)
        variants = x, x - (x.mean(0) if center is None else center)
        return [
            float(compute_episode_accuracies(variant, self.episodes, learner.metric, float(learner.get_scale())).mean())
            for variant in variants
        ]

    def compute_best_accuracy(self, learner: Learner) -> float:
        return round(max(self.compute_accuracies(learner)), 3)


class Evaluator:
    """Holds the base classes' mean feature and, with `knowledge`, their prototypes.

    The prototypes are stored in a new memory, whether or not the head has one, so that all heads are evaluated alike.
    """

    def __init__(self, learner: Learner, knowledge: KnowledgeGraph | None, validation: Validation) -> None:
        self.learner = learner
        self.precision = validation.precision
        labels = learner.base.labels
        index = sample_base_index(labels)
        x = learner.extract_features(learner.base.pixels, self.precision, index)
        self.center = x.mean(0)
        self.memory = None
        uncentered, centered = validation.compute_accuracies(learner, self.center)
        self.centered = centered > uncentered
        if knowledge is not None:
            self.memory = EGLayer(x.size(1), replace(knowledge, aligned=False))
            self.memory.fill_memory(x, labels[index])

    @torch.no_grad()
    def test(
        self, split: Samples, x: Tensor, vectors: Tensor | None, protocol: Protocol, seed: int
    ) -> Iterator[EpisodeScores]:
        rule = (self.learner.metric, float(self.learner.get_scale()))
        predicted = (
            None if self.memory is None or vectors is None else predict_prototypes(self.memory, split.classes, vectors)
        )
        for shots in protocol.shots:
            episodes = protocol.create_sampler(split, shots).sample(protocol.episodes, create_generator(seed))
            if shots:
                uncentered = compute_episode_accuracies(x, episodes, *rule)
                yield EpisodeScores(
                    shots,
                    False,
                    compute_episode_accuracies(x - self.center, episodes, *rule) if self.centered else uncentered,
                    uncentered,
                )
            if predicted is not None:
                center, prototypes = predicted
                yield EpisodeScores(
                    shots, True, compute_episode_accuracies(x - center, episodes, priors=NAME_SAMPLE_COUNT * prototypes)
                )


def predict_prototypes(head: EGLayer, names: Sequence[str], vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the head's mean prototype, and the centred prototype that `add_classes` predicts for each vector.

    Adding an episode's examples to these equals a call of `add_classes` for each episode. A class that the head
    already has, as in a transfer, keeps its prototype.
    """
    head = copy.deepcopy(head)
    known = head.knowledge.embeddings
    distances, nearest = torch.cdist(vectors, known, compute_mode="donot_use_mm_for_euclid_dist").min(1)
    center = head.prototypes.mean(0)
    prototypes = head.prototypes[nearest]
    is_new = distances > 0
    if is_new.any():
        head.add_classes(compress(names, is_new.tolist()), vectors[is_new])
        prototypes[is_new] = head.prototypes[len(known) :]
    return center, prototypes - center
