"""Runs the examples in the manual and in examples/."""

import re
import runpy
import sys
import types
from pathlib import Path

import fsspec
import pytest

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!\w+:|#)([^)#]+)")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def name_of(path):
    return path.name


@pytest.fixture
def s3_by_default(s3, monkeypatch):
    """Points `s3://my-bucket` at the test server."""
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    if not s3.filesystem().exists("my-bucket"):
        s3.filesystem().call_s3("create_bucket", Bucket="my-bucket")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())], ids=name_of
)
@pytest.mark.usefixtures("s3_by_default")
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text()
    for block in PYTHON_BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # tracebacks get the page's lines
        exec(compile(padding + block[1], str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = LINK.findall(re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    assert "loads back unchanged" in capsys.readouterr().out
