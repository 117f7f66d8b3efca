"""What a notebook shows."""

from xml.etree import ElementTree


def cells(shown):
    """The text of each row of the HTML tables. Markup in a cell fails, or loses its text."""
    page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]
