"""Normalising observations or actions by their statistics."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from tensorspecs.compare import diff
from tensorspecs.containers.container import Batch
from tensorspecs.containers.walk import KeyedLeaf, leaves, map_leaves, paths_to
from tensorspecs.core.arrays import refuse_other_frames, tensor_of
from tensorspecs.core.devices import widest_float
from tensorspecs.core.dtypes import at_least_single, saturate
from tensorspecs.core.errors import Key, SpecError, assert_none, dotted
from tensorspecs.core.labels import TEXT_FIELDS, as_text_array, texts_of
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.shapes import align
from tensorspecs.core.tracing import is_tracing
from tensorspecs.kinds import Bounded, Permutation
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.interval import Interval
from tensorspecs.nn.running_stats import RunningStats, Summary, buffer_of
from tensorspecs.nn.spec_module import Kind, SpecModule
from tensorspecs.packing.walk import has_tables, map_tables, packed_like, repacked
from tensorspecs.policy.exposed import is_in_process_group
from tensorspecs.statistics.moments import pixel_dims
from tensorspecs.statistics.stated import Stated
from tensorspecs.statistics.stats import Stats, arrays_of

Mode = Literal["mean_std", "min_max", "quantile"]
_MODES = get_args(Mode)
#: The statistics of a leaf, or of each leaf in a table.
_Stats = RunningStats | list[RunningStats]

#: Which elements have statistics, and which share them. Weights keep the layout that they were
#: trained with. In the first, that of 0.2.0, counts have none, each member of a lazy stack has its
#: own, an image has its channels last only if they are at most four, and `inverse` pins an element
#: that never varied.
_FIRST_LAYOUT, _LAYOUT = 0, 1


class Normalize(SpecModule[Kind]):
    """Scales floats and counts element by element, and uint8 images by channel.

    Categories, flags, padding and extra keys stay as they are, and so does an element for which
    there are no statistics yet. One that has never varied is shifted, but not magnified.

    Args:
        spec: The spec of the values, or its layout, with which all results are packed.
        stats: The statistics to start from, as `stats` or `load_stats` gives them, or a mapping
            with what the mode needs: `mean` and `std` or `var`; `min` and `max`; `q01` and `q99`.
        mode: `"mean_std"` gives `(x - mean) / (std + 1e-8)`. `"min_max"` maps the least and the
            greatest value to -1 and 1, and `"quantile"` the quantiles 0.01 and 0.99.
        clip: If given, normalised values are clamped to the range from `-clip` to `clip`.
        center: `False` divides by the same scale but shifts nothing, as for returns: by the
            standard deviation, or by half the distance between the extremes or the quantiles.
            Zero then stays zero, and an element that has never varied is not magnified.
        channel_dim: The dim of the channels in every leaf of three dims or more. By default only
            uint8 leaves are images, and their shape tells.
        sync: Whether `update` pools the values of all ranks, if a process group is initialised.

    Raises:
        SpecError: If the statistics lack an entry, or have other shapes, labels or units.

    Example:
        >>> import tensorspecs as ts
        >>> norm = ts.nn.Normalize(ts.Unbounded(2), mode="min_max")
        >>> norm.update(torch.tensor([[0.0, 10.0], [4.0, 30.0]]))
        >>> norm(torch.tensor([1.0, 30.0]))
        tensor([-0.5000,  1.0000])
    """

    #: Whether the statistics were stated without all that it takes to add data to them.
    _is_fixed = False
    center = True  # for the pickles that do not say

    def __init__(
        self,
        spec: Kind,
        stats: Any = None,
        mode: Mode = "mean_std",
        clip: float | None = None,
        center: bool = True,
        *,
        channel_dim: int | None = None,
        sync: bool = True,
    ) -> None:
        super().__init__(spec)
        if mode not in _MODES:
            raise ValueError(f"mode is one of {', '.join(map(repr, _MODES))}, got {mode!r}")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip is a positive number or None, got {clip!r}")
        self.mode, self.clip, self.channel_dim, self.sync = mode, clip, channel_dim, sync
        self.center, self._layout = bool(center), _LAYOUT
        self._make_leaves()
        if stats is not None:
            self.reset(stats)

    def reset(self, stats: Any = None) -> None:
        """Forget the statistics, or replace them, as for fine-tuning on another dataset.

        Args:
            stats: As for the constructor. If they are refused, the module keeps its own.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Unbounded(1), {"mean": [9.0], "std": [3.0]})
            >>> norm.reset({"mean": [1.0], "std": [2.0]})
            >>> norm(torch.tensor([5.0]))
            tensor([2.])
        """
        fresh, is_fixed = copy.deepcopy(self._all_stats()), False
        for running in fresh:
            running.reset()
        for leaf in self._normalised_leaves() if stats is not None else ():
            running = fresh[self._places[leaf.key]]
            try:
                given = _look_up(stats, leaf.key, leaf.key in self._optional)
                if given is not None:
                    is_fixed |= not _start_from(given, running, leaf)
            except SpecError as error:
                raise SpecError(f"{dotted(leaf.key) or 'spec'}: {error}") from None
        for running, new in zip(self._all_stats(), fresh, strict=True):
            running.load_state_dict(new.state_dict())
        self._is_fixed = is_fixed

    def _normalised_leaves(self) -> Iterator[KeyedLeaf]:
        spec = self._exact_spec()
        for leaf in leaves(spec, spec.ndim if spec.domain == "composite" else 0):
            has_indices = isinstance(leaf.spec, (Discrete, Permutation))
            is_float = leaf.spec.dtype.is_floating_point and not has_indices
            if self._layout == _FIRST_LAYOUT:
                if is_float or _is_byte_image(leaf):
                    yield leaf._replace(shared_key=leaf.key)
            elif is_float or _is_byte_image(leaf) or _is_count(leaf.spec):
                yield leaf

    def _make_leaves(self) -> None:
        """Give the module new statistics, without any data."""
        made: list[RunningStats] = []
        #: The place in `leaves` of each key that has statistics.
        self._places: dict[Key, int] = {}
        required = []
        for leaf in self._normalised_leaves():
            if leaf.spec.dtype.is_floating_point or _is_byte_image(leaf):
                required.append(leaf.key)
            if leaf.shared_key == leaf.key:
                self._places[leaf.key] = len(made)
                shared_dims, dtype = self._shared_dims(leaf), leaf.spec.dtype
                made.append(RunningStats(leaf.row, shared_dims, dtype, self.mode, self.center))
            self._places[leaf.key] = self._places[leaf.shared_key]
        self._paths = paths_to(self._places)
        #: The keys that lead only to counts, which values and statistics may lack.
        self._optional = self._paths - paths_to([(), *required])
        self.leaves = torch.nn.ModuleList(made)

    def _shared_dims(self, leaf: KeyedLeaf) -> tuple[int, ...]:
        """The dims of a row whose elements share their statistics: pixels and dynamic ones."""
        row, channel_dim = leaf.row, self.channel_dim
        pixels: tuple[int, ...] = ()
        if self._layout == _FIRST_LAYOUT:
            channel_dim = None
            if _is_byte_image(leaf):
                channel_dim = -1 if 0 <= row[-1] <= 4 else -3
        if channel_dim is not None and len(row) > 2:
            if not -len(row) <= channel_dim < len(row):
                raise SpecError(f"{dotted(leaf.key) or 'spec'}: {row} has no dim {channel_dim}")
            pixels = tuple(dim for dim in range(len(row)) if dim != channel_dim % len(row))
        elif _is_byte_image(leaf):
            pixels = pixel_dims(row)
        return tuple(dim for dim, size in enumerate(row) if size == -1 or dim in pixels)

    def _all_stats(self) -> list[RunningStats]:
        return list(self.leaves)  # type: ignore[arg-type]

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

        In a process group, every rank must call this, and adds the values of all, unless the
        module has `sync=False`.

        Args:
            batch: A value, behind any leading dims. NaN and infinity are left out.

        Raises:
            SpecError: If the value lacks an entry, has the wrong shape, or has floats for bytes or
                bytes for floats. Nothing is added then.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Unbounded(2))
            >>> norm.update(torch.tensor([[0.0, 10.0], [4.0, torch.nan]]))
            >>> norm.stats_of().count
            tensor([2., 1.], dtype=torch.float64)
        """
        if self._is_fixed:
            raise SpecError(
                "these statistics were given without a count, the extremes or a sample of the "
                "data, so no more can be added to them; keep them as they are, or call reset()"
            )
        targets, summaries, tables = [], [], []

        def collect(key: Key, leaf: Leaf, value: Any, in_use: "Tensor | None") -> Any:
            x, stats = _read(value, leaf), self.stats_of(key)
            targets.append((stats, x.dtype))
            summaries.append(stats.summarise(x, None if in_use is None else align(in_use, x.ndim)))
            return value

        def collect_table(keys: "list[Key]", _: Leaf, x: Tensor) -> "Tensor | None":
            members = self._stats_of_table(keys)
            if members is None:
                return None
            joined = RunningStats.joined(members)
            tables.append((joined, members))
            targets.append((joined, x.dtype))
            summaries.append(joined.summarise(x, None))
            return x

        is_synced = self.sync and is_in_process_group()
        # Ranks must list their summaries alike, whether or not the value of each is packed.
        if has_tables(self.spec, batch) and not is_synced:
            map_tables(batch, collect_table, collect, self._paths)
        else:
            map_leaves(self._plain_spec, batch, collect, self._paths, self._optional)
        for rank_summaries in _gather(summaries) if is_synced and summaries else [summaries]:
            for (stats, dtype), summary in zip(targets, rank_summaries, strict=True):
                stats.add(summary, dtype)
        for joined, members in tables:
            joined.write_back(members)

    def _stats_of_table(self, keys: list[Key]) -> list[RunningStats] | None:
        """The statistics of a table's leaves, if each of its elements has its own."""
        members = [self.stats_of(key) for key in keys if key in self._places]
        if len(members) < len(keys) or any(member.shared_dims for member in members):
            return None
        return members

    def forward(self, batch: Any) -> Any:
        """Normalise a value. This leaves the statistics as they are.

        Args:
            batch: A value, behind any leading dims.

        Returns:
            The normalised value. Floats keep their dtype, and integers get the module's. A
            container comes back as a shallow copy, and a packed value packed.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Unbounded(1), clip=3)
            >>> norm.update(torch.tensor([[0.0], [4.0]]))
            >>> norm(torch.tensor([[4.0], [100.0]])).tolist()
            [[1.0], [3.0]]
        """
        return self._map(batch, self._normalize, is_scaled=False)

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
            The value in its original units, neither clamped nor rounded, so integers stay
            floating, in at least 32 bits unless they are bytes. A container comes back as a
            shallow copy.

        Raises:
            SpecError: In evaluation mode, if the module has never had any statistics.

        Example:
            >>> import tensorspecs as ts
            >>> norm = ts.nn.Normalize(ts.Unbounded(2), mode="min_max")
            >>> norm.update(torch.tensor([[0.0, 10.0], [4.0, 30.0]]))
            >>> norm.inverse(torch.tensor([0.0, 2.0]))
            tensor([ 2., 40.])
        """
        if not self.training and self._places:
            counts = buffer_of(self._all_stats(), "count")
            assert_none(
                ~counts.any(),
                "this Normalize has no statistics to map values back with; load its weights, "
                "pass stats=, or call update",
            )
        return self._map(normalized, self._unnormalize, is_scaled=True)

    def _map(self, value: Any, change: Callable[..., Tensor], is_scaled: bool) -> Any:
        """The value with `change(stats, spec, x, in_use)` in place of each leaf or table."""

        def change_leaf(key: Key, leaf: Leaf, value: Any, in_use: "Tensor | None") -> Tensor:
            x = tensor_of(value, leaf.shape) if is_scaled else _read(value, leaf)
            return change(self.stats_of(key), leaf, x, in_use)

        def change_table(keys: "list[Key]", spec: Leaf, x: Tensor) -> "Tensor | None":
            members = self._stats_of_table(keys)
            return None if members is None else change(members, spec, x, None)

        spec: Any = self.spec
        if has_tables(spec, value, is_scaled):
            return repacked(spec, value, map_tables(value, change_table, change_leaf, self._paths))
        result = map_leaves(self._plain_spec, value, change_leaf, self._paths, self._optional)
        return packed_like(spec, value, result)

    def _normalize(self, stats: _Stats, _: Leaf, x: Tensor, in_use: Tensor | None) -> Tensor:
        dtype = self._result_dtype(x)
        work = at_least_single(dtype)
        if not x.is_floating_point() and x.dtype.itemsize >= 4:  # float32 would round large counts
            work = widest_float(x.device)
        offset, scale, has_data = _scaling(stats, work)
        if x.dtype is work or is_tracing():
            y = x.to(dtype=work) - offset
        else:  # a second tensor as large as a batch of frames would cost more than the arithmetic
            y = x.to(dtype=work).sub_(offset)
        y.div_(scale)
        if self.center and self.mode != "mean_std":
            y.sub_(has_data.sign().to(work))
        if self.clip is not None:
            y.clamp_(-self.clip, self.clip)
        return _result(y, x, in_use, dtype)

    def _unnormalize(self, stats: _Stats, leaf: Leaf, y: Tensor, in_use: Tensor | None) -> Tensor:
        dtype = self._result_dtype(y)
        work = at_least_single(dtype)
        offset, scale, has_data = _scaling(stats, work)
        if self._layout == _FIRST_LAYOUT:
            scale = scale.masked_fill((has_data > 0) & (buffer_of(stats, "has_varied") == 0), 0)
        x = y.to(work)
        if self.center and self.mode != "mean_std":
            x = x + has_data.sign().to(work)
        if not leaf.dtype.is_floating_point and leaf.dtype.itemsize > 1:
            dtype = work  # 16 bits cannot hold such counts
        return _result(x * scale + offset, y, in_use, dtype)

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        if x.is_floating_point():
            return x.dtype
        return self._float_dtype or torch.get_default_dtype()

    # Weights and pickles

    def _settings(self) -> dict[str, str]:
        return {"mode": self.mode}

    def _options(self) -> dict[str, Any]:
        clip = None if self.clip in (None, math.inf) else float(self.clip)
        options = {"clip": clip, "channel_dim": self.channel_dim, "layout": self._layout}
        options["center"] = self.center
        return options | {"fixed": True} if self._is_fixed else options

    def _take_options(self, stored: dict[str, Any]) -> None:
        layout, channel_dim = stored.get("layout", _FIRST_LAYOUT), stored.get("channel_dim")
        if layout not in (_FIRST_LAYOUT, _LAYOUT):
            raise SpecError("these weights of a Normalize are from a later release of tensorspecs")
        self.clip, self._is_fixed = stored.get("clip", self.clip), stored.get("fixed", False)
        center = stored.get("center", True)
        if (layout, channel_dim, center) != (self._layout, self.channel_dim, self.center):
            device = next((buffer.device for buffer in self.buffers()), self._plain_spec.device)
            self._layout, self.channel_dim, self.center = layout, channel_dim, center
            self._make_leaves()
            self.leaves.to(device)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        # Torch loads the children next, from this dict, which is its own copy.
        for place, stats in enumerate(self._all_stats()):
            start = f"{prefix}leaves.{place}."
            if start + "count" in state_dict and start + "has_data" not in state_dict:
                keys = [key for key in state_dict if key.startswith(start)]
                old = {key.removeprefix(start): state_dict.pop(key) for key in keys}
                for name, x in stats.upgraded(old, self.clip is not None).items():
                    state_dict[start + name] = x

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_places"], state["_paths"], state["_optional"]
        state["_modules"] = {**self._modules, "leaves": None}
        state["statistics"] = [dict(stats.named_buffers()) for stats in self.leaves]
        return state

    def _restore(self, version: int) -> None:
        if version == 0:
            self._layout, self.channel_dim, self.sync = _FIRST_LAYOUT, None, True
            stored = [dict(stats.named_buffers()) for stats in self.leaves]
        else:
            stored = vars(self).pop("statistics")
        self._make_leaves()
        for stats, buffers in zip(self._all_stats(), stored, strict=True):
            if version == 0:
                buffers = stats.upgraded(buffers, self.clip is not None)
            for name, buffer in buffers.items():
                stats.register_buffer(name, buffer)


def _read(value: Any, leaf: Leaf) -> Tensor:
    x = tensor_of(value, leaf.shape)
    if x.dtype is not leaf.dtype:
        refuse_other_frames(x, leaf.dtype)
    return x


def _scaling(stats: _Stats, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The offset and the scale, and `has_data`, which undoes any average with unused weights.

    The first two are new tensors, so an update does not overwrite what autograd has saved.
    """
    has_data = buffer_of(stats, "has_data")
    offset = (buffer_of(stats, "offset") / has_data).nan_to_num_(0.0, math.inf, -math.inf)
    scale = (buffer_of(stats, "scale") / has_data).nan_to_num_(1.0, math.inf, -math.inf)
    return offset.to(dtype=dtype), scale.to(dtype=dtype), has_data


def _result(new: Tensor, old: Tensor, in_use: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The new value in a dtype, with the old one in its padding."""
    if in_use is not None:
        new = torch.where(align(in_use, new.ndim), new, old.to(new.dtype))
    return saturate(new, dtype)


def _is_byte_image(leaf: KeyedLeaf) -> bool:
    return leaf.spec.dtype is torch.uint8 and isinstance(leaf.spec, Interval) and len(leaf.row) > 1


def _is_count(spec: Leaf) -> bool:
    """Whether it is a range of integers, other than the zeros and ones of an action mask."""
    if not isinstance(spec, Interval) or spec.dtype is torch.bool:
        return False
    return not diff(spec, Bounded(0, 1, spec.shape, spec.device, spec.dtype)).compatible


def _gather(summaries: list[Summary]) -> list[list[Summary]]:
    """The summaries of each rank, in the order of the ranks, through one collective."""
    parts, structure = tree_flatten(summaries)
    own = torch.cat([part.flatten() for part in parts if part is not None])
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    sizes = [0 if part is None else part.numel() for part in parts]

    def unpack(flat: Tensor) -> list[Summary]:
        pairs = zip(parts, flat.split(sizes), strict=True)
        pieces = [None if part is None else piece.view(part.shape) for part, piece in pairs]
        return tree_unflatten(pieces, structure)  # type: ignore[no-any-return]

    return [unpack(flat) for flat in gathered]


def _start_from(given: Any, running: RunningStats, leaf: KeyedLeaf) -> bool:
    """Add one leaf's statistics, and tell whether data can be added to them."""
    batch_shape = leaf.spec.shape[: leaf.spec.ndim - len(leaf.row)]
    stated: Any = given
    if isinstance(given, Mapping):
        stated = Stated.of(leaf.key, given)
    elif isinstance(given, Stats):
        stated = arrays_of(given).get(())
    can_go_on = True
    if isinstance(stated, Stated):
        sizes = [x for name, x in stated.fields.items() if name != "count"]
        is_tiny = not stated.is_camera and all((x <= 1).all() for x in sizes)
        if is_tiny and _is_byte_image(leaf) and _is_count(leaf.spec):
            raise SpecError(
                "the spec has bytes, but the statistics are at most 1; scale them by 255"
            )
        can_go_on = running.add_stated(stated, batch_shape)
    else:
        running.add_dataset(given, batch_shape)
    _require_same_texts(given, leaf.spec)
    return can_go_on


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


def _look_up(stats: Any, key: Key, is_optional: bool) -> Any:
    """One leaf's part of a dataset's statistics, or `None` for an optional one that they lack."""
    for name in key:
        try:
            stats = stats[name]
        except KeyError:
            if is_optional:
                return None
            raise SpecError(
                f"the statistics have only {list(stats)!r:.200}; pass the part that the spec "
                'describes, as in stats["obs"], or leave this entry out of the spec'
            ) from None
    return stats
