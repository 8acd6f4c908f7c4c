"""The manual against the product."""

import re
import runpy

import pytest

import curverl
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_reference_is_made_from_todays_docstrings_and_names_all_that_is_public():
    page = runpy.run_path(str(ROOT / "scripts/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == page
    assert {*curverl.__all__, *curverl.theory.__all__} - set(re.findall(r"^### `(\w+)", page, re.MULTILINE)) == {
        "theory"
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [
        (file.name, anchor) for file, anchor in targets if not file.exists() or (anchor and anchor not in anchors(file))
    ] == []
