"""The manual's examples run, and its links lead somewhere. A block marked `py` is only a sketch."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INTEGRATIONS = ("accelerate", "hivemind", "lightning")  # tests/integrations runs these pages
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if page.stem not in INTEGRATIONS and ("optimizer.step(" in code or "scaler.step(" in code)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_takes_a_step(code):
    names = {}
    exec(code, names)
    assert 0 < float(names["optimizer"].last_step.grad_norm) < float("inf")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")  # it may be an image
        headings = [
            re.sub(r"[^\w -]", "", line).lower() for line in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]
