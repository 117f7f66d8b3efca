"""Data that is not a tensor, which tensordict carries as NonTensorData or NonTensorStack."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Generator

from tensorspecs.core.devices import HOST, DeviceLike, as_device
from tensorspecs.core.dtypes import as_dtype
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static, same_value
from tensorspecs.core.nested import is_batched_tree, is_non_tensor
from tensorspecs.core.printing import kind_of
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_sample_shape, as_shape, concrete, ends_with
from tensorspecs.core.spec import TensorSpec


def wrap(data: Any, batch: Shape, device: torch.device | None) -> Any:
    """One payload that stands for an entire batch."""
    from tensordict import NonTensorData

    return NonTensorData(data, batch_size=batch, device=device)


def wrap_each(make: Callable[[], Any], batch: Shape, device: torch.device | None) -> Any:
    """A batch whose elements come, in row-major order, wrapped from `make`."""
    from tensordict import NonTensorStack

    if 0 in batch:
        return wrap(None, batch, device)
    if not batch:
        return make()
    return NonTensorStack(*[wrap_each(make, batch[1:], device) for _ in range(batch[0])])


def wrap_all(flat: Iterable[Any], batch: Shape, device: torch.device | None) -> Any:
    """The inverse of `payloads`: a batch of one payload per element, in row-major order."""
    return wrap_each((wrap(data, (), device) for data in flat).__next__, batch, device)


def payloads(wrapped: Any) -> Iterator[Any]:
    """The payload of every element of a batch, in row-major order."""
    if hasattr(wrapped, "tensordicts"):
        rows = wrapped.tolist()
        for _ in range(wrapped.ndim - 1):
            rows = itertools.chain.from_iterable(rows)
        yield from rows
    else:
        yield from [wrapped.data] * math.prod(wrapped.shape)


def as_tuples(flat: Iterator[Any], batch: Shape) -> Any:
    """Values in row-major order as nested tuples."""
    if not batch:
        return next(flat)
    return tuple(as_tuples(flat, batch[1:]) for _ in range(batch[0]))


def _copy_payload(data: Any, copies: dict[int, Any] | None = None) -> Any:
    """A deep copy. An object that cannot be copied, or would not equal its copy, is shared."""
    if data is None or isinstance(data, (str, int, float)):
        return data
    if copies is None:
        copies = {}
    if id(data) in copies:  # it occurs twice, or holds itself
        return copies[id(data)]
    if type(data) is dict:
        copies[id(data)] = {}
        copies[id(data)].update({key: _copy_payload(item, copies) for key, item in data.items()})
    elif type(data) is list:
        copies[id(data)] = []
        copies[id(data)].extend([_copy_payload(item, copies) for item in data])
    elif type(data) is tuple:
        copies[id(data)] = tuple([_copy_payload(item, copies) for item in data])
    else:
        copies[id(data)] = _copy_object(data)
    return copies[id(data)]


def _copy_object(data: Any) -> Any:
    with contextlib.suppress(Exception):  # a payload can be any object
        duplicate = deepcopy(data)
        if same_value(duplicate, data):
            return duplicate
    return data


class PythonData(TensorSpec):
    """The base class of the kinds whose elements are Python objects."""

    device = Static[torch.device | None](as_device, default=None)

    def _batch_shape(self, shape: ShapeLike | None) -> Shape:
        sample_shape = as_sample_shape(shape)
        if min(sample_shape, default=0) < 0:
            raise SpecError(f"the sizes of a sample cannot be negative, got {sample_shape}")
        return (*sample_shape, *concrete(self.shape))

    def _refuse_mask(self, mask: Any) -> None:
        if mask is not None:
            raise SpecError(f"a {kind_of(self)} takes no mask; leave its key out of the mask")

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> Any:
        self._refuse_mask(mask)
        return self._random_data(shape, generator)

    def _random_data(self, shape: ShapeLike | None, generator: Generator | None) -> Any:
        """A member with the leading dims `shape`. A kind that has just one sample gives that."""
        return self.zero(shape)

    def type_check(self, value: Any, key: Any = None) -> None:
        pass  # such data has no dtype

    def _value_shape(self, val: Any) -> Shape | None:
        if is_non_tensor(val):
            return tuple(val.shape)
        return None

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        self._refuse_mask(mask)
        if isinstance(val, torch.Tensor) or is_batched_tree(val):
            return [Finding(Fault(None, f"is a {type(val).__name__}, not non-tensor data"))]
        if is_non_tensor(val) and not ends_with(val.shape, self.shape):
            shapes = f"{tuple(val.shape)}, which does not end in {tuple(self.shape)}"
            return [Finding(Fault(None, f"has shape {shapes}"), code="dims")]
        return self._inspect_elements(val)

    def _inspect_elements(self, val: Any) -> list[Finding]:
        return []

    def _apply_rules(self, val: Any, rules: Mapping[str, Callable[[Any], object]]) -> list[Finding]:
        """Apply rules, each true of a bad payload, to every element, or to a bare payload."""
        batch = self._value_shape(val) or ()
        values = list(payloads(val)) if is_non_tensor(val) else [val]
        shown, findings = as_tuples(iter(values), batch), []
        for reason, rule in rules.items():
            bad = torch.tensor([bool(rule(x)) for x in values], dtype=torch.bool, device=HOST)
            findings.append(Finding(Fault(bad.view(batch), reason), shown))
        return findings


@built_in
class NonTensor(PythonData):
    """Any data but tensors. Its samples hold `example_data`.

    Args:
        shape: The batch size of a sample.
        device: The device that samples are labelled with, if any.
        dtype: Has no effect; code written for TorchRL passes it.
        example_data: The payload of samples. The spec and each sample hold separate copies,
            except of objects that cannot be copied or would not equal their copy.
        batched: Whether one payload stands for an entire batch of samples.
        feature_dims: How many trailing dims one payload stands for, by default all of `shape`.

    Example:
        >>> import tensorspecs as ts
        >>> ts.NonTensor((), example_data={"level": 1}).rand().data
        {'level': 1}
    """

    example_data = Static[Any](_copy_payload, default=None)
    batched = Static(bool, default=False, compare=False)
    feature_dims = Static(int, default=0, compare=False)
    dtype = Static[torch.dtype | None](as_dtype, default=None, compare=False)

    def __init__(
        self,
        shape: ShapeLike = (1,),
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        example_data: Any = None,
        batched: bool | None = None,
        feature_dims: int | None = None,
    ) -> None:
        if batched is not None and feature_dims is not None:
            raise SpecError("give a NonTensor either batched or feature_dims, not both")
        if feature_dims is None:
            feature_dims = 0 if batched else len(as_shape(shape))
        common = {"shape": shape, "device": device, "dtype": dtype}
        layout = {"batched": bool(batched), "feature_dims": feature_dims}
        self._declare({"example_data": example_data, **layout, **common})

    def _validate(self) -> None:
        if self.feature_dims < 0:
            raise SpecError(f"feature_dims counts dims, so it cannot be {self.feature_dims}")

    def _copy(self) -> Self:
        result = super()._copy()
        result.__dict__["example_data"] = _copy_payload(self.example_data)
        return result

    def _filled(self, payload: Callable[[], Any], size: Shape) -> Any:
        """A batch in which each result of `payload` stands for the last `feature_dims` dims."""
        stacked = max(len(size) - self.feature_dims, 0)
        if not self.feature_dims or 0 in size[:stacked]:
            stacked = 0
        outer, inner = size[:stacked], size[stacked:]
        return wrap_each(lambda: wrap(payload(), inner, self.device), outer, self.device)

    def _example(self) -> Any:
        return _copy_payload(self.example_data)

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return self._filled(self._example, self._batch_shape(shape))

    def one(self, shape: ShapeLike | None = None) -> Any:
        return self.zero(shape)

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        if not self.is_in(val, mask):
            report = self.check(val)
            raise SpecError(f"no member of this {kind_of(self)} is nearest, as its {report}")
        return val

    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, copy: bool = True
    ) -> Any:
        if is_non_tensor(val):
            return val
        if batch_dims and isinstance(val, str):
            raise SpecError(f"expected a batch, got the one string {val!r:.40}")
        if batch_dims:
            rows = [self.encode(row, batch_dims=batch_dims - 1) for row in val]
        elif type(val) is tuple and math.prod(self.shape) > 1 and len(val) == self.shape[0]:
            rows = [self[0].encode(row) for row in val]  # as `to_numpy` writes payloads that differ
        else:
            val = _copy_payload(val) if copy else val
            return self._filled(lambda: val, self._batch_shape(None))
        return wrap_each(iter(rows).__next__, (len(rows),), self.device)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        """Unwrap the data of a sample. This is the inverse of `encode`.

        Args:
            val: A NonTensorData or a NonTensorStack. Anything else is returned as it is.
            safe: Check first that it is a member.
            copy: `False` gives the data itself rather than a copy.

        Returns:
            The data. For a batch, or if the elements differ, nested tuples of it.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.NonTensor((), example_data="idle")
            >>> spec.to_numpy(spec.rand()), spec.to_numpy(spec.rand((2,)))
            ('idle', ('idle', 'idle'))
        """
        if safe:
            self.assert_is_in(val)
        data = self._unwrap(val)
        return _copy_payload(data) if copy else data

    def _unwrap(self, val: Any) -> Any:
        if not is_non_tensor(val):
            return val
        if val.ndim > self.ndim:
            return tuple(map(self.to_numpy, val.unbind(0)))
        if not hasattr(val, "tensordicts"):
            return val.data
        first, *others = list(payloads(val)) or [self._example()]
        if all(same_value(first, other) for other in others):
            return first
        return as_tuples(payloads(val), val.shape)


@built_in
class Constant(NonTensor):
    """Exactly its `example_data`: the form in which a Choice holds non-tensor data."""

    def _inspect_elements(self, val: Any) -> list[Finding]:
        rules = {"is another value": lambda x: not same_value(x, self.example_data)}
        return self._apply_rules(val, rules)

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        if self.is_in(val, mask):
            return val
        return self._filled(self._example, self._value_shape(val) or self._batch_shape(None))

    def cardinality(self) -> int:
        return 1

    def enumerate(self, use_mask: bool = False) -> Any:
        return self.zero((1,))
