"""Tables for notebooks, in which all text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

from tensorspecs.core.errors import printable

MAX_ROWS = 200
_MAX_CHARACTERS = 300
# Without these classes, a notebook typesets any text between two dollar signs as a formula.
_TABLE = '<table class="tex2jax_ignore mathjax_ignore">'
_STYLE = 'style="text-align: left; white-space: pre-wrap"'


def table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    """An HTML table, for `_repr_html_`.

    Args:
        header: The title of each column.
        rows: The cells, which are shown as `str` gives them. `None` is an empty cell, and long
            text is cut short. Only the first `MAX_ROWS` rows are shown, and a last one says so.
        caption: A line above the table.
    """
    first_rows = list(islice(rows, MAX_ROWS + 1))
    lines = [_TABLE]
    if caption:
        lines.append(_element("caption", caption))
    lines += ["<thead>", _row("th", header), "</thead>", "<tbody>"]
    lines += [_row("td", row) for row in first_rows[:MAX_ROWS]]
    if len(first_rows) > MAX_ROWS:
        note = f"These are the first {MAX_ROWS} rows; print() shows all."
        lines.append(f'<tr><td colspan="{len(header)}" {_STYLE}>{note}</td></tr>')
    return "\n".join([*lines, "</tbody>", "</table>"])


def _row(tag: str, cells: Sequence[object]) -> str:
    return f"<tr>{''.join(_element(tag, cell) for cell in cells)}</tr>"


def _element(tag: str, content: object) -> str:
    text = "" if content is None else str(content)
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[:_MAX_CHARACTERS]}..."
    return f"<{tag} {_STYLE}>{escape(printable(text))}</{tag}>"
