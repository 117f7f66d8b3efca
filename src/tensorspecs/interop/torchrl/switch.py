"""The switch: it supplies `torchrl.data.tensor_specs`, here and in spawned workers.

Under it, a program that TorchRL runs rightly gives the same result. So it gives TorchRL's kinds the
methods of the modules beside this one, for the whole process.
"""

import enum
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import abc, import_module, util
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from tensorspecs import containers, kinds, legacy
from tensorspecs.containers.mapping import CUSTOM_WALKS
from tensorspecs.core import versions
from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.dtypes import RANGES
from tensorspecs.interop.torchrl import encoding, envs, pickles, samples, sharing, structure, values
from tensorspecs.interop.torchrl.convert import MODULE

#: The modules of `multiprocessing` and of joblib that prepare a spawned worker.
_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn")


def install(portable: bool = False) -> None:
    """Make TorchRL build and use the specs of tensorspecs, in this process and its workers.

    Call it before anything imports `torchrl.data`. A later call can only turn `portable` on. No
    file is written.

    Args:
        portable: Refuse to pickle a spec that TorchRL cannot express, so that every checkpoint
            opens without tensorspecs. All others are pickled as TorchRL's in any case.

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
        _change_classes()
        switch = _Switch()
        sys.meta_path.insert(0, switch)
        for name in _SPAWNERS:
            if util.find_spec(name.partition(".")[0]) is not None:
                _pass_on_to_workers(switch, import_module(name))
    if portable:
        switch.portable = True
        pickles.refuse_what_torchrl_lacks()


def _change_classes() -> None:
    from tensordict.base import _NESTED_TENSORS_AS_LISTS

    changes = [
        (cls, name, value)
        for module in (envs, pickles, sharing, structure, values)
        for cls, attributes in module.ATTRIBUTES.items()
        for name, value in attributes.items()
    ]
    for methods in (encoding.METHODS, samples.METHODS, values.METHODS):
        for (name, *parameters), by_class in methods.items():
            for cls, theirs in by_class.items():
                changes.append((cls, name, _by_arguments(getattr(cls, name), theirs, parameters)))
    for cls, name, value in changes:  # only now, so that each has found our own method
        setattr(cls, name, value)
    kinds.Bounded.low.__class__ = kinds.Bounded.high.__class__ = structure.TruncatedBound
    # With this `is_leaf`, TorchRL asks for the members of stacks.
    CUSTOM_WALKS[id(_NESTED_TENSORS_AS_LISTS)] = structure.walk_into_stacks


def _by_arguments(
    ours: Callable[..., Any], theirs: Callable[..., Any], parameters: list[str]
) -> Callable[..., Any]:
    """A method that gives TorchRL's result, unless it gets more than TorchRL's `parameters`."""
    count, names = len(parameters), frozenset(parameters)

    @wraps(ours)
    def method(spec: Any, *arguments: Any, **options: Any) -> Any:
        if arguments[count:] or (options and not names.issuperset(options)):
            return ours(spec, *arguments, **options)
        return theirs(spec, *arguments, **options)

    return method


class _NoDefault(enum.Enum):
    NO_DEFAULT = 1


class _Switch(abc.MetaPathFinder, abc.Loader):
    """Supplies the module of specs, and finds the modules in which functions are wrapped."""

    portable = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == MODULE:
            return ModuleSpec(name, self)
        if name not in envs.WRAPPERS:
            return None
        found = PathFinder.find_spec(name, path)
        if found is not None and found.origin is not None:
            found.loader = _WrappingLoader(name, found.origin)
        return found

    def exec_module(self, module: ModuleType) -> None:
        for part in (kinds, containers, legacy):  # old pickles use the legacy names
            vars(module).update({name: getattr(part, name) for name in part.__all__})
        vars(module).update(
            DEVICE_TYPING=DeviceLike,
            NO_DEFAULT_RL=_NoDefault.NO_DEFAULT,
            _minmax_dtype=RANGES.__getitem__,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that unpickles the switch installs it."""
        return install, (self.portable,)


class _WrappingLoader(SourceFileLoader):
    """Wraps functions of one of TorchRL's modules, before any other module can import them."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for path, wrap in envs.WRAPPERS[module.__name__].items():
            class_name, _, name = path.rpartition(".")
            owner = getattr(module, class_name) if class_name else module
            setattr(owner, name, wrap(getattr(owner, name)))


def _pass_on_to_workers(switch: _Switch, spawner: Any) -> None:
    """Add the switch to the data that a spawned worker unpickles before it imports user code.

    The function that gathers that data is undocumented, but there is no public hook so early.
    """
    gather = spawner.get_preparation_data

    def gather_with_switch(*arguments: Any, **options: Any) -> Any:
        return gather(*arguments, **options) | {"tensorspecs": switch}

    spawner.get_preparation_data = gather_with_switch
