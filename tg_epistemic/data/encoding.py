"""The encoders of every experiment and model: from images to features, and from class names to knowledge."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from tg_epistemic.backbones import DEFAULT_BACKBONE, Backbone, load_backbone
from tg_epistemic.data.features import extract_features
from tg_epistemic.knowledge import Hierarchy, KnowledgeGraph, TextTower
from tg_epistemic.knowledge.names import check_descriptions, require_meaningful_names, select_descriptions
from tg_epistemic.knowledge.vectors import Vectors, resolve_vector_source
from tg_epistemic.utils.devices import resolve_precision
from tg_epistemic.utils.storage import PathLike


@dataclass(kw_only=True)
class Encoders:
    """How images become features and class names become knowledge. Nothing is loaded until it is needed.

    Attributes:
        backbone: A name for `load_backbone`, or a `Backbone`.
        weights: A safetensors or PyTorch file with your own weights for the backbone.
        image_size: The side of the input, if not the backbone's own.
        precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it.
        cache: Whether to keep frozen features on disk.
        vectors: A word-vector file, a sentence-transformers model or a vision-language model. The default is the
            backbone's text tower if it has one, and otherwise `all-MiniLM-L6-v2`.
        descriptions: Text, or a WordNet id, to use in place of some class names.
        prompts: For a text tower: sentences with `{}` where a class's name goes.
    """

    backbone: str | Backbone = DEFAULT_BACKBONE
    weights: PathLike | None = None
    image_size: int | None = None
    precision: str = "auto"
    cache: bool = True
    vectors: Vectors = None
    descriptions: Mapping[str, str] | None = None
    prompts: str | Sequence[str] | None = None
    _backbone: Backbone | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        resolve_precision(self.precision)

    def load_backbone(self, seed: int = 0) -> Backbone:
        """Returns the backbone. `seed` applies only to one that starts from random weights."""
        if self._backbone is None:
            self._backbone = load_backbone(self.backbone, self.image_size, weights=self.weights)
        if seed and not self._backbone.pretrained:
            return load_backbone(self.backbone, self.image_size, seed=seed, weights=self.weights)
        return self._backbone

    def features(self, paths: Sequence[str]) -> Tensor:
        """Returns the features of the images `paths`. Under a launcher, every process must make this call."""
        return extract_features(self.load_backbone(), paths, self.precision, self.cache, shared=True)

    def resolve_vector_source(self) -> Vectors:
        """Returns the source of the class vectors, with its prompts. It is valid wherever `vectors` is."""
        source = resolve_vector_source(self.load_backbone().text_tower if self.vectors is None else self.vectors)
        if isinstance(source, TextTower):
            return source.with_prompts(self.prompts)
        if self.prompts:
            raise ValueError("Prompts need a vision-language model, as the backbone or as the vectors.")
        return source

    def get_vectors_label(self) -> str:
        """Returns a short name for the source of the class vectors, for tables of results."""
        source = self.resolve_vector_source()
        if isinstance(source, TextTower):
            return source.model
        return Path(source).name if isinstance(source, str) else type(source).__name__

    def is_aligned(self) -> bool:
        """Returns whether the class vectors come from the backbone's text tower."""
        if not isinstance(source := self.resolve_vector_source(), TextTower):
            return False
        backbone_tower = self.load_backbone().text_tower
        return backbone_tower is not None and backbone_tower.with_prompts(source.prompts) == source

    def knowledge(
        self, classes: Sequence[str], hierarchy: Hierarchy | None = None, others: Iterable[str] = ()
    ) -> KnowledgeGraph:
        """Returns the graph of `classes`. It is aligned if the vectors come from the backbone's text tower.

        Args:
            classes: Their names, which must not all be numbers.
            hierarchy: If given, the edges come from it.
            others: The data's further classes, such as those of a test split. A description of a class that is
                nowhere among these is an error, since it is probably misspelt.
        """
        nodes = [*classes, *(hierarchy.names if hierarchy else ())]
        check_descriptions([*nodes, *others], self.descriptions)
        descriptions = select_descriptions(nodes, self.descriptions)
        source = self.resolve_vector_source()
        require_meaningful_names(classes, descriptions)
        if self.is_aligned():
            return self.load_backbone().knowledge(classes, source.prompts, descriptions, hierarchy)
        if hierarchy is None:
            return KnowledgeGraph.from_names(classes, source, descriptions)
        return KnowledgeGraph.from_hierarchy(hierarchy, classes, source, descriptions=descriptions)
