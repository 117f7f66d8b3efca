"""What reports, diffs and statistics share: how they are shown, and how they are pickled."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorspecs.core import html
from tensorspecs.core.errors import printable, require_format

#: The version of the plain data in a result's pickle.
VERSION = 1


class Table(NamedTuple):
    """A result as rows of text, for a notebook, a terminal or a pipe."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    #: Lines that follow the rows.
    notes: Sequence[str] = ()

    def without(self, title: str) -> "Table":
        """The table without one column."""
        at = self.header.index(title)
        header, *rows = ([*row[:at], *row[at + 1 :]] for row in (self.header, *self.rows))
        return self._replace(header=header, rows=rows)

    def text(self) -> str:
        """The rows in aligned columns, and the notes."""
        rows = [list(map(printable, row)) for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *map(printable, self.notes)])


class Result(ABC):
    """The result of a check, a comparison or a summary."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Describe the result with dicts, sequences and plain values.

        Returns:
            The fields that the command prints with `--json`.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Categorical(3).check(torch.tensor(1)).to_dict()
            {'ok': True, 'rows': None, 'violations': [], 'unread': [], 'notes': [], 'episodes': []}
        """

    @abstractmethod
    def _table(self) -> Table:
        """The result for people."""

    def _stored(self) -> dict[str, Any]:
        """All of the result as plain data, which names no class of this library."""
        return self.to_dict()

    @abstractmethod
    def _restored(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The attributes for what `_stored` gave."""

    def _migrated(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """The attributes for those that releases up to 0.2.0 pickled."""
        return attributes

    def __getstate__(self) -> dict[str, Any]:
        return {"version": VERSION, **self._stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            vars(self).update(self._migrated(state))
        else:
            require_format(type(self).__name__, state["version"], VERSION)
            vars(self).update(self._restored(state))

    def _repr_html_(self) -> str:
        header, rows, caption, notes = self._table()
        text = html.table(header, rows, caption)
        if notes:
            text += html.table(["notes"], [[note] for note in notes])
        return text
