"""Whether any spec has been edited, so that what was worked out from specs need not look at each.

Every change of a field in place calls `note_edit` afterwards, and so does lending a parameter.
"""


class _Latest:
    #: `None` if nobody has asked since the last edit.
    revision: object | None = None


_LATEST = _Latest()


def note_edit() -> None:
    """End the present revision."""
    # Compiled code would be tied to the value of a counter, which it has to read.
    _LATEST.revision = None


def current_revision() -> object:
    """An object that stays the same until the next edit of any spec."""
    revision = _LATEST.revision
    if revision is None:
        revision = _LATEST.revision = object()
    return revision
