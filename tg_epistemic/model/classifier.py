"""An image classifier made of a frozen backbone and an `EGLayer`."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tg_epistemic.backbones import Backbone
from tg_epistemic.data.directories import find_images, read_class_folders, read_splits
from tg_epistemic.data.duplicates import count_duplicates, find_duplicate_groups
from tg_epistemic.data.encoding import Encoders
from tg_epistemic.data.features import extract_features
from tg_epistemic.data.splits import sample_holdout_mask
from tg_epistemic.knowledge import Hierarchy, TextTower
from tg_epistemic.knowledge.names import check_descriptions, normalize_name, to_name_list
from tg_epistemic.knowledge.vectors import Vectors, resolve_vector_source
from tg_epistemic.model import files as model_files
from tg_epistemic.model.evaluation import Evaluation
from tg_epistemic.nn import EGLayer, confidence
from tg_epistemic.training.calibration import HOLDOUT_FRACTION, Calibration, fit_calibrated
from tg_epistemic.training.fitting import fit_head
from tg_epistemic.training.heads import predict_logits
from tg_epistemic.training.name_prior import name_prior
from tg_epistemic.utils.messages import check_positive, format_items
from tg_epistemic.utils.seeding import create_generator, fork_seeded_rng
from tg_epistemic.utils.storage import PathLike

Images = PathLike | Iterable[PathLike]
DEFAULT_BACKBONE = "open_clip/ViT-B-32-quickgelu/openai"
UNCALIBRATED = Calibration(threshold=0.0, temperature=1.0)  # No confidence is negative, so no image is unknown.
_MIN_CACHED_IMAGES = 5  # For fewer, hashing the weights for the cache key takes longer than encoding.
_EXPLANATION_BATCH_SIZE = 1024


class Prediction(NamedTuple):
    """The prediction for one image.

    Attributes:
        path: The image file.
        classes: The top classes and their probabilities, given that the image is of a known class.
        unknown: Whether the image is probably of no known class.
        drew_on: The result of `EGLayer.explain`: the prototypes with the largest weights.
    """

    path: str
    classes: dict[str, float]
    unknown: bool
    drew_on: dict[str, float]


@dataclass
class ImageClassifier:
    """A frozen backbone, an `EGLayer` and its calibration. Create one with `fit`, `from_names` or `load`.

    Attributes:
        backbone: The image network.
        head: The classifier on its features.
        calibration: The softmax temperature, and the threshold for "unknown".
        precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware supports it.
        evaluations: After `fit`, the accuracy on images that the head was not trained on. The keys are `val` and
            `test` if the directory has those splits, and otherwise `held-out`. They are not saved.
        duplicate_count: After `fit`, the number of training images that are exact or near duplicates of another.
            Duplicates stay on one side of every split that `fit` makes. The count is not saved.
    """

    backbone: Backbone
    head: EGLayer
    calibration: Calibration
    precision: str = "auto"
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    duplicate_count: int = 0

    @classmethod
    def fit(
        cls,
        directory: PathLike,
        hierarchy: Hierarchy | None = None,
        seed: int = 0,
        classes: Sequence[str] = (),
        layer: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Trains on `directory/<class>/`, or on `directory/train/<class>/` if it is split.

        With a vision-language backbone, an empty class directory is a class that is known by its name alone.

        Args:
            directory: The images. The names of the subdirectories are the class names.
            hierarchy: If given, the knowledge graph's edges come from it.
            seed: The same seed gives the same model.
            classes: Further classes that are known by name alone.
            layer: Keyword arguments for the `EGLayer`.
            **options: Keyword arguments for `Encoders`, which choose the backbone and the class vectors.
        """
        encoders = Encoders(**{"backbone": DEFAULT_BACKBONE, **options})
        splits = read_splits(directory, allow_empty=True)
        images = splits.pop("train")
        directory_keys = set(map(normalize_name, images.classes))
        extra_names = to_name_list(classes) if classes else []
        names = images.classes + [name for name in extra_names if normalize_name(name) not in directory_keys]
        names_with_images = set(images.get_present_classes())
        names_without_images = [name for name in names if name not in names_with_images]
        model = cls._create_untrained(encoders, names, names_without_images, hierarchy, layer, seed)
        x = encoders.features(images.paths)
        if len(images):
            model._train(x, images.labels, seed, hold_out=not splits)
        for split, test_images in splits.items():
            test_x = encoders.features(test_images.paths)
            model._evaluate(split, model.head, test_x, test_images.labels)
            groups = find_duplicate_groups(torch.cat([x, test_x]), torch.cat([images.labels, test_images.labels]))
            if leaked_count := int((groups[len(x) :] < len(x)).sum()):
                warnings.warn(
                    f"{leaked_count:,} of the {len(test_x):,} {split} images are duplicates of training images, so the "
                    "accuracy on that split overstates the accuracy on new images.",
                    stacklevel=2,
                )
        return model

    @classmethod
    def from_names(
        cls,
        names: Sequence[str],
        hierarchy: Hierarchy | None = None,
        seed: int = 0,
        layer: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Creates a classifier from class names, without images. The backbone must be a vision-language model.

        Args:
            names: The class names.
            hierarchy: If given, the knowledge graph's edges come from it.
            seed: The same seed gives the same model.
            layer: Keyword arguments for the `EGLayer`.
            **options: Keyword arguments for `Encoders`, which choose the backbone and the prompts.
        """
        names = to_name_list(names)
        encoders = Encoders(**{"backbone": DEFAULT_BACKBONE, **options})
        return cls._create_untrained(encoders, names, names, hierarchy, layer, seed)

    @classmethod
    def _create_untrained(
        cls,
        encoders: Encoders,
        names: list[str],
        names_without_images: list[str],
        hierarchy: Hierarchy | None,
        layer: Mapping[str, Any] | None,
        seed: int,
    ) -> Self:
        if len(names) < 2:
            raise ValueError(f"A classifier needs at least two classes (got {format_items(names)}).")
        if names_without_images and not encoders.is_aligned():
            raise ValueError(
                f"There are no images of {format_items(names_without_images)}. Knowing a class by its name alone needs "
                f"a vision-language backbone, such as {DEFAULT_BACKBONE}, with its own text tower as the vectors."
            )
        backbone = encoders.load_backbone()
        knowledge = encoders.knowledge(names, hierarchy)
        with fork_seeded_rng(seed):
            head = EGLayer(backbone.num_features, knowledge, **(layer or {}))
        return cls(backbone, head.eval(), UNCALIBRATED, encoders.precision)

    def _train(self, x: Tensor, y: Tensor, seed: int, hold_out: bool) -> None:
        prior = name_prior(self.backbone, self.head.trained_knowledge)
        groups = find_duplicate_groups(x, y)
        self.duplicate_count = count_duplicates(groups)
        is_held_out = sample_holdout_mask(y, HOLDOUT_FRACTION, create_generator(seed), groups)
        if hold_out and is_held_out.any():
            head = fit_head(copy.deepcopy(self.head), x[~is_held_out], y[~is_held_out], seed, prior)
            self._evaluate("held-out", head, x[is_held_out], y[is_held_out])
        self.calibration = fit_calibrated(self.head, x, y, seed, prior)

    def _evaluate(self, split: str, head: EGLayer, x: Tensor, y: Tensor) -> None:
        names = self.classes
        predictions = predict_logits(head, x).argmax(1).tolist() if len(x) else []
        if evaluation := Evaluation.from_predictions([names[i] for i in y.tolist()], [names[i] for i in predictions]):
            self.evaluations[split] = evaluation

    @classmethod
    def load(cls, directory: PathLike, precision: str = "auto", backbone: Backbone | None = None) -> Self:
        """Loads a saved model. That needs neither its word-vector file nor a text tower.

        Args:
            directory: The output of `save`. A pretrained backbone is downloaded by its name, and verified.
            precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware supports it.
            backbone: Supplies a network that cannot be built from a name. A copy of it gets the saved weights.
        """
        return cls(*model_files.read_model(directory, backbone), precision)

    def save(self, directory: PathLike, overwrite: bool = False) -> None:
        """Writes safetensors and JSON. If that fails, an earlier model in `directory` stays intact.

        The backbone's weights are written unless its name gives exactly these. A head with a custom conv, kernel or
        memory is refused, since a saved model holds no code.

        Args:
            directory: The output directory.
            overwrite: Whether to replace a model that is already there.
        """
        model_files.write_model(directory, self.backbone, self.head, self.calibration, overwrite)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.head.names

    def predict(
        self,
        images: Images,
        top: int = 3,
        adapt: bool = False,
        may_be_unknown: bool = False,
        unknown_rate: float | None = None,
    ) -> list[Prediction]:
        """Returns a prediction for each image.

        Args:
            images: Image files, and directories that are searched recursively.
            top: The number of classes to list.
            adapt: Whether to adapt to these images first. The model itself is unchanged.
            may_be_unknown: With `adapt`, whether to keep images of unknown classes out of the adaptation.
            unknown_rate: The fraction of known images, like those that the model was fitted on, to call unknown. The
                default is `calibration.rate`, which is 5% given enough images.
        """
        check_positive(top=top)
        if may_be_unknown and self.calibration == UNCALIBRATED:
            warnings.warn(
                "This model had no labelled images to set its threshold, so it calls no image unknown.", stacklevel=2
            )
        names = self.classes
        threshold = self.calibration.threshold_at(unknown_rate)
        paths, x = self._extract_features(images)
        head = self._adapt_head(x, may_be_unknown, unknown_rate) if adapt else self.head
        logits = predict_logits(head, x)
        if adapt and may_be_unknown:
            is_unknown = confidence(logits, x) < threshold
        elif head.adaptation.is_fitted:  # The threshold was calibrated on the confidences before adaptation.
            unadapted_head = copy.deepcopy(head)
            unadapted_head.reset_adaptation()
            is_unknown = confidence(predict_logits(unadapted_head, x)) < threshold
        else:
            is_unknown = confidence(logits) < threshold
        probabilities, labels = (logits / self.calibration.temperature).softmax(1).topk(min(top, len(names)))
        top_classes = (
            {names[label]: probability for label, probability in zip(*row, strict=True)}
            for row in zip(labels.tolist(), probabilities.tolist(), strict=True)
        )
        explanations = chain.from_iterable(head.explain(batch, top) for batch in x.split(_EXPLANATION_BATCH_SIZE))
        return list(map(Prediction, paths, top_classes, is_unknown.tolist(), explanations))

    def adapted(self, images: Images, may_be_unknown: bool = False, unknown_rate: float | None = None) -> Self:
        """Returns a copy of the model that is adapted to `images`, and can be saved.

        Args:
            images: Image files, and directories that are searched recursively.
            may_be_unknown: Whether to keep images of unknown classes out of the adaptation.
            unknown_rate: As in `predict`.
        """
        _, x = self._extract_features(images)
        return replace(self, head=self._adapt_head(x, may_be_unknown, unknown_rate), evaluations={})

    def _adapt_head(self, x: Tensor, may_be_unknown: bool, unknown_rate: float | None) -> EGLayer:
        threshold = self.calibration.threshold_at(unknown_rate)
        head = copy.deepcopy(self.head)
        head.adapt(x, threshold if may_be_unknown and threshold > 0 else None)
        return head

    def add_classes(
        self,
        names: Sequence[str] = (),
        examples: PathLike | None = None,
        vectors: Vectors = None,
        descriptions: Mapping[str, str] | None = None,
    ) -> None:
        """Adds classes without retraining.

        Args:
            names: Classes that are known by name alone.
            examples: A directory of class directories, whose classes are added with their images.
            vectors: The word-vector file, if it has moved since the model was fitted.
            descriptions: By class name, a text or a WordNet id to encode instead of the name.
        """
        images = None if examples is None else read_class_folders(examples, allow_empty=True)
        example_names = [] if images is None else images.classes
        names = list(dict.fromkeys(example_names + (to_name_list(names) if names else [])))
        check_descriptions([*self.classes, *names], descriptions)
        x = extract_features(self.backbone, images.paths, self.precision) if images else None
        knowledge = self.head.trained_knowledge
        if vectors is not None:
            source = resolve_vector_source(vectors)
            if isinstance(source, TextTower) and isinstance(knowledge.vectors, TextTower):
                source = source.with_prompts(knowledge.vectors.prompts)
            knowledge = replace(knowledge, vectors=source)
        embeddings = knowledge.embed(names, descriptions)
        directions = name_prior(self.backbone, knowledge, embeddings)
        self.head.add_classes(names, embeddings, x, images.labels if images else None, directions=directions)

    def _extract_features(self, images: Images) -> tuple[list[str], Tensor]:
        roots = [images] if isinstance(images, str | os.PathLike) else list(images)
        paths = [path for root in roots for path in find_images(root)]
        if not paths:
            raise ValueError(f"There are no images in {format_items(map(str, roots))}.")
        return paths, extract_features(self.backbone, paths, self.precision, cache=len(paths) >= _MIN_CACHED_IMAGES)
