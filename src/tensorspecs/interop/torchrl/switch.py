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
from tensorspecs.interop.torchrl.portable import rename_classes, write_torchrl_pickles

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

    Example:
        It must come first in a program, so this example starts a new one.

        >>> import subprocess, sys
        >>> program = '''
        ... from tensorspecs.interop.torchrl import install
        ... install()
        ... from torchrl.data import Bounded
        ... print(Bounded)
        ... '''
        >>> print(subprocess.check_output([sys.executable, "-c", program], text=True).strip())
        <class 'tensorspecs.kinds.bounded.Bounded'>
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
        write_torchrl_pickles()
        if MODULE in sys.modules:
            rename_classes()


class _Switch(abc.MetaPathFinder, abc.Loader):
    """Supplies the module of specs, and finds the modules whose calls of specs are lenient."""

    portable = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == MODULE:
            return ModuleSpec(name, self)
        if name not in lenient.CALLERS:
            return None
        found = PathFinder.find_spec(name, path)
        if found is not None and found.origin is not None:
            found.loader = _RedirectingLoader(name, found.origin)
        return found

    def exec_module(self, module: ModuleType) -> None:
        for additions in (stand_in.ATTRIBUTES, lenient.ATTRIBUTES, pickles.ATTRIBUTES):
            for cls, attributes in additions.items():
                for name, value in attributes.items():
                    setattr(cls, name, value)
        stand_in.add_walk_into_stacks()
        vars(module).update(stand_in.module_contents())
        if self.portable:
            rename_classes()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that unpickles the switch installs it."""
        return install, (self.portable,)


class _RedirectingLoader(SourceFileLoader):
    """Makes a module's calls of specs lenient: in memory only, so Python's cache is unchanged."""

    def get_code(self, fullname: str) -> CodeType | None:
        code = super().get_code(fullname)
        if code is None:
            return None
        return lenient.redirect(code, lenient.CALLERS[fullname])


def _pass_on_to_workers(switch: _Switch, spawner: Any) -> None:
    """Add the switch to the data that a spawned worker unpickles before it imports user code.

    The function that gathers that data is undocumented, but there is no public hook so early.
    """
    gather = spawner.get_preparation_data

    def gather_with_switch(*arguments: Any, **options: Any) -> Any:
        return gather(*arguments, **options) | {"tensorspecs": switch}

    spawner.get_preparation_data = gather_with_switch
