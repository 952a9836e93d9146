"""The manual's pages are well formed."""

import re
from pathlib import Path

import pytest

from docs.reference import generate

CHECKOUT = Path(__file__).parents[2]
PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/**/*.md"))]


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (path, anchor)


def test_the_index_names_every_page():
    index = (CHECKOUT / "docs/README.md").read_text()
    paths = [page.relative_to(CHECKOUT / "docs") for page in CHECKOUT.glob("docs/*/*.md")]
    assert [path for path in paths if f"({path})" not in index] == []


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_reference_is_what_make_docs_writes(name):
    assert (generate.FOLDER / name).read_text() == generate.NOTICE + generate.PAGES[name]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_row_of_a_table_has_as_many_cells_as_its_heading(page):
    for table in re.findall(r"(?:^\|.*\n?)+", page.read_text(), re.MULTILINE):
        heading, *rows = table.replace(r"\|", "").splitlines()
        assert [row for row in rows if row.count("|") != heading.count("|")] == []
