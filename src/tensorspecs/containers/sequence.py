"""A varying number of items."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from tensorspecs.containers.gated import (
    COUNT,
    Draw,
    Gated,
    count_findings,
    decode_items,
    encode_items,
    read_count,
    with_room,
)
from tensorspecs.containers.padding import blend, collate, first_slots, grow, is_ordered
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Child, Static
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Finding
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import entry, length, take
from tensorspecs.kinds import uniform
from tensorspecs.kinds.ranges import combinations, geometric_sum


@built_in
class Sequence(Gated):
    """Any number of items up to `max_len`: the padded `"items"`, and their `"length"`.

    Sampled lengths are uniform from 0 to `max_len`, or to 16 if there is none. A member's padding
    may have any width and hold anything.

    Args:
        item: The spec of one item.
        max_len: The most items, if there is a limit.
        stack: Whether `to_numpy` gives one batch of items rather than a tuple of them.
        device: By default the item's.

    Example:
        >>> from tensorspecs import Categorical
        >>> value = Sequence(Categorical(9), max_len=4).encode((7, 8))
        >>> value["items"], value["length"]
        (tensor([7, 8, 0, 0]), tensor(2))
    """

    item = Child[TensorSpec](batched=False)
    max_len = Static[int | None](int, default=None)
    stack = Static(bool, default=False)
    _padded: ClassVar = {"items": 16}
    _controls = ("length",)

    def __init__(
        self,
        item: TensorSpec,
        max_len: int | None = None,
        stack: bool = False,
        device: DeviceLike | None = None,
    ) -> None:
        self._start(device, [item], item=item, max_len=max_len, stack=stack)

    def _validate(self) -> None:
        super()._validate()
        if not 0 <= (self.max_len or 0) < 2**63:
            raise SpecError(f"max_len counts items, so it cannot be {self.max_len}")

    def _entries(self) -> dict[str, TensorSpec | None]:
        return {"items": self.item, "length": COUNT}

    def _limits(self) -> dict[str, int | None]:
        return {"items": self.max_len}

    def _draw_controls(self, batch: Shape, options: Draw) -> dict[str, Tensor]:
        most = self._widths()["items"]
        return {"length": uniform.whole(0, most, batch, torch.int64, self.device, options[1])}

    def _live(self, controls: Any, widths: Mapping[str, int]) -> dict[str, Tensor]:
        return {"items": first_slots(entry(controls, "length"), widths["items"])}

    def _control_findings(self, val: Any, widths: Mapping[str, int]) -> list[Finding]:
        return count_findings(val, "length", self._room(widths)["items"])

    def _nearest_controls(self, controls: dict[str, Tensor], widths: Mapping[str, int]) -> Any:
        return {"length": controls["length"].clamp(0, self._room(widths)["items"])}

    def _encode_one(self, data: Any) -> dict[str, Any]:
        if self.stack:
            items, count = encode_items(self.item, data, self.max_len, "items")
        else:
            if not is_ordered(data):
                raise SpecError(f"expected a tuple of items, got {data!r:.60}")
            rows = [self.item.encode(item) for item in data]
            items = collate(rows) if rows else self.item.zero((0,))
            items, count = with_room(items, len(rows), self.max_len, "items")
        return {"items": items, "length": count}

    def _decode_one(self, val: Any) -> Any:
        items, count = entry(val, "items"), read_count(val, "length", "items")
        if self.stack:
            return decode_items(self.item, items, count)
        return tuple(self.item.to_numpy(take(items, i)) for i in range(count))

    def cardinality(self) -> int | float:
        count = self.item.cardinality() if self.max_len != 0 else 0
        if count and (self.max_len is None or count == math.inf):
            return math.inf
        return geometric_sum(int(count), 0, self.max_len or 0)

    def enumerate(self, use_mask: bool = False) -> Any:
        most = self._widths()["items"]
        if self.max_len is None:
            raise NotImplementedError("a Sequence without max_len has no end of values")
        items = self.item.enumerate(use_mask) if most else self.item.zero((1,))
        count = self._check_enumerable(geometric_sum(length(items), 0, most))
        runs = [combinations([length(items)] * n, HOST) for n in range(most + 1)]
        lengths = self._spread(
            torch.cat([torch.full((len(r),), r.shape[1], device=HOST) for r in runs])
        )
        rows = self._spread(torch.cat([grow(run, (len(run), most)) for run in runs]))
        entries = {"items": blend(first_slots(lengths, most), take(items, rows)), "length": lengths}
        return self._wrap(entries, self._batch((count,)))
