"""MkDocs hooks: pages from outside this directory, the commands' help, short API anchors and MathML formulas."""

import html
import re
from pathlib import Path

import click
from latex2mathml.converter import convert
from mkdocs.structure.files import File

from tg_epistemic.cli import main

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "LICENSE": "license.md"}
FORMULA = re.compile(r'<(span|div) class="arithmatex">\s*\\[(\[](.*?)\\[)\]]\s*</\1>', re.DOTALL)


def format_commands_page():
    sections = ["# Commands"]
    for name, command in main.commands.items():
        context = click.Context(command, info_name=f"tg-epistemic {name}", terminal_width=90, **main.context_settings)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)


def on_files(files, config):
    for source, page in ROOT_PAGES.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    files.append(File.generated(config, "commands.md", content=format_commands_page()))
    return files


def on_page_markdown(markdown, **_):
    for source, page in ROOT_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{re.escape(source)}", f"]({page}", markdown)
    markdown = re.sub(
        r"(?m)^ {3}(?=\S)", "    ", markdown
    )  # GitHub continues a numbered item at 3 spaces, MkDocs at 4.
    # A page links to a name as api.md#knowledgegraph.
    return re.sub(r"(?m)^::: [\w.]+\.(\w+)$", lambda match: f"[](){{#{match[1].lower()}}}\n\n{match[0]}", markdown)


def on_page_content(content, **_):
    """Converts formulas at build time, so that the site needs no script from another host."""

    def convert_formula(match):
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return FORMULA.sub(convert_formula, content)
