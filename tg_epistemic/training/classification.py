"""Plain supervised training, on fixed features or through a backbone."""

from collections.abc import Mapping

from torch import Tensor, nn

from tg_epistemic.data.pixels import DecodedImageDataset, augment_images
from tg_epistemic.training.heads import compute_head_loss
from tg_epistemic.training.loop import Objective, Step


def load_batch(inputs: Tensor | DecodedImageDataset, index: Tensor, step: Step, smallest_area: float = 1.0) -> Tensor:
    """Returns the rows `index` on the step's device: features unchanged, or images with augmentation."""
    batch = inputs[index] if isinstance(inputs, Tensor) else augment_images(inputs[index], smallest_area)
    return batch.to(step.device)


class Classification(Objective):
    """The head's loss on shuffled batches.

    Args:
        head: The classifier.
        inputs: Features, or images for `backbone`.
        labels: The class indices.
        backbone: A network to train with the head.
        lr_multipliers: Learning-rate multipliers, by prefix of the parameters' names.
        smallest_area: The smallest fraction of an image's area that a random crop keeps.
    """

    def __init__(
        self,
        head: nn.Module,
        inputs: Tensor | DecodedImageDataset,
        labels: Tensor,
        backbone: nn.Module | None = None,
        lr_multipliers: Mapping[str, float] | None = None,
        smallest_area: float = 1.0,
    ) -> None:
        super().__init__()
        self.backbone = backbone or nn.Identity()
        self.head = head
        self.inputs = inputs
        self.labels = labels
        self.smallest_area = smallest_area
        self.distributed = isinstance(inputs, DecodedImageDataset)  # A head alone is too cheap to distribute.
        self._lr_multipliers = dict(lr_multipliers or {})

    def get_lr_multipliers(self) -> dict[str, float]:
        return self._lr_multipliers

    def forward(self, step: Step) -> Tensor:
        index = step.sample_batch(len(self.labels))
        features = self.backbone(load_batch(self.inputs, index, step, self.smallest_area))
        return compute_head_loss(self.head, self.head(features), self.labels[index].to(step.device), features)
