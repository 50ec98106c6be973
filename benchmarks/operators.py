"""Counting the operators that PyTorch dispatches, which bound a small layer's speed on a GPU.

python -m benchmarks.operators
"""

from statistics import fmean, median

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tg_epistemic import EGLayer, KnowledgeGraph

_DATA_DEPENDENT = {"nonzero", "masked_select", "repeat_interleave", "equal", "_unique2", "isin"}


class OperatorLog(TorchDispatchMode):
    """Records each operator's name, and whether the shape of its result would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.mask_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.split(".")[0]
        self.names.append(name)
        if name in ("index", "index_put", "index_put_"):
            self.mask_count += any(index is not None and index.dtype == torch.bool for index in args[1])
        return function(*args, **(kwargs or {}))

    def count_data_dependent(self):
        return self.mask_count + sum(name in _DATA_DEPENDENT for name in self.names)


def print_counts(class_count=31, step_count=100):
    x, y = torch.randn(256, 2048, requires_grad=True), torch.arange(256) % class_count
    knowledge = KnowledgeGraph.from_embeddings(torch.randn(class_count, 300))
    print("| Head | Step, median | Step, mean | Eval |\n| --- | --- | --- | --- |")
    for head in (torch.nn.Linear(2048, class_count), EGLayer(2048, knowledge)):
        counts = []
        for _ in range(step_count + 1):
            x.grad = None
            head.zero_grad()
            with OperatorLog() as log:
                getattr(head, "loss", torch.nn.functional.cross_entropy)(head(x), y).backward()
            counts.append(len(log.names))
        with torch.no_grad():
            head.eval()(x)
            with OperatorLog() as log:
                head(x)
        print(f"| {type(head).__name__} | {median(counts[1:]):.0f} | {fmean(counts[1:]):.0f} | {len(log.names)} |")


if __name__ == "__main__":
    print_counts()
