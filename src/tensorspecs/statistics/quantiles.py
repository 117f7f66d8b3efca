"""Quantiles of each element in bounded memory, with a known error.

This is the summary of Manku, Rajagopalan and Lindsay: when a level is full, it is sorted, and every
second value moves to the next level, where it counts double. That shifts any rank by at most the
weight of one value of the level, and these shifts are added up.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tensorspecs.core.pickling import pack, unpack

Array = np.ndarray[Any, Any]

#: How many values of each element a level holds, unless that gives more than `LEVEL_VALUES` in all.
CAPACITY = 4096
LEVEL_VALUES = 2**21
#: Rows with more elements than this get no quantiles.
MAX_ELEMENTS = 2**14


@dataclass
class Sketch:
    """A weighted sample of each element's values, with NaN for any that is not finite."""

    capacity: int
    #: For each level, arrays of shape (elements, values), and how often it has been halved.
    levels: list[list[Array]]
    halvings: list[int]
    #: The most by which a rank is off.
    error: int = 0

    @classmethod
    def empty(cls, elements: int) -> "Sketch":
        """The sketch of no rows."""
        return cls(min(CAPACITY, LEVEL_VALUES // max(elements, 1)), [], [])

    def stored(self) -> dict[str, Any]:
        """All of it as plain data."""
        levels = [[pack(torch.from_numpy(part)) for part in parts] for parts in self.levels]
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "levels": levels
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Sketch":
        """The inverse of `stored`."""
        levels = [[unpack(part).numpy() for part in parts] for parts in stored["levels"]]
        if len(levels) != len(stored["halvings"]) or stored["capacity"] < 2 or stored["error"] < 0:
            raise ValueError("the sample for the quantiles contradicts itself")
        return cls(stored["capacity"], levels, list(stored["halvings"]), stored["error"])

    def add(self, rows: Array) -> None:
        """Add values, given as an array of shape (rows, elements)."""
        # NumPy sorts values of four bytes or more with vector instructions.
        values = rows.T.astype(np.promote_types(rows.dtype, np.float32), order="C")
        values[np.isinf(values)] = np.nan
        self._push(0, values)

    def merge(self, other: "Sketch") -> None:
        """Add the values of another sketch."""
        self.error += other.error
        for level, parts in enumerate(other.levels):
            for values in parts:
                self._push(level, values)

    def _push(self, level: int, values: Array) -> None:
        vars(self).pop("_sample", None)
        while len(self.levels) <= level:
            self.levels.append([])
            self.halvings.append(0)
        parts = self.levels[level]
        parts.append(values)
        if len(parts) > 16:
            parts[:] = [np.concatenate(parts, 1)]
        if sum(part.shape[1] for part in parts) <= self.capacity:
            return
        values = np.concatenate(parts, 1)
        even = values.shape[1] // 2 * 2
        parts[:] = [values[:, even:].copy()]
        paired = values[:, :even]
        paired.sort()
        self.halvings[level] += 1  # taking the lesser and the greater in turn cancels most error
        self.error += 2**level
        self._push(level + 1, paired[:, self.halvings[level] % 2 :: 2].copy())

    def sample(self) -> tuple[Array, Array]:
        """The sorted values of each element, and their weights, which are 0 for a NaN."""
        return self._sample

    @cached_property
    def _sample(self) -> tuple[Array, Array]:
        parts = [(part, 2.0**level) for level, parts in enumerate(self.levels) for part in parts]
        values = np.concatenate([part for part, _ in parts], 1)
        weights = np.concatenate([np.full(part.shape[1], weight) for part, weight in parts])
        order = values.argsort(kind="stable")
        values = np.take_along_axis(values, order, 1)
        return values, np.where(np.isnan(values), 0, weights[order])


def quantile(values: Array, weights: Array, q: float) -> Array:
    """A quantile of each element of a sample, interpolated as NumPy's is by default."""
    ends = weights.cumsum(1)  # a value of weight w stands for the w ranks before its end
    rank = q * np.maximum(ends[:, -1:] - 1, 0)

    def at(ranks: Array) -> Array:
        places = np.minimum((ends <= ranks).sum(1, keepdims=True), ends.shape[1] - 1)
        return np.take_along_axis(values, places, 1).astype(np.float64)

    below, above = at(np.floor(rank)), at(np.ceil(rank))
    share = rank % 1
    result: Array = np.where(below == above, below, below * (1 - share) + above * share)
    return result[:, 0]
