"""The few-shot methods' backbones and schedules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tg_epistemic.backbones import Backbone
from tg_epistemic.backbones.tokens import check_has_tokens
from tg_epistemic.methods.few_shot import smkd
from tg_epistemic.methods.few_shot.learners import EpisodicLearner, Learner
from tg_epistemic.training.loop import Schedule


@dataclass(frozen=True)
class Recipe:
    """How to train one method."""

    backbone: str
    schedule: Schedule
    epochs: int | None = None  # Overrides `schedule.steps`.
    smallest_area: float = 1.0  # The minimum area of a random crop, as a fraction of the image.
    episode: tuple[int, int] = (5, 7)  # The shots and queries of training.
    scale: float | None = None  # The logit scale of a knowledge head; learned by default.
    with_linear_head: bool = False  # Whether a knowledge head joins the linear one, or replaces it.

    def create_schedule(self, image_count: int, **overrides: object) -> Schedule:
        overrides = {name: value for name, value in overrides.items() if value is not None}
        schedule = replace(self.schedule, **overrides)  # type: ignore[arg-type]
        if self.epochs and "steps" not in overrides:
            return replace(schedule, steps=-(-self.epochs * image_count // schedule.batch_size))
        return schedule


@dataclass(frozen=True, eq=False)
class TrainingProcedure:
    """A way to train a backbone, together with any head, on the base classes.

    Attributes:
        name: The method's name.
        recipes: One for each of `PRESETS`.
        learner: Takes the backbone, the head and the base classes; and the episodes and the metric, if there is one.
        metric: How it compares the images of an episode, if it trains on episodes.
        takes_euclidean: Whether the user may choose that metric instead.
        needs_head: Whether the head's loss is its only one.
        head_channels: The width that the head takes, if not the backbone's.
        first_stage: The training whose result it starts from.
        check: Raises if the backbone is unsupported.
    """

    name: str
    recipes: Mapping[str, Recipe]
    learner: Callable[..., Learner]
    metric: str | None = None
    supports_euclidean: bool = False
    requires_head: bool = False
    head_channels: int | None = None
    first_stage: "TrainingProcedure | None" = None
    check: Callable[[Backbone], None] = lambda _: None


PRESETS = ("quick", "paper")
_QUICK_SCHEDULE = Schedule(steps=2000, lr=3e-3, batch_size=64, optimizer="adamw", weight_decay=0.3, check_every=500)
_QUICK_RECIPE = Recipe("conv4", _QUICK_SCHEDULE, scale=5.0, with_linear_head=True)
_EPISODIC_SCHEDULE = Schedule(
    steps=60_000, lr=1e-3, batch_size=100, optimizer="adamw", weight_decay=0, check_every=1000
)
_SMKD_SCHEDULE = replace(_QUICK_SCHEDULE, steps=200, lr=1e-4, weight_decay=0.04, batch_size=32, check_every=100)
_FIRST_STAGE_SCHEDULE = Schedule(steps=1, lr=0.1, batch_size=128, decay="step", check_every=300)
_SECOND_STAGE_SCHEDULE = Schedule(steps=4000, lr=1e-3, batch_size=320, decay="constant", check_every=200)

_EPISODIC_RECIPES = {
    "quick": _QUICK_RECIPE,
    "paper": Recipe("conv4", _EPISODIC_SCHEDULE, smallest_area=0.5, episode=(5, 15)),
}

MATCHING = TrainingProcedure("matching", _EPISODIC_RECIPES, EpisodicLearner, "attention")
PROTONET = TrainingProcedure("protonet", _EPISODIC_RECIPES, EpisodicLearner, "cosine", supports_euclidean=True)
CLASSIFIER_BASELINE = TrainingProcedure(
    "classifier-baseline",
    {"quick": _QUICK_RECIPE, "paper": Recipe("resnet12", _FIRST_STAGE_SCHEDULE, epochs=100, smallest_area=0.08)},
    Learner,
    requires_head=True,
)
META_BASELINE = TrainingProcedure(
    "meta-baseline",
    {
        "quick": replace(_QUICK_RECIPE, schedule=replace(_QUICK_SCHEDULE, steps=500, lr=3e-4, check_every=125)),
        "paper": Recipe("resnet12", _SECOND_STAGE_SCHEDULE, episode=(1, 15)),
    },
    EpisodicLearner,
    "cosine",
    first_stage=CLASSIFIER_BASELINE,
)
SMKD = TrainingProcedure(
    "smkd",
    {
        "quick": Recipe("facebook/dinov2-small", _SMKD_SCHEDULE, smallest_area=0.4),
        "paper": Recipe(
            "vit_small_patch16_224.dino", replace(_SMKD_SCHEDULE, batch_size=320), epochs=60, smallest_area=0.4
        ),
    },
    smkd.SMKD,
    head_channels=smkd.BOTTLENECK_CHANNELS,
    check=check_has_tokens,
)
