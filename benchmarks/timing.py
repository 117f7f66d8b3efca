"""Timing and tables for all benchmarks.

A benchmark's `main(device)` prints all of its rows, and returns a `Figure` for each that the manual
shows.
"""

import time
from typing import NamedTuple

import torch


class Topic(NamedTuple):
    """A table of the manual."""

    header: tuple[str, ...]
    rival: str = ""


TORCHRL = Topic(("against TorchRL", "times faster"), "TorchRL")
GYMNASIUM = Topic(("against Gymnasium", "times faster"), "Gymnasium")
BY_HAND = Topic(("calls, against hand-written torch", "times faster"), "hand-written torch")
AGENTS = Topic(("agents, against hand-written twins", "times faster"), "a hand-written twin")
DATA = Topic(("checking", "seconds", "speed / reading", "MB above imports"))
SCALING = Topic(("ten times the size", "times the time", "times the memory"))
KERNELS = Topic(("call on 64 rows", "kernels", "syncs", "TorchRL's kernels", "TorchRL's syncs"))
TOPICS = TORCHRL, GYMNASIUM, BY_HAND, AGENTS, DATA, SCALING, KERNELS
HEADLINE = Topic(("work", "against", "times faster"))


class Figure:
    """A row of the manual. The README repeats those that are `headline`."""

    def __init__(self, topic, label, *cells, headline=False):
        self.topic, self.label, self.cells, self.headline = topic, label, cells, headline


def microseconds(*calls, device="cpu", seconds=0.25):
    """The best time of each call, from runs that take turns so that noise hits all alike."""
    on_host = torch.device(device).type == "cpu"
    clock = time.process_time if on_host else time.perf_counter

    def run(call, number):
        start = clock()
        for _ in range(number):
            call()
        if not on_host:
            torch.accelerator.synchronize()
        return (clock() - start) / number

    for call in calls:
        run(call, 1)
    firsts = [run(call, 1) for call in calls]
    numbers = [max(1, int(seconds / 25 / first)) for first in firsts]
    rounds = min(25, max(3, int(2 * seconds / max(firsts))))
    times = [list(map(run, calls, numbers)) for _ in range(rounds)]
    return [1e6 * min(column) for column in zip(*times, strict=True)]


def figure(value):
    """A number to about three digits; other values as they are, and nothing for `None`."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def ratio(value):
    """A ratio, which near 1 needs two decimals."""
    return f"{value:.2f}" if value < 3 else figure(float(value))


def span(ratios):
    """The least and the greatest of some ratios."""
    return f"{ratio(min(ratios))} to {ratio(max(ratios))}"


def markdown(header, rows):
    """A table whose first column is text."""
    head, *lines = ("| " + " | ".join(map(figure, row)) + " |" for row in (header, *rows))
    return "\n".join([head, "|---|" + "--:|" * (len(header) - 1), *lines])


def table(header, rows):
    """Print a table, and give its rows as a list."""
    rows = list(rows)
    print("\n" + markdown(header, rows), flush=True)
    return rows
