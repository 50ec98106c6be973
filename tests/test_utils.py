import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tg_epistemic.utils.devices import disable_mixed_precision, disable_tf32, use_precision
from tg_epistemic.utils.messages import check_positive
from tg_epistemic.utils.seeding import fork_seeded_rng
from tg_epistemic.utils.storage import read_tensors, write_tensors, write_text
from tg_epistemic.utils.tables import format_markdown, read_table

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="It reads Linux's list of mapped files.")
def test_loaded_tensors_do_not_keep_their_file_mapped(tmp_path):
    write_tensors("a.safetensors", {"x": torch.arange(9.0)})
    tensors, _ = read_tensors("a.safetensors")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert tensors["x"][8] == 8


def test_next_write_removes_the_temporary_file_of_a_killed_write():
    script = "import os; from tg_epistemic.utils.storage import *; os.fsync = os._exit; write_text('out/a.txt', 'lost')"
    subprocess.run([sys.executable, "-c", script], check=False, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert len(os.listdir("out")) == 1
    stale, recent = Path(f"out/.{'a' * 32}.txt"), Path(f"out/.{'b' * 32}.txt")
    for file in (stale, recent, Path("out/.mine")):
        file.touch()
    os.utime(stale, (0, 0))
    os.utime("out/.mine", (0, 0))
    write_text("out/a.txt", "kept")
    assert sorted(os.listdir("out")) == [recent.name, ".mine", "a.txt"]


def test_every_gpu_is_seeded_and_restored_before_its_first_use(monkeypatch):
    states = {0: "first", 1: "second"}
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", states.get)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device: state}))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: states.update(dict.fromkeys(states, seed)))
    with fork_seeded_rng(3):
        assert states == dict.fromkeys([0, 1], torch.initial_seed())
    assert states == {0: "first", 1: "second"}


@pytest.fixture
def restore_precision():
    yield
    torch.backends.fp32_precision = "none"
    torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_explicit_matmul_precision_is_overridden_and_restored(restore_precision):
    x = torch.randn(64, 256)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    with disable_mixed_precision(x):
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert_close(x @ x.T, (x.double() @ x.double().T).float(), atol=1e-3, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


@pytest.mark.parametrize(
    ("create_context", "matmul"),
    [
        (lambda: disable_mixed_precision(torch.empty(0)), torch.backends.mkldnn.matmul),
        (lambda: disable_tf32("cuda"), torch.backends.cuda.matmul),
    ],
    ids=["cpu", "cuda"],
)
def test_inherited_matmul_precision_stays_inherited(create_context, matmul, restore_precision):
    torch.backends.fp32_precision = "tf32"
    with create_context():
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert matmul.fp32_precision == "ieee"


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_float32_disables_tf32_in_cudnn_convolutions():
    with use_precision(torch.device("cuda"), "float32"):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), [5, 6], "3"])
def test_check_positive_names_the_parameter_and_the_value(value):
    with pytest.raises(ValueError) as error:
        check_positive(seeds=value)
    assert str(error.value) == f"`seeds` must be a positive number (got {value!r})."


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('1\t"Open quote\n2\tclosed"\n', ['"Open quote', 'closed"']),
        ('1\t"Whole"\n2\t"Part" of it\n', ['"Whole"', '"Part" of it']),
        ('1\t"Say ""hi"""\n2\t"a\tb\nc"\n', ['Say "hi"', "a\tb\nc"]),
        ('1\t"Say ""hi"""\n2\tplain\n', ['Say "hi"', "plain"]),
        ("1\ta\x0cb\u2028c\r2\t" + "x" * 200_000, ["a\x0cb\u2028c", "x" * 200_000]),
    ],
    ids=["unquoted", "unquoted with a whole quote", "multiline", "quoted", "line breaks and a long cell"],
)
@pytest.mark.parametrize("title", ["", "My nodes\n"])
def test_gzipped_tsv_with_and_without_quoting(title, body, expected):
    Path("nodes.tsv.gz").write_bytes(gzip.compress(f"{title}id\ttext\n{body}".encode()))
    table = read_table("nodes.tsv.gz", lambda titles: "text" in titles)
    assert [row.cells for row in table.rows] == [["1", expected[0]], ["2", expected[1]]]


def test_markdown_cells_stay_text():
    assert format_markdown([["name", "x"], ["a|b\nc", "1.50"]]).splitlines()[2] == r"| a\|b c | 1.50 |"
