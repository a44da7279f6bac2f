"""The text and HTML representations of a dataset."""

import html
import itertools
from collections.abc import Sequence

import pyarrow as pa

_MAX_DISPLAYED_COLUMNS = 20
_MAX_DISPLAYED_NAME_LENGTH = 60
_MAX_DISPLAYED_FILTER_LENGTH = 200


def format_text(title: str, roots: Sequence[str], filters: Sequence[str], schema: pa.Schema) -> str:
    rows = _describe_columns(schema)
    width = max(len(name) for name, _ in rows)
    lines = [
        *(f"in {_escape_unprintable(root)}" for root in roots),
        *map(_describe_filter, filters),
        *(f"{name:{width}}  {type_name}".rstrip() for name, type_name in rows),
    ]
    return "\n  ".join([title, *lines])


def format_html(title: str, roots: Sequence[str], filters: Sequence[str], schema: pa.Schema) -> str:
    lines = [*roots, *map(_describe_filter, filters)]
    details = "".join(f"<br><code>{html.escape(line)}</code>" for line in lines)
    rows = "".join(
        f"<tr><td>{html.escape(name)}</td><td>{html.escape(type_name)}</td></tr>"
        for name, type_name in _describe_columns(schema)
    )
    return (
        # These CSS classes stop MathJax from rendering a name with dollar signs as LaTeX.
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><strong>{html.escape(title)}</strong>{details}</p>"
        f"<table><tr><th>column</th><th>type</th></tr>{rows}</table></div>"
    )


def _describe_filter(text: str) -> str:
    text = _escape_unprintable(" ".join(line.strip() for line in text.split("\n")))
    suffix = "..." if len(text) > _MAX_DISPLAYED_FILTER_LENGTH else ""
    return f"where {text[:_MAX_DISPLAYED_FILTER_LENGTH]}{suffix}"


def _describe_columns(schema: pa.Schema) -> list[tuple[str, str]]:
    """Return (name, type name) rows for up to `_MAX_DISPLAYED_COLUMNS` columns."""
    rows = []
    for field in itertools.islice(schema, _MAX_DISPLAYED_COLUMNS):
        name, dtype = _escape_unprintable(field.name)[:_MAX_DISPLAYED_NAME_LENGTH], field.type
        type_name = f"float{dtype.bit_width}" if pa.types.is_floating(dtype) else str(dtype)
        rows.append((name, _escape_unprintable(type_name)))
    n_hidden = len(schema) - len(rows)
    return [*rows, (f"and {n_hidden:,} more", "")] if n_hidden else rows


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else repr(text)
