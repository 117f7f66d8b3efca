"""Counting and listing the combinations of several finite choices."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from tensorspecs.core.errors import SpecError


def check_countable(elements: int) -> None:
    """Refuse to count the combinations of very many elements."""
    if not 0 <= elements <= 2**24:
        amount = "a dynamic number of" if elements < 0 else elements
        raise SpecError(f"cannot count the combinations of {amount} elements; the limit is 2**24")


def power_product(counts: Sequence[int], repeats: int = 1) -> int:
    """The product of the counts, each taken `repeats` times."""
    if sum(math.log2(count) for count in counts if count) * repeats > 2**24:
        raise SpecError("the count has more than 2**24 bits; count a part of the spec instead")
    # Multiplying one count after another would take time in the square of their number.
    return math.prod(count ** (times * repeats) for count, times in Counter(counts).items())


def combinations(counts: Sequence[int], device: torch.device) -> Tensor:
    """Every vector of indices below `counts` as a row, with the last one changing fastest."""
    total = math.prod(counts)
    strides, stride = [], max(total, 1)
    for count in counts:
        stride //= max(count, 1)
        strides.append(max(stride, 1))
    steps, sizes = torch.tensor([strides, list(counts)], dtype=torch.int64, device=device)
    rows = torch.arange(total, device=device)[:, None]
    return rows.floor_divide(steps).remainder(sizes.clamp(min=1))


def geometric_sum(base: int, first: int, last: int) -> int:
    """The sum of `base ** n` for `n` from `first` to `last`."""
    if base == 1:
        return last - first + 1
    return (power_product([base], last + 1) - power_product([base], first)) // (base - 1)
