"""What the commands print: Rich on a terminal, plain lines in a pipe, or JSON.

Users' text only ever reaches Rich inside `Text`, escaped, so it is never taken for markup.
"""

import dataclasses
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from tensorspecs.compare import Diff
from tensorspecs.compare.differences import cells_of
from tensorspecs.core.errors import printable
from tensorspecs.core.printing import kind_of, settings_of
from tensorspecs.core.report import Report, Violation
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.work import Notice
from tensorspecs.files.declaration import named_children


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def wide_console() -> Console:
    """Standard output, which wraps at the edge of a terminal and never in a pipe."""
    console = _console()
    if not console.is_terminal:
        console.width = sys.maxsize >> 32
    return console


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _print(renderable: Any, stderr: bool = False) -> None:
    """Print without wrapping, so that one finding is one line."""
    _console(stderr).print(renderable, soft_wrap=True)


def say(line: str, style: str = "") -> None:
    """One line on standard output."""
    _print(_text(line, style))


def complain(cause: str) -> None:
    """One line on standard error."""
    _print(_text("error: ", "bold red") + _text(" ".join(cause.splitlines())), stderr=True)


@contextmanager
def notices() -> Iterator[None]:
    """Print each of the library's notices as one line on standard error."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if category is Notice:
            _print(_text("note: ", "yellow") + _text(str(message)), stderr=True)
        else:
            show_other(message, category, *rest, **more)

    with warnings.catch_warnings(action="always", category=Notice):
        warnings.showwarning = show
        yield


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Yield a function `update(done, total)`, which draws a bar if there is a terminal."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("reading", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


# Specs


def print_spec(spec: TensorSpec) -> None:
    """The spec as a tree."""
    wide_console().print(_tree(Text(), spec))


def _tree(label: Text, spec: TensorSpec | None) -> Tree:
    if spec is None:
        return Tree(label + "None")
    children = named_children(spec)
    tree = Tree(label + _text(kind_of(spec), "cyan") + _text(f"({settings_of(spec)})"))
    tree.children = [_tree(_text(key, "bold") + ": ", child) for key, child in children]
    return tree


# Reports


def print_report(report: Report, unit: str) -> None:
    """A line for each violation and each unread file, and one that sums up."""
    for violation in report.violations:
        line = _text(str(violation))
        line.highlight_words([printable(violation.reason)], "red")
        _print(line)
    for unread in report.unread:
        complain(str(unread))
    summary = f"{count(report.rows or 0, unit)} checked"
    if report.ok:
        say(f"ok: {summary}", "green")
    elif report.rows or report.violations:
        keys = {violation.key for violation in report.violations}
        if keys:
            summary += f", violations in {count(len(keys), 'key')}"
        if report.unread:
            summary += ", some data is unread"
        say(f"failed: {summary}", "bold red")


def count(number: int, noun: str) -> str:
    """The number with its noun, as in "2 rows"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def report_data(report: Report) -> dict[str, Any]:
    """The JSON form of a report."""
    return {
        "ok": report.ok,
        "rows": report.rows,
        "violations": [_violation_data(violation) for violation in report.violations],
        "unread": [dataclasses.asdict(unread) for unread in report.unread],
    }


def _violation_data(violation: Violation) -> dict[str, Any]:
    data = dataclasses.asdict(violation)
    for name in ("label", "unit"):
        if data[name] is None:
            del data[name]
    return data


# Differences


def print_diff(differences: Diff, for_policy: bool) -> None:
    """A table on a terminal and otherwise a line for each difference, then the verdict."""
    console = _console()
    if not differences:
        say("no differences", "green")
        return
    if console.is_terminal:
        console.print(_table(differences, "weights" if for_policy else "data"))
    else:
        for difference in differences:
            say(str(difference))
    if for_policy and differences.compatible:
        say("compatible: weights for the first spec mean the same under the second", "green")
    elif for_policy:
        say("breaking: weights for the first spec may not fit the second", "bold red")
    elif differences.compatible:
        say("compatible: data for the first spec is valid for the second", "green")
    else:
        say("breaking: data for the first spec may be invalid for the second", "bold red")


def _table(differences: Diff, judged: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for title in ("key", "what", "first", "second", judged):
        table.add_column(title, overflow="fold")
    for row in differences:
        key, *middle, verdict = cells_of(row)
        colour = "green" if row.compatible else "red"
        table.add_row(_text(key, "bold"), *map(_text, middle), _text(verdict, colour))
    return table


def diff_data(differences: Diff) -> dict[str, Any]:
    """The JSON form of a diff."""
    rows = [dataclasses.asdict(difference) for difference in differences]
    return {"compatible": differences.compatible, "differences": rows}


def print_json(data: dict[str, Any]) -> None:
    """Standard JSON in ASCII, in which NaN and the infinities are strings."""
    print(json.dumps(_spell_non_finite(data), indent=2, default=repr), flush=True)


def _spell_non_finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _spell_non_finite(part) for name, part in data.items()}
    if isinstance(data, list | tuple):
        return [_spell_non_finite(part) for part in data]
    if isinstance(data, float) and not math.isfinite(data):
        return str(data)
    return data
