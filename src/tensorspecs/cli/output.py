"""What the commands print: Rich on a terminal, plain lines in a pipe, or JSON.

Users' text only ever reaches Rich inside `Text`, escaped, so it is never taken for markup.
"""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from tensorspecs.audit import Diff
from tensorspecs.core.errors import dotted, printable
from tensorspecs.core.fields import Child
from tensorspecs.core.printing import kind_of, settings_of
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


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
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """A function of the work done and the work in all, which draws a bar if there is a terminal."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("checking", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


# Specs


def print_spec(spec: TensorSpec) -> None:
    """The spec as a tree."""
    console = _console()
    if not console.is_terminal:
        console.width = sys.maxsize >> 32  # a pipe has no edge at which to wrap
    console.print(_tree(Text(), spec))


def _tree(name: Text, spec: Any) -> Tree:
    if spec is None:
        return Tree(name + "None")
    state, children = spec._state(), list[tuple[str, Any]]()
    for own, field in spec._fields.items():
        if not isinstance(field, Child):
            continue
        value = state[own]
        if field.form is dict:
            children += value.items()
        elif field.form is list:
            children += [(str(position), child) for position, child in enumerate(value)]
        elif value is not None:
            children.append((own, value))
    tree = Tree(name + _text(kind_of(spec), "cyan") + _text(f"({settings_of(spec)})"))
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
    checked = f"{report.rows:,} {unit}{'s' * (report.rows != 1)} checked"
    if report.ok:
        say(f"ok: {checked}", "green")
    elif report.rows or report.violations:
        keys = len({violation.key for violation in report.violations})
        causes = [f"violations in {keys} key{'s' * (keys > 1)}"] if keys else []
        causes += ["some data is unread"] if report.unread else []
        say(f"failed: {', '.join([checked, *causes])}", "bold red")


def report_data(report: Report) -> dict[str, Any]:
    """The JSON form of a report."""
    return {
        "ok": report.ok,
        "rows": report.rows,
        "violations": [dataclasses.asdict(violation) for violation in report.violations],
        "unread": [dataclasses.asdict(unread) for unread in report.unread],
    }


# Differences


def print_diff(differences: Diff) -> None:
    """A table on a terminal and otherwise a line for each difference, then the verdict."""
    console = _console()
    if not differences:
        say("no differences", "green")
        return
    if console.is_terminal:
        console.print(_table(differences))
    else:
        for difference in differences:
            say(str(difference))
    if differences.compatible:
        say("compatible: data for the first spec is valid for the second", "green")
    else:
        say("breaking: data for the first spec may be invalid for the second", "bold red")


def _table(differences: Diff) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for title in ("key", "what", "first", "second", "data"):
        table.add_column(title, overflow="fold")
    for row in differences:
        what = row.what + (str(list(row.index)) if row.index else "")
        verdict = _text("compatible", "green") if row.compatible else _text("breaking", "red")
        sides = _text(row.a or ""), _text(row.b or "")
        table.add_row(_text(dotted(row.key), "bold"), _text(what), *sides, verdict)
    return table


def diff_data(differences: Diff) -> dict[str, Any]:
    """The JSON form of a diff."""
    rows = [dataclasses.asdict(difference) for difference in differences]
    return {"compatible": differences.compatible, "differences": rows}


def print_json(data: dict[str, Any]) -> None:
    """Standard JSON in ASCII, in which NaN and the infinities are strings."""
    print(json.dumps(_finite(data), indent=2, default=repr), flush=True)


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _finite(part) for name, part in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(part) for part in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
