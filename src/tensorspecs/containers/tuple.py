"""Specs of any kinds, by position."""

from collections.abc import Iterable
from typing import Any

from tensorspecs.containers.padding import is_ordered
from tensorspecs.containers.record import Record, common_device
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Child
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import ShapeLike
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import is_tree


@built_in
class Tuple(Record):
    """Specs by position. A sample has the entries `"0"`, `"1"`, and so on.

    `spec["0"]` and `spec.specs[0]` give a member; `spec[0]` indexes the batch, as on a sample.

    Args:
        specs: The members, held by reference.
        shape: The batch dims with which every member's shape starts, by default none.
        device: By default the members' device, if they share one.

    Example:
        >>> from tensorspecs import Categorical
        >>> spec = Tuple([Categorical(32), Categorical(11)])
        >>> spec.encode((14, 10))["1"]
        tensor(10)
    """

    specs = Child[list[TensorSpec]](list)

    def __init__(
        self, specs: Iterable[TensorSpec], shape: ShapeLike = (), device: DeviceLike | None = None
    ) -> None:
        specs = Tuple.specs.read(list(specs))
        specs = specs if device is None else [spec.to(device) for spec in specs]
        device = common_device(specs) if device is None else device
        self._declare({"specs": specs, "shape": shape, "device": device})

    def _entries(self) -> dict[str, TensorSpec | None]:
        return {str(position): spec for position, spec in enumerate(self.specs)}

    def _validate(self) -> None:
        self._check_devices()
        for position, spec in enumerate(self.specs):
            if spec.shape[: self.ndim] != self.shape:
                shapes = f"{tuple(spec.shape)}, which does not start with {tuple(self.shape)}"
                raise SpecError(f"member {position} has shape {shapes}")

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> Any:
        """A tuple with the data of each member; in a batch, each holds all rows."""
        if not is_tree(val):
            if not is_ordered(val) or len(val) != len(self.specs):
                raise SpecError(f"expected a tuple of {len(self.specs)} items, got {val!r:.60}")
            val = dict(zip(self._entries(), val, strict=True))
        return super().encode(val, ignore_device=ignore_device, batch_dims=batch_dims)

    def to_numpy(self, val: Any, safe: bool | None = None) -> tuple[Any, ...]:
        arrays = super().to_numpy(val, safe)
        return tuple(self._required(arrays, name) for name in self._entries())
