"""Timing and table printing for all benchmarks."""

import timeit

import torch


def microseconds(*calls, device="cpu", seconds=0.25):
    """The best time of each call, from runs that take turns so that noise hits all alike."""

    def run(call, number):
        start = timeit.default_timer()
        for _ in range(number):
            call()
        if torch.device(device).type != "cpu":
            torch.accelerator.synchronize()
        return (timeit.default_timer() - start) / number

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


def table(header, rows):
    """Print a Markdown table, row by row."""
    print("\n| " + " | ".join(header) + " |\n|---|" + "--:|" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(map(figure, row)) + " |", flush=True)
