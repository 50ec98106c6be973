from typing import Optional
from unittest.mock import Mock

import pytest
import torch
from torch_geometric import inspector
from torch_geometric.nn import GCNConv, Sequential, sequential

import tg_epistemic
from tg_epistemic.utils.pyg_compatibility import patch_pyg_eval_type


def test_failed_import_reports_its_cause(monkeypatch):
    monkeypatch.setattr(tg_epistemic, "import_module", Mock(side_effect=AttributeError("no attribute 'script'")))
    with pytest.raises(ImportError, match="no attribute 'script'"):
        from tg_epistemic import EGLayer  # noqa: F401


def test_failing_eval_type_is_replaced(monkeypatch):
    for module in (inspector, sequential):
        monkeypatch.setattr(module, "eval_type", Mock(side_effect=TypeError))
    patch_pyg_eval_type()
    assert inspector.eval_type("Tensor", {"Tensor": torch.Tensor}) is torch.Tensor
    assert inspector.eval_type(Optional["int"], {}) == int | None
    model = Sequential("x: torch.Tensor, edge_index -> torch.Tensor", [(GCNConv(2, 3), "x, edge_index -> x")])
    assert model(torch.ones(2, 2), torch.tensor([[0], [1]])).shape == (2, 3)


def test_working_eval_type_is_kept(monkeypatch):
    monkeypatch.setattr(inspector, "eval_type", Mock())
    patch_pyg_eval_type()
    assert isinstance(inspector.eval_type, Mock)
