"""Comparing the statistics that a dataset stores with its data.

Quantiles are not compared: LeRobot stores the mean of the episodes' quantiles, which is not the
dataset's. Nor are the statistics of cameras, which come from a sample of their frames.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.report import Fault, Violation
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.lerobot.metadata import Feature
from tensorspecs.statistics.moments import Moments
from tensorspecs.statistics.quantiles import Array

#: By how much of the standard deviation a stored mean or standard deviation may be off.
TOLERANCE = 0.01
#: The relative rounding of float32, in which LeRobot adds up each episode.
ROUNDING = 2.0**-24
#: The relative slack of an extreme, which may have been taken before the values were rounded.
SLACK = 1e-6


class StoredStats(NamedTuple):
    """Flat arrays, for each element of a row or, pooled, of its last dims.

    They are NumPy's, whose calls cost less than torch's, as there are some for every episode.
    """

    min: Array
    max: Array
    mean: Array
    std: Array
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, name: str, stored: Any, feature: Feature) -> "StoredStats":
        """The statistics of a feature, from JSON."""
        try:
            arrays = np.array([stored[field] for field in cls._fields[:4]], np.float64)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise DataError(f"has damaged statistics for {name}") from None
        shape = arrays.shape[1:]
        while shape[:1] == (1,):
            shape = shape[1:]
        if shape != feature.shape[len(feature.shape) - len(shape) :]:
            raise DataError(f"has statistics of shape {shape} for {name}, not {feature.shape}")
        low, high, mean, std = arrays.reshape(4, -1)
        return cls(low, high, mean, std, shape)

    def _pooled(self, moments: Moments) -> Moments:
        if len(moments.count) == len(self.mean):
            return moments
        return moments.reshaped((-1, len(self.mean))).pooled((0,)).reshaped((-1,))

    def range_faults(self, x: Tensor, moments: Moments) -> list[Fault]:
        """The finite values of a chunk that lie outside the stored range."""
        low, high = self.min - SLACK * abs(self.min), self.max + SLACK * abs(self.max)
        moments = self._pooled(moments)
        if not ((moments.low.numpy() < low).any() or (moments.high.numpy() > high).any()):
            return []

        def shaped(array: Array) -> Tensor:
            return torch.from_numpy(array).reshape(self.shape)

        wide, finite = x.double(), x.isfinite()
        below, above = finite & (wide < shaped(low)), finite & (wide > shaped(high))
        return [
            Fault(below, "is below the stored min {}", shaped(self.min).to(x.dtype)),
            Fault(above, "is above the stored max {}", shaped(self.max).to(x.dtype)),
        ]

    @np.errstate(all="ignore")
    def stale(
        self, name: str, feature: Feature, moments: Moments, rows: int, longest: int
    ) -> list[tuple[str, Violation]]:
        """Each statistic that is wrong, at its first such element.

        `moments` describe `rows` rows, and no episode has more than `longest`.
        """
        pooling = len(moments.count) // len(self.mean)
        count, mean, squares, low, high = (part.numpy() for part in self._pooled(moments))
        variance = squares / count
        std, mean_square = np.sqrt(variance), variance + mean**2
        rounding = ROUNDING * max(longest * pooling, 16)
        is_right = {
            # A range that is too narrow is reported with the rows outside it.
            "min": self.min >= low - SLACK * abs(low),
            "max": self.max <= high + SLACK * abs(high),
            "mean": abs(self.mean - mean) <= TOLERANCE * std + rounding * np.sqrt(mean_square),
            # LeRobot subtracts the squared mean from the mean square, which cancels.
            "std": abs(self.std**2 - variance)
            <= 2 * TOLERANCE * variance + 3 * rounding * mean_square,
        }
        actual = {"min": low, "max": high, "mean": mean, "std": std}
        is_finite = count == rows * pooling  # NaN and unread rows are reported as that
        violations = []
        for statistic, right in is_right.items():
            wrong = np.flatnonzero(is_finite & ~right).tolist()
            if not wrong:
                continue
            first, stored = wrong[0], getattr(self, statistic)
            reason = (
                f"has the {statistic} {actual[statistic][first]:.7g}, "
                f"but the stored {statistic} is {stored[first]:.7g}"
            )
            if len(wrong) > 1:
                reason += f"; {len(wrong)} of {len(stored)} elements differ"
            index = tuple(map(int, np.unravel_index(first, self.shape)))
            label = None
            if feature.labels and index:
                label = feature.labels[first]
            violations.append((statistic, Violation((name,), index, None, reason, 1, label=label)))
        return violations
