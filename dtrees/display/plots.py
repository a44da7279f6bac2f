"""Matplotlib helpers, HTML tables, and text layout by the display width of characters."""

import functools
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import matplotlib.artist
    import matplotlib.axes

#: `type` aliases are evaluated lazily, so signatures can be inspected without matplotlib.
type Axes = matplotlib.axes.Axes
type Artist = matplotlib.artist.Artist

BLUE, GREY = "#3b6fb6", "#888888"
#: An HTML attribute that stops notebooks from typesetting names with dollar signs as mathematics.
NO_MATHJAX = 'class="tex2jax_ignore mathjax_ignore"'

#: Fonts for CJK, Devanagari and Thai text, which Matplotlib's default font cannot render.
#: Matplotlib falls back only to font families that are listed explicitly.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans Devanagari",
    "Noto Sans Thai",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Nirmala UI",
)


def truncate_label(label: object, max_width: int) -> str:
    """Return `label` as one printable line, truncated to about `max_width` terminal columns.

    The middle is elided, since long names often differ only at the end.
    """
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(label))
    n_chars = max_width * len(text) // max(_get_display_width(text), len(text), 1)
    n_tail = (n_chars - 3) // 2
    return text if len(text) <= n_chars else f"{text[: n_chars - 3 - n_tail]}...{text[-n_tail:]}"


def wrap_text(text: str, width: int, max_lines: int) -> list[str]:
    """Wrap `text` to `width` columns. Elide the middle lines if `max_lines` is exceeded."""
    # textwrap counts characters, so pad each one to its display width.
    padded = "".join(char.ljust(_get_display_width(char), "\0") for char in text)
    lines = textwrap.wrap(padded, width, break_on_hyphens=False)
    lines = [line.replace("\0", "") for line in lines]
    return lines if len(lines) <= max_lines else [*lines[: max_lines - 3], "...", *lines[-2:]]


def format_table(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str]) -> str:
    """Format `rows` as aligned text. `justify` pads every column except the first."""
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]

    def pad_cell(column_index: int, text: str) -> str:
        n_chars = widths[column_index] + len(text) - _get_display_width(text)
        return (justify if column_index else str.ljust)(text, n_chars)

    return "\n".join("  ".join(pad_cell(*cell) for cell in enumerate(row)).rstrip() for row in rows)


def render_html_table(rows: Iterable[str], style: str = "") -> str:
    """Return a table with the CSS `style`. Each item of `rows` is the HTML of its cells."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table style="{style}">{body}</table>' if style else f"<table>{body}</table>"


def render_text_table(rows: Sequence[Sequence[str]]) -> str:
    """Return the HTML counterpart of `format_table`. The first row is the header."""

    def render_row(row_index: int, row: Sequence[str]) -> str:
        tag = "td" if row_index else "th"
        return "".join(
            f'<{tag} style="padding:.2em .6em;white-space:nowrap;'
            f'text-align:{"right" if index else "left"}">{escape(text)}</{tag}>'
            for index, text in enumerate(row)
        )

    table = render_html_table(render_row(*item) for item in enumerate(rows))
    return f"<div {NO_MATHJAX}>{table}</div>"


def render_side_by_side(elements: Iterable[str]) -> str:
    """Return the HTML `elements` in one row, which wraps if it is too wide."""
    style = "display:flex;flex-wrap:wrap;align-items:flex-start;gap:2em"
    return f'<div style="{style}">{"".join(elements)}</div>'


def _get_display_width(text: str) -> int:
    """Count terminal columns: 2 for a wide East Asian character and 0 for a combining mark."""
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
        if unicodedata.category(char) != "Mn"
    )


def get_or_create_axes(ax: Axes | None, width: float = 6.4, height: float = 4.2) -> Axes:
    """Return `ax`, or if it is None, the axes of a new `width` by `height` inch figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install dtrees with its plot extra.") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def get_literal_text_properties() -> dict[str, Any]:
    """Return text properties that disable mathtext and TeX, and add fallback fonts."""
    from matplotlib import rcParams

    families = [*rcParams["font.family"], *_find_fallback_fonts()]
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def add_legend(ax: Axes, handles: Sequence[Artist], names: Sequence[object]) -> None:
    """Add a legend to the right of `ax`, with `names` truncated and rendered as literal text."""
    legend = ax.legend(handles, [""] * len(names), frameon=False, loc=(1.02, 0))
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=truncate_label(name, 20), **get_literal_text_properties())


@functools.cache
def _find_fallback_fonts() -> list[str]:
    from matplotlib.font_manager import get_font_names

    installed_fonts = set(get_font_names())
    return [name for name in _FALLBACK_FONTS if name in installed_fonts]
