"""Fits a method on each episode."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tg_epistemic.data.episodes import MixedEpisodes
from tg_epistemic.data.feature_sets import select_classes
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import FitResult, Problem
from tg_epistemic.tasks.execution import validate_logits
from tg_epistemic.utils.messages import track_progress
from tg_epistemic.utils.seeding import fork_seeded_rng

_EPISODES_PER_BLOCK = 32


def evaluate_method_on_episodes(
    method: Method, x: Tensor, episodes: MixedEpisodes, full_problem: Problem, names: Sequence[str]
) -> Tensor:
    """Returns each episode's accuracy in percent. `full_problem` covers all classes, which have these `names`."""
    _, ways, shots = episodes.support.shape
    y = torch.arange(ways).repeat_interleave(shots)
    support = episodes.support.flatten(1)
    if method.rule is not None:
        blocks = zip(support.split(_EPISODES_PER_BLOCK), episodes.query.split(_EPISODES_PER_BLOCK), strict=True)
        predictions = torch.cat([method.rule(x[examples], y, x[query]).argmax(2) for examples, query in blocks])
        return 100 * (predictions == episodes.truth).float().mean(1)

    def predict_episode(classes: Tensor, examples: Tensor, query: Tensor) -> Tensor:
        problem = replace(
            full_problem,
            x=x[examples],
            y=y.clone(),
            num_classes=ways,
            unlabelled=x[query] if method.transductive else None,
            load_knowledge=cache(lambda: select_classes(full_problem.knowledge, [names[i] for i in classes.tolist()])),
            load_prior=lambda: None if full_problem.prior is None else full_problem.prior[classes],
            shared={},
        )
        scorer = FitResult.from_scorer(method.fit(problem))
        with torch.no_grad():
            return validate_logits(scorer(x[query]), len(query), ways).argmax(1)

    progress = track_progress(
        zip(episodes.classes, support, episodes.query, strict=True), method.name, total=len(support)
    )
    with fork_seeded_rng(full_problem.seed), torch.enable_grad():
        predictions = torch.stack([predict_episode(*episode) for episode in progress])
    return 100 * (predictions == episodes.truth).float().mean(1)
