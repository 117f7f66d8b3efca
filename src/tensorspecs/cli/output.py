"""What the commands print: Rich on a terminal, plain lines in a pipe, or JSON.

Users' text only ever reaches Rich inside `Text`, escaped, so it is never taken for markup.
"""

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
from tensorspecs.core import verdicts
from tensorspecs.core.errors import printable
from tensorspecs.core.printing import kind_of, settings_of
from tensorspecs.core.report import Report
from tensorspecs.core.results import Result
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.scan import Notice
from tensorspecs.files.defaults import named_children
from tensorspecs.statistics import Stats
from tensorspecs.statistics.comparison import StatsDiff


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


def _print_note(note: str) -> None:
    _print(_text("note: ", "yellow") + _text(note), stderr=True)


@contextmanager
def notices() -> Iterator[None]:
    """Print each of the library's notices as one line on standard error."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if category is Notice:
            _print_note(str(message))
        else:
            show_other(message, category, *rest, **more)

    with warnings.catch_warnings(action="always", category=Notice):
        warnings.showwarning = show
        yield


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Yield a function `update(done, total)`, which draws a bar if there is a terminal."""
    console = _console(stderr=True)
    if not console.is_terminal:  # in older releases of Rich, a disabled bar prints an empty line
        yield lambda done, total: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("reading", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


# Specs


def print_spec(spec: TensorSpec) -> None:
    """The spec as a tree."""
    console = _console()
    if not console.is_terminal:  # a pipe has no edge to wrap at
        console.width = sys.maxsize >> 32
    console.print(_tree(Text(), spec))


def _tree(label: Text, spec: TensorSpec | None) -> Tree:
    if spec is None:
        return Tree(label + "None")
    children = named_children(spec)
    tree = Tree(label + _text(kind_of(spec), "cyan") + _text(f"({settings_of(spec)})"))
    tree.children = [_tree(_text(key, "bold") + ": ", child) for key, child in children]
    return tree


# Reports


def print_report(report: Report, unit: str) -> None:
    """A line for each unread file, violation and note, the worst episodes, and the sum."""
    for unread in report.unread:
        complain(str(unread))
    for violation in report.violations:
        line = _text(str(violation))
        line.highlight_words([printable(violation.reason)], "red")
        _print(line)
    for note in report.notes:
        _print_note(note)
    if any(found.episode is not None or found.verdict == "review" for found in report.episodes):
        for text in verdicts.summary(report.episodes):
            say(text)
    summary = f"{_count(report.rows or 0, unit)} checked"
    if report.ok:
        say(f"ok: {summary}", "green")
    elif report.rows or report.violations:
        keys = {violation.key for violation in report.violations}
        if keys:
            summary += f", violations in {_count(len(keys), 'key')}"
        if report.unread:
            summary += ", some data is unread"
        if report.episodes and all(found.verdict != "drop" for found in report.episodes):
            summary += "; the fault is the dataset's, and dropping episodes does not mend it"
        say(f"failed: {summary}", "bold red")


def _count(number: int, noun: str) -> str:
    """The number with its noun, as in "2 rows"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


# Differences and statistics


def print_diff(differences: Diff, for_policy: bool) -> None:
    """The differences, and the verdict."""
    if not differences:
        say("no differences", "green")
        return
    _print_table(differences)
    if for_policy and differences.compatible:
        say("compatible: weights for the first spec mean the same under the second", "green")
    elif for_policy:
        say("breaking: weights for the first spec may not fit the second", "bold red")
    elif differences.compatible:
        say("compatible: data for the first spec is valid for the second", "green")
    else:
        say("breaking: data for the first spec may be invalid for the second", "bold red")


def print_stats(stats: Stats) -> None:
    """A line for each element and for each unusual episode, and one that sums up."""
    _print_table(stats)
    if stats.rows:  # which not every tool states
        say(f"{_count(stats.rows, 'row')}, {len(stats.unusual) or 'nothing'} unusual")


def print_stats_diff(compared: StatsDiff) -> None:
    """A line for each element, and how many differ."""
    _print_table(compared)
    summary = f"{compared.count or 'none'} of {_count(len(compared.rows), 'element')} differ"
    say(summary, "bold red" if compared.count else "green")


def _print_table(result: Result) -> None:
    """A table on a terminal that can draw one, and otherwise the result's plain lines."""
    console = _console()
    if not (console.is_terminal and console.encoding.startswith("utf")):
        print(result)
        return
    header, rows, _, notes = result._table()
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in header:
        table.add_column(title, overflow="fold")
    for key, *cells in rows:
        table.add_row(_text(key, "bold"), *map(_text, cells))
    console.print(table)
    for note in notes:
        say(note, "yellow")


def print_json(result: Result) -> None:
    """Standard JSON in ASCII, in which NaN and the infinities are strings."""
    print(json.dumps(_spell_non_finite(result.to_dict()), indent=2, default=repr), flush=True)


def _spell_non_finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _spell_non_finite(part) for name, part in data.items()}
    if isinstance(data, list | tuple):
        return [_spell_non_finite(part) for part in data]
    if isinstance(data, float) and not math.isfinite(data):
        return str(data)
    return data
