"""The manual's pages are well formed."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_row_of_a_table_has_as_many_cells_as_its_heading(page):
    for table in re.findall(r"(?:^\|.*\n?)+", page.read_text(), re.MULTILINE):
        heading, *rows = table.replace(r"\|", "").splitlines()
        assert [row for row in rows if row.count("|") != heading.count("|")] == []
