"""The classes of the specs in `data/`, which release 0.1.0 wrote before there were labels."""

from pathlib import Path

import tensorspecs as ts

DATA = Path(__file__).with_name("data")


class Gauge(ts.Bounded):
    sensor = ts.Static(int, default=0)
    units = ts.Static(str, default="V")
    labels = ts.Static(int, default=0)


class Early(ts.Unbounded):
    """Its constructor set an attribute `labels`."""


class Mixed(ts.Unbounded):
    units = ts.Static(float, default=1.0)
