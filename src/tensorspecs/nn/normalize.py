"""Normalising observations or actions by their statistics."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.padded import PaddedTree
from tensorspecs.containers.slots import align
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.dtypes import at_least_single, saturate
from tensorspecs.core.errors import Key, SpecError, dotted, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import rebind, require_tree, shallow_copy
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.interval import Interval
from tensorspecs.nn.running_stats import RunningStats
from tensorspecs.nn.spec_module import SpecModule
from tensorspecs.policy.compound import entry_of

_MODES = ("mean_std", "min_max", "quantile")
_MAX_CHANNELS = 4

#: Gives a leaf's new value from its statistics, its value, and which of its slots are in use.
Change = Callable[[RunningStats, Tensor, Tensor | None], Tensor]


class Normalize(SpecModule):
    """Scales floating leaves element by element, and uint8 images by channel.

    Categories, other integers, padding and extra keys stay as they are, and so does an element
    for which there are no statistics yet.

    Args:
        spec: The spec of the values.
        stats: The statistics to start from, as `tensorspecs.stats` gives them.
        mode: `"mean_std"` gives `(x - mean) / (std + 1e-8)`. `"min_max"` maps the least and the
            greatest value to -1 and 1, and `"quantile"` the quantiles 0.01 and 0.99.
        clip: If given, normalised values are clamped to the range from `-clip` to `clip`.

    Example:
        >>> from tensorspecs import Unbounded
        >>> norm = Normalize(Unbounded(2), mode="min_max")
        >>> norm.update(torch.tensor([[0.0, 10.0], [4.0, 30.0]]))
        >>> norm(torch.tensor([1.0, 30.0]))
        tensor([-0.5000,  1.0000])
    """

    def __init__(
        self, spec: TensorSpec, stats: Any = None, mode: str = "mean_std", clip: float | None = None
    ) -> None:
        super().__init__(spec)
        if mode not in _MODES:
            raise ValueError(f"mode is one of {', '.join(map(repr, _MODES))}, got {mode!r}")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip is a positive number or None, got {clip!r}")
        self.mode, self.clip = mode, clip
        batch_dims = spec.ndim if spec.domain == "composite" else 0
        shapes = dict(_statistics_shapes(spec, batch_dims, ()))
        self.leaves = torch.nn.ModuleList(RunningStats(shape, mode) for shape in shapes.values())
        self._places = {key: place for place, key in enumerate(shapes)}
        #: The keys of those leaves, and of the containers that they lie in.
        self._paths = {key[:length] for key in shapes for length in range(len(key) + 1)}
        if stats is not None:
            for key in shapes:
                try:
                    self.stats_of(key).start_from(_look_up(stats, key))
                except SpecError as error:
                    raise SpecError(f"{dotted(key) or 'spec'}: {error}") from None

    def stats_of(self, key: str | Key = ()) -> Any:
        """The present statistics of one leaf.

        Args:
            key: Its nested key, in which a member of a lazy stack is its position as a string.

        Returns:
            An object with the float64 tensors `count`, `mean`, `std`, `min` and `max`.
        """
        path = (key,) if isinstance(key, str) else key
        if path not in self._places:
            raise KeyError(f"{key!r} is not normalised; these keys are: {list(self._places)}")
        return self.leaves[self._places[path]]

    def update(self, batch: Any) -> None:
        """Add a value, behind any leading dims, to the statistics. NaN and infinity are left out.

        The module's training mode plays no part. A value that is refused changes nothing.
        """
        updates = []

        def collect(stats: RunningStats, x: Tensor, in_use: Tensor | None) -> Tensor:
            stats.require_updatable()
            if in_use is None:
                in_use = torch.ones((), dtype=torch.bool, device=x.device)
            updates.append((stats, x.detach().to(stats.mean.device), align(in_use, x.ndim)))
            return x

        self._map(self.spec, batch, collect)
        for stats, x, in_use in updates:
            stats.update(x, in_use.to(x.device))

    def forward(self, batch: Any) -> Any:
        """The normalised value. A container comes back as a shallow copy."""
        return self._map(self.spec, batch, self._normalize)

    def inverse(self, normalized: Any) -> Any:
        """The value before normalising, neither clamped nor rounded: an image stays floating."""
        return self._map(self.spec, normalized, self._restore)

    def _normalize(self, stats: RunningStats, x: Tensor, in_use: Tensor | None) -> Tensor:
        is_plain = in_use is None and x.dtype is torch.float32
        y = stats.normalize(x if is_plain else x.to(at_least_single(self._result_dtype(x))))
        if self.clip is not None:
            y = y.clamp(-self.clip, self.clip)
        return y if is_plain else self._result(y, x, in_use)

    def _restore(self, stats: RunningStats, y: Tensor, in_use: Tensor | None) -> Tensor:
        x = stats.inverse(y.to(at_least_single(self._result_dtype(y))))
        return self._result(x, y, in_use)

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        if x.is_floating_point():
            return x.dtype
        return self._float_dtype or torch.get_default_dtype()

    def _result(self, new: Tensor, old: Tensor, in_use: Tensor | None) -> Tensor:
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
            members = {str(position): member for position, member in enumerate(spec.members)}
            changed = map_entries(
                members,
                lambda name, member: self._map(
                    member, parts[int(name)], change, (*key, name), in_use
                ),
            )
            return spec._join(list(changed.values()))
        require_tree(value)
        live = {}
        if isinstance(spec, PaddedTree):
            live = spec._live_slots(
                map_entries(spec._entries(), lambda n, s: entry_of(value, n, s))
            )

        def change_entry(name: str, entry: TensorSpec) -> Any:
            slots = live.get(name, in_use)
            if name in live and in_use is not None:
                slots = live[name] & align(in_use, live[name].ndim)
            return self._map(entry, entry_of(value, name, entry), change, (*key, name), slots)

        entries = {n: s for n, s in spec._entries().items() if (*key, n) in self._paths}
        return rebind(shallow_copy(value), map_entries(entries, change_entry))

    def _settings(self) -> dict[str, str]:
        return {"mode": self.mode}


def _statistics_shapes(spec: Any, batch_dims: int, key: Key) -> Iterator[tuple[Key, Shape]]:
    """The key of each leaf that is normalised, with the shape of its statistics."""
    if isinstance(spec, LazyStack):
        member_dims = batch_dims - int(spec.dim < batch_dims)
        for position, member in enumerate(spec.members):
            yield from _statistics_shapes(member, member_dims, (*key, str(position)))
    elif isinstance(spec, PaddedTree):
        for name, item in spec._item_specs().items():
            yield from _statistics_shapes(item, 0, (*key, name))
    elif isinstance(spec, Leaf):
        row = tuple(1 if size == -1 else size for size in spec.shape[batch_dims:])
        if spec.dtype.is_floating_point and not isinstance(spec, Discrete):
            yield key, row
        elif spec.dtype is torch.uint8 and isinstance(spec, Interval) and len(row) >= 2:
            yield key, _by_channel(row)
    else:
        for name, entry in spec._entries().items():
            if entry is not None:
                yield from _statistics_shapes(entry, batch_dims, (*key, name))


def _by_channel(image: Shape) -> Shape:
    """The shape of an image with size 1 for all dims but that of its channels, if it has one."""
    shape = [1] * len(image)
    if len(image) > 2:
        dim = -1 if image[-1] <= _MAX_CHANNELS else -3
        shape[dim] = image[dim]
    return tuple(shape)


def _look_up(stats: Any, key: Key) -> Any:
    """One leaf's part of a dataset's statistics."""
    try:
        for name in key:
            stats = stats[name]
    except KeyError:
        raise SpecError("the statistics lack this entry; leave it out of the spec") from None
    return stats
