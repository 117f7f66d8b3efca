"""A varying number of items."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from tensorspecs.containers import padded
from tensorspecs.containers.container import child_to_numpy
from tensorspecs.containers.items import decode_items, encode_rows, read_count
from tensorspecs.containers.padded import COUNT, PaddedTree, Widths
from tensorspecs.containers.slots import blend, first_slots, pad_to
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Child, Static
from tensorspecs.core.nested import entry, is_ordered, length, take
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Finding
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.supports import uniform
from tensorspecs.supports.counting import combinations, geometric_sum

if TYPE_CHECKING:
    from tensordict import TensorDictBase


@built_in
class Sequence(PaddedTree):
    """A varying number of items. A value is a TensorDict of padded `"items"` and their `"length"`.

    Sampled lengths are uniform from 0 to `max_len`, or to 16 if there is none. Checks ignore the
    padding, which may have any width and hold anything.

    Args:
        item: The spec of one item.
        max_len: The most items, if there is a limit.
        stack: Whether `to_numpy` gives one batch of items rather than a tuple of them.
        device: By default the item's.

    Example:
        >>> import tensorspecs as ts
        >>> value = ts.Sequence(ts.Categorical(9), max_len=4).encode((7, 8))
        >>> value["items"], value["length"]
        (tensor([7, 8, 0, 0]), tensor(2))
    """

    item = Child[TensorSpec](batched=False)
    max_len = Static[int | None](int, default=None)
    stack = Static(bool, default=False)
    _default_widths: ClassVar = {"items": 16}
    _control_names = ("length",)

    def __init__(
        self,
        item: TensorSpec,
        max_len: int | None = None,
        stack: bool = False,
        device: DeviceLike | None = None,
    ) -> None:
        self._declare_on(device, [item], item=item, max_len=max_len, stack=stack)

    def _validate(self) -> None:
        super()._validate()
        padded.check_limit("max_len", self.max_len)

    def live(self, value: Any) -> Tensor:
        """Tell which slots of `"items"` are no padding, as the mask of a pointer at them.

        Args:
            value: A value, behind any leading dims.

        Returns:
            Bools with those dims, and one for the slots.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Sequence(ts.Categorical(9), max_len=3)
            >>> spec.live(spec.encode((7, 8)))
            tensor([ True,  True, False])
        """
        return self._live_slots(value)["items"]

    def _entries(self) -> dict[str, TensorSpec | None]:
        return {"items": self.item, "length": COUNT}

    def _max_counts(self) -> dict[str, int | None]:
        return {"items": self.max_len}

    def _draw_controls(self, batch: Shape, calls: dict[str, Call]) -> dict[str, Tensor]:
        width, generator = self._sample_widths()["items"], calls["length"].generator
        return {"length": uniform.integers(0, width, batch, torch.int64, self.device, generator)}

    def _live_from(self, controls: Any, widths: Widths) -> dict[str, Tensor]:
        return {"items": first_slots(entry(controls, "length"), widths["items"])}

    def _control_findings(self, val: Any, widths: Widths) -> list[Finding]:
        return padded.count_findings(val, "length", self._capacity("items", widths))

    def _nearest_controls(self, controls: dict[str, Tensor], widths: Widths) -> dict[str, Tensor]:
        return {"length": controls["length"].clamp(0, self._capacity("items", widths))}

    def _encode_each(self, rows: list[Any]) -> dict[str, Any]:
        for row in rows:
            if not (self.stack or is_ordered(row)):
                raise SpecError(f"expected a tuple of items, got {row!r:.60}")
        items, counts = encode_rows(self.item, rows, self.max_len, "items", self.stack)
        return {"items": items, "length": torch.tensor(counts, device=HOST)}

    def _decode_one(self, val: Any, safe: bool | None) -> Any:
        items, count = entry(val, "items"), read_count(val, "length", "items")
        if self.stack:
            return decode_items(self.item, items, count, safe)
        return tuple(child_to_numpy(self.item, take(items, i), safe=safe) for i in range(count))

    def cardinality(self) -> int | float:
        if self.max_len == 0:
            return 1
        count = self.item.cardinality()
        if count and (self.max_len is None or count == math.inf):
            return math.inf
        return geometric_sum(int(count), 0, self.max_len or 0)

    def enumerate(self, use_mask: bool = False) -> "TensorDictBase":
        width = self.max_len
        if width is None:
            raise NotImplementedError("a Sequence without max_len has infinitely many values")
        items = self.item.enumerate(use_mask) if width else self.item.zero((1,))
        self._check_enumerable(geometric_sum(length(items), 0, width))
        # For each length, a table whose rows are the positions in `items` of one sequence.
        tables = [combinations([length(items)] * n, HOST) for n in range(width + 1)]
        counts = torch.tensor([len(table) for table in tables], device=HOST)
        lengths = self._repeat_over_shape(torch.repeat_interleave(counts))
        rows = self._repeat_over_shape(torch.cat([pad_to(t, (len(t), width)) for t in tables]))
        items = blend(first_slots(lengths, width), take(items, rows))
        return self._assemble({"items": items, "length": lengths}, lengths.shape)
