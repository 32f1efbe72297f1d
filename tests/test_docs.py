"""Each page's Python and `ctmc-jax` commands run in order, as one program, in an empty folder."""

import re
import sys
import types
from pathlib import Path

import pytest

from ctmc_jax._cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """The page as Python with its prose blanked, so that a traceback has its line numbers."""
    text = page.read_text(encoding="utf-8")
    parts = re.split(r"(?ms)((?<=^```python\n).*?(?=^```$)|^ctmc-jax [^\n]*)", text)
    code = [re.sub(r"^ctmc-jax (.*)", r"command('\1')", part) for part in parts]
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(code))


def command(line):
    with pytest.raises(SystemExit) as stopped:
        main(line.split())
    assert stopped.value.code == 0


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p).strip()], ids=lambda p: p.name)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("valid", "test"):  # files.md leaves it to the reader to have these
        (tmp_path / split).symlink_to(tmp_path)
    module = types.ModuleType("example")
    module.command = command
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(examples(page), page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
