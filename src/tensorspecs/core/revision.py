"""Whether any spec has been edited, so that what was worked out from specs need not look at each.

Code that changes a field in place calls `note_edit`, and so does lending a parameter.
"""

from torch.compiler import is_dynamo_compiling


class _Latest:
    revision = object()
    #: Whether every edit is noted. Compiled code does not note its own.
    is_known = True


_LATEST = _Latest()


def current_revision() -> object:
    """An object that is another one after any edit of a spec."""
    if _LATEST.is_known:
        return _LATEST.revision
    return object()


def note_edit() -> None:
    """End the present revision."""
    if is_dynamo_compiling():
        _expect_unnoted_edits()
    else:
        _LATEST.revision = object()


def _expect_unnoted_edits() -> None:
    _LATEST.is_known = False


# Dynamo runs this function rather than trace it: a compiled `checkpoint` may not write to a global.
vars(_expect_unnoted_edits)["_dynamo_marked_constant"] = True
