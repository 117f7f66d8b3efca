"""The import hook that supplies `torchrl.data.tensor_specs`, here and in spawned workers."""

import multiprocessing.spawn
import sys
from collections.abc import Sequence
from importlib import abc, metadata
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensorspecs.core.optional import missing
from tensorspecs.interop.torchrl import stand_in

MODULE = "torchrl.data.tensor_specs"
#: The releases of TorchRL, as major and minor version, whose own tests were run with the switch.
TESTED = ("0.15",)


def install() -> None:
    """Make TorchRL build and use the specs of tensorspecs, in this process and its workers.

    Call it before anything imports `torchrl.data`. Calling it again does nothing. No file is
    written.

    Raises:
        RuntimeError: If it is too late, or TorchRL's release is not a tested one. Nothing has
            changed then.
    """
    if any(isinstance(finder, _Supplier) for finder in sys.meta_path):
        return
    if MODULE in sys.modules:
        raise RuntimeError(
            "TorchRL has already loaded its own specs; call install() before importing "
            "torchrl.data or torchrl.envs, or run python -m tensorspecs.interop.torchrl SCRIPT"
        )
    try:
        version = metadata.version("torchrl")
    except metadata.PackageNotFoundError:
        raise missing("torchrl", "torchrl") from None
    if ".".join(version.split(".")[:2]) not in TESTED:
        raise RuntimeError(
            f"the switch is tested with TorchRL {', '.join(TESTED)}, but {version} is installed; "
            "install a tested release, or convert specs with from_torchrl and to_torchrl"
        )
    sys.meta_path.insert(0, _Supplier())
    _pass_on_to_workers()


class _Supplier(abc.MetaPathFinder, abc.Loader):
    """Finds and loads the one module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == MODULE else None

    def exec_module(self, module: ModuleType) -> None:
        stand_in.add_private_attributes()
        vars(module).update(stand_in.names())


class _Activation:
    """Calls `install` when it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


def _pass_on_to_workers() -> None:
    """A spawned worker unpickles its preparation data first, before it imports any user code.

    The function that gathers that data is undocumented, but there is no public hook so early.
    """
    gather = multiprocessing.spawn.get_preparation_data

    def gather_with_switch(name: str) -> dict[str, Any]:
        return gather(name) | {"tensorspecs": _Activation()}

    multiprocessing.spawn.get_preparation_data = gather_with_switch
