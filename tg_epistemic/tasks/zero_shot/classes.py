"""The seen and unseen classes: their samples, their hierarchy nodes, and the seen classes' classifier."""

import os
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tg_epistemic.backbones import Classifier
from tg_epistemic.data.feature_sets import select_classes
from tg_epistemic.data.splits import sample_class_ranks, sample_holdout_mask
from tg_epistemic.knowledge import Hierarchy, wordnet
from tg_epistemic.knowledge.names import apply_descriptions, find_collisions, select_descriptions
from tg_epistemic.knowledge.vectors import get_vectors_name
from tg_epistemic.methods.taxonomy import ZeroShot
from tg_epistemic.tasks.datasets import Samples
from tg_epistemic.tasks.inputs import Inputs
from tg_epistemic.training.linear import fit_logistic_regression
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.seeding import create_generator


class SeenSamples(NamedTuple):
    """The training, calibration and test splits of the seen classes. Calibration sets the seen-class offset."""

    training: Samples
    calibration: Samples
    test: Samples

    @classmethod
    def split(cls, samples: Samples, groups: Tensor, test: Samples | None, seed: int) -> Self:
        """A half and two quarters of each class; or four fifths and a fifth, if the `test` samples are given."""
        if test is not None:
            is_held_out = sample_holdout_mask(samples.labels, 0.2, create_generator(seed), groups)
            return cls(samples.subset(~is_held_out), samples.subset(is_held_out), test)
        fold = sample_class_ranks(samples.labels, create_generator(seed), groups) % 4
        return cls(samples.subset(fold % 3 == 0), samples.subset(fold == 1), samples.subset(fold == 2))


class ClassPartition:
    """The seen and unseen classes. All properties are lazy, so a hierarchy is built only if a method requires it.

    Args:
        inputs: The run's inputs.
        unseen: The test classes, as the data name them.
        sampled_seen: The seen classes that have samples, as the data name them.
        hierarchy: The user's hierarchy. The default is ImageNet's, or none if the class vectors are given.
    """

    def __init__(self, inputs: Inputs, unseen: list[str], sampled_seen: list[str], hierarchy: Hierarchy | None) -> None:
        self.inputs = inputs
        self.unseen = unseen
        self.sampled_seen = sampled_seen
        self.has_classifier = (
            True  # Whether methods get a classifier of seen classes. If not, `seen` is `sampled_seen`.
        )
        self.hierarchy = hierarchy or (inputs.given_knowledge.hierarchy if inputs.given_knowledge else None)
        self.has_vectors = inputs.given_knowledge is not None and not inputs.aligned
        self.has_hierarchy = self.hierarchy is not None or not self.has_vectors
        self.load_graph = cache(self._build_graph)

    @cached_property
    def pretrained(self) -> tuple[str, ...]:
        """The classes that the backbone has a classifier for. A text tower can make one for ImageNet's."""
        if self.has_vectors or (backbone := self.inputs.backbone) is None:
            return ()
        if self.inputs.aligned:
            return () if self.sampled_seen else wordnet.get_imagenet_ids()
        return backbone.classifier.wnids if backbone.classifier else ()

    @cached_property
    def nodes(self) -> dict[str, str]:
        """The node of each class of the data. A class is a node's name, or stands for a WordNet id."""
        names = [*self.unseen, *self.sampled_seen]
        hierarchy = self.hierarchy
        descriptions = apply_descriptions(names, self.inputs.experiment.descriptions)

        def find_node(name: str) -> str:
            if (
                hierarchy and (name in hierarchy or not any(map(wordnet.is_id, hierarchy.names)))
            ) or not self.has_hierarchy:
                return name
            description = descriptions[name]
            return wordnet.resolve_id(
                description if wordnet.is_id(description) or wordnet.is_sense(description) else name
            )

        nodes = list(map(find_node, names))
        nodes = [hierarchy.names[i] for i in hierarchy.index(nodes).tolist()] if hierarchy else nodes
        if duplicates := find_collisions(names, nodes):
            raise ValueError(f"The seen and unseen classes must be disjoint (got {format_items(duplicates)} in both).")
        return dict(zip(names, nodes, strict=True))

    @cached_property
    def pretrained_rows(self) -> dict[str, int]:
        """The backbone classifier's row for each seen node; empty if it lacks a class of `sampled_seen`."""
        hierarchy = self.hierarchy
        unseen = {self.nodes[name] for name in self.unseen}
        rows = {
            hierarchy.names[int(hierarchy.index([wnid]))] if hierarchy else wnid: row
            for row, wnid in enumerate(self.pretrained)
            if hierarchy is None or wnid in hierarchy
        }
        rows = {node: row for node, row in rows.items() if node not in unseen}
        return rows if all(self.nodes[name] in rows for name in self.sampled_seen) else {}

    @cached_property
    def seen(self) -> list[str]:
        """The seen classes in the order of the logits, under the data's names where it has them."""
        if not self.has_classifier or not self.pretrained_rows:
            if self.has_classifier and not self.sampled_seen:
                raise ValueError(
                    "The backbone has no ImageNet classifier whose classes are in the hierarchy. "
                    "Pass `seen`, with samples of seen classes."
                )
            return self.sampled_seen
        names = {node: name for name, node in self.nodes.items()}
        return [names.get(node, node) for node in self.pretrained_rows]

    def get_wordnet_ids(self) -> list[str]:
        """Of the unseen classes, or their nodes' names where they have none."""
        aliases = self.hierarchy.wnids if self.hierarchy else {}
        return [aliases.get(self.nodes[name], self.nodes[name]) for name in self.unseen]

    def create_taxonomy_loader(
        self, training: Samples | None, steps: int, lr: float, seed: int
    ) -> Callable[[bool], ZeroShot]:
        """Gives the zero-shot problem with the hierarchy's edges, or on the classes alone."""
        seen, unseen = ([self.nodes.get(name, name) for name in names] for names in (self.seen, self.unseen))
        # A word-vector file tells classes of one name apart by their glosses, so its vectors depend on all the nodes.
        requires_all_nodes = self.hierarchy is not None or os.path.isfile(
            get_vectors_name(self.inputs.experiment.vectors) or ""
        )
        classifier = cache(lambda: self._fit_classifier(training, seed))

        @cache
        def load_taxonomy(edges: bool) -> ZeroShot:
            hierarchy, vectors = self.load_graph(edges or requires_all_nodes)
            return ZeroShot(hierarchy, vectors, seen, classifier().weight, classifier().bias, unseen, steps, seed, lr)

        return load_taxonomy

    def _build_graph(self, edges: bool) -> tuple[Hierarchy, Tensor]:
        names = [*self.seen, *self.unseen]
        experiment = self.inputs.experiment
        nodes = [self.nodes.get(name, name) for name in names]
        if self.hierarchy is not None:
            hierarchy = self.hierarchy
        elif edges and self.has_hierarchy:
            hierarchy = Hierarchy.imagenet([*self.pretrained, *self.nodes.values()])
        else:
            hierarchy = Hierarchy.from_edges([], nodes)
        if not self.has_vectors or (knowledge := self.inputs.given_knowledge) is None:
            descriptions = select_descriptions(hierarchy.names, experiment.descriptions)
            return hierarchy, hierarchy.vectors(experiment.vectors, descriptions, nodes)
        if hierarchy is knowledge.hierarchy and knowledge.hierarchy_embeddings is not None:
            return hierarchy, knowledge.hierarchy_embeddings
        known = select_classes(knowledge, names).embeddings  # The other nodes only pass messages on.
        return hierarchy, known.new_zeros(len(hierarchy), known.size(1)).index_copy(0, hierarchy.index(nodes), known)

    def _fit_classifier(self, training: Samples | None, seed: int) -> Classifier:
        inputs = self.inputs
        if inputs.aligned:
            text = inputs.load_knowledge(self.seen)
            return Classifier(
                text.zero_shot_scale * torch.nn.functional.normalize(text.embeddings), torch.zeros(len(text))
            )
        if self.pretrained_rows and inputs.backbone is not None and (known := inputs.backbone.classifier):
            rows = torch.tensor(list(self.pretrained_rows.values()))
            return Classifier(known.weight[rows], known.bias[rows])
        assert training is not None
        fitted = fit_logistic_regression(inputs.load_features(training), training.labels, len(self.seen), seed)
        return Classifier(fitted.weight.detach(), fitted.bias.detach())
