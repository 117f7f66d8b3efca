"""What the `stats` command prints."""

import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tensorspecs.audit import Stats
from tensorspecs.audit.moments import Array, Moments
from tensorspecs.audit.profiles import Profile
from tensorspecs.audit.statistics import profiles_of
from tensorspecs.cli import output
from tensorspecs.core.errors import dotted, printable
from tensorspecs.core.labels import text_at

#: An array with more elements, none of them labelled, gets one line for them all.
MOST_LINES = 32
BARS = " ▁▂▃▄▅▆▇█"
BINS = 10
#: The quantiles that LeRobot stores, under its names.
LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def print_stats(stats: Stats) -> None:
    """A table with a line for each element, and then a line for each unusual episode."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = sys.maxsize >> 32  # a pipe has no edge at which to wrap
    draws = console.is_terminal and console.encoding.startswith("utf")
    table = Table(
        box=box.SIMPLE_HEAD if console.is_terminal else None,
        pad_edge=False,
        show_edge=False,
        collapse_padding=console.is_terminal,
    )
    table.add_column("key", overflow="fold")
    for heading in ("mean", "std", "min", "max"):
        table.add_column(heading, justify="right", no_wrap=True)
    if draws:
        table.add_column("histogram", no_wrap=True)
    for key, profile in profiles_of(stats).items():
        title = Text(dotted(key) or "value", "bold")
        if profile.shape:
            table.add_row(title)
        for name, numbers, histogram in _lines(profile):
            cells = [Text(f"  {printable(name)}") if profile.shape else title]
            cells += [Text(f"{x:.4g}") for x in numbers]
            if draws:
                cells.append(Text(histogram, "cyan"))
            table.add_row(*cells)
    if console.is_terminal:
        console.print(table)
    else:
        for line in console.render_lines(table, pad=False):
            print("".join(segment.text for segment in line).rstrip())
    for unusual in stats.unusual:
        output.say(f"warning: {unusual}", "yellow")
    output.say(f"{output.count(stats.rows, 'row')}, {len(stats.unusual) or 'nothing'} unusual")


def _lines(profile: Profile) -> Iterator[tuple[str, list[float], str]]:
    """The name, the numbers and the histogram of each element, or of each channel of an image."""
    shape = profile.sketch_shape
    sample = None if profile.sketch is None else profile.sketch.sample()
    if math.prod(shape) > MOST_LINES and not isinstance(profile.labels, tuple):
        moments = profile.moments.pooled((-1,), (0,))
        yield (
            f"all of {profile.shape}",
            _numbers(moments, 0),
            _histogram(sample, slice(None), moments, 0),
        )
        return
    moments = profile.moments.pooled(profile.shape, profile.pooled_dims)
    for i, index in enumerate(np.ndindex(shape)):
        places = [
            ":" if dim in profile.pooled_dims else str(place) for dim, place in enumerate(index)
        ]
        name = text_at(profile.labels, index) or f"[{', '.join(places)}]"
        if unit := text_at(profile.units, index):
            name += f" ({unit})"
        yield name, _numbers(moments, i), _histogram(sample, i, moments, i)


def _numbers(moments: Moments, i: int) -> list[float]:
    if not moments.count[i]:
        return [math.nan] * 4
    return [moments.mean[i], moments.std[i], moments.low[i], moments.high[i]]


def _histogram(
    sample: tuple[Array, Array] | None, elements: int | slice, moments: Moments, i: int
) -> str:
    """From the least value to the greatest. A blank bin holds no value of the sample."""
    low, span = (
        moments.low[i] / 2,
        moments.high[i] / 2 - moments.low[i] / 2,
    )  # halved, not to overflow
    if sample is None or not span > 0:
        return ""
    values, weights = (part[elements].ravel() for part in sample)
    bins = ((values[weights > 0] / 2 - low) / span * BINS).astype(int).clip(0, BINS - 1)
    counts = np.bincount(bins, weights[weights > 0], BINS)
    return "".join(
        BARS[math.ceil(count / max(counts.max(), 1) * (len(BARS) - 1))] for count in counts
    )


def stats_data(stats: Stats) -> dict[str, Any]:
    """The JSON form of statistics."""
    entries = []
    for key, profile in profiles_of(stats).items():
        found = stats[key] if key else stats
        entry: dict[str, Any] = {"key": key, "labels": profile.labels, "units": profile.units}
        for name in ("count", "mean", "std", "min", "max"):
            entry[name] = getattr(found, name).tolist()
        if profile.sketch is not None:
            entry |= {name: found.quantile(q).tolist() for name, q in LEVELS.items()}
            entry["quantile_error"] = found.quantile_error
        entries.append(entry)
    unusual = [dataclasses.asdict(unusual) for unusual in stats.unusual]
    return {"rows": stats.rows, "stats": entries, "unusual": unusual}
