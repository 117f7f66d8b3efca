"""The statistics of one leaf, and the scaling that follows from them."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tensorspecs.core.devices import HOST, widest_float
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import Shape
from tensorspecs.core.versions import default_device
from tensorspecs.nn.spec_module import target_device
from tensorspecs.statistics.histogram import BINS, Histogram, even_levels
from tensorspecs.statistics.moments import Moments, pixel_dims
from tensorspecs.statistics.stated import Stated

#: What is added to a standard deviation, as in LeRobot.
EPSILON = 1e-8
#: The levels that the mode "quantile" maps to -1 and 1.
LEVELS = (0.01, 0.99)
#: The most elements that get a histogram, which takes 8 KiB for each.
MAX_HISTOGRAMS = 4096
#: Into how many steps a dataset's quantiles are read to start the histograms.
_SEED_STEPS = 128
#: Two quantiles meet if they are this close, both absolutely and as a share of the whole range.
_LEAST_GAP = 1e-3
#: Rounding spreads the results of a constant over this many steps, most of them over one or two.
_ROUNDING_STEPS = 16
#: The statistics that each mode scales by, and those that it takes to go on with more data.
_NEEDED = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}
_STATED = ("count", "mean", "std", "min", "max")
_BUFFERS = ("count", "mean", "std", "min", "max", "has_data", "has_varied", "offset", "scale")


class Summary(NamedTuple):
    """What some values add to a `RunningStats`."""

    moments: Moments
    histogram: Histogram | None


class RunningStats(torch.nn.Module):
    """Statistics by element, in float64 buffers that follow moves and ignore casts.

    All buffers are 0 for an element without data, so that two sets of weights can be averaged.

    Args:
        row: The trailing dims of a value.
        shared_dims: Those of them along which all elements share their statistics.
        dtype: That of the values.
        mode: As for `Normalize`.
        center: Likewise.
    """

    count: Tensor
    mean: Tensor
    std: Tensor
    min: Tensor
    max: Tensor
    #: 1 for an element with data. In an average of weights, it is the share of those that had any.
    has_data: Tensor
    #: 1 for an element whose values have differed by more than rounding.
    has_varied: Tensor
    #: What is subtracted from a value, and what it is then divided by.
    offset: Tensor
    scale: Tensor
    #: The `Histogram` for running quantiles.
    bin_counts: Tensor
    bin_sums: Tensor

    def __init__(
        self, row: Shape, shared_dims: tuple[int, ...], dtype: torch.dtype, mode: str, center: bool
    ) -> None:
        super().__init__()
        self.row, self.shared_dims, self.dtype, self.mode = row, shared_dims, dtype, mode
        self.center = center
        self.shape = tuple(1 if dim in shared_dims else size for dim, size in enumerate(row))
        self.has_histogram = mode == "quantile" and math.prod(self.shape) <= MAX_HISTOGRAMS
        device = default_device()
        if device.type == "meta":  # where the statistics that a model is built with would be lost
            device = HOST
        zeros = torch.zeros(self.shape, dtype=widest_float(device), device=device)
        for name in _BUFFERS:
            self.register_buffer(name, zeros.clone())
        if self.has_histogram:
            for name in ("bin_counts", "bin_sums"):
                self.register_buffer(name, zeros.new_zeros((BINS, *self.shape)))

    def reset(self) -> None:
        """Forget all data, after which values pass unchanged."""
        for buffer in self.buffers():
            buffer.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device, was_meta = target_device(fn), self.count.is_meta

        def without_cast(buffer: Tensor) -> Tensor:
            if device is None:
                converted = fn(buffer)
                return converted if converted.dtype is buffer.dtype else buffer
            if was_meta:
                return torch.empty_like(buffer, device=device, dtype=widest_float(device))
            return buffer.to(device, widest_float(device))  # even for `to_empty`

        super()._apply(without_cast, recurse)  # type: ignore[no-untyped-call]
        if was_meta:
            self.reset()
        return self

    # Leaves side by side, as in the table of a packed value

    @classmethod
    def joined(cls, members: list["RunningStats"]) -> "RunningStats":
        """A copy of the statistics of like leaves without shared dims, as those of one vector."""
        first = members[0]
        joined = cls((0,), (), first.dtype, first.mode, first.center)
        for name, _ in first.named_buffers():
            joined.register_buffer(name, buffer_of(members, name))
        joined.row = joined.shape = tuple(joined.count.shape)
        return joined

    def write_back(self, members: list["RunningStats"]) -> None:
        """The inverse of `joined`."""
        widths = [math.prod(member.shape) for member in members]
        for name, buffer in self.named_buffers():
            targets = [member.get_buffer(name) for member in members]
            pairs = zip(buffer.split(widths, -1), targets, strict=True)
            torch._foreach_copy_(targets, [piece.view(x.shape) for piece, x in pairs])

    # Accumulating

    def _set_scaling(self, quantiles: Tensor | None, dtype: torch.dtype) -> None:
        """Derive the scaling from the statistics, and in the mode "quantile" from `quantiles`."""
        low, high = self.min, self.max
        rounding = _rounding(low, high, self.dtype, dtype)
        # Once an element has varied, a batch of a coarser dtype does not undo that.
        has_varied = (self.has_varied > 0) | _has_varied(self.count, self.std, high - low, rounding)
        self.has_varied.copy_(has_varied)
        if quantiles is not None:
            first, last = quantiles
            summed = 1e-11 * first.abs()  # what the histogram's long sums may have rounded
            # Both limits must hold: noise around the rest of a gripper that rarely closes is small
            # in itself, unlike ordinary values beside a wild outlier.
            least_gap = _LEAST_GAP * (high - low).clamp(max=1)
            noise = _rounding(first, last, self.dtype).clamp(max=(high - low) / 2) + summed
            are_apart = last - first > torch.maximum(least_gap, noise)
            low, high = first.where(are_apart, low), last.where(are_apart, high)
        if self.mode == "mean_std":
            offset, scale = self.mean, self.std + EPSILON
        else:
            offset, scale = low, (high - low) / 2
        self.offset.copy_(offset if self.center else torch.zeros_like(offset))
        self.scale.copy_(scale.where(has_varied, rounding.clamp(min=1)) * self.has_data)

    def summarise(self, x: Tensor, in_use: Tensor | None) -> Summary:
        """The summary of the finite values where `in_use`, which broadcasts to them, is true."""
        if self.mode == "quantile" and not self.has_histogram:
            raise SpecError(
                f"running quantiles take at most {MAX_HISTOGRAMS:,} elements, but there are "
                f"{math.prod(self.shape):,}; pass stats=, or use another mode"
            )
        x = x.detach().to(self.count.device)
        if in_use is not None:
            x = x.to(self.count.dtype).where(in_use.to(x.device), math.nan)
        batch_dims = x.ndim - len(self.row)
        rows = x.reshape(math.prod(x.shape[:batch_dims]), *x.shape[batch_dims:])
        if not rows.numel():  # perhaps in a dynamic dim, which could not be pooled
            rows = rows.new_empty((0, *self.shape))
        moments = Moments.of(rows).pooled(self.shared_dims)
        if not self.has_histogram:
            return Summary(moments, None)
        shared = [1 + dim for dim in self.shared_dims]
        count = math.prod(rows.shape[dim] for dim in [0, *shared])
        rows = rows.movedim(shared, list(range(1, 1 + len(shared)))).reshape(count, *self.shape)
        return Summary(moments, Histogram.of(rows))

    def add(self, summary: Summary, dtype: torch.dtype, quantiles: Tensor | None = None) -> None:
        """Add values of some dtype. Their `quantiles`, if given, count as those of all the data."""
        moments = self._moments().merged(summary.moments)
        has_data = moments.count > 0
        self.count.copy_(moments.count)
        self.mean.copy_(moments.mean)
        self.std.copy_(moments.std)
        self.min.copy_(moments.low.where(has_data, 0))
        self.max.copy_(moments.high.where(has_data, 0))
        self.has_data.copy_(has_data)
        if summary.histogram is not None:
            histogram = Histogram(self.bin_counts, self.bin_sums).merged(summary.histogram)
            self.bin_counts.copy_(histogram.counts)
            self.bin_sums.copy_(histogram.sums)
            if quantiles is None:
                quantiles = histogram.quantiles(LEVELS).clamp(self.min, self.max)
        self._set_scaling(quantiles, dtype)

    def _moments(self) -> Moments:
        """The moments so far, without the zeros that an average with unused weights mixed in."""
        share = self.has_data.where(self.count > 0, 1)
        statistics = (x / share for x in (self.mean, self.std, self.min, self.max))
        return _as_moments(self.count, *statistics)

    # The statistics of a dataset

    def add_dataset(self, stats: Any, batch_shape: Shape) -> None:
        """Add a dataset's statistics, whose rows may start with the spec's batch dims."""
        fields = stats.count, stats.mean, stats.std, stats.min, stats.max
        moments = self._pooled(fields, batch_shape)
        histogram = quantiles = None

        def read_quantiles(levels: list[float]) -> Tensor:
            found = [stats.quantile(level) for level in levels]
            return self._quantiles(found, batch_shape).where(moments.count > 0, 0)

        if self.has_histogram:
            seeds = read_quantiles(even_levels(_SEED_STEPS))
            histogram = Histogram.of_quantiles(seeds, moments.count)
        if self.mode == "quantile" and not (self.has_histogram and self.count.any()):
            quantiles = read_quantiles(list(LEVELS))
        self.add(Summary(moments, histogram), self.dtype, quantiles)

    def add_stated(self, stated: Stated, batch_shape: Shape) -> bool:
        """Take the scaling from what another tool states, and tell whether data can be added."""
        given = {name: self._of_row(stated, name) for name in stated.fields}
        needed = _NEEDED[self.mode]
        if not self.center and self.mode == "mean_std" and "std" in given:
            given.setdefault("mean", torch.zeros_like(given["std"]))
        if not given.keys() >= set(needed):
            raise SpecError(
                f"the mode {self.mode!r} needs {' and '.join(needed)}, "
                f"but the statistics have only {', '.join(given)}"
            )
        first, second = (given[name] for name in needed)
        if not (first.isfinite() & second.isfinite()).all():
            raise SpecError("the statistics hold NaN or infinity; compute them from finite values")
        # What the mode does not need is only made to agree with the rest.
        if self.mode == "mean_std":
            fill = {"min": first - 2 * second, "max": first + 2 * second}
        elif (first > second + 1e-6 * (1 + second.abs())).any():  # which is more than rounding
            raise SpecError(f"the {needed[0]} lies above the {needed[1]}")
        else:
            fill = {"min": first, "max": second, "mean": (first + second) / 2}
            fill["std"] = (second - first).abs() / 4
        fields = fill | {"count": torch.ones_like(first)} | given
        is_whole = _agree(*[fields[name] for name in _STATED])
        if not is_whole:  # as placeholders do not
            fields |= fill | {"count": torch.ones_like(first)}
        moments = self._pooled([fields[name] for name in _STATED], batch_shape)
        quantiles = None
        if self.mode == "quantile":
            quantiles = self._quantiles([first, second], batch_shape)
        self.add(Summary(moments, None), self.dtype, quantiles)
        return is_whole and quantiles is None and stated.fields.keys() >= set(_STATED)

    def _of_row(self, stated: Stated, name: str) -> Tensor:
        """A stated field. LeRobot's of a camera go to the channels, and to bytes if need be."""
        x = self._read(stated.fields[name])
        if not self.shared_dims and x.ndim and x.shape == self.row[-x.ndim :]:
            return x.expand(self.row)  # LeRobot pools a matrix over its rows
        if not stated.is_camera or len(self.row) < 3:
            return x
        if self.dtype is torch.uint8 and name != "count":
            x = 255 * x
        pixels = self.shared_dims or pixel_dims(self.row)
        channels = [1 if dim in pixels else size for dim, size in enumerate(self.row)]
        return x.reshape(channels).expand(self.shape) if math.prod(channels) == len(x) else x

    def _pooled(self, fields: Iterable[Any], batch_shape: Shape) -> Moments:
        """The moments for a count, a mean, a standard deviation, a minimum and a maximum."""
        count, *statistics = torch.broadcast_tensors(*map(self._read, fields))
        if not torch.stack([count, *statistics]).isfinite().all(0)[count != 0].all():
            raise SpecError("the statistics hold NaN or infinity; compute them from finite values")
        moments = _as_moments(count, *statistics).reshaped(self._as_rows(count.shape, batch_shape))
        return moments.pooled((0, *[1 + dim for dim in self.shared_dims])).reshaped(self.shape)

    def _quantiles(self, given: list[Any], batch_shape: Shape) -> Tensor:
        found = torch.stack(list(map(self._read, given)))
        if self._as_rows(found.shape[1:], batch_shape) != (1, *self.shape):
            raise SpecError(
                f"quantiles of shape {tuple(found.shape[1:])} cannot be pooled to the shape "
                f"{self.shape}; give statistics of that shape, or use another mode"
            )
        return found.reshape(len(given), *self.shape)

    def _read(self, statistic: Any) -> Tensor:
        return torch.as_tensor(statistic, dtype=self.mean.dtype, device=self.mean.device)

    def _as_rows(self, given: Shape, batch_shape: Shape) -> Shape:
        """The shape of a statistic as rows along a first dim, if it describes the same elements."""
        given = tuple(given)
        if _without_ones(given) == _without_ones(self.shape) and math.prod(given) in (1, *given):
            return 1, *self.shape  # one for each channel, or for the only element
        leading, row = given[: len(given) - len(self.row)], given[len(given) - len(self.row) :]
        fits = len(row) == len(self.row) and all(
            found == wanted or (dim in self.shared_dims and (found == 1 or wanted == -1))
            for dim, (found, wanted) in enumerate(zip(row, self.row, strict=False))
        )
        if not fits or _without_ones(leading) not in ((), _without_ones(batch_shape)):
            raise SpecError(f"the statistics have shape {given}, but the spec has {self.row}")
        return math.prod(leading), *row

    # The weights of 0.2.0

    def upgraded(self, old: Mapping[str, Tensor], is_clipped: bool) -> dict[str, Tensor]:
        """The buffers of 0.2.0 as they are stored today. They give the same results, unless vast.

        That release had no `has_data`, let the extremes start at infinity, scaled an element
        without a spread by 1e-8, and had a histogram of fixed bins around an `origin`.
        """
        new = {name: old[name] for name in ("count", "mean", "std", "offset")}
        new["has_data"] = (old["count"] > 0).to(old["count"].dtype)
        low, high = (old[name].where(old[name].isfinite(), old["mean"]) for name in ("min", "max"))
        new["min"], new["max"], scale = low, high, old["scale"]
        rounding = _rounding(low, high, self.dtype)
        has_varied = _has_varied(old["count"], old["std"], high - low, rounding)
        if self.mode == "quantile" and not is_clipped:  # with a clip, a model could learn from it
            noise = _rounding(old["offset"], old["offset"], self.dtype) / _ROUNDING_STEPS
            scale = torch.where(scale <= noise.clamp(min=EPSILON), (high - low) / 2, scale)
        new["has_varied"] = has_varied.to(scale.dtype)
        new["scale"] = scale.where(has_varied, rounding.clamp(min=1)) * new["has_data"]
        if "histogram" in old:
            counts = old["histogram"]
            places = torch.arange(0.5, len(counts), dtype=counts.dtype, device=counts.device)
            offsets = ((2 * places / len(counts) - 1) * math.asinh(1e18)).sinh() * 1e-8
            offsets = offsets.where(offsets.abs() > 1e-9, 0)  # the origin lay between two bins
            values = old["origin"] + offsets.view(-1, *[1] * low.ndim)
            new["bin_counts"], new["bin_sums"] = Histogram.of_weighted(
                values.clamp(low, high), counts
            )
        return new


def buffer_of(stats: RunningStats | list[RunningStats], name: str) -> Tensor:
    """A buffer of one leaf, or a copy of those of a list, with their elements along a last dim."""
    if not isinstance(stats, list):
        return stats._buffers[name]  # type: ignore[return-value]  # noqa: SLF001  (`getattr` is slow)
    parts = []
    for member in stats:
        x, ndim = buffer_of(member, name), len(member.shape)
        if ndim != 1:  # a histogram keeps its dim of bins
            x = x.reshape(*x.shape[: x.ndim - ndim], math.prod(member.shape))
        parts.append(x)
    return torch.cat(parts, -1)


def _agree(count: Tensor, mean: Tensor, std: Tensor, low: Tensor, high: Tensor) -> bool:
    """Whether data could have these statistics, were they summed in float32."""
    slack = 1e-2 * mean.abs() + 1e-6
    is_possible = (low - slack <= mean) & (mean <= high + slack) & (std <= high - low + slack)
    return bool((is_possible & (count > 0) & (count + high - low).isfinite()).all())


def _as_moments(count: Tensor, mean: Tensor, std: Tensor, low: Tensor, high: Tensor) -> Moments:
    """Statistics as moments. Those of an element without data may be anything."""
    has_data = count > 0
    return Moments(
        count,
        mean.where(has_data, 0),
        (count * std.square()).where(has_data, 0),
        low.where(has_data, math.inf),
        high.where(has_data, -math.inf),
    )


def _rounding(low: Tensor, high: Tensor, *dtypes: torch.dtype) -> Tensor:
    """How far apart rounding alone can take the results of a constant, in the coarsest dtype."""
    size = torch.maximum(low.abs(), high.abs())
    single, double = _relative_rounding(torch.float32), _relative_rounding(torch.float64)
    relative = max(map(_relative_rounding, dtypes))
    rounding = (relative * size).clamp(min=double)  # what is left of a zero, such as `sin(pi)`
    if relative >= single:
        return rounding
    # Float64 often holds what was worked out in float32. Whole numbers only look like that.
    was_single = (low == low.float()) & (high == high.float()) & (single * size < 1)
    return torch.where(was_single, rounding.clamp(min=single * size), rounding)


def _relative_rounding(dtype: torch.dtype) -> float:
    if not dtype.is_floating_point:
        dtype = torch.float64
    steps = 1 if dtype.itemsize < 4 else _ROUNDING_STEPS  # 16 bits are worked out in float32
    return steps * torch.finfo(dtype).eps


def _has_varied(count: Tensor, std: Tensor, width: Tensor, rounding: Tensor) -> Tensor:
    """Whether values span more than rounding does, or many fill that span as its noise does not."""
    is_filled = (count >= 100) & (std > rounding / 10) & (width > 3 * std)  # not just two values
    return (width > rounding) | is_filled


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
