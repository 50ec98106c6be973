"""Times each layer, loader and command beside its baselines: python -m benchmarks.speed [--device cuda] [NAME ...]

Each case runs in a process of its own. The peak memory is that process's, before any baseline has run; it is read
from Linux's /proc. Cases on real data need TG_EPISTEMIC_DATA, and the baselines need the extra [benchmarks].
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_ROUNDS = 5
_SECONDS_PER_ROUND = 0.25
_MAX_SECONDS = 5  # A slow contender skips the later rounds.


def list_cases():
    from benchmarks import speed_data, speed_layers

    return speed_layers.CASES + speed_data.CASES


def measure_case(index, device):
    """The seconds of each contender, and our peak memory. Contenders take turns, so drift hits all alike.

    A contender that returns an integer has made that many calls.
    """
    import torch

    from tg_epistemic.cli import keep_freed_memory

    warnings.simplefilter("ignore")
    keep_freed_memory()
    torch.set_default_device(None if device == "cpu" else device)
    _, build, *arguments = list_cases()[index]
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["TG_EPISTEMIC_CACHE"] = directory
        contenders, times, peak = build(*arguments), {}, None
        spent = dict.fromkeys(contenders, 0.0)
        for _ in range(_ROUNDS):
            for name, run in contenders.items():
                own, started = times.setdefault(name, []), time.perf_counter()
                while spent[name] < _MAX_SECONDS and time.perf_counter() - started < _SECONDS_PER_ROUND:
                    before = time.perf_counter()
                    result = run()
                    if device != "cpu":
                        torch.accelerator.synchronize()
                    own.append((time.perf_counter() - before) / (result if type(result) is int else 1))
                    spent[name] += time.perf_counter() - before
                peak = peak or int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return {name: estimate_seconds(own) for name, own in times.items()}, peak


def estimate_seconds(times):
    """The mean without the first call. A median would hide the steps that refresh the class graph."""
    return statistics.fmean(times[1:] or times)


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def main(names, device):
    print("| Case | Time | Peak memory | Baselines, and their time over ours |\n| --- | --- | --- | --- |")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.speed_layers", "benchmarks.speed_data"])
    for index, (title, *_) in enumerate(list_cases()):
        if not names or any(name in title for name in names):
            with ProcessPoolExecutor(1, context) as pool:
                times, peak = pool.submit(measure_case, index, device).result()
            ours, *_ = times.values()
            others = "; ".join(f"{name} {format_duration(t)} ({t / ours:.3g}x)" for name, t in list(times.items())[1:])
            memory = "" if title.startswith(("`tg-", "`from")) else f"{peak:.1f} GB"
            print(f"| {title} | {format_duration(ours)} | {memory} | {others} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Parts of the titles of the cases to run.")
    parser.add_argument("--device", default="cpu", help="Where the layers' tensors are made.")
    main(**vars(parser.parse_args()))
