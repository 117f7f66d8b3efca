"""The base class of all specs: what can be asked of any of them about values."""

import math
from abc import abstractmethod
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Finding, Report
from tensorspecs.core.shaped import Shaped
from tensorspecs.core.shapes import Shape, ShapeLike
from tensorspecs.core.trees import device_of

#: The most tensor elements that `enumerate` will produce.
ENUMERATION_LIMIT = 2**27


class TensorSpec(Shaped):
    """Describes a tensor or a tree of tensors: shape, dtype, device and allowed values."""

    @property
    def domain(self) -> str | None:
        """`"continuous"` or `"discrete"` for a tensor, `"composite"` for a tree, else `None`."""
        return None

    @property
    def space(self) -> Any:
        """A view of the allowed values, for the kinds that have one."""
        return None

    # Sampling

    @abstractmethod
    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: torch.Generator | None = None,
        fallback: Any = None,
    ) -> Any:
        """A random member.

        Args:
            shape: Leading dims to put before the spec's own.
            mask: The categories allowed in this call, combined with a stored mask by AND. Its
                leading dims broadcast with `shape`. For a container, a mapping over some keys.
            generator: The source of randomness, by default torch's global one.
            fallback: The value for a mask row that allows nothing. Without it such a row is an
                error, and finding out waits for the device.
        """

    def sample(self, shape: ShapeLike | None = None, **options: Any) -> Any:
        """Another name for `rand`."""
        return self.rand(shape, **options)

    @abstractmethod
    def zero(self, shape: ShapeLike | None = None) -> Any:
        """Zeros in the form of a sample, whether or not they are a member."""

    @abstractmethod
    def one(self, shape: ShapeLike | None = None) -> Any:
        """Ones in the form of a sample, whether or not they are a member."""

    def zeros(self, shape: ShapeLike | None = None) -> Any:
        """Another name for `zero`."""
        return self.zero(shape)

    def ones(self, shape: ShapeLike | None = None) -> Any:
        """Another name for `one`."""
        return self.one(shape)

    # Membership: `is_in`, `valid` and `check` are three readings of `_inspect`

    @abstractmethod
    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        """Every rule of the spec, with where the value breaks it. A bad value never raises."""

    @abstractmethod
    def _extent(self, val: Any) -> Shape | None:
        """The leading dims of a value followed by the spec's own, if the value shows them."""

    def is_in(self, val: Any, mask: Any = None) -> bool:
        """Whether the value is a member: of the spec's dtype and shape, behind any leading dims."""
        return not any(finding.occurs() for finding in self._inspect(val, mask, False))

    def contains(self, item: Any) -> bool:
        """Another name for `is_in`."""
        return self.is_in(item)

    def __contains__(self, item: Any) -> bool:
        return self.is_in(item)

    def valid(self, val: Any, mask: Any = None, batch_dims: int | None = None) -> Tensor:
        """Which rows of a batch are members, as a bool tensor. It never waits for the device.

        Args:
            val: The batch.
            mask: As for `rand`.
            batch_dims: How many of the value's dims the result keeps: by default those in front
                of the spec's own shape.
        """
        findings = self._inspect(val, mask, False)
        broken = any(found.fault.bad is None and not found.stacks for found in findings)
        extent = self._extent(val) or ()
        if batch_dims is None:
            batch_dims = max(len(extent) - self.ndim, 0)
        elif batch_dims < 0 or (batch_dims > len(extent) - self._event_dims and not broken):
            raise SpecError(f"a value of shape {tuple(extent)} has no {batch_dims} batch dims")
        device, batch = device_of(val) or HOST, extent[:batch_dims]
        if broken or not findings:
            return torch.full(batch, not broken, dtype=torch.bool, device=device)
        bad = findings[0].rows(batch_dims, device)
        for finding in findings[1:]:
            bad = bad | finding.rows(batch_dims, device)
        return ~(bad if bad.shape == batch else bad.expand(batch))

    def check(self, val: Any, mask: Any = None, strict: bool = False) -> Report:
        """What is wrong with a value, by key and index.

        With `strict`, extra keys and values that are not finite in an Unbounded count too.
        """
        findings = self._inspect(val, mask, strict)
        return Report(tuple(v for finding in findings for v in finding.violations()))

    def assert_is_in(self, value: Any, mask: Any = None) -> None:
        """Raise an `AssertionError` with the text of `check` unless the value is a member."""
        if not (self.is_in(value) if mask is None else self.is_in(value, mask)):
            raise AssertionError(str(self.check(value, mask)))

    def type_check(self, value: Any, key: Any = None) -> None:
        """Raise a `TypeError` unless the value has the spec's dtype."""
        if self.dtype is not None and value.dtype is not self.dtype:
            place = "" if key is None else f" for {key!r}"
            raise TypeError(f"expected {self.dtype}{place}, got {value.dtype}")

    # Converting

    @abstractmethod
    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        """The nearest member, in the spec's dtype and on the value's device.

        No tensor is written to; a container rebinds the entries of the value and returns it.
        `mask` and `fallback` are as for `rand`.
        """

    def _projection(self, val: Any, mask: Any, fallback: Any) -> Any:
        """As `project`, but leaving a nested value as it is."""
        if mask is None and fallback is None:
            return self.project(val)
        return self.project(val, mask, fallback)

    @abstractmethod
    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Any:
        """Outside data in the form of a sample. Data that would change is refused.

        Args:
            val: Numbers, lists, arrays or tensors, nested as the spec is.
            ignore_device: Leave the result where the data is.
            batch_dims: How many leading dims the data has in front of the spec's own.
        """

    @abstractmethod
    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The inverse of `encode`. With `safe`, a value that is no member raises."""

    def memoize_encode(self, mode: bool = True) -> None:
        """Does nothing: `encode` is fast without a memo. Kept for code written for TorchRL."""

    def erase_memoize_cache(self) -> None:
        """Does nothing, as there is no memo. Kept for code written for TorchRL."""

    # Counting

    def cardinality(self) -> int | float:
        """How many values `enumerate` lists, ignoring masks; `inf` for a continuous spec."""
        raise NotImplementedError(f"the values of a {kind_of(self)} cannot be counted")

    def enumerate(self, use_mask: bool = False) -> Any:
        """All values along a new first dim. A result of more than 2**27 elements is refused."""
        raise NotImplementedError(f"the values of a {kind_of(self)} cannot be listed")

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        """The elements of the last dim of `tensor_to_index` that the sample `index` chooses."""
        raise NotImplementedError(f"the values of a {kind_of(self)} are not indices")

    # What containers ask of their children

    def _entries(self) -> "dict[str, TensorSpec | None]":
        """The specs of the entries that masks and values can name."""
        return {}

    def _names(self) -> Collection[str]:
        return self._entries()

    def _get(self, name: str) -> Any:
        return self._entries()[name]

    def _inner_ndim(self, name: str, spec: "TensorSpec") -> int:
        """How many dims an entry's value has behind those of this spec."""
        return spec.ndim - self.ndim

    def _is_vacant(self) -> bool:
        """Whether the spec asks nothing of a value, not even that it is there."""
        return False

    @property
    def _mask_ndim(self) -> int:
        """How many dims a mask has without leading dims."""
        raise SpecError(f"this {kind_of(self)} takes no mask tensor")

    def _mask_lead(self, mask: Any) -> Shape:
        """The leading dims that a mask gives to samples."""
        shape = tuple(as_tensor(mask).shape)
        return shape[: max(len(shape) - self._mask_ndim, 0)]

    def _elements(self) -> int:
        """How many tensor elements one sample has."""
        children = [child._elements() for child in self._entries().values() if child is not None]
        return sum(children) if children else abs(math.prod(self.shape))

    def _check_enumerable(self, count: int | float) -> int:
        """Refuse to list `count` values if they are too many."""
        if count == math.inf:
            raise NotImplementedError(f"a continuous {kind_of(self)} has no list of values")
        if count * max(self._elements(), 1) > ENUMERATION_LIMIT:
            amount = count if count < 10**18 else "over 10**18"
            raise SpecError(
                f"listing {amount} values of shape {tuple(self.shape)} would pass the limit of "
                f"{ENUMERATION_LIMIT} elements; enumerate a part of the spec, or sample it"
            )
        return int(count)
