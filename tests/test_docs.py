"""The docs' Python examples run, their commands parse, and their links resolve."""

import pkgutil
import re
import shlex
from pathlib import Path

import pytest
from samples import write_classes, write_domains, write_tiny_open_clip, write_vectors

import tg_epistemic
from tg_epistemic.cli import main

CLIP = "open_clip/ViT-B-32-quickgelu/openai"
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def write_papers(directory):
    directory.mkdir()
    (directory / "nodes.csv").write_text("id,text\na,Sorting in linear time\nb,Graph colouring\nc,Protein folding\n")
    (directory / "edges.csv").write_text("source,target\na,b\n")
    (directory / "classes.csv").write_text("label,name\n0,algorithms\n1,biology\n")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page, tmp_path, request):
    """The examples name the reader's own files and models, so small substitutes are created."""
    write_classes(tmp_path / "photos", ["cat", "dog", "fox"])
    write_classes(tmp_path / "new-photos", ["cat", "dog"], 2)
    write_domains(tmp_path / "domains")
    write_vectors(tmp_path / "glove.txt")
    if page.name == "README.md":
        write_papers(tmp_path / "papers")
        request.getfixturevalue("data")  # It downloads the default text encoder.
    namespace = {}
    clip = write_tiny_open_clip(tmp_path / "clip")
    for code in find_code_blocks(page, "python"):
        exec(code.replace('"resnet50.tv_in1k"', '"conv4"').replace(f'"{CLIP}"', repr(clip)), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links(page):
    text = page.read_text("utf-8")
    for line in "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words and words[0].endswith("tg-epistemic"):
            flags = {name for option in main.commands[words[1]].params for name in option.opts}
            assert {word for word in words if word.startswith("--")} <= flags
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists(), target


def test_api_page_lists_documented_names_once():
    paths = re.findall(r"(?m)^::: (.+)$", (ROOT / "docs/api.md").read_text("utf-8"))
    names = [path.rpartition(".")[2] for path in paths]
    assert sorted(names) == sorted({*names, *tg_epistemic.__all__})
    assert [path for path in paths if not pkgutil.resolve_name(path).__doc__] == []
