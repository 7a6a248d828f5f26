"""HTML fragments. All text arguments are escaped."""

from collections.abc import Iterable, Sequence
from html import escape

FIGURE_WIDTH = 4.4  # inches; 10 pt text is still over 10 px high on a 400 px screen


def render_paragraph(text: str, css_class: str = "note") -> str:
    return f'<p class="{css_class}">{escape(text)}</p>'


def render_table(
    rows: Iterable[Sequence[str]], css_class: str, header: Sequence[str] = (), caption: str = ""
) -> str:
    """A table in which the first cell of each row is its label."""
    head = "".join(f'<th scope="col">{escape(cell)}</th>' for cell in header)
    body = ""
    for label, *cells in rows:
        data = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        body += f'<tr><th scope="row">{escape(label)}</th>{data}</tr>'
    content = f"<caption>{escape(caption)}</caption>" if caption else ""
    content += f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
    return f'<div class="table-container"><table class="{css_class}">{content}</table></div>'


def render_chips(chips: Iterable[tuple[str, str]], css_class: str) -> str:
    """A line of colored labels, each given as its text and its CSS class."""
    spans = "".join(f'<span class="{chip_class}">{escape(text)}</span>' for text, chip_class in chips)
    return f'<div class="chips {css_class}">{spans}</div>'
