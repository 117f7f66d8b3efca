"""What the `stats` command prints."""

import dataclasses
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from tensorspecs.cli import output
from tensorspecs.core.errors import dotted, printable
from tensorspecs.statistics import Stats
from tensorspecs.statistics.stats import arrays_of
from tensorspecs.statistics.stats_lines import HEADINGS, lines_of

#: The quantiles that LeRobot stores, under its names.
LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def print_stats(stats: Stats) -> None:
    """A table with a line for each element, and then a line for each unusual episode."""
    console = output.wide_console()
    has_histograms = console.is_terminal and console.encoding.startswith("utf")
    table = Table(box=None, pad_edge=False, show_edge=False)
    if console.is_terminal:
        table.box, table.collapse_padding = box.SIMPLE_HEAD, True
    table.add_column("key", overflow="fold")
    for heading in HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    if has_histograms:
        table.add_column("histogram", no_wrap=True)
    for key, array in arrays_of(stats).items():
        name = Text(dotted(key) or "value", "bold")
        if array.shape:
            table.add_row(name)
        for line in lines_of(array):
            if array.shape:
                name = Text(f"  {printable(line.name)}")
            cells = [name, *map(Text, line.numbers)]
            if has_histograms:
                cells.append(Text(line.histogram, "cyan"))
            table.add_row(*cells)
    if console.is_terminal:
        console.print(table)
    else:
        for segments in console.render_lines(table, pad=False):
            print("".join(segment.text for segment in segments).rstrip())
    for unusual in stats.unusual:
        output.say(f"warning: {unusual}", "yellow")
    output.say(f"{output.count(stats.rows, 'row')}, {len(stats.unusual) or 'nothing'} unusual")


def stats_data(stats: Stats) -> dict[str, Any]:
    """The JSON form of statistics."""
    entries = []
    for key, array in arrays_of(stats).items():
        found = stats[key]
        entry: dict[str, Any] = {"key": key, "labels": array.labels, "units": array.units}
        for name in ("count", "mean", "std", "min", "max"):
            entry[name] = getattr(found, name).tolist()
        if array.sketch is not None:
            entry |= {name: found.quantile(q).tolist() for name, q in LEVELS.items()}
            entry["quantile_error"] = found.quantile_error
        entries.append(entry)
    unusual = [dataclasses.asdict(unusual) for unusual in stats.unusual]
    return {"rows": stats.rows, "stats": entries, "unusual": unusual}
