import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from torch_geometric.nn import Sequential

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

DATA_DIRECTORY = os.environ.get("TG_EPISTEMIC_DATA")
if DATA_DIRECTORY:
    DATA_DIRECTORY = os.path.abspath(DATA_DIRECTORY)
    os.environ.setdefault("NLTK_DATA", os.path.join(DATA_DIRECTORY, "nltk_data"))


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Each test has its own seed, cache and working directory."""
    torch.manual_seed(0)
    monkeypatch.setenv("TG_EPISTEMIC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Sequential, "forward", Sequential.forward)  # Each instance overwrites it on the class.


@pytest.fixture(scope="session")
def data():
    if not DATA_DIRECTORY:
        pytest.skip("TG_EPISTEMIC_DATA is not set")
    return Path(DATA_DIRECTORY)


@pytest.fixture(scope="session")
def glove(data):
    return data / "glove.6B.100d.subset.txt.gz"
