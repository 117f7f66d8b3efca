"""Comparing the statistics that a dataset stores with its data.

All is in NumPy and for many episodes at once, as version 2.1 has statistics for each of them.
"""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.report import Fault, Violation
from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.coverage import DataError
from tensorspecs.datasets.formats.lerobot.metadata import CAMERAS, Feature
from tensorspecs.statistics.quantiles import Array

#: By how much of the standard deviation a stored mean or standard deviation may be off.
TOLERANCE = 0.01
#: A camera's deviation is that of a sample, here and in LeRobot, so it may be this many times off.
CAMERA_FACTOR = 10
#: The deviation that compression may give a channel that was constant.
CODEC_NOISE = 0.02
#: The relative rounding of float32, in which LeRobot adds up each episode.
ROUNDING = 2.0**-24
#: The relative slack of an extreme, which may have been taken before the values were rounded.
SLACK = 1e-6
REQUIRED = ("min", "max", "mean", "std")
#: The quantiles that policies are normalised by, with the share of the values beyond each.
LOW_QUANTILES, HIGH_QUANTILES = {"q01": 0.01, "q10": 0.1}, {"q99": 0.01, "q90": 0.1}
QUANTILES = LOW_QUANTILES | HIGH_QUANTILES

#: The shape that the statistics have, and each as a flat array.
Parsed = tuple[Shape, dict[str, Array]]
#: The episode if the statistics are those of one, the rule, and how it is broken.
Broken = tuple[int | None, str, Violation]


def parse(name: str, stored: Any, feature: Feature) -> Parsed:
    """The statistics of a feature, for each element of a row or, pooled, of its last dims."""
    try:
        fields = [*REQUIRED, *(field for field in QUANTILES if field in stored)]
        arrays = np.array([stored[field] for field in fields], np.float64)
    except KeyError as error:
        raise DataError(f"has no {error.args[0]} among the statistics of {name}") from None
    except (TypeError, ValueError, OverflowError):
        raise DataError(
            f"has statistics for {name} that differ in length or are no numbers"
        ) from None
    shape = arrays.shape[1:]
    if feature.dtype in CAMERAS:
        if shape[1:] != (1, 1) or shape[0] not in (1, 3, 4):
            raise DataError(f"has statistics of shape {shape} for {name}, not (channels, 1, 1)")
        shape = shape[:1]
    else:
        while shape[:1] == (1,):
            shape = shape[1:]
        if shape != feature.shape[len(feature.shape) - len(shape) :] or 0 in shape:
            raise DataError(f"has statistics of shape {shape} for {name}, not {feature.shape}")
    return shape, dict(zip(fields, arrays.reshape(len(fields), -1), strict=True))


class StoredStats:
    """The stored statistics of a feature, beside sums over its data.

    Each array has a row for each episode, or a single one for the episode `None`: for all of them.
    """

    def __init__(self, name: str, feature: Feature, parsed: Mapping[int | None, Parsed]) -> None:
        self.name, self.feature, self.episodes = name, feature, list(parsed)
        self.shape, first = parsed[self.episodes[0]]
        fields = list(first) if None in parsed else REQUIRED
        if any(shape != self.shape for shape, _ in parsed.values()):
            raise DataError(f"has statistics for {name} whose shapes differ between episodes")
        self.stored = {f: np.stack([stats[f] for _, stats in parsed.values()]) for f in fields}
        zeros = np.zeros_like(self.stored["mean"])
        #: The count, the sum, the sum of squares, and how many values lie beyond each quantile.
        self.sums = {field: zeros.copy() for field in ("count", "sum", "squares", *fields[4:])}
        self.low, self.high = zeros + np.inf, zeros - np.inf

    @np.errstate(all="ignore")
    def add(self, x: Tensor, runs: Sequence[tuple[int | None, range]]) -> list[Fault]:
        """Take in rows of these episodes, and give the finite values outside the stored range."""
        if self.episodes == [None]:
            runs = [(None, range(len(x)))]
        place_of = {episode: place for place, episode in enumerate(self.episodes)}
        places = np.array([place_of.get(episode, -1) for episode, _ in runs])
        lengths, known = np.array([len(steps) for _, steps in runs]), places >= 0
        values = x.numpy().reshape(-1, self.low.shape[1]).T.astype(np.float64, order="C")
        counts = lengths * (values.shape[1] // len(x))
        starts, at = counts.cumsum() - counts, places[known]

        def reduce(operation: np.ufunc, into: Array, values: Array) -> None:
            operation.at(into, at, operation.reduceat(values, starts, 1).T[known])

        for field in self.sums.keys() & QUANTILES:
            limit = self.stored[field].T
            slack = SLACK * (1 + abs(limit))  # LeRobot's quantiles of a constant lie beside it
            is_beyond = values < limit - slack if field in LOW_QUANTILES else values > limit + slack
            self.sums[field] += np.count_nonzero(is_beyond, 1)
        np.add.at(self.sums["count"], at, counts[known, None])
        reduce(np.add, self.sums["sum"], values)
        reduce(np.minimum, self.low, values)
        reduce(np.maximum, self.high, values)
        reduce(np.add, self.sums["squares"], np.square(values, out=values))

        low, high = (np.where(known[:, None], self.stored[f][places], np.nan) for f in REQUIRED[:2])
        floor, ceiling = low - SLACK * abs(low), high + SLACK * abs(high)
        if ((self.low[places] >= floor) & (self.high[places] <= ceiling)).all():
            return []

        def by_row(limits: Array) -> Tensor:
            pooled = [1] * (x.ndim - 1 - len(self.shape))
            return torch.from_numpy(limits.repeat(lengths, 0)).reshape(len(x), *pooled, *self.shape)

        wide = x.double().nan_to_num(np.nan, np.nan, np.nan)
        return [
            Fault(wide < by_row(floor), "is below the stored min {}", by_row(low).to(x.dtype)),
            Fault(wide > by_row(ceiling), "is above the stored max {}", by_row(high).to(x.dtype)),
        ]

    def add_picture(self, pixels: Array, episode: int | None) -> None:
        """Take in a frame of uint8 with its channels last, of which some pixels are enough."""
        step = max(len(pixels) // 32, 1)
        if pixels.shape[-1:] == self.shape and not self.feature.is_depth:
            self.add(torch.from_numpy(pixels[None, ::step, ::step] / 255), [(episode, range(1))])

    def merge(self, later: Self) -> None:
        """Take in the sums of the next part."""
        if self.episodes == [None]:
            self.sums = {field: x + later.sums[field] for field, x in self.sums.items()}
            self.low, self.high = np.minimum(self.low, later.low), np.maximum(self.high, later.high)
            return
        if later.shape != self.shape:
            raise DataError(f"has statistics for {self.name} whose shapes differ between episodes")
        self.episodes += later.episodes
        self.low, self.high = np.vstack([self.low, later.low]), np.vstack([self.high, later.high])
        for ours, theirs in ((self.stored, later.stored), (self.sums, later.sums)):
            ours |= {field: np.vstack([ours[field], theirs[field]]) for field in ours}

    @np.errstate(all="ignore")
    def actual(self) -> dict[str, Array]:
        """The statistics of the data that was seen."""
        mean = self.sums["sum"] / self.sums["count"]
        variance = np.maximum(self.sums["squares"] / self.sums["count"] - mean**2, 0)
        return {"min": self.low, "max": self.high, "mean": mean, "std": np.sqrt(variance)}

    @np.errstate(all="ignore")
    def unusable(self) -> list[Broken]:
        """What no policy can be normalised by, unless a NaN in the data is the cause."""
        stored, has_no_nan = self.stored, ~np.isnan(self.sums["squares"])
        broken: list[Broken] = []
        for field, values in stored.items():
            is_impossible = ~np.isfinite(values) | ((values < 0) & (field == "std"))
            reason = f"has the stored {field} {{:.7g}}, which cannot be used"
            broken += self._where(is_impossible & has_no_nan, f"unusable {field}", reason, values)
        for low, high in zip(LOW_QUANTILES, HIGH_QUANTILES, strict=True):
            if low in stored and high in stored:
                is_reversed = stored[low] - stored[high] > SLACK * (1 + abs(stored[high]))
                reason = f"has the stored {low} {{:.7g}} above its {high} {{:.7g}}"
                broken += self._where(is_reversed, low, reason, stored[low], stored[high])

        # LeRobot pools the statistics of the episodes, and divides by the result.
        pooled = np.sqrt((stored["std"] ** 2).mean(0) + stored["mean"].var(0))
        count, total, squares = (self.sums[field].sum(0) for field in ("count", "sum", "squares"))
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        too_small = (pooled == 0) & (self.low.min(0) < self.high.max(0))
        if self.feature.dtype in CAMERAS:
            too_small = (pooled < std / CAMERA_FACTOR) & (std > CODEC_NOISE)
        reason = "has the stored std {:.3g}, but varies by {:.3g}, so normalising blows it up"
        of_all = self._where(too_small[None], "small", reason, pooled[None], std[None])
        return broken + [(None, rule, violation) for _, rule, violation in of_all]

    @np.errstate(all="ignore")
    def stale(self, rows: Mapping[int | None, int], longest: int) -> list[Broken]:
        """Each wrong statistic, given the rows of each episode, and those of the longest."""
        stored, actual = self.stored, self.actual()
        low, high, mean, std = actual.values()
        pooling = int(np.prod(self.feature.shape)) // low.shape[1]
        rounding, mean_square = ROUNDING * max(longest * pooling, 16), std**2 + mean**2
        is_wrong = {
            # A range that is too narrow is reported with the rows outside it.
            "min": stored["min"] < low - SLACK * abs(low),
            "max": stored["max"] > high + SLACK * abs(high),
            "mean": abs(stored["mean"] - mean) > TOLERANCE * std + rounding * np.sqrt(mean_square),
            # LeRobot subtracts the squared mean from the mean square, which cancels.
            "std": abs(stored["std"] ** 2 - std**2)
            > 2 * TOLERANCE * std**2 + 3 * rounding * mean_square,
        }
        needed = np.array([[rows.get(episode, -1) * pooling] for episode in self.episodes])
        is_known = (self.sums["count"] == needed) & np.isfinite(mean)  # else that is the fault
        broken: list[Broken] = []
        for field, wrong in is_wrong.items():
            reason = f"has the {field} {{:.7g}}, but the stored {field} is {{:.7g}}"
            wrong = wrong & is_known & np.isfinite(stored[field])
            broken += self._where(wrong, field, reason, actual[field], stored[field])
        return broken

    @np.errstate(all="ignore")
    def wrong_quantile(self, folder: str) -> str | None:
        """A note on the quantile that leaves out most values, if that is twice its share."""
        count, worst = self.sums["count"], []
        for field in sorted(self.sums.keys() & QUANTILES):
            beyond = self.sums[field]
            if (beyond > 2 * QUANTILES[field] * count + 5).any():
                worst.append((float((beyond / count).max()) / QUANTILES[field], field))
        if not worst:
            return None
        factor, field = max(worst)
        data, file = shlex.quote(folder), shlex.quote(os.path.join(folder, "meta/stats.json"))
        return (
            f"in an element of {self.name}, {factor * QUANTILES[field]:.0%} of the values lie "
            f"beyond the stored {field}; to normalise by quantiles, first run: "
            f"tensorspecs stats {data} --format lerobot -o {file} --force"
        )

    def is_relative_to(self, state: Self) -> bool:
        """Whether most stored means are those of the data minus the state, and all others right."""
        if self.episodes != [None] or state.episodes != [None] or state.shape < self.shape:
            return False
        _, _, mean, std = (x[0] for x in self.actual().values())
        stored_mean, stored_std = self.stored["mean"][0], self.stored["std"][0]
        differs = abs(stored_mean - mean) + abs(stored_std - std) > 2 * TOLERANCE * std
        relative = mean - state.actual()["mean"][0, : len(mean)]
        error, absolute_error = (abs(stored_mean - x)[differs] for x in (relative, mean))
        is_near = (
            error <= stored_std[differs] / 4
        ).all() and error.sum() < absolute_error.sum() / 2
        return bool(is_near and differs.mean() >= 0.5)

    def _where(self, wrong: Array, rule: str, reason: str, *values: Array) -> Iterator[Broken]:
        """For each row of flags with any, a violation at the first. `values` fill the reason."""
        for place in np.flatnonzero(wrong.any(1)):
            first, count = int(wrong[place].argmax()), wrong[place].sum()
            text = reason.format(*(x[place, first] for x in values))
            if count > 1:
                text += f"; {count} of {wrong.shape[1]} elements differ"
            index = tuple(map(int, np.unravel_index(first, self.shape)))
            label = self.feature.labels[first] if self.feature.labels and index else None
            violation = Violation((self.name,), index, None, text, 1, label=label)
            yield self.episodes[place], rule, violation
