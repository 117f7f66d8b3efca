"""An index, and a value of the branch that it names."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.container import child_to_numpy, count_alternatives, encode_child
from tensorspecs.containers.items import encode_one_item
from tensorspecs.containers.padded import PaddedTree, Widths
from tensorspecs.containers.slots import blend, collate, move
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.fields import Child, Field
from tensorspecs.core.nested import entry, length, take
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Categorical

if TYPE_CHECKING:
    from tensordict import TensorDictBase

#: Reads an index from outside data onto the host, where Python can branch on it.
_HOST_INDEX = Categorical(1, (), HOST)


@built_in
class OneOf(PaddedTree):
    """A value of one of several specs, as in a hybrid action: a move, and that move's parameters.

    A value is a TensorDict with an `"index"` and an entry for each branch: `"0"`, `"1"` and so on.
    Only the branch that the index names counts; the others are padding. A mask for `"index"`
    forbids branches, and the mask of a forbidden branch may allow nothing.

    Args:
        specs: The branches, of any kinds.
        device: By default that of the branches.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.OneOf([ts.Categorical(4), ts.Bounded(-1, 1, (2,))])
        >>> spec.encode((0, 3)).to_dict()
        {'index': tensor(0), '0': tensor(3), '1': tensor([0., 0.])}
        >>> spec.rand(mask={"index": [False, True]})["index"]
        tensor(1)
    """

    specs = Child[list[TensorSpec]](list, batched=False)
    _control_names = _masked_controls = ("index",)
    _transient = ("_index_spec",)
    _index_spec = _HOST_INDEX

    def __init__(self, specs: Iterable[TensorSpec], device: DeviceLike | None = None) -> None:
        specs = list(specs)
        self._declare_on(device, specs, specs=specs)
        self._link()

    def _validate(self) -> None:
        super()._validate()
        if not self.specs:
            raise SpecError("a OneOf needs at least one branch")

    def _link(self) -> None:
        """Rebuild the spec of the index. Every change calls this, as compiled code could not."""
        if self._index_spec.n != len(self.specs) or self._index_spec.device != self.device:
            self.__dict__["_index_spec"] = Categorical(len(self.specs), (), self.device)

    def _assign(self, field: Field, value: Any) -> None:
        super()._assign(field, value)
        self._link()

    def _convert(self, *args: Any, **options: Any) -> Self:
        converted = super()._convert(*args, **options)
        converted._link()
        return converted

    def _entries(self) -> dict[str, TensorSpec | None]:
        self._link()  # the list of branches may have been edited in place
        return {"index": self._index_spec, **{str(i): spec for i, spec in enumerate(self.specs)}}

    def _positions(self) -> list[str]:
        return [str(position) for position in range(len(self.specs))]

    def _draw_controls(self, batch: Shape, calls: dict[str, Call]) -> dict[str, Tensor]:
        return map_entries(
            {"index": self._index_spec}, lambda n, spec: spec._draw_for(batch, calls[n])
        )

    def _live_from(self, controls: Any, widths: Widths) -> dict[str, Tensor]:
        index = entry(controls, "index")
        return {str(i): index == i for i in range(len(self.specs))}

    def _encode_each(self, rows: list[Any]) -> dict[str, Any]:
        return collate([move(self._encode_one(row), self.device) for row in rows])  # type: ignore[no-any-return]

    def _encode_one(self, data: Any) -> dict[str, Any]:
        if not (isinstance(data, (list, tuple)) and len(data) == 2):
            raise SpecError(f"expected a pair of an index and a value, got {data!r:.60}")
        index, value = data
        given = {"index": index, self._branch_name(encode_child(_HOST_INDEX, index)): value}

        def encode(name: str, spec: TensorSpec) -> Any:
            if name not in given:
                return spec.zero()
            return encode_one_item(spec, given[name])

        return map_entries(self._entries(), encode)

    if TYPE_CHECKING:  # the inherited method, with a more exact type

        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> tuple[Any, ...]: ...

    def _decode_one(self, val: Any, safe: bool | None) -> Any:
        name = self._branch_name(entry(val, "index"))
        return np.int64(name), child_to_numpy(self.specs[int(name)], entry(val, name), safe=safe)

    def _branch_name(self, index: Tensor) -> str:
        """The name of the entry that a single index chooses."""
        if not 0 <= int(index) < len(self.specs):
            raise SpecError(f"there is no branch {int(index)} among {len(self.specs)}")
        return str(int(index))

    def cardinality(self) -> int | float:
        return count_alternatives(self.specs)

    def enumerate(self, use_mask: bool = False) -> "TensorDictBase":
        lists = self._enumerate_each(self.specs, use_mask, sum)
        counts = [length(values) for values in lists]
        index = self._repeat_over_shape(torch.repeat_interleave(torch.tensor(counts, device=HOST)))
        rows = self._repeat_over_shape(torch.cat([torch.arange(n, device=HOST) for n in counts]))
        entries = {"index": index}
        for i, spec in enumerate(self.specs):
            values = take(lists[i], rows * (index == i)) if counts[i] else spec.zero(index.shape)
            entries[str(i)] = blend(index == i, values)
        return self._assemble(entries, index.shape)
