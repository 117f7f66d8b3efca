"""Where the classes and functions that stored pickles name are found today.

A pickle names a class by its module. So whatever a released version could pickle gets a line here
when it is moved or renamed. If its attributes change too, its `__setstate__` reads the old ones.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

#: The old path and the present one, both below `tensorspecs`.
MOVED = {
    "_unpickle.restore": "core.pickling.restore",
    "audit.array_stats.ArrayStats": "_moved.Attributes",
    "audit.datasets.check_dataset": "datasets.check_dataset",
    "audit.differences.Diff": "compare.Diff",
    "audit.differences.Difference": "compare.Difference",
    "audit.differences.diff": "compare.diff",
    "audit.inference.infer": "datasets.infer",
    "audit.moments.Moments": "_moved.Attributes",
    "audit.quantiles.Sketch": "statistics.quantiles.Sketch",
    "audit.statistics.Stats": "statistics.Stats",
    "audit.statistics.stats": "datasets.stats",
    "audit.unusual.Unusual": "statistics.stats.Unusual",
    "containers.lazy.check_no_exclusive_keys": "containers.check_no_exclusive_keys",
    "containers.lazy.consolidate_spec": "containers.consolidate_spec",
    "containers.lazy.contains_lazy_spec": "containers.contains_lazy_spec",
    "core.within.Within": "core.masks.Within",
    "files.storing.load": "loading.load",
}


class Attributes:
    """Stands for a class that is gone. The object that holds it reads the old attributes."""


def install() -> None:
    """Let each old module look up its former names in the table. One that is gone is made anew.

    An old module that still exists must have been imported by now, or it would be hidden.
    """
    # Python imports a module's package first, and this one is gone.
    sys.modules["tensorspecs.audit"] = ModuleType("tensorspecs.audit")
    for path in MOVED:
        old_module = path.rpartition(".")[0]
        name = f"tensorspecs.{old_module}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = partial(_find, old_module)


def _find(old_module: str, name: str) -> object:
    path = MOVED.get(f"{old_module}.{name}")
    if path is None:
        raise AttributeError(f"module 'tensorspecs.{old_module}' has no attribute {name!r}")
    module, _, new_name = path.rpartition(".")
    return getattr(import_module(f"tensorspecs.{module}"), new_name)
