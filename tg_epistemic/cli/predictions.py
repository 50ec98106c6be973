"""Predictions as a table, CSV or JSON, and a summary of their accuracy."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tg_epistemic.model.classifier import Prediction
    from tg_epistemic.model.evaluation import Evaluation

_MAX_CONFUSIONS = 5


def get_answer(prediction: "Prediction", may_be_unknown: bool) -> str:
    return "unknown" if may_be_unknown and prediction.unknown else next(iter(prediction.classes))


def _format_weights(weights: dict[str, float]) -> str:
    return ", ".join(f"{name} {weight:.1%}" for name, weight in weights.items())


def _format_table(predictions: list["Prediction"], key_title: str, may_be_unknown: bool, explain: bool) -> str:
    from tg_epistemic.utils.tables import format_markdown

    rows = [[key_title, "answer", "top classes", "drew on"]]
    for prediction in predictions:
        answer = get_answer(prediction, may_be_unknown)
        rows.append([prediction.path, answer, _format_weights(prediction.classes), _format_weights(prediction.drew_on)])
    return format_markdown([row if explain else row[:-1] for row in rows])


def _format_csv(predictions: list["Prediction"], key_title: str, may_be_unknown: bool, explain: bool) -> str:
    from tg_epistemic.tasks.formats import format_csv

    ranks = range(1, len(predictions[0].classes) + 1)
    rows = [[key_title, "answer", *(f"{title}_{i}" for i in ranks for title in ("class", "probability")), "drew_on"]]
    for prediction in predictions:
        top = [cell for name, value in prediction.classes.items() for cell in (name, f"{value:.4f}")]
        answer = get_answer(prediction, may_be_unknown)
        rows.append([prediction.path, answer, *top, _format_weights(prediction.drew_on)])
    return format_csv([row if explain else row[:-1] for row in rows])


def _format_json(predictions: list["Prediction"], key_title: str, may_be_unknown: bool, explain: bool) -> str:
    entries = []
    for prediction in predictions:
        entry: dict[str, object] = {key_title: prediction.path, "answer": get_answer(prediction, may_be_unknown)}
        entry["classes"] = prediction.classes
        if may_be_unknown:
            entry["unknown"] = prediction.unknown
        if explain:
            entry["drew_on"] = prediction.drew_on
        entries.append(entry)
    return json.dumps(entries, indent=1)


def format_evaluation(evaluation: "Evaluation", sample_kind: str, excluded_count: int = 0) -> str:
    """Formats the accuracy on samples of a kind, such as `"test nodes"`, and the most frequent confusions."""
    text = f"Accuracy on {evaluation.images:,} {sample_kind}: {evaluation.accuracy:.1f}%."
    if excluded_count:
        text += f" Another {excluded_count:,} are in no directory of a known class."
    pairs = [f"{label} as {predicted} ({count})" for (label, predicted), count in evaluation.confusions.items()]
    return f"{text}\nMost confused: {', '.join(pairs[:_MAX_CONFUSIONS])}." if pairs else text


FORMATTERS = {"table": _format_table, "csv": _format_csv, "json": _format_json}
