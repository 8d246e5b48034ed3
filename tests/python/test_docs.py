"""Every Python snippet in the manual and the docstrings runs."""

import doctest
import re
from pathlib import Path

import arrow_device as ad
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet(code):
    exec(code, {})


@pytest.mark.parametrize("name", [it for it in ad.__all__ if ">>>" in getattr(ad, it).__doc__])
def test_docstring(name):
    example = doctest.DocTestParser().get_doctest(getattr(ad, name).__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
