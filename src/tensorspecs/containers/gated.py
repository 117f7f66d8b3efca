"""What Sequence, Graph and OneOf share: dense entries of which only some slots count."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Generator, Tensor

from tensorspecs.containers.padding import blend, collate, grow, moved, over, slots_of, unwrapped
from tensorspecs.containers.record import Record, common_device
from tensorspecs.core.devices import HOST, DeviceLike, as_device
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.params import as_mask
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_lead, broadcast, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import (
    device_of,
    entry,
    is_tree,
    length,
    names_of,
    nest,
    require_tree,
    take,
)
from tensorspecs.kinds import Unbounded
from tensorspecs.kinds.ranges import range_faults

if TYPE_CHECKING:
    from tensordict import TensorDictBase

#: The structure of a count. Its range depends on the value, so each kind checks that itself.
COUNT = Unbounded((), HOST, torch.int64)


class Gated(Record):
    """A record whose entries' specs each describe one slot, whatever the record's shape.

    Counts or a tag say which slots are live. The others are padding: zero when sampled, and
    ignored when checked or projected.
    """

    device = Static[torch.device](as_device)
    #: The entries that have a dim of slots behind the record's dims, each with the number of
    #: slots that a sample has if there is no limit.
    _padded: ClassVar[dict[str, int]] = {}
    #: The entries that are the kind's own, and always int64.
    _controls: ClassVar[tuple[str, ...]]

    def _start(self, device: DeviceLike | None, parts: list[Any], **fields: Any) -> None:
        """Declare a spec of shape `()` on the device of its parts, unless one is given."""
        specs = [part for part in parts if isinstance(part, TensorSpec)]
        found = common_device(specs) if device is None else None
        self._declare({"shape": (), "device": found or torch.get_default_device(), **fields})
        if device is not None:
            self._become(self._convert(as_device(device), None, False))

    def _validate(self) -> None:
        self._check_devices()
        pending: list[Any] = list(self._children())
        for spec in pending:
            if -1 in spec.shape:
                raise SpecError(
                    f"the parts of a {kind_of(self)} need fixed shapes, got {tuple(spec.shape)}; "
                    "describe a dim that varies with a Sequence"
                )
            pending += spec._children()

    # What a kind writes

    def _limits(self) -> dict[str, int | None]:
        """The most slots that may count in each padded entry, where there is a limit."""
        return {}

    @abstractmethod
    def _draw_controls(self, batch: Shape, options: "Draw") -> dict[str, Tensor]:
        """Random counts or a tag, and whatever else is the kind's own rather than a part's."""

    @abstractmethod
    def _live(self, controls: Any, widths: Mapping[str, int]) -> dict[str, Tensor]:
        """For each gated entry, which of its slots count."""

    def _control_findings(self, val: Any, widths: Mapping[str, int]) -> list[Finding]:
        """The kind's own rules, for a value of the right structure."""
        return []

    @abstractmethod
    def _nearest_controls(self, controls: dict[str, Tensor], widths: Mapping[str, int]) -> Any:
        """The nearest valid controls to ones that have the right structure."""

    @abstractmethod
    def _encode_one(self, data: Any) -> dict[str, Any]:
        """The entries for one value as Gymnasium writes it."""

    @abstractmethod
    def _decode_one(self, val: Any) -> Any:
        """The inverse of `_encode_one`."""

    # Structure

    def _inner_ndim(self, name: str, spec: TensorSpec) -> int:
        return spec.ndim + (name in self._padded)

    def _parts(self) -> dict[str, TensorSpec]:
        """The entries that the user's specs describe."""
        return {name: spec for name, spec in self._present() if name not in self._controls}

    def _widths(self) -> dict[str, int]:
        """How many slots each padded entry has in a sample."""
        return {n: self._padded[n] if most is None else most for n, most in self._limits().items()}

    def _room(self, widths: Mapping[str, int]) -> dict[str, int]:
        """The most slots that may count in a value of these widths."""
        limits = self._limits().items()
        return {n: widths[n] if most is None else min(widths[n], most) for n, most in limits}

    def _slots(self, name: str, batch: Shape) -> Shape:
        return (*batch, self._widths()[name]) if name in self._padded else batch

    def _widths_of(self, val: Any) -> dict[str, int]:
        """How many slots a value has, or a `SpecError` if its dims are not the spec's."""
        widths, batches = {}, set()
        for name, spec in self._present():
            extent = spec._extent(entry(val, name))
            if extent is None:
                continue
            dims = len(extent) - self._inner_ndim(name, spec)
            if dims < 0 or not ends_with(extent[:dims], self.shape):
                raise SpecError(f"has {name} of shape {tuple(extent)}, which lacks the spec's dims")
            batches.add(tuple(extent[:dims]))
            if name in self._padded:
                widths[name] = extent[dims]
        if len(batches) > 1:
            raise SpecError(f"has entries with the different batch dims {sorted(batches)}")
        return {name: widths.get(name, own) for name, own in self._widths().items()}

    def _mask_lead(self, mask: Any) -> Shape:
        lead: Shape = ()
        for name, own in self._by_entry(mask, "mask").items():
            dims = () if own is None else self._get(name)._mask_lead(own)
            lead = broadcast(lead, dims[: max(len(dims) - self.ndim - (name in self._padded), 0)])
        return lead

    def _elements(self) -> int:
        slots = {name: torch.Size(self._slots(name, self._batch(()))) for name in self._entries()}
        return sum(slots[name].numel() * spec._elements() for name, spec in self._present())

    # Values

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> "TensorDictBase":
        masks, fallbacks = self._by_entry(mask, "mask"), self._fallbacks(fallback)
        batch = self._batch(broadcast(as_lead(shape), self._mask_lead(masks)))
        controls = self._draw_controls(batch, (masks, generator, fallbacks))
        live = self._live(controls, self._widths())

        def draw(name: str, spec: TensorSpec) -> Any:
            if name in controls:
                return controls[name]
            own = _open_padding(spec, masks.get(name), live[name])
            return blend(
                live[name], spec.rand(live[name].shape, own, generator, fallbacks.get(name))
            )

        return self._wrap(self._each(draw), batch)

    def zero(self, shape: ShapeLike | None = None) -> "TensorDictBase":
        return self._filled("zero", self._batch(as_lead(shape)))

    def one(self, shape: ShapeLike | None = None) -> "TensorDictBase":
        return self._filled("one", self._batch(as_lead(shape)))

    def _filled(self, method: str, batch: Shape) -> Any:
        def fill(name: str, spec: TensorSpec) -> Any:
            slots = self._slots(name, batch)
            if name not in self._controls:
                return getattr(spec, method)(slots)
            # All specs of the kind share the specs of its controls, which are for the host.
            size = (*slots, *spec.shape)
            return torch.full(size, method == "one", dtype=spec.dtype, device=self.device)

        return self._wrap(moved(self._each(fill), self.device), batch)

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        findings = super()._inspect(val, mask, strict)
        broken = [found for found in findings if found.fault.bad is None]
        if any(not found.key or found.key[0] in self._controls for found in broken):
            return broken  # nothing says which slots count
        try:
            widths = self._widths_of(val)
        except SpecError as error:
            return broken or [Finding(Fault(None, str(error)))]
        live = self._live(val, widths)
        if broken:
            findings = [f for f in findings if f.key[0] not in live or _lines_up(f, live[f.key[0]])]
        findings += self._control_findings(val, widths)
        return [_gate(f, live[f.key[0]]) if f.key[0] in live else f for f in findings]

    def _projection(self, val: Any, mask: Any, fallback: Any) -> dict[str, Any]:
        require_tree(val)
        masks, fallbacks = self._by_entry(mask, "mask"), self._fallbacks(fallback)
        parts = self._parts()

        def project(name: str, spec: TensorSpec, own_mask: Any) -> Any:
            return spec._projection(self._required(val, name), own_mask, fallbacks.get(name))

        controls = {n: project(n, s, masks.get(n)) for n, s in self._present() if n not in parts}
        try:
            widths = self._widths_of(val)
        except SpecError as error:
            raise SpecError(f"the value {error}") from None
        controls = self._nearest_controls(controls, widths)
        live = self._live(controls, widths)

        def gated(name: str, spec: TensorSpec) -> Any:
            if name not in live:
                return controls[name]
            own = _open_padding(spec, masks.get(name), live[name])
            new = project(name, spec, own) if name in parts else controls[name]
            return blend(live[name], new, entry(val, name))

        return self._each(gated)

    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0
    ) -> "TensorDictBase":
        """Data as Gymnasium writes it, where a batch is a tuple of single values."""
        if ignore_device:
            return self.to(device_of(val) or HOST).encode(val, batch_dims=batch_dims)
        if self._is_dense(val):
            return moved(val, self.device)
        encoded = self._encode_rows(val, batch_dims + self.ndim)
        if not ends_with(encoded.shape, self.shape):
            raise SpecError(f"a batch of shape {tuple(encoded.shape)} is not {tuple(self.shape)}")
        return encoded

    def _is_dense(self, val: Any) -> bool:
        """Whether a value already has the form of a sample, member or not."""
        return (
            is_tree(val)
            and set(names_of(val)) == set(self._entries())
            and all(found.fault.bad is not None for found in self._inspect(val, None, False))
        )

    def _encode_rows(self, data: Any, ndim: int) -> Any:
        if not ndim:
            return self._wrap(moved(self._encode_one(data), self.device), ())
        if not isinstance(data, list | tuple) or hasattr(data, "edge_links"):
            raise SpecError(f"a batch of a {kind_of(self)} is a tuple of values, got {data!r:.40}")
        rows = [self._encode_rows(row, ndim - 1) for row in data]
        if len({row.shape for row in rows}) > 1:
            raise SpecError("the rows of a batch differ in length")
        return collate(rows) if rows else self._filled("zero", (0,) * ndim)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """A value as Gymnasium writes it, or nested tuples of them for a batch."""
        if safe:
            self.assert_is_in(val)
        require_tree(val)
        given = {name: self._required(val, name) for name in self._entries()}
        val = unwrapped(moved(given, HOST))  # one transfer, rather than one for each row
        return self._decode_rows(val, self._extent(val) or ())

    def _decode_rows(self, val: Any, batch: Shape) -> Any:
        if not batch:
            return self._decode_one(val)
        return tuple(self._decode_rows(take(val, i), batch[1:]) for i in range(batch[0]))

    def cardinality(self) -> int | float:
        return TensorSpec.cardinality(self)

    def enumerate(self, use_mask: bool = False) -> Any:
        return TensorSpec.enumerate(self, use_mask)

    def _spread(self, column: Tensor) -> Tensor:
        """A column of an enumeration, repeated over the spec's own dims."""
        count, *rest = column.shape
        column = column.view(count, *[1] * self.ndim, *rest).to(self.device)
        return column.expand(*self._batch((count,)), *rest).contiguous()


#: The masks by entry, the generator and the fallbacks by entry of a call to `rand`.
Draw = tuple[Mapping[str, Any], Generator | None, Mapping[str, Any]]


def _lines_up(found: Finding, live: Tensor) -> bool:
    bad = found.fault.bad
    return bad is None or bad.shape[: live.ndim] == live.shape


def _gate(found: Finding, live: Tensor) -> Finding:
    bad = found.fault.bad
    if bad is None:
        return found
    bad = over(bad, live.ndim) & over(live, bad.ndim).to(bad.device)
    return Finding(Fault(bad, found.fault.reason, found.fault.limit), *found[1:])


def _open_padding(spec: TensorSpec, mask: Any, live: Tensor) -> Any:
    """The mask, allowing everything in the slots that do not count."""
    if mask is None:
        return None
    if is_tree(mask):
        own: Any = {} if isinstance(spec, Gated) else spec._entries()
        parts = nest(mask).items()
        return {n: m if own.get(n) is None else _open_padding(own[n], m, live) for n, m in parts}
    return as_mask(mask).to(live.device) | ~over(live, live.ndim + spec._mask_ndim)


def count_findings(val: Any, name: str, most: int) -> list[Finding]:
    """The rules of a count."""
    count = entry(val, name)
    return [Finding(fault, count, (name,)) for fault in range_faults(count, 0, most)]


def with_room(items: Any, count: int, most: int | None, what: str) -> tuple[Any, Tensor]:
    """A batch of `count` items padded to the limit, if there is one, and the count as a tensor."""
    if most is not None and count > most:
        raise SpecError(f"there are {count} {what}, but the spec has room for {most}")
    return items if most is None else grow(items, (most,)), torch.tensor(count)


def encode_items(spec: TensorSpec, data: Any, most: int | None, what: str) -> tuple[Any, Tensor]:
    """`with_room` for data that is one batch of items, or `None` for no items."""
    none = data is None or (isinstance(data, list) and not data)
    items = spec.zero((0,)) if none else spec.encode(data, batch_dims=1)
    return with_room(items, length(items), most, what)


def read_count(val: Any, name: str, of: str) -> int:
    """The count `name` of one value, which the entry `of` must have room for."""
    count, width = int(entry(val, name)), slots_of(entry(val, of), 0)
    if count < 0 or (width is not None and count > width):
        raise SpecError(f"{name} is {count}, but {of} has {width} slots; project the value first")
    return count


def decode_items(spec: TensorSpec, items: Any, count: int) -> Any:
    """The inverse of `encode_items`."""
    return spec.to_numpy(take(items, slice(count)) if count else spec.zero((0,)))
