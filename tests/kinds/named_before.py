"""Specs that use the names `labels` and `units` for their own ends, as release 0.1.0 allowed.

That release wrote the files in `data/` by `PYTHONPATH=tests python -c "from kinds.named_before
import write; write()"`.
"""

import pickle
from pathlib import Path

import tensorspecs as ts

DATA = Path(__file__).with_name("data")


class Gauge(ts.Bounded):
    sensor = ts.Static(int, default=0)
    units = ts.Static(str, default="V")
    labels = ts.Static(int, default=0)


class Early(ts.Unbounded):
    def __init__(self, shape, labels):
        self.labels = labels
        super().__init__(shape)


class Metric:
    units = ts.Static(float, default=1.0)

    @property
    def labels(self):
        return {"dims": self.ndim}


class Mixed(ts.Unbounded, Metric):
    pass


def samples():
    gauge = Gauge(0, 5, (3,))
    gauge.sensor, gauge.units, gauge.labels = 2, "mV", 7
    mixed = Mixed((2,))
    mixed.units = 0.5
    return {"gauge": gauge, "early": Early((3,), ["cat", "dog"]), "mixed": mixed}


def write():
    plain = ts.Bounded(0, 1, (3,))
    plain.labels, plain.units = ["cat", "dog"], {"length": "m"}
    DATA.mkdir(exist_ok=True)
    (DATA / "named_before.pkl").write_bytes(pickle.dumps(samples() | {"plain": plain}))
    ts.register_kind(Gauge)
    ts.save(samples()["gauge"], DATA / "gauge.json")
