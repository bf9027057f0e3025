"""Runs the Python blocks of each page, top to bottom."""

import contextlib
import pathlib
import re

import pytest

from eagre.engine.runtime import context

ROOT = pathlib.Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, ctx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(BLOCK.findall(page.read_text()))
    with contextlib.ExitStack() as stack:
        if "eg.init(" in program:  # it needs a default context of its own
            monkeypatch.setattr(context, "_default", None)
            stack.callback(lambda: context.context().close())
        exec(compile(program, str(page), "exec"), {"__name__": "__main__"})


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
