"""The public functions: specs to and from dicts, texts and files."""

import errno
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import torch

from tensorspecs.core.devices import DeviceLike, as_device
from tensorspecs.core.errors import SpecError
from tensorspecs.core.registry import KIND_KEY, VERSION_KEY
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files import robots
from tensorspecs.files.checkpoints import is_checkpoint, read_checkpoint
from tensorspecs.files.errors import MAX_BYTES, VERSION, LoadError, brief, reading
from tensorspecs.files.model_metadata import read_onnx, read_safetensors
from tensorspecs.files.paths import (
    START_BYTES,
    is_replaceable,
    is_safetensors,
    other_format,
    write_bytes,
)
from tensorspecs.files.reader import read_spec
from tensorspecs.files.spaces import translate_spaces
from tensorspecs.files.stats_files import STATS_KEY, is_stats, read_stats, write_stats
from tensorspecs.files.text import as_plain, check_size, dumps, loads, parse_text
from tensorspecs.files.writer import write_spec
from tensorspecs.statistics import Stats

PathLike = str | os.PathLike[str]


def to_dict(spec: TensorSpec) -> dict[str, Any]:
    """Describe a spec with dicts, lists, strings and finite numbers, for JSON, YAML or a config.

    Args:
        spec: A spec of built-in or registered kinds.

    Returns:
        The format's version, the spec's kind and its fields.

    Raises:
        SpecError: If the spec holds something that JSON cannot, or a kind that is not registered.

    Example:
        >>> import tensorspecs as ts
        >>> ts.to_dict(ts.Binary(2))
        {'tensorspecs': 1, 'kind': 'Binary', 'shape': [2], 'dtype': 'int8', 'device': 'cpu'}
    """
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, got {brief(spec)}")
    return {VERSION_KEY: VERSION, **write_spec(spec)}


def from_dict(data: Mapping[str, Any], device: DeviceLike | None = None) -> TensorSpec:
    """Build a spec from a mapping: the result of `to_dict`, or one written by hand.

    A space as Minari or Isaac Lab serializes it is read too.

    Args:
        data: Any mapping, such as a section of a Hydra config.
        device: Replaces the stored devices, as `.to(device)` would.

    Returns:
        A new spec.

    Raises:
        LoadError: If the data describes no spec.

    Example:
        >>> import tensorspecs as ts
        >>> ts.from_dict({"kind": "bounded", "low": 0, "high": "inf", "shape": 3})
        Bounded(low=0, high=inf, shape=(3,), dtype=float32, device=cpu)
    """
    return _read_data(as_plain(data), _optional_device(device))


def to_json(spec: TensorSpec) -> str:
    """Describe a spec in strict JSON.

    Args:
        spec: A spec of built-in or registered kinds.

    Returns:
        The text, with a line for each leaf.

    Raises:
        SpecError: If the spec holds something that JSON cannot, or a kind that is not registered.

    Example:
        >>> import tensorspecs as ts
        >>> print(ts.to_json(ts.Binary(2)))
        {"tensorspecs": 1, "kind": "Binary", "shape": [2], "dtype": "int8", "device": "cpu"}
    """
    text = dumps(to_dict(spec))
    if len(text.encode()) >= MAX_BYTES:
        raise SpecError(
            f"as JSON this spec is over the limit of {MAX_BYTES >> 20} MiB; use torch.save"
        )
    return text


def from_json(text: str | bytes, device: DeviceLike | None = None) -> TensorSpec:
    """Build a spec from JSON: the result of `to_json`, or a text written by hand.

    A space as Minari or Isaac Lab serializes it is read too.

    Args:
        text: The text, or its bytes in UTF-8, UTF-16 or UTF-32.
        device: Replaces the stored devices, as `.to(device)` would.

    Returns:
        A new spec.

    Raises:
        LoadError: If the text describes no spec.

    Example:
        >>> import tensorspecs as ts
        >>> ts.from_json('{"kind": "Categorical", "n": 3}', device="cuda:1")
        Categorical(n=3, shape=(), dtype=int64, device=cuda:1)
    """
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"expected JSON text, got {brief(text)}; use from_dict or load instead")
    return _read_data(loads(text), _optional_device(device))


def save(spec: TensorSpec | Stats, path: PathLike, *, force: bool = False) -> None:
    """Write a spec or statistics as JSON. A file is replaced atomically, never left half written.

    Args:
        spec: A spec of built-in or registered kinds, or what `stats` gives.
        path: The file to create or replace, or a pipe or a device to write into. Symbolic links
            are followed, and `~` is the home folder.
        force: Replace a file even if it is neither empty nor an earlier output of `save`.

    Raises:
        SpecError: If the spec holds something that JSON cannot, or a kind that is not registered.
        FileExistsError: If the file holds something else, and `force` is not given.
        OSError: If the path cannot be written.

    Example:
        >>> import tensorspecs as ts
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ts.save(ts.Binary(2), f"{folder}/spec.json")
        ...     ts.load(f"{folder}/spec.json")
        Binary(shape=(2,), dtype=int8, device=cpu)
    """
    path = os.path.expanduser(os.fsdecode(path))
    is_spec = not isinstance(spec, Stats)
    if not force:
        require_saved(path, is_spec)
    text = write_stats(spec) if isinstance(spec, Stats) else to_json(spec)
    write_bytes(path, f"{text}\n".encode())


def read_file(path: str, device: DeviceLike | None) -> Any:
    """What `load` gives for a file."""
    with reading(path), open(path, "rb") as file:
        return _read_file(file, path, _optional_device(device))


def require_saved(path: str, is_spec: bool = True) -> None:
    """Raise if writing to a path would replace anything but a spec, or statistics, from `save`."""
    if not (os.path.isfile(path) and is_replaceable(path) and os.path.getsize(path)):
        return
    with open(path, "rb") as file, suppress(LoadError):
        check_size(os.path.getsize(path))
        data = loads(file.read())
        if isinstance(data, dict) and data.keys() >= {
            VERSION_KEY,
            KIND_KEY if is_spec else STATS_KEY,
        }:
            return
    what = "spec that was" if is_spec else "statistics that were"
    way_out = "choose another path, or replace it with force=True (--force)"
    raise FileExistsError(errno.EEXIST, f"exists and is no {what} saved; {way_out}", path)


def _read_file(file: IO[bytes], path: str, device: torch.device | None) -> Any:
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read(MAX_BYTES + 1))
    start = file.read(START_BYTES)
    if is_safetensors(start):  # first: its length field can match other signatures
        return read_safetensors(path, device)
    if is_checkpoint(start):
        return read_checkpoint(file, device)
    if name := other_format(start):
        raise LoadError(f"it is {name}")
    if path.lower().endswith(robots.SUFFIXES):
        return robots.read_description(path, device)
    if path.lower().endswith(".onnx"):  # the format has no signature
        file.seek(0)
        return read_onnx(file, device)
    data = _parse_text_file(file, path)
    return read_stats(data) if is_stats(data) else _read_data(data, device)


def _parse_text_file(file: IO[bytes], path: str) -> Any:
    size = file.seek(0, io.SEEK_END)
    check_size(size)
    file.seek(0)
    return parse_text(file.read(size), path)


def _read_data(data: Any, device: torch.device | None) -> TensorSpec:
    return read_spec(translate_spaces(data), device)


def _optional_device(device: DeviceLike | None) -> torch.device | None:
    if device is None:
        return None
    return as_device(device)
