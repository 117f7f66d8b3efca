"""Uniform draws from ranges, without overflow and with a relative bias below 2**-20.

`torch.randint` reduces a 32-bit word modulo the range, which favours low values by up to 6% in a
range of 2**28, so wider ranges get wider words here.
"""

import math
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.devices import HOST
from tensorspecs.core.distribution import draw_noise
from tensorspecs.core.dtypes import RANGES, at_least_single
from tensorspecs.core.shapes import Shape

#: The most values for which a 32-bit word is fair, and for which a 62-bit word is.
NARROW, MEDIUM = 2**12, 2**40
_LOW_HALF = 2**32 - 1


def _randint(count: int, size: Shape, device: torch.device, generator: Generator | None) -> Tensor:
    if generator is None:
        return torch.randint(count, size, device=device)
    return torch.randint(count, size, device=device, generator=generator)


def words(
    size: Shape, device: torch.device, generator: Generator | None, most: int = MEDIUM
) -> Tensor:
    """Random integers that are fair modulo any count up to `most`, which is at most `MEDIUM`."""
    if device == HOST and not is_compiling():
        return _randint(2**62, size, device, generator)
    # A back end may make an integer by scaling a float32, which leaves the low bits of a word 0.
    x, *higher = _randint(2**21, (2 if most < 2**22 else 3, *size), device, generator).unbind()
    for place, digit in enumerate(higher, 1):
        x = x.add(digit, alpha=2 ** (21 * place))
    return x


def integers(
    low: int,
    high: int,
    size: Shape,
    dtype: torch.dtype,
    device: torch.device,
    generator: Generator | None,
) -> Tensor:
    """Integers from `low` to `high`, both included."""
    count = high - low + 1
    if count == 1 << 8 * dtype.itemsize and device == HOST and not is_compiling():
        return _bits(size, dtype, device, generator)
    if count <= MEDIUM:
        if count <= NARROW:
            x = _randint(count, size, device, generator)
        else:
            x = words(size, device, generator) % count
        if low:
            x = x + low
        if dtype is torch.int64:
            return x
        return x.to(dtype)
    return _wide(low, high, size, device, generator).to(dtype)


def integers_between(
    low: Tensor, high: Tensor, size: Shape, medium: bool, generator: Generator | None
) -> Tensor:
    """`integers` for int64 tensors of bounds. `medium` promises at most `MEDIUM` values each."""
    if medium:
        return words(size, low.device, generator) % (high - low + 1) + low
    return _wide(low, high, size, low.device, generator)


class Digits:
    """Draws an index below each of `counts`, for a vector of counts on the host.

    For a large batch it reads several indices off one random fraction, as its leading digits in a
    mixed radix. They use 30 of the fraction's 53 bits at most, and the rest keeps them fair.
    """

    def __init__(self, counts: Tensor) -> None:
        self.counts = counts
        bits = max(math.log2(max(counts.tolist(), default=1)), 1)
        per_fraction = max(min(int(30 / bits), len(counts)), 1)
        radix = torch.nn.functional.pad(counts, (0, -len(counts) % per_fraction), value=1)
        radix = radix.view(len(radix) // per_fraction, per_fraction).double()
        #: For each digit of each fraction, the product of the radices before it.
        self.places: Tensor | None = None
        if per_fraction > 1:
            self.places = radix.cumprod(1) / radix
        self.scales = counts.double()

    def draw(self, size: Shape, generator: Generator | None) -> Tensor:
        """Indices of shape `size`, whose last dim runs over the counts."""
        if self.places is None or math.prod(size) < 4096:
            return words(size, HOST, generator).remainder_(self.counts)
        shape = (*size[:-1], len(self.places), 1)
        return self.read(draw_noise(torch.rand, shape, torch.float64, HOST, generator))

    def read(self, fractions: Tensor) -> Tensor:
        """The digits of fractions."""
        assert self.places is not None
        shifted = (fractions * self.places).frac_().flatten(-2)
        return shifted[..., : len(self.counts)].mul_(self.scales).long().contiguous()


def _bits(
    size: Shape, dtype: torch.dtype, device: torch.device, generator: Generator | None
) -> Tensor:
    """Every value of the dtype, several from each random word."""
    count = math.prod(size)
    spare = -count * dtype.itemsize % 8
    raw = torch.empty((count * dtype.itemsize + spare) // 8, dtype=torch.int64, device=device)
    x = raw.random_(-(2**63), None, generator=generator).view(dtype)
    if spare:
        x = x[:count]
    return x.view(size=size)


def _wide(
    low: Tensor | int,
    high: Tensor | int,
    size: Shape,
    device: torch.device,
    generator: Generator | None,
) -> Tensor:
    """`low + floor(u * count)` for a 96-bit fraction `u`, by long multiplication in two limbs."""
    count_high = (high >> 32) - (low >> 32)
    count_low = (high & _LOW_HALF) - (low & _LOW_HALF) + 1
    upper: Any = 0
    lower: Any = 0
    for digit in _randint(2**24, (4, *size), device, generator):
        top = digit * count_high + upper
        upper, lower = top >> 24, ((top & 2**24 - 1) << 8) + ((digit * count_low + lower) >> 24)
    lower = lower + (low & _LOW_HALF)
    return (upper + (low >> 32) + (lower >> 32)) * 2**32 + (lower & _LOW_HALF)  # type: ignore[no-any-return]


def real_between(low: Tensor, high: Tensor, size: Shape, generator: Generator | None) -> Tensor:
    """Finite floats between any bounds: uniform, or normal towards an infinite one."""
    dtype, work = low.dtype, at_least_single(low.dtype)
    least, most = RANGES[dtype]
    low, high = low.to(work), high.to(work)
    floor, ceiling = low.clamp(min=least), high.clamp(max=most)
    u = draw_noise(torch.rand, size, work, low.device, generator)
    z = draw_noise(torch.randn, size, work, low.device, generator)
    closed = floor * (1 - u) + ceiling * u  # `high - low` could overflow
    x = torch.where(
        low.isinf(),
        torch.where(high.isinf(), z, ceiling - z.abs()),
        torch.where(high.isinf(), floor + z.abs(), closed),
    )
    return x.clamp(floor, ceiling).to(dtype)
