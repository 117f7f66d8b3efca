"""A tag, and a value of the branch that it names."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.gated import Draw, Gated
from tensorspecs.containers.padding import blend
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError, at_key
from tensorspecs.core.fields import Child
from tensorspecs.core.registry import built_in
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import entry, length, take
from tensorspecs.kinds import Categorical


@built_in
class OneOf(Gated):
    """An `"index"`, and the branches `"0"`, `"1"`, and so on, of which only that one counts.

    This describes hybrid actions: a kind of move, and the parameters of that kind. A mask over
    `"index"` forbids branches, whose own masks may then allow nothing.

    Args:
        specs: The branches, of any kinds.
        device: By default that of the branches.

    Example:
        >>> from tensorspecs import Bounded, Categorical
        >>> spec = OneOf([Categorical(4), Bounded(-1, 1, (2,))])
        >>> spec.rand(mask={"index": [False, True]})["index"]
        tensor(1)
    """

    specs = Child[list[TensorSpec]](list, batched=False)
    _controls = ("index",)

    def __init__(self, specs: Iterable[TensorSpec], device: DeviceLike | None = None) -> None:
        specs = list(specs)
        self._start(device, specs, specs=specs)

    def _validate(self) -> None:
        super()._validate()
        if not self.specs:
            raise SpecError("a OneOf needs at least one branch")

    def _entries(self) -> dict[str, TensorSpec | None]:
        tag = _TAG._bare_copy()
        tag.__dict__.update(_n=len(self.specs), device=self.device)
        return {"index": tag} | {str(i): spec for i, spec in enumerate(self.specs)}

    def _draw_controls(self, batch: Shape, options: Draw) -> dict[str, Tensor]:
        masks, generator, fallbacks = options
        try:
            tag = self._get("index").rand(
                batch, masks.get("index"), generator, fallbacks.get("index")
            )
        except SpecError as error:
            raise at_key("index", error) from None
        return {"index": tag}

    def _live(self, controls: Any, widths: Mapping[str, int]) -> dict[str, Tensor]:
        index = entry(controls, "index")
        return {str(i): index == i for i in range(len(self.specs))}

    def _nearest_controls(self, controls: dict[str, Tensor], widths: Mapping[str, int]) -> Any:
        return controls

    def _encode_one(self, data: Any) -> dict[str, Any]:
        if not (isinstance(data, list | tuple) and len(data) == 2):
            raise SpecError(f"expected a pair of an index and a value, got {data!r:.60}")
        given = {"index": data[0], self._branch(_TAG.encode(data[0])): data[1]}
        return self._each(lambda n, spec: spec.encode(given[n]) if n in given else spec.zero())

    def _decode_one(self, val: Any) -> Any:
        name = self._branch(entry(val, "index"))
        return np.int64(name), self.specs[int(name)].to_numpy(entry(val, name))

    def _branch(self, index: Tensor) -> str:
        """The name of the entry that a single index chooses."""
        if not 0 <= int(index) < len(self.specs):
            raise SpecError(f"there is no branch {int(index)} among {len(self.specs)}")
        return str(int(index))

    def cardinality(self) -> int | float:
        counts = [spec.cardinality() for spec in self.specs]
        return math.inf if math.inf in counts else sum(counts)

    def enumerate(self, use_mask: bool = False) -> Any:
        if not use_mask:
            self._check_enumerable(self.cardinality())
        lists = [spec.enumerate(use_mask) for spec in self.specs]
        counts = list(map(length, lists))
        index = self._spread(torch.repeat_interleave(torch.tensor(counts, device=HOST)))
        rows = self._spread(torch.cat([torch.arange(count, device=HOST) for count in counts]))
        entries = {"index": index}
        for i, (spec, values) in enumerate(zip(self.specs, lists, strict=True)):
            own = take(values, rows * (index == i)) if counts[i] else spec.zero(index.shape)
            entries[str(i)] = blend(index == i, own)
        return self._wrap(entries, index.shape)


_TAG = Categorical(1, (), HOST)
