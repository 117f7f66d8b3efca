"""Normalising observations or actions by their statistics."""

import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

import torch
from torch import Tensor

from tensorspecs.compare import diff
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.padded import PaddedTree
from tensorspecs.containers.slots import align
from tensorspecs.containers.type_hints import Batch
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.dtypes import at_least_single, saturate
from tensorspecs.core.errors import Key, SpecError, dotted, map_entries
from tensorspecs.core.labels import TEXT_FIELDS, as_text_array, texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import rebind, require_tree, shallow_copy
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Bounded
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.interval import Interval
from tensorspecs.nn.running_stats import RunningStats
from tensorspecs.nn.spec_module import Kind, SpecModule
from tensorspecs.policy.compound import entry_of
from tensorspecs.statistics.moments import pixel_dims
from tensorspecs.statistics.stats import Stats, arrays_of

Mode = Literal["mean_std", "min_max", "quantile"]
_MODES = get_args(Mode)

#: Gives a leaf's new value from its statistics, its value, and which of its slots are in use.
Change = Callable[[RunningStats, Tensor, Tensor | None], Tensor]


class Normalize(SpecModule[Kind]):
    """Scales floating leaves element by element, and uint8 images by channel.

    Categories, other integers, padding and extra keys stay as they are, and so does an element
    for which there are no statistics yet.

    Args:
        spec: The spec of the values.
        stats: The statistics to start from, as `tensorspecs.stats` gives them.
        mode: `"mean_std"` gives `(x - mean) / (std + 1e-8)`. `"min_max"` maps the least and the
            greatest value to -1 and 1, and `"quantile"` the quantiles 0.01 and 0.99.
        clip: If given, normalised values are clamped to the range from `-clip` to `clip`. It
            is not stored with the weights.

    Raises:
        SpecError: If the statistics lack an entry, or have other shapes, labels or units.

    Example:
        >>> import tensorspecs as ts
        >>> norm = ts.nn.Normalize(ts.Unbounded(2), mode="min_max")
        >>> norm.update(torch.tensor([[0.0, 10.0], [4.0, 30.0]]))
        >>> norm(torch.tensor([1.0, 30.0]))
        tensor([-0.5000,  1.0000])
    """

    def __init__(
        self, spec: Kind, stats: Any = None, mode: Mode = "mean_std", clip: float | None = None
    ) -> None:
        super().__init__(spec)
        if mode not in _MODES:
            raise ValueError(f"mode is one of {', '.join(map(repr, _MODES))}, got {mode!r}")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip is a positive number or None, got {clip!r}")
        self.mode, self.clip = mode, clip
        batch_dims = spec.ndim if spec.domain == "composite" else 0
        leaves = list(_normalised_leaves(spec, batch_dims, ()))
        shapes = {key: shape for key, _, shape in leaves}
        self.leaves = torch.nn.ModuleList(RunningStats(shape, mode) for shape in shapes.values())
        #: The place in `leaves` of each key that has statistics.
        self._places = {key: place for place, key in enumerate(shapes)}
        #: The keys of those leaves, and of the containers that they lie in.
        self._paths = {key[:length] for key in shapes for length in range(len(key) + 1)}
        if stats is not None:
            for key, leaf, _ in leaves:
                try:
                    given = _look_up(stats, key)
                    self.stats_of(key).start_from(given)
                    _require_same_texts(given, leaf)
                except SpecError as error:
                    raise SpecError(f"{dotted(key) or 'spec'}: {error}") from None

    def stats_of(self, key: str | Key = ()) -> RunningStats:
        """The present statistics of one leaf.

        Args:
            key: Its nested key, in which a member of a lazy stack is its position as a string.
                Leave it out if the spec is itself a leaf.

        Returns:
            An object with the float64 tensors `count`, `mean`, `std`, `min` and `max`, which
            `update` changes in place.

        Raises:
            KeyError: If there is no such leaf, or it is not normalised.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Composite(position=ts.Unbounded(2)))
            >>> norm.update({"position": torch.tensor([[0.0, 10.0], [4.0, 30.0]])})
            >>> norm.stats_of("position").mean
            tensor([ 2., 20.], dtype=torch.float64)
        """
        path = (key,) if isinstance(key, str) else key
        if path not in self._places:
            raise KeyError(f"{key!r} is not normalised; these keys are: {list(self._places)}")
        leaves: Any = self._modules["leaves"]  # a module finds its attributes slowly
        stats: RunningStats = leaves._modules[str(self._places[path])]  # noqa: SLF001
        return stats

    def update(self, batch: Any) -> None:
        """Add values to the statistics, whether or not the module is training.

        Args:
            batch: A value, behind any leading dims. NaN and infinity are left out.

        Raises:
            SpecError: If the value lacks an entry or has the wrong shape. Nothing is added then.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Unbounded(2))
            >>> norm.update(torch.tensor([[0.0, 10.0], [4.0, torch.nan]]))
            >>> norm.stats_of().count
            tensor([2., 1.], dtype=torch.float64)
        """
        updates = []

        def collect(stats: RunningStats, x: Tensor, in_use: "Tensor | None") -> Tensor:
            stats.require_updatable()
            if in_use is None:
                in_use = torch.ones((), dtype=torch.bool, device=x.device)
            updates.append((stats, x.detach().to(stats.mean.device), align(in_use, x.ndim)))
            return x

        self._map(self.spec, batch, collect)
        for stats, x, in_use in updates:
            stats.update(x, in_use.to(x.device))

    def forward(self, batch: Any) -> Any:
        """Normalise a value. This leaves the statistics as they are.

        Args:
            batch: A value, behind any leading dims.

        Returns:
            The normalised value. Floats keep their dtype, and an image gets the module's. A
            container comes back as a shallow copy.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Unbounded(1), clip=3)
            >>> norm.update(torch.tensor([[0.0], [4.0]]))
            >>> norm(torch.tensor([[4.0], [100.0]])).tolist()
            [[1.0], [3.0]]
        """
        return self._map(self.spec, batch, self._normalize)

    if TYPE_CHECKING:  # torch's annotations let a call of any module return anything

        @overload
        def __call__(self, batch: Tensor) -> Tensor: ...
        @overload
        def __call__(self, batch: Batch) -> Batch: ...
        @overload
        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]: ...
        @overload
        def __call__(self, batch: Any) -> Any: ...
        def __call__(self, batch: Any) -> Any: ...

    @overload
    def inverse(self, normalized: Tensor) -> Tensor: ...
    @overload
    def inverse(self, normalized: Batch) -> Batch: ...
    @overload
    def inverse(self, normalized: dict[str, Any]) -> dict[str, Any]: ...
    @overload
    def inverse(self, normalized: Any) -> Any: ...
    def inverse(self, normalized: Any) -> Any:
        """Map a normalised value back.

        Args:
            normalized: A normalised value, such as a network's output, behind any leading dims.

        Returns:
            The value in its original units, neither clamped nor rounded, so an image stays
            floating. A container comes back as a shallow copy.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Unbounded(2), mode="min_max")
            >>> norm.update(torch.tensor([[0.0, 10.0], [4.0, 30.0]]))
            >>> norm.inverse(torch.tensor([0.0, 2.0]))
            tensor([ 2., 40.])
        """
        return self._map(self.spec, normalized, self._restore)

    def _normalize(self, stats: RunningStats, x: Tensor, in_use: Tensor | None) -> Tensor:
        is_plain = in_use is None and x.dtype is torch.float32  # no cast and no padding
        if is_plain:
            y = stats.normalize(x)
        else:
            y = stats.normalize(x.to(at_least_single(self._result_dtype(x))))
        if self.clip is not None:
            y = y.clamp(-self.clip, self.clip)
        if is_plain:
            return y
        return self._result(y, x, in_use)

    def _restore(self, stats: RunningStats, y: Tensor, in_use: Tensor | None) -> Tensor:
        x = stats.inverse(y.to(at_least_single(self._result_dtype(y))))
        return self._result(x, y, in_use)

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        if x.is_floating_point():
            return x.dtype
        return self._float_dtype or torch.get_default_dtype()

    def _result(self, new: Tensor, old: Tensor, in_use: Tensor | None) -> Tensor:
        """The new value in the dtype of results, with the old one in its padding."""
        if in_use is not None:
            new = torch.where(align(in_use, new.ndim), new, old.to(new.dtype))
        return saturate(new, self._result_dtype(old))

    def _map(
        self, spec: Any, value: Any, change: Change, key: Key = (), in_use: Tensor | None = None
    ) -> Any:
        """The value with `change` applied to each leaf that has statistics."""
        if key not in self._paths:
            return value
        if key in self._places:
            return change(self.stats_of(key), tensor_of(value, spec.shape), in_use)
        if isinstance(spec, LazyStack):
            parts = spec._member_values(value)

            def change_member(name: str, member: TensorSpec) -> Any:
                return self._map(member, parts[int(name)], change, (*key, name), in_use)

            members = {str(position): member for position, member in enumerate(spec.members)}
            return spec._join(list(map_entries(members, change_member).values()))
        require_tree(value)
        slots_in_use = {}
        if isinstance(spec, PaddedTree):
            given = map_entries(spec._entries(), lambda name, entry: entry_of(value, name, entry))
            slots_in_use = spec._live_slots(given)

        def change_entry(name: str, entry: TensorSpec) -> Any:
            slots = slots_in_use.get(name, in_use)
            if name in slots_in_use and in_use is not None:
                slots = slots_in_use[name] & align(in_use, slots_in_use[name].ndim)
            return self._map(entry, entry_of(value, name, entry), change, (*key, name), slots)

        entries = {
            name: entry for name, entry in spec._entries().items() if (*key, name) in self._paths
        }
        return rebind(shallow_copy(value), map_entries(entries, change_entry))

    def _settings(self) -> dict[str, str]:
        return {"mode": self.mode}


def _normalised_leaves(spec: Any, batch_dims: int, key: Key) -> Iterator[tuple[Key, Leaf, Shape]]:
    """Each leaf that is normalised, with its key and the shape of its statistics."""
    if isinstance(spec, LazyStack):
        member_dims = batch_dims - int(spec.dim < batch_dims)
        for position, member in enumerate(spec.members):
            yield from _normalised_leaves(member, member_dims, (*key, str(position)))
    elif isinstance(spec, PaddedTree):
        for name, item in spec._item_specs().items():
            yield from _normalised_leaves(item, 0, (*key, name))
    elif isinstance(spec, Leaf):
        row = tuple(spec.shape[batch_dims:])
        if spec.dtype.is_floating_point and not isinstance(spec, Discrete):
            yield key, spec, _statistics_shape(row, ())
        elif spec.dtype is torch.uint8 and isinstance(spec, Interval) and len(row) >= 2:
            yield key, spec, _statistics_shape(row, pixel_dims(row))
        elif isinstance(spec, Interval) and not _holds_flags(spec):
            warnings.warn(
                f"{dotted(key) or 'the spec'} holds integers, which Normalize neither scales nor "
                "clips; to scale them, cast that spec with .to(torch.float32)",
                stacklevel=1,
            )
    else:
        for name, entry in spec._entries().items():
            if entry is not None:
                yield from _normalised_leaves(entry, batch_dims, (*key, name))


def _holds_flags(spec: Interval) -> bool:
    """Whether all members are zeros and ones, as those of an action mask are."""
    flags = Bounded(0, 1, spec.shape, spec.device, spec.dtype)
    return spec.dtype is torch.bool or diff(spec, flags).compatible


def _statistics_shape(row: Shape, shared_dims: tuple[int, ...]) -> Shape:
    """The shape with size 1 for these dims and for dynamic ones, which share their statistics."""
    return tuple(1 if size == -1 or dim in shared_dims else size for dim, size in enumerate(row))


def _require_same_texts(stats: Any, leaf: Leaf) -> None:
    """Refuse statistics whose elements have other labels or units, as far as both sides tell."""
    if not isinstance(stats, Stats):
        return
    for field in TEXT_FIELDS:
        found, wanted = getattr(arrays_of(stats)[()], field), texts_of(leaf, field)
        if found is None or wanted is None:
            continue
        if (as_text_array(found) != as_text_array(wanted)).any():
            raise SpecError(
                f"the statistics have the {field} {found!r}, but the spec has {wanted!r}; "
                "normalise with the dataset's spec, and reorder or convert the values to fit it"
            )


def _look_up(stats: Any, key: Key) -> Any:
    """One leaf's part of a dataset's statistics."""
    for name in key:
        try:
            stats = stats[name]
        except KeyError:
            raise SpecError(
                f"the statistics have only {list(stats)!r:.200}; pass the part that the spec "
                'describes, as in stats["obs"], or leave this entry out of the spec'
            ) from None
    return stats
