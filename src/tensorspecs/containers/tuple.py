"""Specs of any kinds, by position."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorspecs.containers.tree import Tree, common_device
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Child
from tensorspecs.core.nested import require_entry
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import ShapeLike
from tensorspecs.core.spec import TensorSpec

if TYPE_CHECKING:
    pass


@built_in
class Tuple(Tree):
    """Specs by position. A sample has the entries `"0"`, `"1"`, and so on.

    `spec["0"]` and `spec.specs[0]` give a member; `spec[0]` indexes the batch, as on a sample.

    Args:
        specs: The members, held by reference.
        shape: The batch dims with which every member's shape starts, by default none.
        device: By default the members' device, if they share one.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Tuple([ts.Categorical(32), ts.Categorical(11)])
        >>> value = spec.encode((14, 10))
        >>> value["1"], spec.is_in(value)
        (tensor(10), True)
    """

    specs = Child[list[TensorSpec]](list)
    _has_independent_entries = True

    def __init__(
        self, specs: Iterable[TensorSpec], shape: ShapeLike = (), device: DeviceLike | None = None
    ) -> None:
        specs = Tuple.specs.read(list(specs))
        if device is None:
            device = common_device(specs)
        else:
            specs = [spec.to(device) for spec in specs]
        self._declare({"specs": specs, "shape": shape, "device": device})

    def _entries(self) -> dict[str, TensorSpec | None]:
        return {str(position): spec for position, spec in enumerate(self.specs)}

    def _validate(self) -> None:
        self._check_devices()
        for position, spec in enumerate(self.specs):
            if spec.shape[: self.ndim] != self.shape:
                shapes = f"{tuple(spec.shape)}, which does not start with {tuple(self.shape)}"
                raise SpecError(f"member {position} has shape {shapes}")

    def _positions(self) -> list[str]:
        return list(self._entries())

    if TYPE_CHECKING:  # the inherited method, with a more exact type

        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> tuple[Any, ...]: ...

    def _arrange(self, arrays: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(require_entry(arrays, name) for name in self._entries())
