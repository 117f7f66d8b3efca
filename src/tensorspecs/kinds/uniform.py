"""Uniform draws from ranges, without overflow and with a relative bias below 2**-20.

`torch.randint` reduces a 32-bit word modulo the range, which favours low values by up to 6% in a
range of 2**28, so wider ranges get wider words here.
"""

import math

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from tensorspecs.core.dtypes import RANGES, at_least_single
from tensorspecs.core.shapes import Shape

#: The most values for which a 32-bit word is fair, and for which a 62-bit word is.
NARROW, MEDIUM = 2**12, 2**40
_LOW_HALF = 2**32 - 1


def words(size: Shape, device: torch.device, generator: Generator | None) -> Tensor:
    """62 random bits per element, to be reduced modulo a count of at most `MEDIUM`."""
    return torch.randint(2**62, size, device=device, generator=generator)


def whole(
    low: int,
    high: int,
    size: Shape,
    dtype: torch.dtype,
    device: torch.device,
    generator: Generator | None,
) -> Tensor:
    """Whole numbers from `low` to `high`, both included."""
    count = high - low + 1
    if count == 1 << 8 * dtype.itemsize and not is_compiling():
        return _bits(size, dtype, device, generator)
    if count <= NARROW and high < 2**63 - 1:
        if dtype is torch.int64:
            return torch.randint(low, high + 1, size, device=device, generator=generator)
        return torch.randint(low, high + 1, size, device=device, generator=generator).to(dtype)
    if count <= MEDIUM:
        return (words(size, device, generator) % count + low).to(dtype)
    return _wide(low, high, size, device, generator).to(dtype)


def whole_between(
    low: Tensor, high: Tensor, size: Shape, medium: bool, generator: Generator | None
) -> Tensor:
    """`whole` for int64 tensors of bounds. `medium` promises at most `MEDIUM` values each."""
    if medium:
        return words(size, low.device, generator) % (high - low + 1) + low
    return _wide(low, high, size, low.device, generator)


def _bits(
    size: Shape, dtype: torch.dtype, device: torch.device, generator: Generator | None
) -> Tensor:
    """Every value of the dtype, several from each random word."""
    count = math.prod(size)
    raw = torch.empty(-(-count * dtype.itemsize // 8), dtype=torch.int64, device=device)
    return raw.random_(-(2**63), None, generator=generator).view(dtype)[:count].view(size)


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
    upper: Tensor | int = 0
    lower: Tensor | int = 0
    for digit in torch.randint(2**24, (4, *size), device=device, generator=generator):
        top = digit * count_high + upper
        upper, lower = top >> 24, ((top & 2**24 - 1) << 8) + ((digit * count_low + lower) >> 24)
    lower = lower + (low & _LOW_HALF)
    return torch.as_tensor((upper + (low >> 32) + (lower >> 32)) * 2**32 + (lower & _LOW_HALF))


def real_between(low: Tensor, high: Tensor, size: Shape, generator: Generator | None) -> Tensor:
    """Finite floats between any bounds: uniform, or normal towards an infinite one."""
    dtype, work = low.dtype, at_least_single(low.dtype)
    least, most = RANGES[dtype]
    low, high = low.to(work), high.to(work)
    floor, ceiling = low.clamp(min=least), high.clamp(max=most)
    u = torch.rand(size, dtype=work, device=low.device, generator=generator)
    normal = torch.randn(size, dtype=work, device=low.device, generator=generator)
    closed = floor * (1 - u) + ceiling * u  # `high - low` could overflow
    x = torch.where(
        low.isinf(),
        torch.where(high.isinf(), normal, ceiling - normal.abs()),
        torch.where(high.isinf(), floor + normal.abs(), closed),
    )
    return x.clamp(floor, ceiling).to(dtype)
