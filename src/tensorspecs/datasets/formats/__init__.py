"""The formats in which datasets come. A new one is a file with a `Source`, and a line here."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.coverage import DataError, Location, explain
from tensorspecs.datasets.formats.csv import CSV_SUFFIXES, CsvFile
from tensorspecs.datasets.formats.disk import first_bytes
from tensorspecs.datasets.formats.hdf5 import Hdf5File
from tensorspecs.datasets.formats.hdf5_layouts import AlohaFile, D4rlFile, Robomimic
from tensorspecs.datasets.formats.imitation import ImitationRollouts
from tensorspecs.datasets.formats.lerobot import LeRobot, LeRobotNormalizer
from tensorspecs.datasets.formats.maniskill import ManiSkill
from tensorspecs.datasets.formats.memmap import STORAGE_META, MemmapFolder, ReplayStorage
from tensorspecs.datasets.formats.minari import Minari
from tensorspecs.datasets.formats.npy import NpyFile, NpzFile
from tensorspecs.datasets.formats.parquet import ParquetFile
from tensorspecs.datasets.formats.rlds import Rlds
from tensorspecs.datasets.formats.source import GroupEpisodes, Source
from tensorspecs.datasets.formats.tensors import PtFile, SafetensorsFile
from tensorspecs.datasets.formats.zarr import DiffusionPolicyStore, ZarrStore
from tensorspecs.datasets.keys import first_few, natural_order
from tensorspecs.files.errors import LoadError
from tensorspecs.files.paths import USE_INFER, other_format

PathLike = str | os.PathLike[str]

#: The first that recognises a path reads it, so a layout comes before the format that it lies in.
SOURCES: tuple[type[Source], ...] = (
    ReplayStorage,
    MemmapFolder,
    LeRobot,
    LeRobotNormalizer,
    Minari,
    Rlds,
    DiffusionPolicyStore,
    ZarrStore,
    NpyFile,
    ImitationRollouts,
    NpzFile,
    PtFile,
    SafetensorsFile,
    ParquetFile,
    Robomimic,
    ManiSkill,
    AlohaFile,
    D4rlFile,
    Hdf5File,
    CsvFile,
)

#: In a folder, a file with one of these suffixes is data even if it is too damaged to show it.
DATA_SUFFIXES = (
    *(".npy", ".npz", ".safetensors", ".pt", ".pth", ".h5", ".hdf5", ".parquet", ".zarr"),
    *CSV_SUFFIXES,
)
#: What Arrow and Spark write beside the tables of a dataset.
SIDECARS = ("_metadata", "_common_metadata", "_SUCCESS")


def find_source(name: str, episodes: str | None = None) -> Source:
    """The source at a path, or a `DataError` that says what lies there instead.

    `episodes` is a pattern for its groups that are episodes.
    """
    path = Path(os.path.expanduser(name)).absolute()  # a worker may have another working directory
    size = path.stat().st_size
    if not path.is_dir():
        if not path.is_file():
            raise DataError("is a pipe or a device; save the data to a file")
        if size == 0:
            raise DataError("is empty")
    source = _detect(path)
    if source is None:
        raise DataError(_refusal(path))
    if episodes is not None:
        return GroupEpisodes.matching(source, episodes)
    return source


def _refusal(path: Path) -> str:
    """What a path is, if no source reads it."""
    if (path / STORAGE_META).exists() or (path / "storage" / STORAGE_META).exists():
        return "is a TorchRL storage that holds no TensorDict"
    if path.is_dir():
        return "is neither a Minari dataset nor of another known layout, and holds no files of data"
    if name := other_format(first_bytes(path)):
        return f"is {name}"
    return f"is of no known format; those are {', '.join(DATA_SUFFIXES)}"


def spec_of_dataset(name: str) -> TensorSpec:
    """The spec that the dataset in a folder brings."""
    try:
        source = _detect(Path(name).absolute())
        spec = None if source is None else source.spec
    except Exception as error:  # each format's library has its errors for damaged files
        raise LoadError(explain(error), source=name) from error
    if spec is None:
        raise LoadError(f"it is a directory that holds no spec; {USE_INFER}", source=name)
    return spec


def _detect(path: Path) -> Source | None:
    for kind in SOURCES:
        source = kind.detect(path)
        if source is not None:
            return source
    return None


def list_files(given: Any, notes: set[str]) -> list[Location]:
    """The location of each source. A folder of no known layout is replaced by the data in it."""
    found: list[Location] = []
    for name in _as_paths(given):
        others: list[str] = []
        files = []
        if os.path.isdir(os.path.expanduser(name)) and not _is_data(name):
            files = list(_data_in(name, others, set()))
        logs = [file for file in files if Path(file).suffix.lower() in CSV_SUFFIXES]
        if len(logs) < len(files):  # beside other data, they are lists and scores
            files, others = [file for file in files if file not in logs], others + logs
        if not files:
            found.append(Location(0, name))
        elif others:
            notes.add(f"left out other files: {first_few(others)}")
        for file in files:
            folders = Path(file).relative_to(name).parts[:-1]
            found.append(Location(0, file, _episode_number(file), folders=folders))
    return [at._replace(shard=shard) for shard, at in enumerate(_without_links(found, notes))]


def _without_links(locations: list[Location], notes: set[str]) -> Iterator[Location]:
    """The sources without those that are links to another of them, such as `latest.npz`."""
    paths = [os.path.expanduser(location.file) for location in locations]
    originals = {os.path.realpath(path): path for path in paths if not os.path.islink(path)}
    for location, path in zip(locations, paths, strict=True):
        if os.path.islink(path) and (original := originals.get(os.path.realpath(path))):
            notes.add(f"left out {location.file}, which is a link to {original}")
        else:
            yield location


def _episode_number(file: str) -> int | None:
    if numbered := re.fullmatch(r"episode[_-]?(\d+)", Path(file).stem):
        return int(numbered[1])
    return None


def _data_in(folder: str, others: list[str], seen: set[Path]) -> Iterator[str]:
    path = Path(os.path.expanduser(folder)).resolve()
    if path in seen:  # a link has led back
        return
    seen.add(path)
    try:
        names = sorted(os.listdir(path), key=natural_order)
    except OSError:
        yield folder  # and so it is reported
        return
    for name in names:
        inner = os.path.join(folder, name)
        if name.startswith(".") or name in SIDECARS:
            continue
        has_suffix = (path / name).suffix.lower() in DATA_SUFFIXES and not (path / name).is_dir()
        if has_suffix or _is_data(inner):
            yield inner
        elif (path / name).is_dir():
            yield from _data_in(inner, others, seen)
        else:
            others.append(inner)


def _is_data(name: str) -> bool:
    path = Path(os.path.expanduser(name)).absolute()
    try:
        return path.suffix == ".zarr" or _detect(path) is not None
    except Exception:  # it has the signs of a format, and reading it will say what is wrong
        return True


def _as_paths(given: Any) -> list[str]:
    """One path or several as a list."""
    paths = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        paths = list(given)
    if not paths:
        raise ValueError("the list of files is empty; did a pattern match nothing?")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"expected a path or a list of paths, got a {type(given).__name__}; "
            "spec.check takes data that is in memory"
        )
    return [os.fspath(path) for path in paths]
