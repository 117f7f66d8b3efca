"""Minari datasets, read with the libraries in which Minari stores them.

Minari's reader decodes entire episodes, and for some datasets builds the environment that the
metadata names, which runs code. The tests read datasets that Minari has just written, and
compare them with what Minari reads.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from tensorspecs.containers import Composite
from tensorspecs.core.errors import dotted
from tensorspecs.core.optional import require
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.chunks import OpenArrays
from tensorspecs.datasets.columns import (
    Broken,
    Column,
    LazyGroup,
    Tree,
    cast,
    columns,
    reshaped,
)
from tensorspecs.datasets.coverage import DataError, explain
from tensorspecs.datasets.formats.disk import OpenFiles, json_keys, read_json
from tensorspecs.datasets.formats.hdf5 import Dataset, open_file, require_written, tree_of
from tensorspecs.datasets.formats.images import image_column
from tensorspecs.datasets.formats.parquet import in_arrow
from tensorspecs.datasets.formats.source import Measure, Part, Source, split_episodes
from tensorspecs.datasets.keys import SEPARATOR, entries_of
from tensorspecs.files.storing import from_dict
from tensorspecs.kinds import Categorical

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
SPACES = ("observation_space", "action_space")
#: The entries that every episode has and no space describes.
OUTCOMES = ("rewards", "terminations", "truncations")
#: The entries of an episode, by the names that the spec of an environment has for them.
ALIASES = {"observation": "observations", "action": "actions", "reward": "rewards"}
#: In Arrow, these releases stored every Discrete as int32, and each dim of an info as a byte.
EARLY_ARROW_VERSIONS = ("0.5.0", "0.5.1")
#: If more episodes than this are missing, only their count is reported.
MAX_MISSING = 10_000

Episode = tuple[Mapping[str, Tree], int]


@dataclass(frozen=True)
class Minari(Source):
    """The `data` folder of a dataset."""

    #: The groups that the keys of the spec lie in, if it is read by one.
    named: frozenset[str] | None = None

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if path.name in (METADATA, MAIN_FILE) and path.is_file():
            keys = json_keys(path.parent / METADATA) or set(_attributes(path.parent))
            if _are_minari_keys(keys):
                return cls(path.parent)
            return None
        for folder in (path / "data", path):
            has_episodes = (folder / MAIN_FILE).is_file() or any(folder.glob("0/part-0.*"))
            if has_episodes or _are_minari_keys(json_keys(folder / METADATA)):
                return cls(folder)
        return None

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The metadata, which up to Minari 0.4 lies in attributes of the main file."""
        if not (self.path / METADATA).exists():
            attributes = _attributes(self.path)
            if _are_minari_keys(set(attributes)):
                return attributes
        return read_json(self.path / METADATA)

    @cached_property
    def spec(self) -> TensorSpec:
        return from_dict({name: self.metadata.get(name) for name in SPACES})

    @property
    def storage(self) -> str:
        """The format of the episodes."""
        storage: str = self.metadata.get("data_format", "hdf5")
        if storage not in ("hdf5", "arrow", "parquet"):
            raise DataError(f"is stored as {storage!r:.40}, not as hdf5, arrow or parquet")
        return storage

    def as_described_by(self, spec: TensorSpec) -> Source:
        if not isinstance(spec, Composite) or not entries_of(spec):
            raise DataError("has episodes, so its spec must be a Composite of their entries")
        return Minari(self.path, frozenset(SEPARATOR.split(key)[0] for key in entries_of(spec)))

    def parts(self, files: OpenFiles, measure: Measure) -> list[Part]:
        paths = [files.watch(path) for path in (self.path, *self.path.rglob("*"))]
        stored_bytes = sum(path.stat().st_size for path in paths if path.is_file())
        numbers = self._episodes()
        return split_episodes(numbers, max(stored_bytes // len(numbers), 1))

    def read(self, files: OpenFiles, part: Part) -> Iterator[OpenArrays]:
        open_episode = self.open(files)
        for number in part.numbers:
            try:
                stored, steps = open_episode(number)
            except Exception as error:  # one bad episode must not hide the next
                yield OpenArrays(Broken(explain(error)), episode=number)
            else:
                arrays, beside = self._as_named(stored)
                yield OpenArrays(arrays, episode=number, length=steps, beside=beside)

    def _as_named(self, stored: Mapping[str, Tree]) -> tuple[Tree, Tree]:
        """The entries under the spec's names for them, and the others that no space describes."""
        arrays, named = dict(stored), self.named or ()
        for alias, name in ALIASES.items():
            if alias in named and alias not in arrays:
                arrays[alias] = arrays[name] if name in named else arrays.pop(name)
        others = ["infos", *OUTCOMES] if named else ["infos"]
        unnamed = [name for name in others if name in arrays and name not in named]
        return arrays, {name: arrays.pop(name) for name in unnamed}

    def _episodes(self) -> list[int]:
        numbers, stated = self._stored_episodes(), self.metadata.get("total_episodes")
        if isinstance(stated, int) and stated <= len(numbers) + MAX_MISSING:
            numbers.update(range(stated))
        if not numbers:
            raise DataError("has no episodes")
        return sorted(numbers)

    def _stored_episodes(self) -> set[int]:
        if self.storage == "hdf5":
            with OpenFiles() as files:
                names = [name.removeprefix("episode_") for name in self._main_file(files)]
        else:
            names = [folder.name for folder in self.path.iterdir()]
        return {int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name)}

    def verify_counts(self, rows: int | None) -> None:
        stated = self.metadata.get("total_episodes")
        if stated != len(self._episodes()):  # a missing episode among them is reported by number
            found = len(self._stored_episodes())
            raise DataError(f"has {found} episodes, but its metadata says {stated!r:.40}")
        if rows is not None:
            _require_steps(rows, self.metadata)

    def open(self, files: OpenFiles) -> Callable[[int], Episode]:
        """A function that gives the arrays of an episode and its number of steps."""
        spaces = entries_of(self.spec)
        if self.storage == "hdf5":
            file = self._main_file(files)
            return lambda number: _hdf5_episode(file.get(f"episode_{number}"), spaces, files)
        require("pyarrow", "minari")
        return lambda number: self._arrow_episode(self.path / str(number), spaces)

    def _main_file(self, files: OpenFiles) -> Any:
        if not (self.path / MAIN_FILE).exists():
            raise DataError(f"has lost its {MAIN_FILE}")
        return open_file(self.path / MAIN_FILE, files, "minari")

    def _arrow_episode(self, folder: Path, spaces: Mapping[str, Any]) -> Episode:
        """An episode's folder has a table that is as long as the observations."""
        paths = sorted(folder.glob(f"*.{self.storage}"))
        if not paths:
            raise DataError("is missing")
        table = _read_table(paths)
        arrays = {}
        for name in table.column_names:
            array = table[name]
            if name not in ("observations", "infos"):
                array = array[:-1]  # the last row is padding
            arrays[name] = self._arrow_tree(array, spaces.get(name), {})
        metadata = {}
        if (folder / METADATA).exists():
            metadata = read_json(folder / METADATA)
        return arrays, _count_steps(arrays, metadata)

    def _arrow_tree(self, array: Any, space: Any, notes: Mapping[bytes, bytes]) -> Tree:
        """Rows are stored flat; the space, or a note in the file, has their shape."""
        arrow = require("pyarrow", "minari")
        if arrow.types.is_struct(array.type):
            spaces = entries_of(space)
            return {
                field.name: self._arrow_tree(part, spaces.get(field.name), field.metadata or {})
                for field, part in zip(array.type, array.flatten(), strict=True)
            }
        is_early = self.metadata.get("minari_version") in EARLY_ARROW_VERSIONS
        if space is None:
            if b"shape" not in notes:
                return _arrow_column(array, None)
            if is_early:
                return _arrow_column(array, tuple(notes[b"shape"]))
            return _arrow_column(array, tuple(int(n) for n in notes[b"shape"].split(b",") if n))
        if arrow.types.is_binary(array.type) and len(array):
            first = array[0].as_py()
            return image_column(lambda rows: array[rows].to_pylist(), len(array), first, "minari")
        if is_early and isinstance(space, Categorical) and arrow.types.is_int32(array.type):
            array = array.cast(str(space.dtype).removeprefix("torch."))
        return _arrow_column(array, tuple(space.shape))


def _are_minari_keys(keys: set[str]) -> bool:
    if "minari_version" in keys:
        return True
    return "total_episodes" in keys and not keys.isdisjoint(SPACES)


def _attributes(folder: Path) -> dict[str, Any]:
    if not (folder / MAIN_FILE).is_file():
        return {}
    with OpenFiles() as files:
        attributes = dict(open_file(folder / MAIN_FILE, files, "minari").attrs)
    for name in ("total_episodes", "total_steps"):
        if hasattr(attributes.get(name), "item"):
            attributes[name] = attributes[name].item()
    return attributes


def _count_steps(arrays: Mapping[str, Tree], metadata: Mapping[str, Any]) -> int:
    """The steps of an episode, provided that it has a row for each, and one more observation."""
    required = ("observations", "actions", *OUTCOMES)
    for name in required:
        if name not in arrays:
            raise DataError(f"has no {name}")
    rewards = arrays["rewards"]
    if not isinstance(rewards, Column) or not rewards.shape:
        raise DataError("has no array of rewards")
    steps = rewards.shape[0]
    for key, column in columns({name: arrays[name] for name in required}):
        needed = steps
        if key[0] == "observations":
            needed += 1
        if type(column) is Broken:
            raise DataError(f"{dotted(key)} {column.reason}")
        if column.shape[:1] != (needed,):
            found = column.shape[0] if column.shape else "no"
            raise DataError(f"{dotted(key)} has {found} rows, but {steps} steps need {needed}")
    _require_steps(steps, metadata)
    return steps


def _require_steps(steps: int, metadata: Mapping[str, Any]) -> None:
    stated = metadata.get("total_steps", steps)
    if stated != steps:
        raise DataError(f"has {steps} steps, but its metadata says {stated!s:.40}")


def _hdf5_episode(group: Any, spaces: Mapping[str, Any], files: OpenFiles) -> Episode:
    if group is None:
        raise DataError("is missing")
    if not hasattr(group, "items"):
        raise DataError("is no group of arrays")
    # h5py holds its lock while `items` is iterated, and a traceback would keep it from all threads.
    nodes = list(group.items())
    arrays = {name: _hdf5_tree(node, spaces.get(name), files) for name, node in nodes}
    return arrays, _count_steps(arrays, group.attrs)


def _hdf5_tree(node: Any, space: Any, files: OpenFiles) -> Tree:
    if space is None or node is None:
        return tree_of(node, files)
    if isinstance(node, Mapping):
        spaces, members = entries_of(space), []
        for stored_name, member in list(node.items()):
            name = stored_name.removeprefix("_index_")  # a member of a Tuple
            members.append((name, partial(_hdf5_tree, member, spaces.get(name), files)))
        return dict(LazyGroup(members))
    # Older datasets have raw images and no flag that says so, but only JPEGs have too few dims.
    is_image = space.ndim in (2, 3) and min(space.shape[:2]) >= 32
    if is_image and node.ndim in (1, 2) and len(node):
        require_written(node, files)
        return image_column(node.__getitem__, len(node), node[0], "minari")
    tree = tree_of(node, files)
    if isinstance(space, Categorical) and type(tree) is Dataset and node.dtype.kind in "iu":
        return cast(tree, space.dtype)  # as Minari does when it writes its other formats
    return tree


def _read_table(paths: list[Path]) -> Any:
    """The rows of some .arrow or .parquet files as one table."""
    arrow = require("pyarrow", "minari")
    tables = []
    try:
        for path in paths:
            if path.suffix == ".arrow":
                tables.append(arrow.ipc.open_file(arrow.memory_map(str(path))).read_all())
                continue
            parquet = require("pyarrow.parquet", "minari")
            with parquet.ParquetFile(path, page_checksum_verification=True) as file:
                tables.append(file.read())
        table = arrow.concat_tables(tables)
        table.validate(full=True)
    except (arrow.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # a permission rather than the contents
            raise
        raise DataError(f"is truncated or damaged: {error}") from None
    return table


def _arrow_column(array: Any, row_shape: Shape | None) -> Column:
    """A column whose rows take `row_shape` if they are lists of its size."""
    stored = in_arrow(array)
    if row_shape is not None and stored.shape[1:] == (math.prod(row_shape),):
        return reshaped(stored, row_shape)
    return stored
