"""`llms.txt`, the manual's index for language models."""

import re

from tests.support.processes import ROOT

TEXT = (ROOT / "llms.txt").read_text()
LINKS = re.findall(r"^- \[[^]]+\]\(([^)]+)\): \S", TEXT, re.MULTILINE)


def test_it_has_a_title_a_summary_and_sections_of_links():
    opening, *sections = TEXT.split("\n## ")
    assert re.match(r"# Rolltap\n\n> \S", opening)
    assert len(LINKS) == len([line for section in sections for line in section.splitlines()[1:] if line])


def test_it_lists_every_page_once_and_nothing_that_is_missing():
    pages = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert sorted(link for link in LINKS if link.startswith("docs/")) == sorted(pages)
    assert [link for link in LINKS if not (ROOT / link).is_file()] == []
