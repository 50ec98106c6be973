"""Methods that transfer a classifier of seen classes to unseen classes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tg_epistemic.methods.problem import Finetuning, FitResult, Problem, Scorer
from tg_epistemic.methods.taxonomy import PropagationFactory
from tg_epistemic.nn import DGP
from tg_epistemic.training.classification import Classification
from tg_epistemic.training.linear import compute_class_means, to_linear
from tg_epistemic.training.loop import Schedule, train

SECOND_STAGE_SCHEDULE = Schedule(steps=500, lr=1e-4, batch_size=32, weight_decay=0, decay="constant", check_every=100)


def fit_rows(model: str | PropagationFactory, problem: Problem) -> FitResult:
    """Predicts a classifier row for every class, by `ridge` or by a propagation model."""
    taxonomy = problem.get_taxonomy(edges=model != "ridge")
    classifier = taxonomy.classifier(model)
    artifacts: dict[str, object] = {"classifier": classifier}
    if model is DGP:
        artifacts["distance_weights"] = [conv.distance_weights.tolist() for conv in taxonomy.fit_propagation(DGP).convs]  # type: ignore[operator]
    config = {"nodes": len(taxonomy.hierarchy), "steps": taxonomy.steps}
    # Dividing by the norm lets one offset between seen and unseen classes apply to all samples.
    fitted = FitResult(
        lambda x: classifier(x) / x.norm(dim=1, keepdim=True).clamp(min=1e-12), config=config, artifacts=artifacts
    )
    return fitted if problem.finetuning is None else _finetune_backbone(fitted, classifier, problem, problem.finetuning)


def _finetune_backbone(fitted: FitResult, classifier: nn.Linear, problem: Problem, finetuning: Finetuning) -> FitResult:
    """DGP's second stage: trains a copy of the backbone on the seen classes against their frozen predicted rows."""
    schedule = finetuning.create_schedule(SECOND_STAGE_SCHEDULE)
    n = problem.num_seen
    checkpoint = finetuning.checkpoint(problem.seed, schedule, classifier.weight, problem.x)
    frozen = to_linear(classifier.weight[:n], classifier.bias[:n]).requires_grad_(False)
    backbone = finetuning.backbone.copy_for_training()
    objective = Classification(
        frozen, finetuning.load_images(finetuning.labelled), problem.y, backbone, smallest_area=0.5
    )
    train(objective, schedule, problem.seed, None, checkpoint, "Fine-tuning")
    return replace(fitted, backbone=backbone, config={**fitted.config, "finetune_steps": schedule.steps})


def fit_conse(problem: Problem) -> Scorer:
    conse = problem.get_taxonomy(edges=False).score_conse
    return (lambda x: conse(F.normalize(x))) if problem.aligned else conse


def fit_extended_head(problem: Problem) -> FitResult:
    """An `EGLayer` of the seen classes, to which the unseen ones are added by name and by any examples."""
    taxonomy = problem.get_taxonomy()
    seen = problem.y < problem.num_seen
    source = "images" if len(problem.y[seen].unique()) == problem.num_seen else "classifier rows"
    if source not in taxonomy.heads:
        samples = (problem.x[seen], problem.y[seen]) if source == "images" else (None, None)
        taxonomy.heads[source] = taxonomy.fit_seen_head(*samples, **problem.layer)
    examples = () if seen.all() else _select_unseen_examples(problem)
    config = {"prototypes": source, "nodes": len(taxonomy.hierarchy), "steps": taxonomy.steps}
    return FitResult(taxonomy.extend_head(taxonomy.heads[source], *examples), config=config)


def fit_adapted_from_names(problem: Problem) -> Scorer:
    assert problem.unlabelled is not None
    scorer = problem.get_taxonomy().adapt_from_names(problem.unlabelled, **problem.layer)
    return lambda x: scorer(x)[:, -problem.num_classes :]


def fit_nearest_example_mean(problem: Problem) -> Scorer:
    """The cosine with each unseen class's mean of unit features. It never picks a seen class."""
    x, y = _select_unseen_examples(problem)
    means = F.normalize(compute_class_means(F.normalize(x), y, problem.num_classes - problem.num_seen))
    return lambda x: F.pad(F.normalize(x) @ means.T, (problem.num_seen, 0), value=-torch.inf)


def _select_unseen_examples(problem: Problem) -> tuple[Tensor, Tensor]:
    unseen = problem.y >= problem.num_seen
    return problem.x[unseen], problem.y[unseen] - problem.num_seen
