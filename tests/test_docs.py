import re
from pathlib import Path

import numpy as np
import pytest

import lab

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES
}


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLES[p]], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, capsys):
    if page.name == "dashboard.md":
        pytest.importorskip("anywidget")
    names = {"lab": lab, "np": np}
    for code in EXAMPLES[page]:
        exec(code, names)
    assert page.name != "guide.md" or "roundtrip, saves" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not heading or f"# {heading.replace('-', ' ')}\n" in target.read_text(
            "utf-8"
        ).lower().replace("-", " ")
