"""The registry of built-in methods."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from tg_epistemic.methods import baselines, heads, transductive, vision_language, zero_shot
from tg_epistemic.methods.few_shot import recipes
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.problem import Problem, Requirement, Scorer
from tg_epistemic.methods.taxonomy import PROPAGATIONS

_REQUIRES_LABELS = (Requirement.LABELS,)
_REQUIRES_KNOWLEDGE = Requirement.KNOWLEDGE, Requirement.LABELS
_REQUIRES_LABELS_OR_NAMES = Requirement.KNOWLEDGE, Requirement.LABELS | Requirement.ALIGNED | Requirement.PRIOR
_REQUIRES_ANY_SUPERVISION = Requirement.KNOWLEDGE, _REQUIRES_LABELS_OR_NAMES[1] | Requirement.CLASSIFIER


def _has_only_seen_rows(problem: Problem) -> bool:
    """Whether a classifier of seen classes is the only link between the names and the features."""
    return problem.load_taxonomy is not None and not problem.aligned


def _fit_eg(problem: Problem) -> Scorer:
    return zero_shot.fit_extended_head(problem) if _has_only_seen_rows(problem) else heads.EG(problem)


def _fit_eg_adapted(problem: Problem) -> Scorer:
    if _has_only_seen_rows(problem) and not len(problem.y):
        return zero_shot.fit_adapted_from_names(problem)
    return heads.fit_adapted(heads.EG, problem)


def _fit_ncm(problem: Problem) -> Scorer:
    return zero_shot.fit_nearest_example_mean(problem) if problem.num_seen else baselines.fit_nearest_mean(problem)


def _create_head_method(head: heads.HeadFactory, requirements: tuple[Requirement, ...], summary: str) -> Method:
    return Method(head.name, head, summary=summary, requirements=requirements, has_threshold=True, head=head)


def _create_adapter_method(name: str, adapter: type[vision_language.Adapter], summary: str) -> Method:
    return Method(
        name,
        partial(vision_language.fit_adapter, adapter),
        tuned=True,
        summary=summary,
        requirements=(Requirement.ALIGNED, Requirement.LABELS),
    )


def _create_rule_method(name: str, rule: transductive.EpisodeRule, summary: str) -> Method:
    return Method(
        name, partial(transductive.fit_rule, rule), True, summary=summary, requirements=_REQUIRES_LABELS, rule=rule
    )


def _raise_requires_images(_: Problem) -> NoReturn:
    raise ValueError(f"This method requires {Requirement.BASE_IMAGES.describe()}.")


def _create_training_method(training: recipes.TrainingProcedure, summary: str) -> Method:
    return Method(
        training.name,
        _raise_requires_images,
        summary=summary,
        requirements=(Requirement.BASE_IMAGES,),
        training=training,
    )


def _create_transfer_method(name: str, fit: Any, summary: str) -> Method:
    return Method(name, fit, summary=summary, requirements=(Requirement.CLASSIFIER,), uses_labels=False)


_LINEAR = _create_head_method(
    heads.LINEAR, _REQUIRES_LABELS, "Logistic regression, with its penalty tuned on part of the labels."
)
_EG = replace(_create_head_method(heads.EG, _REQUIRES_ANY_SUPERVISION, "The Epistemic Graph Layer."), fit=_fit_eg)
_HEADS = (
    _LINEAR,
    _create_head_method(
        heads.LP,
        (Requirement.KNOWLEDGE, Requirement.LABELS | Requirement.PRIOR),
        "LPLayer: a linear map onto the class vectors.",
    ),
    _EG,
    _create_head_method(heads.EG_PAPER, _REQUIRES_KNOWLEDGE, "The layer exactly as its paper prints it."),
    _create_head_method(
        heads.EG_SHUFFLED, _REQUIRES_LABELS_OR_NAMES, "A control: eg with the class vectors randomly permuted."
    ),
    _create_head_method(
        heads.EG_REWIRED,
        _REQUIRES_LABELS_OR_NAMES,
        "A control: eg with the correct class vectors and randomly permuted edges.",
    ),
    _create_head_method(
        heads.EG_IDENTITY, _REQUIRES_KNOWLEDGE, "A control: eg with orthogonal class vectors and no edges."
    ),
)
_METHODS = (
    Method("ncm", _fit_ncm, summary="The nearest class mean, by cosine.", requirements=_REQUIRES_LABELS),
    Method(
        "lda",
        baselines.fit_lda,
        summary="Linear discriminant analysis, with Ledoit-Wolf shrinkage.",
        requirements=_REQUIRES_LABELS,
    ),
    *_HEADS,
    _create_head_method(
        replace(heads.EG, name="eg-noprior", prior=False),
        (Requirement.KNOWLEDGE, Requirement.LABELS | Requirement.ALIGNED),
        "eg without the name prior.",
    ),
    _create_head_method(
        replace(heads.LINEAR, name="linear-prior", prior=True), (Requirement.PRIOR,), "linear with the name prior."
    ),
    Method(
        "ncm-prior",
        partial(baselines.fit_nearest_mean, with_prior=True),
        summary="ncm with the name prior.",
        requirements=(Requirement.PRIOR,),
    ),
    Method(
        "eg-adapt",
        _fit_eg_adapted,
        True,
        summary="eg, adapted to the test features.",
        requirements=_REQUIRES_ANY_SUPERVISION,
        has_threshold=True,
    ),
    Method(
        "linear-adapt",
        baselines.fit_self_trained,
        True,
        summary="linear, self-trained on them.",
        requirements=_REQUIRES_LABELS,
    ),
    _create_rule_method(
        "bd-cspn", transductive.predict_bd_cspn, "BD-CSPN (Liu et al. 2020): prototypes rectified by the queries."
    ),
    _create_rule_method(
        "laplacianshot", transductive.predict_laplacian_shot, "LaplacianShot (Ziko et al. 2020): neighbours agree."
    ),
    *(method.with_uan() for method in _HEADS),
    replace(_LINEAR, name="source-linear", summary="linear, under the name that it has beside UAN."),
    replace(_EG, name="source-eg", summary="eg, under the name that it has beside UAN."),
    Method(
        "zero-shot",
        vision_language.fit_zero_shot,
        summary="A vision-language model's own classifier: the cosine with each text vector.",
        requirements=(Requirement.ALIGNED,),
        uses_labels=False,
    ),
    _create_adapter_method(
        "tip-adapter",
        vision_language.TipAdapter,
        "Tip-Adapter (Zhang et al. 2022): zero-shot plus a cache of the labels.",
    ),
    _create_adapter_method(
        "gda", vision_language.GDA, "GDA (Wang et al. 2024): zero-shot plus Gaussian discriminant analysis."
    ),
    _create_adapter_method(
        "proker", vision_language.ProKeR, "ProKeR (Bendou et al. 2025): zero-shot plus kernel ridge regression."
    ),
    *(
        Method.from_propagation(name, PROPAGATIONS[name], summary)
        for name, summary in {
            "dgp": "Dense Graph Propagation (Kampffmeyer et al. 2019).",
            "dgp-unweighted": "DGP without its weights for distances.",
            "sgcn": "Two graph convolutions on the hierarchy's own edges.",
            "gcnz": "Six graph convolutions on those edges (Wang et al. 2018).",
        }.items()
    ),
    _create_transfer_method(
        "conse", zero_shot.fit_conse, "ConSE (Norouzi et al. 2014): the most probable seen classes' mean vector."
    ),
    _create_transfer_method(
        "ridge", partial(zero_shot.fit_rows, "ridge"), "Kernel ridge regression from class vectors to classifiers."
    ),
    _create_training_method(recipes.MATCHING, "Matching Networks: a backbone trained on episodes, with attention."),
    _create_training_method(
        recipes.PROTONET, "Prototypical Networks: a backbone trained on episodes, with class means."
    ),
    _create_training_method(recipes.CLASSIFIER_BASELINE, "A backbone trained to classify the base classes."),
    _create_training_method(recipes.META_BASELINE, "Meta-Baseline: classifier-baseline, then training on episodes."),
    _create_training_method(recipes.SMKD, "SMKD (Lin et al. 2023): a ViT distilled between images of one class."),
)
BUILTIN_METHODS = {method.name: method for method in _METHODS}
