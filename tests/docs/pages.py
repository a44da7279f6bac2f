"""Helpers that extract sections, tables and code from the Markdown pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCUMENTATION_PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
]
CODE_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def get_section(page, heading):
    return read_page(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def parse_tables(text):
    """Return each table's rows below its header, as lists of fields."""
    bodies = re.findall(r"^\|[-|]+\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[row.split("|")[1:-1] for row in body.splitlines()] for body in bodies]


def find_code_spans(text):
    return re.findall(r"`([^`]+)`", text)
