import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvcached import settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_python_example_runs(ledger):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.S)
    assert "ipc='trainer'" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_every_variable_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in settings._VARIABLES if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
