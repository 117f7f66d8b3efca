"""Under the switch: `encode` and `to_numpy` with TorchRL's results.

They run at every step of an environment, and so make few calls.
"""

import os
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorspecs.containers import Composite
from tensorspecs.core import nested
from tensorspecs.core.arrays import as_array
from tensorspecs.core.dtypes import dtype_name, inexact
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.printing import kind_of
from tensorspecs.kinds import (
    Binary,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
)
from tensorspecs.kinds.interval import Interval

#: TorchRL's variable that makes `encode` and `to_numpy` check their values.
_CHECKS_VALUES = os.environ.get("CHECK_SPEC_ENCODE") in ("1", "True", "true")

_ONE_HOT_ENCODE, _ONE_HOT_TO_NUMPY = OneHot.encode, OneHot.to_numpy


def _leaf_encode(spec: Any, val: Any, ignore_device: bool = False) -> Any:
    """Data cast and reshaped to fit, with a warning if that changes it. A tensor is left alone."""
    if not isinstance(val, Tensor):
        array = np.array(val, order="C")  # a copy, as environments reuse their arrays
        if array.dtype.kind not in "biuf" or not array.dtype.isnative or -1 in spec.shape:
            return Leaf.encode(spec, val, ignore_device=ignore_device)
        if array.shape != spec.shape:
            array = _reshaped(spec, array)
        given = val = torch.from_numpy(array)
        if given.dtype is not spec.dtype:
            val = given.to(spec.dtype)
            if not spec.dtype.is_floating_point and inexact(given, val).any():
                _warn(spec, f"{dtype_name(given.dtype)} values that it cannot hold")
        if not ignore_device:
            val = val.to(spec.device)
    if _CHECKS_VALUES:
        spec.assert_is_in(val)
    return val


def _reshaped(spec: Leaf, array: NDArray[Any]) -> NDArray[Any]:
    if array.size != spec.shape.numel():
        raise SpecError(f"data of shape {array.shape} does not fit {tuple(spec.shape)}")
    reshaped = array.reshape(spec.shape)
    if array.ndim > 0 and array.squeeze().shape != reshaped.squeeze().shape:
        _warn(spec, f"data of shape {array.shape}")
    return reshaped


def _warn(spec: Leaf, what: str) -> None:
    """The text has no values, so Python shows it once for each sort of spec."""
    warnings.warn(
        f"a {kind_of(spec)} of shape {tuple(spec.shape)} and dtype {dtype_name(spec.dtype)} was "
        f"given {what}, and converts them as TorchRL does; tensorspecs.check_env names the key",
        stacklevel=1,
    )


def _one_hot_encode(spec: Any, val: Any, ignore_device: bool = False) -> Any:
    """The one-hots of numbers, which keep their shape. A fraction is cut off."""
    if spec.use_register:
        return _ONE_HOT_ENCODE(spec, val, ignore_device=ignore_device)
    given = val if isinstance(val, Tensor) else torch.from_numpy(np.array(val, order="C"))
    numbers = given.long()
    if given.is_floating_point() and inexact(given, numbers).any():
        _warn(spec, "fractions")
    if not ignore_device and not isinstance(val, Tensor):
        numbers = numbers.to(spec.device)
    if isinstance(spec, MultiOneHot):
        numbers = numbers.reshape(*spec.shape[:-1], -1)
    return spec._support_on(numbers.device).categories.encode(numbers)


def _composite_encode(spec: Any, val: Any, ignore_device: bool = False) -> Any:
    """The entries that the data has, each encoded by its spec."""
    nested.require_tree(val)
    data = nested.nest(val)
    for name, part in data.items():
        if part is None:
            raise SpecError(f"the entry {name!r} of the data is None")
    entries = map_entries(data, lambda name, x: spec[name].encode(x, ignore_device=ignore_device))
    if nested.is_batched_tree(val):
        return val.empty().update(entries)
    if spec.data_cls is dict:
        return entries
    if spec.data_cls is not None:
        return spec.data_cls.from_dict(entries)
    return nested.tensordict(entries, spec.shape, None)


def _leaf_to_numpy(spec: Any, val: Any, safe: bool | None = None) -> Any:
    """A new array in the tensor's dtype, also for a single category."""
    if safe or (safe is None and _CHECKS_VALUES):
        spec.assert_is_in(val)
    return as_array(val, copy=True)


def _one_hot_to_numpy(spec: Any, val: Any, safe: bool | None = None) -> Any:
    """The number of the largest element in each group, which is 0 for zeros."""
    if spec.use_register:
        return _ONE_HOT_TO_NUMPY(spec, val, safe)
    scores = _leaf_to_numpy(spec, val, safe)
    if not scores.ndim or scores.shape[-1] != spec.shape[-1]:
        raise SpecError(
            f"a value of shape {scores.shape} is no one-hot of {spec.shape[-1]} categories; to "
            "send an action as its number, give the environment categorical_action_encoding=True"
        )
    if scores.dtype.kind == "f" and np.isnan(scores).any():
        raise SpecError("a one-hot holds NaN, which stands for no category")
    if isinstance(spec, MultiOneHot):
        groups = np.split(scores, np.cumsum(spec.nvec)[:-1], -1)
        return np.stack([group.argmax(-1) for group in groups], -1) + spec.start
    return np.asarray(scores.argmax(-1) + spec.start)


def _composite_to_numpy(spec: Any, val: Any, safe: bool | None = None) -> Any:
    """The entries that the value has, in its order."""
    if safe:
        spec.assert_is_in(val)
    return {name: spec[name].to_numpy(part) for name, part in val.items()}


def _non_tensor_to_numpy(spec: Any, val: Any, safe: bool | None = None) -> Any:
    """The value as it is."""
    return val


_NUMBERS = (Interval, Categorical, Binary, MultiCategorical)

#: For a method with TorchRL's parameters, the function that serves it in each class.
METHODS: dict[tuple[str, ...], dict[type, Any]] = {
    ("encode", "val", "ignore_device"): {
        **dict.fromkeys(_NUMBERS, _leaf_encode),
        OneHot: _one_hot_encode,
        Composite: _composite_encode,
    },
    ("to_numpy", "val", "safe"): {
        **dict.fromkeys(_NUMBERS, _leaf_to_numpy),
        OneHot: _one_hot_to_numpy,
        Composite: _composite_to_numpy,
        NonTensor: _non_tensor_to_numpy,
    },
}
