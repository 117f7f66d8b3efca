"""Under the switch: `rand`, which takes the random numbers that TorchRL 0.15 takes, in its order.

So a seeded program explores as it does in plain TorchRL. What TorchRL cannot express or draw is
left to `Leaf.rand`.
"""

# ruff: noqa: SLF001

from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers import Choice, Composite
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.core import nested
from tensorspecs.core.call import EMPTY_ROW
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES, saturate
from tensorspecs.core.errors import SpecError, map_entries, refuse_any
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_overridden
from tensorspecs.core.shapes import Shape, as_sample_shape, concrete
from tensorspecs.core.tracing import is_tracing
from tensorspecs.interop.torchrl.sharing import bounds_of
from tensorspecs.kinds import Bounded, MultiCategorical, Unbounded
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.supports.categories import Categories

_NOT_DRAWN_BY_TORCH = (torch.uint16, torch.uint32, torch.uint64)


def _bounded(spec: Any, shape: Any = None) -> Tensor:
    """A sample of a Bounded. Gradients reach learned bounds."""
    if has_overridden(spec, "_rand"):
        return Leaf.rand(spec, shape)
    size, (low, high) = _size(spec, shape), bounds_of(spec, spec.device)
    if not spec.dtype.is_floating_point:
        return _whole_numbers(low.long(), high.long(), size, spec.dtype)
    work = torch.float32 if spec.dtype is torch.bfloat16 else spec.dtype
    unit = torch.rand(size, dtype=work, device=spec.device)
    x = unit * (high - low) + low
    if not spec._support_on(spec.device).is_narrow or spec.dtype is torch.float16:
        x = x.where((high - low).isfinite(), _in_open_range(unit, low, high))
    return x.clamp(low, high).to(spec.dtype)


def _in_open_range(unit: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Normal tails from the same random numbers, where TorchRL would give NaN or a bound."""
    normal = torch.special.ndtri(unit.float().clamp(min=1e-9)).to(unit.dtype)
    vast = RANGES[low.dtype][1] / 2
    below_high = torch.where(high < vast, high - normal.abs(), normal)
    return torch.where(low > -vast, low + normal.abs(), below_high)


def _whole_numbers(low: Tensor, high: Tensor, size: Shape, dtype: torch.dtype) -> Tensor:
    work = torch.float64 if dtype.itemsize >= 4 and low.device.type != "mps" else torch.float32
    width = (high - low).to(work) % 2.0**64  # the difference of two int64 may wrap
    steps = (torch.rand(size, dtype=work, device=low.device) * (width + 1)).floor().clamp(max=width)
    # Counted from the nearer bound, the steps fit int64.
    from_low, from_high = saturate(steps, torch.int64), saturate(width - steps, torch.int64)
    return torch.where(steps <= width / 2, low + from_low, high - from_high).to(dtype)


def _unbounded(spec: Any, shape: Any = None) -> Tensor:
    """A sample of an Unbounded. Integers are never negative."""
    lacks_kernel = spec.dtype in _NOT_DRAWN_BY_TORCH or is_tracing()
    if spec.dtype.is_floating_point or lacks_kernel or has_overridden(spec, "_rand"):
        return Leaf.rand(spec, shape)
    return torch.empty(_size(spec, shape), dtype=spec.dtype, device=spec.device).random_()


def _discrete(spec: Any, shape: Any = None) -> Tensor:
    """A sample of a categorical or one-hot kind, which is drawn group by group."""
    if spec._is_too_wide:
        raise SpecError(
            "a transform has moved the last dim of this spec, which held its categories, so its "
            "samples would be illegal; give the transform other dims"
        )
    support = spec._support_on(spec.device)
    categories: Categories = support.categories
    if has_overridden(spec, "_rand") or categories.summary.fewest < 1 or 0 in spec.shape:
        return Leaf.rand(spec, shape)
    if support.mask is not None and categories.side_by_side and not can_split(categories):
        return Leaf.rand(spec, shape)
    size = categories.index_shape(_size(spec, shape))
    if support.mask is None and isinstance(spec, MultiCategorical):
        nvec = spec._param("nvec", HOST).expand(concrete(spec.shape))
        indices = _element_by_element(nvec, as_sample_shape(shape), spec.device)
        if spec.remove_singleton and spec.shape == (1,):
            return categories.values(indices).squeeze(-1)
        return categories.values(indices)

    sizes = group_sizes(categories)
    rows = size[:-1] if categories.side_by_side else size
    if support.mask is None:
        groups = [torch.randint(n, rows, device=spec.device) for n in sizes]
    else:
        groups = [choose(flags.expand(*rows, -1)) for flags in support.mask.split(sizes, -1)]
    return categories.values(join_groups(categories, groups))


def _element_by_element(nvec: Tensor, sample_shape: Shape, device: torch.device) -> Tensor:
    """The indices of a MultiCategorical, with the spec's first dim running fastest."""
    backwards = tuple(reversed(range(nvec.ndim)))
    counts = nvec.permute(backwards)
    columns = [torch.randint(n, sample_shape, device=device) for n in counts.flatten().tolist()]
    indices = torch.stack(columns, -1).reshape((*sample_shape, *counts.shape))
    leading = len(sample_shape)
    return indices.permute((*range(leading), *[leading + dim for dim in backwards])).contiguous()


def can_split(categories: Categories) -> bool:
    """Whether the widths of the groups can be read, and are the same in all rows of a mask."""
    return categories.has_common_groups and not is_tracing()


def group_sizes(categories: Categories) -> list[int]:
    """The widths of the groups that lie side by side in the last dim of a mask."""
    if categories.side_by_side:
        return categories.independent_sizes().tolist()
    return [categories.summary.total]


def join_groups(categories: Categories, groups: list[Tensor]) -> Tensor:
    """The indices of a value, from those of each group."""
    if categories.side_by_side:
        return torch.stack(groups, -1)
    return groups[0]


def choose(weights: Tensor) -> Tensor:
    """An index into the last dim for each row, with a chance in proportion to its weight."""
    refuse_any(~weights.any(-1), EMPTY_ROW)
    rows = weights.reshape(-1, weights.shape[-1])
    return torch.multinomial(rows.float(), 1).reshape(weights.shape[:-1])


def _composite(spec: Any, shape: Any = None) -> Any:
    """A sample of a Composite, entry by entry."""
    entries = map_entries(spec._entries(), lambda _, entry: entry.rand(shape))
    return spec._assemble(entries, _size(spec, shape))


def _stack(spec: Any, shape: Any = None) -> Any:
    """A sample of a lazy stack, member by member."""
    samples = [member.rand(shape) for member in spec.members]
    return nested.join(samples, len(as_sample_shape(shape)) + spec.dim)


def _choice(spec: Any, shape: Any = None) -> Any:
    """A sample of a Choice, in which one branch serves all rows."""
    return spec.choices[int(torch.randint(len(spec.choices), ()))].rand(shape)


def _size(spec: Any, shape: Any) -> Shape:
    return (*as_sample_shape(shape), *concrete(spec.shape))


#: For a method with TorchRL's parameters, the function that serves it in each class.
METHODS: dict[tuple[str, ...], dict[type, Any]] = {
    ("rand", "shape"): {
        Bounded: _bounded,
        Unbounded: _unbounded,
        Discrete: _discrete,
        Composite: _composite,
        LazyStack: _stack,
        Choice: _choice,
    }
}
