"""Specs of any kinds, by position."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorspecs.containers.tree import Tree, common_device
from tensorspecs.core.arrays import is_object_array
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Child
from tensorspecs.core.nested import is_ordered, is_tree, require_entry
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import ShapeLike
from tensorspecs.core.spec import TensorSpec

if TYPE_CHECKING:
    from tensordict import TensorDictBase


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

    def encode(
        self,
        val: Any,
        *,
        ignore_device: bool = False,
        batch_dims: int = 0,
        copy: bool = True,
        extra: str = "error",
    ) -> "TensorDictBase":
        """Convert a tuple of arrays, lists or numbers to tensors of the members' dtypes and shapes.

        Args:
            val: One item for each member, or a mapping by `"0"`, `"1"` and so on. In a batch,
                each item holds all rows of its member, as in Gymnasium's vector environments.
            ignore_device: Leave the result on the device of the data.
            batch_dims: How many leading dims the data has in front of the spec's shape.
            copy: `False` lets the result share memory with arrays that need no change.
            extra: What to do with a key that has no spec: raise an `"error"`, or `"drop"` it.

        Returns:
            A TensorDict with the keys `"0"`, `"1"` and so on.

        Raises:
            SpecError: If the data has another length or shape, or a cast would change it.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Tuple([ts.Categorical(32), ts.Categorical(11)])
            >>> spec.encode(([14, 20], [10, 3]), batch_dims=1).to_dict()
            {'0': tensor([14, 20]), '1': tensor([10,  3])}
        """
        is_rows = is_object_array(val) and (batch_dims or self.shape)
        if not (is_tree(val) or is_rows):
            if not is_ordered(val) or len(val) != len(self.specs):
                raise SpecError(f"expected a tuple of {len(self.specs)} items, got {val!r:.60}")
            val = dict(zip(self._entries(), val, strict=True))
        return super().encode(
            val, ignore_device=ignore_device, batch_dims=batch_dims, copy=copy, extra=extra
        )

    if TYPE_CHECKING:  # the inherited method, with a more exact type

        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> tuple[Any, ...]: ...

    def _arrange(self, arrays: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(require_entry(arrays, name) for name in self._entries())
