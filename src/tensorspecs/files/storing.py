"""The public functions: specs to and from dicts, texts and files."""

import io
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from tensorspecs.core.devices import DeviceLike, as_device
from tensorspecs.core.errors import SpecError
from tensorspecs.core.registry import VERSION_KEY
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.checkpoints import is_checkpoint, read_checkpoint
from tensorspecs.files.errors import LoadError, brief
from tensorspecs.files.limits import MAX_BYTES, VERSION
from tensorspecs.files.plain import as_plain
from tensorspecs.files.reader import read_spec
from tensorspecs.files.spaces import in_our_terms
from tensorspecs.files.text import check_size, dumps, loads
from tensorspecs.files.writer import write_spec

PathLike = str | os.PathLike[str]


def to_dict(spec: TensorSpec) -> dict[str, Any]:
    """The spec as dicts, lists, strings and finite numbers, for JSON, YAML or a config.

    Raises:
        SpecError: If the spec holds something that would not come back.

    Example:
        >>> from tensorspecs import Categorical
        >>> to_dict(Categorical(3))["n"]
        3
    """
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"expected a spec, got {brief(spec)}")
    return {VERSION_KEY: VERSION, **write_spec(spec)}


def from_dict(data: Mapping[str, Any], device: DeviceLike | None = None) -> TensorSpec:
    """The spec that `to_dict` described, or that a person, Minari or Isaac Lab did.

    Args:
        data: Any mapping, such as a section of a Hydra config.
        device: Replaces the stored devices, which are then never looked at.

    Raises:
        LoadError: If the data describes no spec.

    Example:
        >>> from_dict({"kind": "bounded", "low": 0, "high": "inf", "shape": 3})
        Bounded(low=0, high=inf, shape=(3,), dtype=float32, device=cpu)
    """
    return _read(as_plain(data), device)


def to_json(spec: TensorSpec) -> str:
    """The spec as strict JSON, with a line for each leaf.

    Raises:
        SpecError: If the spec holds something that would not come back.
    """
    text = dumps(to_dict(spec))
    if len(text.encode()) >= MAX_BYTES:
        raise SpecError(
            f"as JSON this spec is over the limit of {MAX_BYTES >> 20} MiB; use torch.save"
        )
    return text


def from_json(text: str | bytes, device: DeviceLike | None = None) -> TensorSpec:
    """The spec in a JSON text, which `to_json`, a person, Minari or Isaac Lab wrote.

    Args:
        text: The text, or its bytes in UTF-8, UTF-16 or UTF-32.
        device: Replaces the stored devices, which are then never looked at.

    Raises:
        LoadError: If the text describes no spec.
    """
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"expected JSON text, got {brief(text)}; use from_dict or load instead")
    return _read(loads(text), device)


def save(spec: TensorSpec, path: PathLike) -> None:
    """Write the spec as a JSON file. Whatever happens, the path holds the old file or the new one.

    Raises:
        SpecError: If the spec holds something that would not come back.
    """
    content = f"{to_json(spec)}\n".encode()
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device is not replaced
        Path(path).write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".tensorspecs-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()


def load(path: PathLike, device: DeviceLike | None = None) -> Any:
    """The spec in a file, whose format is told from its content. No code from it is ever run.

    Args:
        path: A JSON file of `save`, Minari or Isaac Lab; or a `torch.save` file that holds specs
            of this library or of TorchRL.
        device: Replaces the stored devices, which are then never looked at.

    Returns:
        The spec; for a checkpoint, all that it holds, with its specs converted.

    Raises:
        LoadError: If the file cannot be read, or describes no spec.
    """
    source, target = os.fsdecode(path), _target(device)
    try:
        with open(source, "rb") as file:
            return _read_file(file, target)
    except OSError as error:
        raise LoadError(f"cannot read it: {error.strerror or error}", source=source) from error
    except LoadError as error:
        error.source = source
        raise


def _read_file(file: IO[bytes], device: torch.device | None) -> Any:
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read(MAX_BYTES + 1))
    if is_checkpoint(file.read(4)):
        return read_checkpoint(file, device)
    size = file.seek(0, io.SEEK_END)
    check_size(size)
    file.seek(0)
    return from_json(file.read(size), device)


def _read(data: Any, device: DeviceLike | None) -> TensorSpec:
    spec: TensorSpec = read_spec(in_our_terms(data), _target(device))
    return spec


def _target(device: DeviceLike | None) -> torch.device | None:
    return None if device is None else as_device(device)
