"""The base class of the kinds that are made of other specs, and helpers that they share."""

import inspect
import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeAlias

import torch
from torch import Generator, Tensor
from typing_extensions import TypeVar

from tensorspecs.core.call import Call
from tensorspecs.core.errors import Key, dotted
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import refuse_size
from tensorspecs.core.nested import is_tree, length, rebind, replace
from tensorspecs.core.overrides import has_new_rules, require_member
from tensorspecs.core.report import Finding
from tensorspecs.core.shapes import Shape, ShapeLike, as_sample_shape, broadcast
from tensorspecs.core.spec import TensorSpec

if TYPE_CHECKING:
    from tensordict import TensorDictBase

#: The class of a container's samples.
S = TypeVar("S", covariant=True, default="TensorDictBase")
NestedKey = str | tuple[Any, ...]


_IndexItem = int | slice | EllipsisType | None | Tensor | list[Any]
#: What indexes the batch dims of a spec, as opposed to a key.
BatchIndex = _IndexItem | tuple[_IndexItem, ...]


class _HasBatchSize(Protocol):
    @property
    def batch_size(self) -> Any: ...


#: A TensorDict or a tensorclass. Checkers take those for dicts too, as their bases are dynamic.
Batch = TypeVar("Batch", bound=_HasBatchSize)

if TYPE_CHECKING:

    class AnySpec(TensorSpec, Any):  # type: ignore[misc]
        """A spec of a kind that is known only at run time.

        An editor offers the methods of `TensorSpec` with their types. As the class derives from
        `Any`, a checker also accepts `.low` or `.keys()`, and the spec where a Bounded is expected.
        """

        def encode(self, val: Any, **options: Any) -> Any: ...
        def type_check(self, value: Any, *args: Any, **options: Any) -> None: ...

    #: What a key gives. `Any` stands for the rare `None`, for which a caller need not test.
    EntrySpec: TypeAlias = AnySpec | Any
else:
    EntrySpec = Any


class Container(TensorSpec, Generic[S]):
    """A spec that divides each call among its children, and combines their results.

    It calls a child through `draw_child`, `project_child`, `encode_child` and the child's
    `_findings`, which respect a subclass that overrides the public methods.
    """

    #: Whether `encode` takes `extra`.
    _drops_extras: ClassVar[bool] = False

    def rand(
        self,
        shape: ShapeLike | None = None,
        mask: Any = None,
        generator: Generator | None = None,
        fallback: Any = None,
    ) -> S:
        return self._draw_entries(self._sample_shape(shape, mask), Call(mask, fallback, generator))

    def _sample_shape(self, shape: ShapeLike | None, mask: Any) -> Shape:
        """The leading dims of a sample, which include those of the mask."""
        if mask is None:
            return as_sample_shape(shape)
        refuse_size(mask)
        return broadcast(as_sample_shape(shape), self._mask_batch(mask))

    if TYPE_CHECKING:  # the inherited methods, with the class of this container's samples

        def sample(self, shape: ShapeLike | None = None, **options: Any) -> S: ...
        def zeros(self, shape: ShapeLike | None = None) -> S: ...
        def ones(self, shape: ShapeLike | None = None) -> S: ...

    @abstractmethod
    def _draw_entries(self, sample_shape: Shape, call: Call) -> S:
        """A random member. `sample_shape` already includes the leading dims of the mask."""

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        projected = self._projection(val, mask, fallback)
        if fallback is None and self._has_unprojected_rules():
            require_member(self, replace(val, projected), mask)
        return rebind(val, projected)

    def _detach_part(self, part: TensorSpec) -> None:
        held = {id(spec): spec for spec in descendants(self)}
        # A write through a parameter is found at the next use of some leaf of this spec.
        leaf = next((spec for spec in held.values() if isinstance(spec, Leaf)), None)
        for spec in (part, *descendants(part)):
            if id(spec) not in held:
                detach_entry(spec)
                if isinstance(spec, Leaf) and not self._is_detached():
                    spec.__dict__["_original"] = leaf

    def _enumerate_each(
        self, children: Iterable[TensorSpec], use_mask: bool, total: Callable[[list[int]], Any]
    ) -> list[Any]:
        """The list of each child's values, refused as soon as the result would be too long.

        Args:
            children: The specs to list.
            use_mask: As for `enumerate`.
            total: Gives the length of the container's list from those of the children's lists.
        """
        # With a subclass's rules, `cardinality` itself calls `enumerate`.
        if not (use_mask or has_new_rules(self)):
            self._check_enumerable(self.cardinality())
        lists, counts = [], []
        for child in children:
            lists.append(child.enumerate(use_mask))
            counts.append(length(lists[-1]))
            self._check_enumerable(total(counts))
        return lists


def is_same_for_all(call: Call) -> bool:
    """Whether every entry of a tree gets the call as it is."""
    return call.mask is None and (call.fallback is None or not is_tree(call.fallback))


def common_share(call: Call) -> Call:
    """A tree's call for an entry that neither the mask nor a fallback by key names."""
    if is_same_for_all(call):
        return call
    is_by_key = call.fallback is not None and is_tree(call.fallback)
    return Call(None, None if is_by_key else call.fallback, call.generator, call.reachable)


def draw_child(spec: TensorSpec, sample_shape: Shape, call: Call) -> Any:
    """A child's sample."""
    if call.fallback is not None and "rand" in spec._overrides:
        call = _call_for_override(spec.rand, call)
    return spec._draw_for(sample_shape, call)


def project_child(spec: TensorSpec, value: Any, call: Call) -> Any:
    """A child's projection. A nested value is not changed."""
    if call.fallback is not None and "project" in spec._overrides:
        call = _call_for_override(spec.project, call)
    return spec._projected(value, call)


def _call_for_override(method: Callable[..., Any], call: Call) -> Call:
    """The call without its fallback if the method takes none, as one written for TorchRL does.

    One fallback reaches all children, though most have no use for it. Leaving it out changes no
    value: a mask row that allows nothing then raises.
    """
    for parameter in inspect.signature(method).parameters.values():
        if parameter.name == "fallback" or parameter.kind is parameter.VAR_KEYWORD:
            return call
    return call._replace(fallback=None)


def encode_child(
    spec: Any,
    data: Any,
    ignore_device: bool = False,
    batch_dims: int = 0,
    extra: str = "error",
    copy: bool = True,
) -> Any:
    """`encode` with only the options that are needed, as a subclass may know no others."""
    options: dict[str, Any] = {"batch_dims": batch_dims} if batch_dims else {}
    if extra != "error" and isinstance(spec, Container) and spec._drops_extras:
        options["extra"] = extra
    if "encode" not in spec._overrides:
        options["copy"] = copy
    return spec.encode(data, ignore_device=ignore_device, **options)


def child_to_numpy(
    spec: TensorSpec, value: Any, copy: bool = True, safe: bool | None = None
) -> Any:
    """A child's `to_numpy`. An override may not know `copy`, and to copy is never wrong.

    `safe` is that of the container, which has made any check of the whole value by now.
    """
    if "to_numpy" in spec._overrides:
        return spec.to_numpy(value)
    return spec.to_numpy(value, None if safe is None else False, copy=copy)


def descendants(spec: Any) -> Iterator[TensorSpec]:
    """The children of a spec, their children, and so on."""
    for child in spec._children():
        yield child
        yield from descendants(child)


def detach_entry(entry: Any, original: Any = None) -> Any:
    """Make a spec that only stands for an entry refuse edits, which would otherwise be lost.

    Args:
        entry: The new spec.
        original: If its children are new too, the member's spec of which it is a copy.
    """
    entry.__dict__["_detached"] = weakref.ref(entry)
    if original is not None:
        if isinstance(entry, Leaf):
            entry.__dict__["_original"] = original
        for child, inner in zip(entry._children(), original._children(), strict=False):
            detach_entry(child, inner)
    return entry


def common_dtype(specs: Iterable[TensorSpec]) -> torch.dtype | None:
    """The dtype of the specs if they have just one. Empty Composites do not count."""
    dtypes = {spec.dtype for spec in specs if not spec._describes_nothing()}
    return dtypes.pop() if len(dtypes) == 1 else None


def count_alternatives(specs: Iterable[TensorSpec]) -> int | float:
    """The sum of the specs' cardinalities."""
    counts = [spec.cardinality() for spec in specs]
    if math.inf in counts:  # adding it to a vast integer would overflow
        return math.inf
    return sum(counts)


def dims_before_entry(parent: TensorSpec, name: str, child: TensorSpec) -> int:
    """How many dims an entry's value has between the leading dims and those of its spec.

    There are none in a Composite, whose shape is part of every entry's shape. In a Sequence they
    are the Sequence's dims and the dim of the slots.
    """
    return parent.ndim + parent._inner_ndim(name, child) - child.ndim


def fails_every_row(finding: Finding) -> bool:
    """Whether the structure of the entire value is wrong, not only that of one stack member."""
    return finding.is_structural() and not finding.stacks


def in_stack(findings_by_member: list[list[Finding]], dims: Iterable[int]) -> list[Finding]:
    """The findings of a stack's members, each marked with its stack dim and its position."""
    findings = []
    for position, (member_findings, dim) in enumerate(zip(findings_by_member, dims, strict=True)):
        place = (dim, position, len(findings_by_member))
        findings += [found._replace(stacks=(*found.stacks, place)) for found in member_findings]
    return findings


def as_key(key: object) -> Key | None:
    """A string or nested tuples of strings as one flat tuple; `None` for anything else."""
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple):
        return None
    path: Key = ()
    for item in key:
        names = as_key(item)
        if names is None:
            return None
        path += names
    return path or None


def require_key(key: object) -> Key:
    """As `as_key`, but anything that is not a key raises a `TypeError`."""
    path = as_key(key)
    if path is None:
        raise TypeError(f"a key is a string or a tuple of strings, got {key!r}")
    return path


def look_up(spec: Any, index: Any) -> Any:
    """`spec[index]` for a spec with entries: the entry for a key, or else part of the batch."""
    path = as_key(index)
    if path is None:
        return spec._index(index)
    for depth, name in enumerate(path):
        try:
            if spec is None:
                raise KeyError(name)
            spec = spec._get(name)
        except KeyError:
            place = dotted(path[:depth]) or "the spec"
            keys = [] if spec is None else list(spec._names())
            raise KeyError(f"{place} has no entry {name!r}; its keys are {keys}") from None
    return spec
