"""Files of `torch.save`: loading them without running code, and replacing their stand-ins."""

import io
import re
from collections.abc import Callable
from importlib import import_module
from operator import is_
from types import FunctionType
from typing import IO, Any

import torch
from torch import Tensor

from tensorspecs.core import versions
from tensorspecs.core.devices import HOST
from tensorspecs.core.pickling import restore
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.checkpoints import torchrl
from tensorspecs.files.checkpoints.dry_run import PICKLE_STARTS, ZIP_START, DryRun, dry_run_file
from tensorspecs.files.checkpoints.stand_ins import NUMPY, StandIn, allowing, as_ndarray
from tensorspecs.files.errors import LoadError, located

_RESTORE = f"{restore.__module__}.{restore.__name__}"
_ALLOWED = [(restore, _RESTORE), *torchrl.STAND_INS, *NUMPY]


def is_checkpoint(start: bytes) -> bool:
    """Whether a file with these first bytes is an archive or a pickle rather than text."""
    return start.startswith((ZIP_START, *PICKLE_STARTS))


def read_checkpoint(file: IO[bytes], device: torch.device | None) -> Any:
    """All that a `torch.save` file holds, with TorchRL's specs as ours."""
    size = file.seek(0, io.SEEK_END)
    dry_run = dry_run_file(file, size)
    if any(name.startswith("tensordict.") for name in dry_run.names):
        import_module("tensordict")  # which puts its classes on torch's allow-list
    if dry_run.names & torchrl.KINDS.keys():
        return _read_with_torchrl_specs(file, dry_run, device, size)
    if _RESTORE not in dry_run.names and not dry_run.has_module_state:
        _load(file, dry_run, "meta")  # if torch refuses it, that is the more useful error
        raise LoadError("this torch.save file holds no spec; open it with torch.load")
    return _Resolver(device).resolve(_load(file, dry_run, device))


def _read_with_torchrl_specs(
    file: IO[bytes], dry_run: DryRun, device: torch.device | None, size: int
) -> Any:
    """Load to the CPU, where the specs are converted whatever device they were saved from.

    If the checkpoint's other tensors belong on another device, it is then loaded a second time.
    """
    locations: set[str] = set()
    specs: list[TensorSpec] = []

    def to_host(storage: Any, location: str) -> Any:
        locations.add(location)
        return storage

    def convert(stored: StandIn) -> Any:
        specs.append(converter.spec(stored))
        return specs[-1]

    payloads = _Resolver(device, lambda stored: converter.spec(stored))
    converter: torchrl.Converter = torchrl.Converter(device, size, payloads.resolve)
    resolver = _Resolver(device, convert)
    content = resolver.resolve(_load(file, dry_run, to_host))
    belongs_on_cpu = device == HOST or (device is None and locations <= {"cpu"})
    if belongs_on_cpu or not resolver.saw_device:
        return content
    del content, resolver  # free the first copy of the tensors
    return _Resolver(device, lambda _: specs.pop(0)).resolve(_load(file, dry_run, device))


def _load(file: IO[bytes], dry_run: DryRun, map_location: Any) -> Any:
    file.seek(0)
    try:
        with allowing(entry for entry in _ALLOWED if entry[1] in dry_run.names):
            return torch.load(file, map_location, weights_only=True, mmap=False)
    except LoadError:
        raise
    except Exception as error:  # torch has no one exception for a bad file
        raise _explain(error, dry_run) from error


def _explain(error: Exception, dry_run: DryRun) -> LoadError:
    text = str(error)
    refused = re.search(r"GLOBAL (\S+)", text)
    if refused:
        name = refused[1]
        if f"builtins.{name}" in dry_run.names:  # torch's message leaves this module out
            name = f"builtins.{name}"
        if name.startswith("tensordict.") and not versions.has("TensorDict in checkpoint"):
            needs = versions.needs("TensorDict in checkpoint")
            return LoadError(f"it holds data of tensordict's, which {needs}", dry_run.key_of(name))
        return LoadError(
            f"it asks for {name}, which is no spec, tensor or plain value, and could run code; "
            "if you trust it, allow it with torch.serialization.add_safe_globals",
            dry_run.key_of(name),
        )
    if "map_location" in text or "restore data location" in text:
        return LoadError('its tensors are for a device that this machine lacks; pass device="cpu"')
    if isinstance(error, ValueError | TypeError):
        return located(error)
    detail = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return LoadError(f"torch cannot read it: {detail or type(error).__name__}")


class _Resolver:
    """Replaces the stand-ins in freshly loaded objects, in place wherever that is possible."""

    def __init__(
        self, device: torch.device | None, convert: Callable[[StandIn], Any] | None = None
    ) -> None:
        #: Whether there was a tensor or a spec outside TorchRL's specs.
        self.saw_device = False
        self._device = device
        self._convert = convert
        #: By id, each original and what replaces it.
        self._memo: dict[int, tuple[Any, Any]] = {}

    def resolve(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = value, value  # for an object that holds itself
            try:
                self._memo[id(value)] = value, self._replace(value)
            except Exception as error:
                raise located(error) from error.__cause__
        return self._memo[id(value)][1]

    def _replace(self, value: Any) -> Any:
        if isinstance(value, StandIn):
            if value.name in torchrl.KINDS and self._convert:
                return self._convert(value)
            array = as_ndarray(value)
            if array is None:
                raise LoadError(f"it holds a {value.name} that is part of no spec or array")
            return array
        if isinstance(value, type) and issubclass(value, StandIn):
            raise LoadError(f"it holds {value.name} itself, which is code rather than data")
        if isinstance(value, tuple):
            items = [self._resolve_item(position, item) for position, item in enumerate(value)]
            if all(map(is_, items, value)):
                return value
            return getattr(value, "_make", tuple)(items)  # a named tuple has `_make`
        if isinstance(value, list | dict):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in list(pairs):
                value[key] = self._resolve_item(key, item)
        if hasattr(value, "__dict__") and not isinstance(value, type | FunctionType):
            self.resolve(vars(value))
        self.saw_device |= isinstance(value, Tensor | TensorSpec)
        if isinstance(value, TensorSpec):
            return value.to(self._device)
        return value

    def _resolve_item(self, key: object, value: Any) -> Any:
        try:
            return self.resolve(value)
        except LoadError as error:
            raise located(error, str(key)) from error.__cause__
