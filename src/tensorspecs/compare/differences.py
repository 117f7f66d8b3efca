"""How two specs differ, and whether data or weights for the first still suit the second."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.compare.compatibility import (
    SLOT_LIMITS,
    dtype_keeps_meaning,
    field_fits,
    field_keeps_meaning,
    kind_fits,
)
from tensorspecs.containers import Choice, Composite, Tuple
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.padded import PaddedTree
from tensorspecs.containers.tree import Tree
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.fields import Child
from tensorspecs.core.labels import TEXT_FIELDS, ElementText, Texts, as_text_array, texts_of
from tensorspecs.core.overrides import VERDICTS, has_new_rules, has_overridden
from tensorspecs.core.printing import MOST_VALUES, kind_of, show
from tensorspecs.core.registry import base_kind
from tensorspecs.core.results import Result, Table
from tensorspecs.core.shapes import Shape, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.interval import Interval


@dataclass(frozen=True)
class Difference:
    """One way in which two specs differ.

    Attributes:
        key: The nested key of the entry, empty for the specs themselves. A member of a lazy stack
            is named by its position.
        what: `"kind"`, `"added"`, `"missing"`, `"key order"`, or the name of a field, such as
            `"shape"`, `"dtype"`, `"device"`, `"low"`, `"high"`, `"n"`, `"mask"` or `"labels"`.
        a: The first spec's side of it as text, or `None` for an added key.
        b: The second spec's side of it as text, or `None` for a missing key.
        compatible: Whether this change is sure to leave data for the first spec valid, or with
            `for_policy`, to leave the meaning of trained weights as it was.
        index: For parameters too large to print, the first element at which they differ. `a` and
            `b` are then the values there.

    Example:
        >>> import tensorspecs as ts
        >>> (change,) = ts.diff(ts.Categorical(3), ts.Categorical(4))
        >>> change.what, change.a, change.b, change.compatible
        ('n', '3', '4', True)
    """

    key: Key
    what: str
    a: str | None
    b: str | None
    compatible: bool
    index: tuple[int, ...] = ()

    def __str__(self) -> str:
        key, what, _, _, verdict = _cells_of(self)
        sides = " -> ".join(side for side in (self.a, self.b) if side is not None)
        return f"{key}: {what} {sides} ({verdict})"


def _cells_of(difference: Difference) -> list[str]:
    """The difference as a row of a table: its key, what changed, both sides and the verdict."""
    what = difference.what
    if difference.index:
        what += str(list(difference.index))
    verdict = "compatible" if difference.compatible else "breaking"
    return [dotted(difference.key) or "spec", what, difference.a or "", difference.b or "", verdict]


@dataclass(frozen=True)
class Diff(Result):
    """All differences between two specs. Like any collection, it is true unless it is empty.

    Attributes:
        differences: Each `Difference`. Iterating over the `Diff` gives them too.

    Example:
        >>> import tensorspecs as ts
        >>> old = ts.Composite(move=ts.Categorical(3))
        >>> changes = ts.diff(old, ts.Composite(move=ts.Categorical(2)))
        >>> len(changes), changes.compatible
        (1, False)
        >>> print(changes)
        move: n 3 -> 2 (breaking)
    """

    differences: tuple[Difference, ...] = ()

    @property
    def compatible(self) -> bool:
        """Whether data for the first spec, or with `for_policy` weights, suit the second."""
        return all(difference.compatible for difference in self.differences)

    def __iter__(self) -> Iterator[Difference]:
        return iter(self.differences)

    def __len__(self) -> int:
        return len(self.differences)

    def __str__(self) -> str:
        return "\n".join(map(str, self.differences)) or "no differences"

    def to_dict(self) -> dict[str, Any]:
        rows = [dataclasses.asdict(difference) for difference in self.differences]
        return {"compatible": self.compatible, "differences": rows}

    def _restored(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {"differences": tuple(Difference(**row) for row in stored["differences"])}

    def _table(self) -> Table:
        caption = "no differences"
        if self.differences:
            caption = "compatible" if self.compatible else "breaking"
        header = ["key", "what", "first", "second", "verdict"]
        return Table(header, [_cells_of(row) for row in self.differences], caption)


def diff(a: TensorSpec, b: TensorSpec, for_policy: bool = False) -> Diff:
    """List how two specs differ, and whether data that is valid for `a` stays valid for `b`.

    It reports what `==` compares, and also the order of keys, which features follow.

    Args:
        a: The spec that the data or the weights were made for.
        b: The spec that they should now suit.
        for_policy: Call a difference compatible only if trained weights mean the same under both
            specs, as they do on another device or in another float dtype.

    Returns:
        The differences, which are the same with and without `for_policy`, and their verdicts.

    Example:
        >>> import tensorspecs as ts
        >>> old = ts.Bounded(-1, 1, (2,))
        >>> print(ts.diff(old, ts.Bounded(-2, 0.5, (2,))))
        spec: low -1.0 -> -2.0 (compatible)
        spec: high 1.0 -> 0.5 (breaking)
        >>> print(ts.diff(old, ts.Bounded(-2, 1, (2,)), for_policy=True))
        spec: low -1.0 -> -2.0 (breaking)
    """
    for spec in (a, b):
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"diff compares two specs, got a {type(spec).__name__}")
    batch_dims = None
    if for_policy:
        batch_dims = _policy_batch_dims(a), _policy_batch_dims(b)
    return Diff(tuple(_Comparison(a, b, batch_dims).differences))


def _policy_batch_dims(spec: TensorSpec) -> int:
    """How many of the spec's dims are batch dims to features and distributions by default."""
    if spec.domain == "composite":
        return spec.ndim
    return 0


class _Comparison:
    """One walk over two specs whose values have the same leading dims throughout.

    Args:
        a: The first spec.
        b: The second spec.
        batch_dims: To judge for a policy, how many leading dims of each spec it treats as a batch.
            `None` judges for data.
        key: The key of both.
        may_drop_dims: Whether `b` may lack leading dims of `a`, which become those of a batch.
    """

    def __init__(
        self,
        a: Any,
        b: Any,
        batch_dims: tuple[int, int] | None,
        key: Key = (),
        may_drop_dims: bool = True,
    ) -> None:
        self._batch_dims = batch_dims
        self.differences: list[Difference] = []
        #: For each leaf, the leading dims of its shape in `a` that `b` lacks.
        self._dropped_dims: list[Shape] = []
        #: Where the differences of the shapes that lack some are in the list.
        self._shorter_shapes: list[int] = []
        self._compare(a, b, key)
        # A container wants the same leading dims in all of its entries.
        dropped = self._dropped_dims
        uneven = len(set(dropped)) > 1 or (len(dropped) > 1 and -1 in dropped[0])
        if batch_dims is None and (uneven or not may_drop_dims):
            self._mark_breaking(self._shorter_shapes)

    def _mark_breaking(self, places: Iterable[int]) -> None:
        for at in places:
            if self.differences[at].what != "device":
                self.differences[at] = dataclasses.replace(self.differences[at], compatible=False)

    def _note(
        self,
        key: Key,
        what: str,
        sides: tuple[str | None, str | None],
        for_data: bool,
        for_policy: bool,
        index: Shape = (),
    ) -> None:
        compatible = for_data if self._batch_dims is None else for_policy
        self.differences.append(Difference(key, what, *sides, compatible, index))

    def _compare(self, a: Any, b: Any, key: Key) -> None:
        if a is None or b is None:
            if a is not b:
                sides = _kind_or_none(a), _kind_or_none(b)
                self._note(key, "kind", sides, b is None, _is_empty(a) and _is_empty(b))
            return
        start = len(self.differences)
        if _have_like_members(a, b):
            self._compare_members(a, b, key)
        else:
            self._compare_specs(a, b, key)
        may_refuse_anything = has_overridden(a, *VERDICTS) or has_overridden(b, *VERDICTS)
        if may_refuse_anything and self._batch_dims is None:
            self._mark_breaking(range(start, len(self.differences)))

    def _compare_specs(self, a: Any, b: Any, key: Key) -> None:
        same_kind = base_kind(type(a)) is base_kind(type(b))
        if not same_kind:
            self._note(key, "kind", (kind_of(a), kind_of(b)), _other_kind_fits(a, b), False)
        self._compare_shapes(a, b, key)
        if a.dtype != b.dtype and _has_dtype(a) and _has_dtype(b):
            self._note(
                key, "dtype", (show(a.dtype), show(b.dtype)), False, dtype_keeps_meaning(a, b)
            )
        if a.device != b.device:
            self._note(key, "device", (show(a.device), show(b.device)), True, True)
        if same_kind:
            self._compare_settings(a, b, key)
        self._compare_texts(a, b, key)
        if (same_kind and isinstance(a, Tree)) or (_is_dense(a) and _is_dense(b)):
            self._compare_keys(a, b, key)

    def _compare_shapes(self, a: Any, b: Any, key: Key) -> None:
        if _is_dense(a) and _is_dense(b):  # only the shapes of the entries bind a value
            fits = -1 not in a.shape or a.shape == b.shape
        else:
            fits = ends_with(a.shape, b.shape)
            if isinstance(b, Interval | Discrete) and has_new_rules(b):  # they may span any dims
                fits = a.shape == b.shape
            if fits:
                self._dropped_dims.append(tuple(a.shape[: a.ndim - b.ndim]))
            if fits and a.ndim > b.ndim:
                self._shorter_shapes.append(len(self.differences))
        if a.shape != b.shape:
            old_dims, new_dims = self._batch_dims or (0, 0)
            same_rows = a.shape[old_dims:] == b.shape[new_dims:]
            if old_dims != new_dims and _has_unchanged_shape(a, b):
                same_rows = False
            self._note(key, "shape", (show(a.shape), show(b.shape)), fits, same_rows)

    def _compare_settings(self, a: Any, b: Any, key: Key) -> None:
        """Compare the fields that are particular to a kind."""
        in_a, in_b = a._state(), b._state()
        for name, field in a._fields.items():
            old, new = in_a[name], in_b[name]
            is_noted = name in ("shape", "dtype", "device") or isinstance(field, ElementText)
            is_entries = isinstance(field, Child) and isinstance(a, Tree)
            if is_noted or is_entries or not field.compare or field.same(old, new):
                continue
            if isinstance(field, Child):
                fits = isinstance(a, Choice) and _other_kind_fits(a, b)
                sides = _outline(old), _outline(new)
                self._note(key, name, sides, fits, self._choices_keep_meaning(a, b))
                continue
            fits = _option_fits(name, old, new) if isinstance(a, Tree) else field_fits(name, a, b)
            index, old, new = _first_change(old, new)
            sides = show(old, a.dtype), show(new, b.dtype)
            self._note(key, name, sides, fits, field_keeps_meaning(name, a, b), index)

    def _choices_keep_meaning(self, a: Any, b: Any) -> bool:
        if self._batch_dims is None or not isinstance(a, Choice):
            return False
        return len(a.choices) == len(b.choices) and all(
            difference.compatible
            for old, new in zip(a.choices, b.choices, strict=True)
            for difference in _Comparison(old, new, self._batch_dims).differences
        )

    def _compare_texts(self, a: Any, b: Any, key: Key) -> None:
        """Compare labels and units. Data whose elements now mean something else no longer fits."""
        for name in TEXT_FIELDS:
            old, new = texts_of(a, name), texts_of(b, name)
            if not ElementText().same(old, new):
                index, sides = _first_text_change(old, new)
                self._note(key, name, sides, old is None or new is None, False, index)

    def _compare_keys(self, a: Any, b: Any, key: Key) -> None:
        is_padded = isinstance(a, PaddedTree)
        if is_padded:
            in_a, in_b = a._item_specs(), b._item_specs()
        else:
            in_a, in_b = a._entries(), b._entries()
        order = [n for n in in_a if n in in_b], [n for n in in_b if n in in_a]
        if order[0] != order[1]:
            filled = [[name for name in names if not _is_empty(in_a[name])] for names in order]
            sides = show(order[0]), show(order[1])
            self._note(key, "key order", sides, True, filled[0] == filled[1])
        for name, spec in in_a.items():
            if name not in in_b:  # an extra key is ignored, but not a branch or an edge
                harmless = _is_empty(spec) and not is_padded
                self._note((*key, name), "missing", (_outline(spec), None), not is_padded, harmless)
            elif is_padded:
                self._compare_separately(spec, in_b[name], (*key, name), (0, 0))
            else:
                self._compare(spec, in_b[name], (*key, name))
        for name, spec in in_b.items():
            if name not in in_a:
                is_optional = _is_empty(spec)
                harmless = is_optional and not is_padded
                self._note((*key, name), "added", (None, _outline(spec)), is_optional, harmless)

    def _compare_members(self, a: Any, b: Any, key: Key) -> None:
        dim = a.dim if isinstance(a, LazyStack) else b.dim
        old_dims, new_dims = self._batch_dims or (0, 0)
        if kind_of(a) != kind_of(b):  # members of different shapes give no single tensor
            fits = isinstance(b, LazyStack) or _is_regular(a)
            # Side by side, the members' params lie in another order than a dense spec's.
            are_rows = dim < min(old_dims, new_dims)
            self._note(key, "kind", (kind_of(a), kind_of(b)), fits, are_rows)
        self._dropped_dims.append(())
        member_dims = old_dims - int(dim < old_dims), new_dims - int(dim < new_dims)
        pairs = zip(_members_along(a, dim), _members_along(b, dim), strict=True)
        for position, (old, new) in enumerate(pairs):
            self._compare_separately(old, new, (*key, str(position)), member_dims)

    def _compare_separately(self, a: Any, b: Any, key: Key, batch_dims: tuple[int, int]) -> None:
        """Compare parts that may not drop leading dims, since their container fixes those."""
        dims = None if self._batch_dims is None else batch_dims
        self.differences += _Comparison(a, b, dims, key, may_drop_dims=False).differences


def _is_empty(spec: TensorSpec | None) -> bool:
    return spec is None or spec._describes_nothing()


def _has_unchanged_shape(a: Any, b: Any) -> bool:
    """Whether any entry has one shape in both specs, so that other batch dims change its rows."""
    if isinstance(a, PaddedTree) or isinstance(b, PaddedTree):
        return bool(a.shape == b.shape)
    in_a, in_b = a._entries(), b._entries()
    pairs = [(in_a[n], in_b[n]) for n in in_a if in_a[n] is not None and in_b.get(n) is not None]
    return a.shape == b.shape or any(_has_unchanged_shape(old, new) for old, new in pairs)


def _is_dense(spec: Any) -> bool:
    return isinstance(spec, Composite | Tuple) and not isinstance(spec, LazyStack)


def _has_dtype(spec: Any) -> bool:
    field = spec._fields.get("dtype")
    is_tensor = spec.dtype is not None and spec.domain != "composite"
    return is_tensor and (field is None or field.compare)


def _have_like_members(a: Any, b: Any) -> bool:
    """Whether one spec is a lazy stack, and both divide into as many members along its dim."""
    stacks = [spec for spec in (a, b) if isinstance(spec, LazyStack)]
    if not stacks or a.ndim != b.ndim or stacks[0].dim != stacks[-1].dim:
        return False
    dim, count = stacks[0].dim, len(stacks[0].members)
    return all(
        spec.shape[dim] == count
        and dim < spec.ndim - spec._event_dims
        and not isinstance(spec, Choice)  # it picks once for all its rows
        for spec in (a, b)
    )


def _members_along(spec: Any, dim: int) -> Any:
    if isinstance(spec, LazyStack):
        return spec.members
    return spec.unbind(dim)


def _is_regular(spec: Any) -> bool:
    """Whether no dim varies anywhere in the spec."""
    entries = [entry for entry in spec._entries().values() if entry is not None]
    return -1 not in spec.shape and all(map(_is_regular, entries))


def _other_kind_fits(a: Any, b: Any) -> bool:
    if isinstance(a, Choice):
        return all(diff(choice, b).compatible for choice in a.choices)
    if isinstance(b, Choice):
        return any(diff(a, choice).compatible for choice in b.choices)
    return (_is_dense(a) and _is_dense(b)) or kind_fits(a, b)


def _option_fits(name: str, old: Any, new: Any) -> bool:
    """`field_fits` for the fields of containers."""
    if name in SLOT_LIMITS:
        return new is None or (old is not None and old <= new)
    return name in ("data_cls", "stack")


def _first_change(old: Any, new: Any) -> tuple[Shape, Any, Any]:
    """Two values; or if one is too large to print, where they first differ and the values there."""
    if old is None or new is None or not any(map(_is_elided, (old, new))):
        return (), old, new
    try:
        x, y = torch.broadcast_tensors(_on_host(old), _on_host(new))
        index = tuple((widen(x) != widen(y)).nonzero()[0].tolist())
    except (RuntimeError, IndexError):  # they differ in shape, or only beyond float64
        return (), old, new
    if isinstance(old, Tensor):
        old = x[index]
    if isinstance(new, Tensor):
        new = y[index]
    return index, old, new


def _on_host(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(HOST)
    return torch.tensor(value, dtype=torch.float64, device=HOST)


def _first_text_change(old: Texts | None, new: Texts | None) -> tuple[Shape, tuple[str, str]]:
    """`_first_change` for labels or units, with the two sides as text."""
    x, y = as_text_array(old), as_text_array(new)
    if x.shape != y.shape or x.size <= MOST_VALUES:
        return (), (show(old), show(new))
    index = tuple(np.argwhere(x != y)[0].tolist())
    return index, (show(x[index]), show(y[index]))


def _is_elided(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_meta and show(value).startswith("<")


def _kind_or_none(spec: Any) -> str:
    """The kind of an entry, which may be `None`."""
    if spec is None:
        return "None"
    return kind_of(spec)


def _outline(specs: Any) -> str:
    """A spec or a list of them on one line, without the children of containers."""
    if isinstance(specs, list):
        return f"[{', '.join(map(_outline, specs))}]"
    text = repr(specs)
    if "\n" not in text:
        return text
    keys = ""
    if isinstance(specs, Composite):
        keys = f"keys={show(list(specs.keys())):.60}, "
    return f"{kind_of(specs)}({keys}shape={show(specs.shape)})"
