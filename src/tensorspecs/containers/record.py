"""What the kinds share whose values have entries by name, each under a spec of its own."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, cast

import torch
from torch import Generator, Tensor
from typing_extensions import TypeVar

from tensorspecs.containers.keys import as_key, find
from tensorspecs.core.devices import HOST, as_device
from tensorspecs.core.errors import SpecError, at_key
from tensorspecs.core.fields import Static
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_lead, broadcast, concrete
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.trees import (
    MISSING,
    entry,
    is_batched_tree,
    is_tree,
    length,
    names_of,
    nest,
    rebind,
    require_tree,
    take,
    tensordict,
)
from tensorspecs.kinds.ranges import combinations

if TYPE_CHECKING:
    from tensordict import TensorDictBase

#: The class of a record's samples.
S = TypeVar("S", default="TensorDictBase")
V = TypeVar("V")


class Record(TensorSpec, Generic[S]):
    """A tree of values, one for each of `_entries`, whose shapes all start with the record's."""

    device = Static[torch.device | None](as_device, default=None)

    @abstractmethod
    def _entries(self) -> dict[str, TensorSpec | None]: ...

    @property
    def domain(self) -> str:
        return "composite"

    def __getitem__(self, index: Any) -> Any:
        path = as_key(index)
        return self._index(index) if path is None else find(self, path)

    def _present(self) -> list[tuple[str, TensorSpec]]:
        return [(name, spec) for name, spec in self._entries().items() if spec is not None]

    def _each(self, make: Callable[[str, TensorSpec], Any]) -> dict[str, Any]:
        """`make` for every entry, with the entry's key added to any error."""
        made = {}
        for name, spec in self._entries().items():
            if spec is not None:
                try:
                    made[name] = make(name, spec)
                except SpecError as error:
                    raise at_key(name, error) from None
        return made

    def _wrap(self, entries: dict[str, Any], batch: Shape) -> S:
        """The entries as a value whose leading and own dims are `batch`."""
        return cast(S, tensordict(entries, batch, self.device))

    def _check_devices(self) -> None:
        for child in self._children() if self.device is not None else ():
            if child.device not in (None, self.device):
                devices = f"{self.device} and {child.device}"
                raise SpecError(f"the parts are on {devices}; bring them together with .to()")

    def _batch(self, lead: Shape) -> Shape:
        return (*lead, *concrete(self.shape)) if lead else concrete(self.shape)

    # Masks and fallbacks by entry

    def _by_entry(self, given: Any, what: str) -> Mapping[str, Any]:
        if given is None:
            return {}
        if not is_tree(given):
            raise SpecError(f"the {what} of a nested spec is a mapping by key, got {given!r:.40}")
        parts, own = nest(given), self._entries()
        for name in parts:
            if own.get(name) is None:
                raise SpecError(f"the {what} has an entry {name!r}, but the keys are {list(own)}")
        return parts

    def _fallbacks(self, fallback: Any) -> Mapping[str, Any]:
        """One fallback for all entries, or a mapping over some of them."""
        if is_tree(fallback):
            return self._by_entry(fallback, "fallback")
        return dict.fromkeys(self._entries(), fallback)

    def _mask_lead(self, mask: Any) -> Shape:
        masks = self._by_entry(mask, "mask")
        lead: Shape = ()
        leads = self._each(lambda n, s: () if masks.get(n) is None else s._mask_lead(masks[n]))
        try:
            for own in leads.values():
                lead = broadcast(lead, own)
        except SpecError:
            raise SpecError(f"the masks' leading dims do not broadcast: {leads}") from None
        return lead

    # Sampling

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> S:
        lead = as_lead(shape)
        if mask is None and generator is None and fallback is None:
            size = lead or None
            return self._wrap(self._each(lambda _, spec: spec.rand(size)), self._batch(lead))
        masks, fallbacks = self._by_entry(mask, "mask"), self._fallbacks(fallback)
        lead = broadcast(lead, self._mask_lead(masks))

        def draw(name: str, spec: TensorSpec) -> Any:
            if generator is None and fallback is None and masks.get(name) is None:
                return spec.rand(lead)  # a user's subclass may take no more than this
            return spec.rand(lead, masks.get(name), generator, fallbacks.get(name))

        entries = self._each(draw)
        if -1 in self.shape:  # a mask may have given a dynamic dim its length
            return self._wrap_measured(entries, False, False)
        return self._wrap(entries, self._batch(lead))

    def zero(self, shape: ShapeLike | None = None) -> S:
        return self._wrap(self._each(lambda _, spec: spec.zero(shape)), self._batch(as_lead(shape)))

    def one(self, shape: ShapeLike | None = None) -> S:
        return self._wrap(self._each(lambda _, spec: spec.one(shape)), self._batch(as_lead(shape)))

    # Membership

    def _is_vacant(self) -> bool:
        return all(spec._is_vacant() for _, spec in self._present())

    def _shared_dims(self, name: str, spec: TensorSpec, value: Any) -> Shape | None:
        """The dims of an entry's value that are the record's: the leading ones and its own."""
        extent = spec._extent(value)
        return extent and extent[: max(len(extent) - self._inner_ndim(name, spec), 0)]

    def _extent(self, val: Any) -> Shape | None:
        if not is_tree(val):
            return None
        for name, spec in self._present():
            dims = self._shared_dims(name, spec, entry(val, name))
            if dims is not None:
                return dims
        return tuple(val.shape) if is_batched_tree(val) else None

    def _inspect(self, val: Any, mask: Any, strict: bool) -> list[Finding]:
        masks = self._by_entry(mask, "mask")
        if not is_tree(val):
            return [Finding(Fault(None, f"is a {type(val).__name__}, not a mapping"))]
        shared: list[Shape] = []

        def inspect(name: str, spec: TensorSpec) -> list[Finding]:
            value = entry(val, name)
            if value is MISSING:
                return [] if spec._is_vacant() else [Finding(Fault(None, "is missing"))]
            found = spec._inspect(value, masks.get(name), strict)
            dims = self._shared_dims(name, spec, value)
            if dims is None or any(f.fault.bad is None and not f.stacks for f in found):
                return found
            shared.append(dims)
            if _agree(dims, shared[0]):
                return found
            reason = f"has the batch dims {tuple(dims)}, but others have {tuple(shared[0])}"
            return [*found, Finding(Fault(None, reason))]

        findings = [f.under(name) for name, found in self._each(inspect).items() for f in found]
        if strict:
            extra = [str(name) for name in names_of(val) if name not in self._entries()]
            findings += [Finding(Fault(None, "is not in the spec"), key=(name,)) for name in extra]
        return findings

    def type_check(self, value: Any, selected_keys: Any = None) -> None:
        """Raise a `TypeError` unless the entries, or the selected ones, have their dtypes."""
        if isinstance(selected_keys, str):
            value = {selected_keys: value} if isinstance(value, Tensor) else value
            selected_keys = [selected_keys]
        for name, spec in self._present():
            if selected_keys is None or name in selected_keys:
                spec.type_check(self._required(value, name), None if spec._entries() else name)

    @staticmethod
    def _required(val: Any, name: str) -> Any:
        value = entry(val, name)
        if value is MISSING:
            raise KeyError(f"the value has no entry {name!r}; its keys are {names_of(val)}")
        return value

    # Converting

    def project(self, val: V, mask: Any = None, fallback: Any = None) -> V:
        return cast(V, rebind(val, self._projection(val, mask, fallback)))

    def _projection(self, val: Any, mask: Any, fallback: Any) -> dict[str, Any]:
        require_tree(val)
        masks, fallbacks = self._by_entry(mask, "mask"), self._fallbacks(fallback)

        def project(name: str, spec: TensorSpec) -> Any:
            if spec._is_vacant():
                return MISSING
            return spec._projection(self._required(val, name), masks.get(name), fallbacks.get(name))

        return {name: new for name, new in self._each(project).items() if new is not MISSING}

    def encode(self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0) -> S:
        require_tree(val)
        own, entries = self._entries(), {}
        single = True  # whether no entry has leading dims
        for name, data in nest(val).items():
            spec = own.get(name)
            if spec is None:
                known = [name for name, _ in self._present()]
                raise KeyError(f"there is no spec for {name!r}, only for {known}")
            try:
                if batch_dims:
                    x = spec.encode(data, ignore_device=ignore_device, batch_dims=batch_dims)
                else:
                    x = spec.encode(data, ignore_device=ignore_device)
            except SpecError as error:
                raise at_key(name, error) from None
            single = single and type(x) is Tensor and x.ndim == len(spec.shape)
            entries[name] = x
        return self._wrap_measured(entries, ignore_device, not batch_dims and single)

    def _wrap_measured(self, entries: dict[str, Any], ignore_device: bool, single: bool) -> S:
        own: Any = self._entries()
        batch: Shape = self.shape
        if -1 in batch or not single:
            vacant = [name for name in entries if own[name]._is_vacant()]
            found = {
                n: self._shared_dims(n, own[n], x) for n, x in entries.items() if n not in vacant
            }
            dims = {name: tuple(sizes) for name, sizes in found.items() if sizes is not None}
            batch = next(iter(dims.values()), concrete(self.shape))
            if not all(_agree(sizes, batch) for sizes in dims.values()):
                raise SpecError(f"the entries differ in their batch dims: {dims}")
            entries |= {name: own[name].zero(batch[: len(batch) - self.ndim]) for name in vacant}
        if ignore_device and self.device is not None:
            unplaced = self._copy()
            unplaced.__dict__["device"] = None
            return unplaced._wrap(entries, batch)
        return self._wrap(entries, batch)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        if safe:
            self.assert_is_in(val)
        require_tree(val)
        values = ((name, spec, entry(val, name)) for name, spec in self._present())
        return {name: spec.to_numpy(value) for name, spec, value in values if value is not MISSING}

    # Counting

    def _countable(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self._present() if not spec._is_vacant()}

    def cardinality(self) -> int | float:
        counts = [spec.cardinality() for spec in self._countable().values()]
        if not counts or 0 in counts:
            return 0
        return math.inf if math.inf in counts else math.prod(counts)

    def enumerate(self, use_mask: bool = False) -> S:
        if not use_mask:
            self._check_enumerable(self.cardinality())
        lists = {name: spec.enumerate(use_mask) for name, spec in self._countable().items()}
        counts = [length(values) for values in lists.values()]
        count = self._check_enumerable(math.prod(counts) if counts else 0)
        rows = combinations(counts, HOST).unbind(1) if counts else ()
        entries = {name: take(lists[name], row) for name, row in zip(lists, rows, strict=True)}
        return self._wrap(entries, self._batch((count,)))


def common_device(specs: Iterable[Any]) -> torch.device | None:
    """The one device that the specs name, if there is just one."""
    pending, devices = list(specs), set()
    for spec in pending:
        devices.add(spec.device)
        pending += spec._children() if spec.device is None else ()
    devices.discard(None)
    return devices.pop() if len(devices) == 1 else None


def _agree(a: Shape, b: Shape) -> bool:
    """Whether two entries have the same batch dims; -1 marks a ragged dim."""
    return a == b or (
        len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))
    )
