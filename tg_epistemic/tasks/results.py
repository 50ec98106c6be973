"""`Result`, and the `results.jsonl` file that holds one per line."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tg_epistemic.utils.storage import PathLike, write_text
from tg_epistemic.utils.tables import read_text

FORMAT_VERSION = 3
RESULTS_FILE = "results.jsonl"


@dataclass(frozen=True)
class Result:
    """The scores of one method, in one setting, at one seed.

    Attributes:
        method: The method's name.
        setting: The setting's name, such as `"5-shot"`.
        seed: The seed.
        metrics: Percentages by name, except `seconds`.
        config: The options, the model-selection rule and the `protocol`, which has a fingerprint of the data.
        episodes: The accuracy of each episode, in the few-shot task.
        dataset: The data set's name in tables. The fingerprint, not the name, identifies the data.
    """

    method: str
    setting: str
    seed: int
    metrics: dict[str, float]
    config: dict[str, Any]
    episodes: list[float] = field(default_factory=list, repr=False)
    dataset: str = field(default="", compare=False)


def _format_lines(results: Iterable[Result]) -> str:
    records = (vars(result) | {"format_version": FORMAT_VERSION} for result in results)
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def write_results(path: PathLike, results: Iterable[Result]) -> None:
    """Replaces the file atomically."""
    write_text(path, _format_lines(results))


def append_results(path: PathLike, results: Iterable[Result]) -> None:
    """Appends to the file, and flushes it to disk."""
    with open(path, "ab") as file:
        file.write(_format_lines(results).encode())
        file.flush()
        os.fsync(file.fileno())


def remove_incomplete_line(path: Path) -> None:
    """Makes the file end with a newline, by removing a last line that an interrupted write left incomplete."""
    content = path.read_bytes()
    last_line = content.rpartition(b"\n")[2]
    if not last_line:
        return
    try:
        json.loads(last_line)
    except ValueError:
        os.truncate(path, len(content) - len(last_line))
    else:
        with path.open("ab") as file:
            file.write(b"\n")


def read_results(path: PathLike) -> list[Result]:
    """Reads results of any format version.

    Args:
        path: A `results.jsonl`, or the directory that holds one.
    """
    if Path(path).is_dir():
        path = Path(path, RESULTS_FILE)
    results = []
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            results.append(_parse_result(line))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Could not read line {line_number} of {path} as a result. {error}") from error
    return results


def _parse_result(line: str) -> Result:
    record = dict(json.loads(line))
    if int(record.pop("format_version", 1)) > FORMAT_VERSION:
        raise ValueError("It was written by a newer release of tg_epistemic.")
    record["metrics"] = {name: float(value) for name, value in record["metrics"].items()}
    if not all(map(math.isfinite, record["metrics"].values())):
        raise ValueError(f"Its metrics are not finite: {record['metrics']}.")
    record["seed"] = int(record["seed"])
    record["config"] = dict(record["config"])
    return Result(**record)


def get_fingerprints(result: Result) -> dict[str, str]:
    """Returns the entries of the result's protocol that identify its data."""
    return {key: value for key, value in result.config.get("protocol", {}).items() if key.startswith("data")}
