"""The import hook that supplies `torchrl.data.tensor_specs`, here and in spawned workers."""

import sys
from collections.abc import Sequence
from importlib import abc, import_module, util
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from tensorspecs.core import versions
from tensorspecs.interop.torchrl import lenient, pickles, stand_in
from tensorspecs.interop.torchrl.convert import MODULE

#: The modules of `multiprocessing` and of joblib that prepare a spawned worker.
_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")


def install(portable: bool = False) -> None:
    """Make TorchRL build and use the specs of tensorspecs, in this process and its workers.

    Call it before anything imports `torchrl.data`. A later call can only turn `portable` on. No
    file is written.

    Args:
        portable: Pickle specs as TorchRL does, so that checkpoints open without tensorspecs. A
            spec that TorchRL cannot express then cannot be pickled.

    Raises:
        RuntimeError: If it is too late, or TorchRL's release is not supported. Nothing has
            changed then.
    """
    switch = next((finder for finder in sys.meta_path if isinstance(finder, _Switch)), None)
    if switch is None:
        if MODULE in sys.modules:
            raise RuntimeError(
                "TorchRL has already loaded its own specs; call install() before importing "
                "torchrl.data or torchrl.envs, or run python -m tensorspecs.interop.torchrl SCRIPT"
            )
        versions.require_torchrl_for_switch()
        switch = _Switch()
        sys.meta_path.insert(0, switch)
        for name in _SPAWNERS:
            if util.find_spec(name.partition(".")[0]) is not None:
                _pass_on_to_workers(switch, import_module(name))
    if portable:
        switch.portable = True
        pickles.write_torchrl_pickles()
        if MODULE in sys.modules:
            pickles.take_torchrl_names()


class _Switch(abc.MetaPathFinder, abc.Loader):
    """Supplies the module of specs, and finds the modules whose calls of specs are lenient."""

    portable = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == MODULE:
            return ModuleSpec(name, self)
        found = PathFinder.find_spec(name, path) if name in lenient.CALLERS else None
        if found is not None and found.origin is not None:
            found.loader = _RedirectingLoader(name, found.origin)
        return found

    def exec_module(self, module: ModuleType) -> None:
        stand_in.add_private_attributes()
        lenient.add_methods()
        pickles.accept_torchrl_pickles()
        vars(module).update(stand_in.names())
        if self.portable:
            pickles.take_torchrl_names()

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self.portable,)


class _RedirectingLoader(SourceFileLoader):
    """Changes the code in memory only, after Python has read or written its cache."""

    def get_code(self, fullname: str) -> CodeType | None:
        code = super().get_code(fullname)
        return code and lenient.redirect(code, lenient.CALLERS[fullname])


def _pass_on_to_workers(switch: _Switch, spawner: Any) -> None:
    """A spawned worker unpickles its preparation data first, before it imports any user code.

    The function that gathers that data is undocumented, but there is no public hook so early.
    """
    gather = spawner.get_preparation_data

    def gather_with_switch(*arguments: Any, **options: Any) -> Any:
        return gather(*arguments, **options) | {"tensorspecs": switch}

    spawner.get_preparation_data = gather_with_switch
