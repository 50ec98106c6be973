"""What all tasks share: their options, their output directory, and the results that they collect and resume."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from tg_epistemic import __version__
from tg_epistemic.data.encoding import Encoders
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.methods.heads import check_layer_options
from tg_epistemic.methods.method import Method
from tg_epistemic.methods.registry import to_list
from tg_epistemic.tasks.results import (
    RESULTS_FILE,
    Result,
    append_results,
    read_results,
    remove_incomplete_line,
    write_results,
)
from tg_epistemic.utils.devices import get_default_device
from tg_epistemic.utils.distributed import gather_objects, join_process_group
from tg_epistemic.utils.messages import is_main_process
from tg_epistemic.utils.storage import PathLike, compute_digest, find_unused_path

Seeds = int | str | Iterable[int]


@dataclass(kw_only=True)
class Experiment(Encoders):
    """One run of a task. Every task takes these options as keywords, and the image tasks those of `Encoders` too.

    Attributes:
        layer: Options for every built-in `EGLayer`. `middle=True` puts a linear classifier after it.
        seeds: The number of repetitions, whose seeds count from 0; or a list of seeds.
        out: A directory for `results.jsonl`, plots and checkpoints. By default nothing is written. If it holds
            results of the same data and options, they are kept and only the missing ones are computed.
        overwrite: Whether to replace the results in `out` instead.
        results: Output: a `Result` for each method, setting and seed, including those kept from `out`.
        failures: Output: the first error of each method that failed.
        artifacts: Output: the objects that the task's plots are drawn from.
        resumed_count: Output: how many of the results were kept from `out`.
    """

    layer: Mapping[str, Any] = field(default_factory=dict)
    seeds: Seeds = 1
    out: PathLike | None = None
    overwrite: bool = False
    results: list[Result] = field(default_factory=list, init=False, repr=False)
    failures: dict[str, Exception] = field(default_factory=dict, init=False)
    artifacts: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    resumed_count: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.seed_list = parse_seeds(self.seeds)
        check_layer_options(self.layer)
        self._config: dict[str, Any] = {}
        self._dataset = ""
        self._results_by_key: dict[tuple[str, str, str, int], Result] = {}
        self._saved_count = 0
        if self.out is not None:
            Path(self.out).mkdir(parents=True, exist_ok=True)

    def start(
        self,
        methods: Iterable[Method],
        protocol: Mapping[str, Any],
        config: Mapping[str, Any],
        dataset: str = "",
        dataset_protocols: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Loads the results in `out`, and raises if this run would not reproduce them.

        Args:
            methods: The run's methods, whose source code is compared with that of the earlier results.
            protocol: The entries that runs must agree on to share a table, such as fingerprints of the data.
            config: Everything else that affects the results, except the method, the setting and the seed.
            dataset: The data set's name, if the run has only one.
            dataset_protocols: If it has several: further protocol entries for each, by its name.
        """
        layer = json.loads(re.sub(r" at 0x\w+", "", json.dumps(dict(self.layer), default=str)))
        self._config = {**config, "layer": layer, "version": __version__, "protocol": dict(protocol)}
        earlier_results = self._read_earlier_results()
        digests = {method.name: method.source_digest for method in methods}
        for result in earlier_results:
            self._check_resumable(result, digests, (dataset_protocols or {}).get(result.dataset, {}))
            self._add_result(result)
        self._dataset = earlier_results[0].dataset if earlier_results and dataset else dataset
        self.resumed_count = len(self.results)
        self._saved_count = len(self.results)

    def find_result(self, method: str, setting: str, seed: int, dataset: str | None = None) -> Result | None:
        """Returns the result with this key, if it has been computed by this run or by an earlier one."""
        return self._results_by_key.get((method, dataset or self._dataset, setting, seed))

    def record(
        self,
        method: Method,
        setting: str,
        seed: int,
        metrics: Mapping[str, float],
        config: Mapping[str, Any],
        episodes: Sequence[float] = (),
        dataset: str | None = None,
    ) -> None:
        """Adds a result unless one with its key exists. It is saved when the `isolate_failure` block ends."""
        if self.find_result(method.name, setting, seed, dataset):
            return
        method_config = {"transductive": method.transductive, "tuned": method.tuned, "source": method.source_digest}
        protocol = self._config["protocol"] | config.get("protocol", {})
        full_config = dict(config) | self._config | method_config | {"protocol": protocol}
        rounded_metrics = {name: round(float(value), 3) for name, value in metrics.items()}
        rounded_episodes = [round(accuracy, 3) for accuracy in episodes]
        self._add_result(
            Result(method.name, setting, seed, rounded_metrics, full_config, rounded_episodes, dataset or self._dataset)
        )

    @contextmanager
    def isolate_failure(self, method: str) -> Iterator[None]:
        """Records an error in the block as a failure of `method`, and saves the results that the block added."""
        try:
            yield
        except Exception as error:
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # The other processes may be waiting inside the method.
                self._save_results()
                raise
            self.failures.setdefault(method, error)
        self._save_results()

    def finish(self) -> Self:
        """Warns of each failure, or raises the first one if there are no results."""
        if not self.results and self.failures:
            raise next(iter(self.failures.values()))
        for name, error in self.failures.items():
            warnings.warn(f"{name} failed, so it lacks results. {type(error).__name__}: {error}", stacklevel=3)
        return self

    def get_checkpoint_path(self, *key: object) -> Path | None:
        """Returns the checkpoint file of the training run that `key` and this run's options identify."""
        if self.out is None:
            return None
        backbone = self.load_backbone()
        options = backbone.compute_weights_digest(), backbone.preprocessing, sorted(self.layer.items()), self.precision
        parts = (part.embeddings if isinstance(part, KnowledgeGraph) else part for part in key)
        edges = (edge for part in key if isinstance(part, KnowledgeGraph) for edge in part.edges or ())
        return Path(self.out, "checkpoints", f"{compute_digest(*options, *parts, *edges)}.safetensors")

    def get_output_path(self, name: str, is_cumulative: bool = False) -> Path | None:
        """Returns where to write the file `name`, or `None` if this process writes nothing.

        An existing file is kept and the name numbered, unless `overwrite` is set or the file `is_cumulative`: it is
        derived from all results, and so supersedes the one that the resumed run wrote.
        """
        if self.out is None or not is_main_process():
            return None
        return find_unused_path(Path(self.out, name), self.overwrite or (is_cumulative and self.resumed_count > 0))

    def _add_result(self, result: Result) -> None:
        self.results.append(result)
        self._results_by_key[result.method, result.dataset, result.setting, result.seed] = result

    def _save_results(self) -> None:
        if self.out is None or not is_main_process() or self._saved_count == len(self.results):
            return
        save = append_results if self._saved_count else write_results
        save(Path(self.out, RESULTS_FILE), self.results[self._saved_count :])
        self._saved_count = len(self.results)

    def _read_earlier_results(self) -> list[Result]:
        """Under a launcher, every process gets the first one's results, so that all skip the same work."""
        if self.out is None or self.overwrite:
            return []
        path = Path(self.out, RESULTS_FILE)
        results = []
        if is_main_process() and path.exists():
            remove_incomplete_line(path)
            results = read_results(path)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            join_process_group(get_default_device())
            return gather_objects(results)[0]
        return results

    def _check_resumable(
        self, result: Result, digests: Mapping[str, str | None], dataset_protocol: Mapping[str, Any]
    ) -> None:
        config = json.loads(json.dumps(self._config, default=str))
        protocol = config.pop("protocol") | dict(dataset_protocol)
        options = config.pop("options", {})
        earlier_options = result.config.get("options", {})
        earlier_protocol = result.config.get("protocol", {})
        comparisons = [(key, earlier_protocol.get(key, value), value) for key, value in protocol.items()]
        comparisons += [(key, result.config.get(key), value) for key, value in config.items()]
        comparisons += [(key, earlier_options.get(key), options.get(key)) for key in options | earlier_options]
        own_name = result.method if result.method in digests else re.split("[+/]", result.method)[-1]
        if own_name in digests:
            comparisons.append((f"source code of {own_name}", result.config.get("source"), digests[own_name]))
        for key, earlier, current in comparisons:
            if earlier != current:
                raise FileExistsError(
                    f"{self.out} holds earlier results that differ in their {key} ({earlier!r:.80}, now "
                    f"{current!r:.80}). Choose another `out`, or pass `overwrite=True`."
                )


def parse_seeds(seeds: Seeds) -> list[int]:
    """Converts a count to `[0, ..., count - 1]`, and a list or a comma-separated string to its distinct values."""
    is_count = isinstance(seeds, Integral) or (isinstance(seeds, str) and "," not in seeds)
    values = to_list(seeds)
    if not values or not all(str(value).isdecimal() for value in values) or (is_count and int(values[0]) < 1):
        raise ValueError(f"`seeds` must be a count >= 1 or a list of integers >= 0 (got {seeds!r}).")
    return list(range(int(values[0]))) if is_count else list(dict.fromkeys(map(int, values)))
