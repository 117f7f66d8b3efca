"""Comparing and disturbing nested values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tensorspecs as ts
from tensorspecs.core.dtypes import RANGES, saturate, widen
from tensorspecs.core.fields import same_value
from tensorspecs.core.nested import entry, is_non_tensor, is_tree, names_of
from tensorspecs.kinds.non_tensor import payloads


def leaves(value: Any) -> list[Any]:
    """The tensors and payloads of a value, in an order that depends only on its structure."""
    if is_non_tensor(value):
        return list(payloads(value))
    if isinstance(value, Tensor):
        return list(value.unbind()) if value.is_nested else [value]
    if hasattr(value, "tensordicts") or isinstance(value, tuple):
        return [leaf for part in getattr(value, "tensordicts", value) for leaf in leaves(part)]
    if is_tree(value):
        return [leaf for name in sorted(names_of(value)) for leaf in leaves(entry(value, name))]
    return [value]


def identical(a: Any, b: Any) -> bool:
    """Whether two values have the same dtypes, shapes and elements, with NaN equal to itself."""

    def same(x: Any, y: Any) -> bool:
        if isinstance(x, (np.ndarray, np.generic)) and type(y) is type(x) and x.dtype.kind == "f":
            return x.dtype == y.dtype and np.array_equal(x, y, equal_nan=True)
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            return same_value(x, y)
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            return False
        x, y = widen(x.cpu()), widen(y.cpu())
        return bool(((x == y) | (x.isnan() & y.isnan())).all())

    first, second = leaves(a), leaves(b)
    return len(first) == len(second) and all(map(same, first, second))


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of the value with each tensor changed."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return torch.nested.as_nested_tensor(list(map(change, value.unbind())))
        return change(value)
    if isinstance(value, tuple):
        return tuple(map_tensors(part, change) for part in value)
    if isinstance(value, dict):
        return {name: map_tensors(part, change) for name, part in value.items()}
    return value.apply(change, filter_empty=False) if is_tree(value) else value


def disturbed(value: Any, extreme: bool = True) -> Any:
    """A copy in which some elements have moved a little, or with `extreme` very far or to NaN."""

    def disturb(x: Tensor) -> Tensor:
        near = x.cpu().double() + 2 * torch.randn(x.shape, dtype=torch.float64, device="cpu")
        if extreme:
            far = near.new_tensor([*RANGES[x.dtype], math.inf, -math.inf, math.nan, 0])
            chosen = far[torch.randint_like(near, len(far), dtype=torch.int64)]
            near = torch.where(torch.rand_like(near) < 0.3, chosen, near)
        changed = torch.rand_like(near) < torch.rand((), device="cpu") ** 2
        mixed = torch.where(changed, widen(saturate(near, x.dtype)), widen(x.cpu()))
        return mixed.to(x.dtype).to(x.device)

    return map_tensors(value, disturb)


def tensor_examples() -> dict[str, ts.TensorSpec]:
    """Specs on the CPU whose samples are one tensor, and which have a distribution."""
    mask = [1, 0, 0, 1, 1]
    return {
        "Bounded": ts.Bounded(-1, 0.1, (3,)),
        "open Bounded": ts.Bounded([0, -math.inf, -2], [math.inf, math.inf, 5]),
        "float16 Bounded": ts.Bounded(-1, 1, (2,), dtype=torch.float16),
        "uint8 Bounded": ts.Bounded(0, 255, (2, 2), dtype=torch.uint8),
        "int64 Bounded": ts.Bounded([0, -5], [10**6, 5], dtype=torch.int64),
        "Unbounded": ts.Unbounded((2,)),
        "Categorical": ts.Categorical(5, start=2),
        "masked Categorical": ts.Categorical(5, mask=mask),
        "MultiCategorical": ts.MultiCategorical([2, 3], start=[1, 0], mask=mask),
        "OneHot": ts.OneHot(5, mask=mask),
        "MultiOneHot": ts.MultiOneHot([2, 3]),
        "Binary": ts.Binary(3),
        "Simplex": ts.Simplex(3),
        "Permutation": ts.Permutation(5, 2, mask=mask),
    }


def examples() -> dict[str, ts.TensorSpec]:
    """Specs on the CPU, of all kinds."""
    box, move = ts.Bounded(-1, [1, 2]), ts.Categorical(3)
    return tensor_examples() | {
        "Composite": ts.Composite(tensor_examples()),
        "Tuple": ts.Tuple([box, box.clone(), move]),
        "Choice": ts.Choice([ts.Composite(x=ts.Bounded(i, i + 1, (2,))) for i in (0, 2)]),
        "Stacked": ts.Stacked(move, ts.Categorical(4)),
        "StackedComposite": ts.StackedComposite(ts.Composite(a=move), ts.Composite(a=move, b=box)),
        "Sequence": ts.Sequence(box, max_len=3),
        "OneOf": ts.OneOf([move, box]),
        "Graph": ts.Graph(box, move, max_nodes=3, max_edges=2),
        "NonTensor": ts.NonTensor((), example_data="a"),
        "Text": ts.Text(3),
    }
