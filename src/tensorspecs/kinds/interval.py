"""What Bounded and Unbounded share: a range, a label and a unit for each element."""

import itertools
import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Field
from tensorspecs.core.labels import TEXT_FIELDS, ElementText, texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import Shape
from tensorspecs.kinds.spaces import ContinuousBox
from tensorspecs.supports.counting import check_countable, combinations, power_product
from tensorspecs.supports.range import Range


def given_texts(labels: Any, units: Any) -> dict[str, Any]:
    """Those of the arguments that were given. A subclass may have other fields of these names."""
    texts = {"labels": labels, "units": units}
    return {name: value for name, value in texts.items() if value is not None}


class Interval(Leaf):
    """A leaf whose support is a `Range`."""

    low: Any
    high: Any
    #: The domain that decides the default dtype, unless the caller names one.
    _domain: ClassVar[str | None] = None

    _text_fields: ClassVar[tuple[ElementText, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._text_fields = tuple(f for f in cls._fields.values() if isinstance(f, ElementText))
        for base, name in itertools.product(cls.__mro__, TEXT_FIELDS):
            member = vars(base).get(name)
            is_field = isinstance(member, ElementText) or member is cls._fields.get(name)
            if name in vars(base) and not is_field:
                raise TypeError(f"{base.__name__}.{name} would hide the spec's {name}; rename it")

    @abstractmethod
    def _make_support(self, device: torch.device) -> Range: ...

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        return self._built_in_support(self.device).draw(size, generator)

    def _faults(self, x: Tensor) -> list[Fault]:
        return self._built_in_support(x.device).faults(x)

    def _project(self, x: Tensor) -> Tensor:
        return self._built_in_support(x.device).nearest(x)

    @property
    def _mask_ndim(self) -> int:
        return self.ndim

    def _complete(self) -> None:
        state = self.__dict__
        for field in self._text_fields:
            if state[field.slot] is not None:
                state[field.slot] = field.fit(state[field.slot], self.shape)
        super()._complete()

    def _rebatch(self, op: ShapeOp) -> Self:
        result = super()._rebatch(op)
        if op.old:
            state = result.__dict__
            for field in self._text_fields:
                if state[field.slot] is not None:
                    state[field.slot] = field.rebatch(state[field.slot], self.shape, op)
        return result

    def _assign(self, field: Field, value: Any) -> None:
        if field.slot not in self.__dict__:
            raise TypeError(f"{field.name} is a field of the spec; pass it to super().__init__")
        super()._assign(field, value)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        findings = super()._inspect(val, mask, strict)
        labels, units = texts_of(self, "labels"), texts_of(self, "units")
        if labels is None and units is None:
            return findings
        for position, finding in enumerate(findings):
            if finding.value is val:  # the rows of a nested tensor have theirs already
                findings[position] = finding._replace(labels=labels, units=units)
        return findings

    def _default_dtype(self, dtype: torch.dtype | None, domain: str | None) -> torch.dtype | None:
        if domain not in (None, "continuous", "discrete"):
            raise ValueError(f"domain is 'continuous' or 'discrete', got {domain!r}")
        if dtype is None and (domain or self._domain) == "discrete":
            return torch.int64
        return dtype

    def _host_bounds(self) -> tuple[Tensor, Tensor]:
        """The bounds that `.space` shows, as small as they broadcast."""
        return self._make_support(HOST).bounds

    @property
    def space(self) -> ContinuousBox:
        return ContinuousBox._view(self)

    @space.setter
    def space(self, box: ContinuousBox) -> None:
        self.low, self.high = box._on_host()

    if TYPE_CHECKING:  # the inherited method, whose result is always an array for this kind

        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> NDArray[Any]: ...

    def cardinality(self) -> int | float:
        if has_new_rules(self) and not self.dtype.is_floating_point:
            return len(Interval.enumerate(self))
        return self._count_within_bounds()

    def _count_within_bounds(self) -> int | float:
        if self.dtype.is_floating_point:
            return math.inf
        if -1 in self.shape:
            raise SpecError("a spec with dynamic dims has no fixed number of values")
        low, high = torch.broadcast_tensors(*self._up_to_date()._host_bounds())
        check_countable(low.numel())
        ends = zip(low.flatten().tolist(), high.flatten().tolist(), strict=True)
        counts = [last - first + 1 for first, last in ends]
        return power_product(counts, math.prod(self.shape) // max(len(counts), 1))

    def enumerate(self, use_mask: bool = False) -> Tensor:
        count = self._check_enumerable(self._count_within_bounds())
        bounds = self._up_to_date()._host_bounds()
        low, high = (bound.long().expand(self.shape).flatten() for bound in bounds)
        values = combinations((high - low + 1).tolist(), HOST) + low
        return self._members_among(values.reshape(count, *self.shape).to(self.device, self.dtype))
