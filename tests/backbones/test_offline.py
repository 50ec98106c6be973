import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, is_offline_mode

from tg_epistemic import KnowledgeGraph
from tg_epistemic.backbones import load_backbone
from tg_epistemic.utils import hub

LOAD_MODELS = """
from tg_epistemic import KnowledgeGraph
from tg_epistemic.backbones import load_backbone
loaders = [
    lambda: KnowledgeGraph.from_names(["uncached"]),
    lambda: load_backbone("facebook/dinov2-small"),
    lambda: load_backbone("resnet18.a1_in1k"),
]
"""


@pytest.fixture
def refusing_endpoint():
    with socket.socket() as server:  # It is bound but does not listen.
        server.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def run_script(script, endpoint, **variables):
    variables |= {"HF_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1", "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(
        [sys.executable, "-c", LOAD_MODELS + script], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Retrying" not in result.stderr


def test_cached_models_load_without_retries(data, refusing_endpoint):
    KnowledgeGraph.from_names(["cat"])
    load_backbone("facebook/dinov2-small")
    load_backbone("resnet18.a1_in1k")
    run_script("[load() for load in loaders]", refusing_endpoint)


def test_uncached_models_fail_without_retries(refusing_endpoint, tmp_path):
    script = """
import pytest
for load in loaders:
    with pytest.raises(OSError, match="first use needs a network"):
        load()
"""
    run_script(script, refusing_endpoint, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))


def test_slow_connection_still_downloads(monkeypatch):
    def download():
        if is_offline_mode():
            raise OSError("Not cached")
        return "model"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "_is_reachable", Mock(side_effect=[False, True]))
    assert hub.load_with_offline_fallback(download, "owner/model") == "model"
