"""The names of entries and files, as people write them."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tensorspecs.core.errors import Key

#: What joins the parts of a nested key in a flat name, as in `agent/pos` and `agent.pos`.
SEPARATOR = re.compile("[/.]")


def flat_name(key: str | Key) -> str:
    """The one spelling of `("agent", "pos")`, `"agent/pos"` and `"agent.pos"`: the last."""
    if not isinstance(key, str):
        key = ".".join(key)
    return key.replace("/", ".")


def natural_order(name: str) -> list[str | int]:
    """A key for sorting that puts `demo_2` before `demo_10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def first_few(names: Sequence[str]) -> str:
    """Some names for a message of one line."""
    listed = ", ".join(names[:3])
    if len(names) > 3:
        return f"{listed} and more"
    return listed


class Ignore:
    """The entries that are to be left out. A key may have wildcards, and covers all below it."""

    def __init__(self, keys: str | Iterable[str | Key] = ()) -> None:
        if isinstance(keys, str):
            keys = [keys]
        self._patterns = [flat_name(key) for key in keys]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, key: str | Key) -> bool:
        name = flat_name(key)
        return any(
            name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
            for pattern in self._patterns
        )
