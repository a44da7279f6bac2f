import re

import pytest

from tests.docs.pages import CODE_FENCE, DOCUMENTATION_PAGES, ROOT, get_page_name, read_page

READMES = [
    ROOT / directory / "README.md" for directory in ("cluster/deploy", "examples", "storage")
]


def strip_code_blocks(page):
    return CODE_FENCE.sub("", read_page(page))


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", strip_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in get_anchors(target))


@pytest.mark.parametrize("page", DOCUMENTATION_PAGES + READMES, ids=get_page_name)
def test_links_point_to_existing_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", strip_code_blocks(page))
    assert [link for link in links if not is_valid_link(page, link)] == []
