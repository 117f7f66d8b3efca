"""The statistics of one array as another tool states them: some numbers, without the data."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.labels import Texts
from tensorspecs.core.pickling import pack, unpack
from tensorspecs.core.shapes import Shape
from tensorspecs.statistics.array_stats import MAX_LINES, element_name

#: The names of statistics. A quantile is named by its percent, as in `q01`.
FIELD = re.compile(r"count|mean|std|var|min|max|q\d\d")


@dataclass
class Stated:
    """Float64 tensors of one shape, by the names that `FIELD` allows, but for `var`."""

    key: Key
    fields: dict[str, Tensor]
    labels: Texts | None = None
    units: Texts | None = None
    #: Whether they are LeRobot's of a camera, which describe its bytes divided by 255.
    is_camera: bool = False

    @classmethod
    def of(cls, key: Key, given: Mapping[str, Any]) -> "Stated":
        """The statistics in a mapping. Other names, and fields that are `None`, are passed over."""
        fields = {}
        for name, value in given.items():
            if isinstance(name, str) and FIELD.fullmatch(name) and value is not None:
                fields[name] = _as_numbers(name, value)
        if "var" in fields:
            variance = fields.pop("var")
            fields.setdefault("std", variance.sqrt().where(~(variance < 0), -1))
        shapes = {name: tuple(x.shape) for name, x in fields.items() if name != "count"}
        if not shapes:
            raise SpecError(f"expected statistics such as mean and std, got {list(given)!r:.200}")
        shape = next(iter(shapes.values()))
        if "count" in fields and fields["count"].numel() == 1:
            fields["count"] = fields["count"].reshape(()).expand(shape)
        if any(x.shape != shape for x in fields.values()):
            shapes = {name: tuple(x.shape) for name, x in fields.items()}
            raise SpecError(f"the statistics differ in their shapes: {shapes}")
        for name in fields.keys() & {"std", "count"}:
            if (fields[name] < 0).any():
                raise SpecError(f"the {name} is negative")
        is_unit = not any((x > 1.001).any() for name, x in fields.items() if name != "count")
        return cls(key, fields, is_camera=is_unit and shape in ((3, 1, 1), (4, 1, 1)))

    @property
    def shape(self) -> Shape:
        """That of a row, or one that broadcasts to it."""
        return tuple(next(iter(self.fields.values())).shape)

    def pooled(self) -> "Stated":
        """Itself, as there are no sums to pool."""
        return self

    def field(self, name: str) -> Tensor:
        """A copy of one statistic."""
        if name not in self.fields:
            raise SpecError(f"these statistics state no {name}, only {', '.join(self.fields)}")
        x = self.fields[name].clone()
        return x.round().long() if name == "count" else x

    def quantile(self, q: float) -> Tensor:
        """A quantile, if it is stated."""
        percent = round(100 * q)
        if not math.isclose(100 * q, percent):
            raise SpecError(f"these statistics state no quantile {q}")
        return self.field({0: "min", 100: "max"}.get(percent, f"q{percent:02}"))

    @property
    def quantile_error(self) -> float:
        """Nothing is known of it."""
        return 1.0

    def summary(self) -> dict[str, Any]:
        """The statistics as lists."""
        return {name: self.field(name).tolist() for name in self.fields}

    def numbers(self) -> Iterator[Any]:
        """All that two equal ones share."""
        for name, x in sorted(self.fields.items()):
            yield from (np.frombuffer(name.encode(), np.uint8), x.numpy())

    def stored(self) -> dict[str, Any]:
        """All of it as plain data."""
        return vars(self) | {"fields": {name: pack(x) for name, x in self.fields.items()}}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Stated":
        """The inverse of `stored`."""
        fields = cls.of(stored["key"], {n: unpack(x) for n, x in stored["fields"].items()}).fields
        return cls(stored["key"], fields, stored["labels"], stored["units"], stored["is_camera"])

    def lines(self) -> Iterator[list[str]]:
        """A row of a table for each element, or one that only gives the shape of a large array."""
        key, names = dotted(self.key) or "value", ("mean", "std", "min", "max")
        if math.prod(self.shape) > MAX_LINES and not isinstance(self.labels, tuple):
            yield [key, f"all of {self.shape}", *[""] * 5]
            return
        for index in np.ndindex(self.shape):
            cells = [f"{self.fields[n][index]:.4g}" if n in self.fields else "" for n in names]
            yield [key, element_name(index, (), self.labels, self.units), *cells, ""]


def _as_numbers(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", torch.float64, copy=True)
    try:
        array = np.array(value)
    except ValueError:
        raise SpecError(f"the lists of the {name} differ in length") from None
    if array.dtype.kind not in "biuf":
        raise SpecError(f"the {name} is not made of numbers: {value!r:.60}")
    return torch.from_numpy(array.astype(np.float64))
