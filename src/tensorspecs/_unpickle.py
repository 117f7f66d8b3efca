"""The one function that pickles of specs name, and its place on `torch.load`'s allow-list.

Stored files refer to `tensorspecs._unpickle.restore`, so it can never move. This module does not
import torch, which lets the command line answer `--help` at once.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def restore(version: object, kind: object, fields: object, extras: object) -> Any:
    """Rebuild a pickled spec, checking all that it is given."""
    import tensorspecs.containers  # noqa: F401  (registers the built-in kinds)
    from tensorspecs.core.pickling import rebuild

    return rebuild(version, kind, fields, extras)


def allow_in_torch_load() -> None:
    """Let the weights-only loader call `restore`: now, or as soon as torch has been imported."""
    if "torch" in sys.modules:
        sys.modules["torch"].serialization.add_safe_globals([restore])
    else:
        sys.meta_path.insert(0, _AfterTorch())


class _AfterTorch:
    """An import hook that waits for torch and then removes itself."""

    searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            found = find_spec(name)
        finally:
            self.searching = False
        if found is not None and found.loader is not None:
            loader, execute = found.loader, found.loader.exec_module

            def execute_and_allow(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                allow_in_torch_load()

            loader.exec_module = execute_and_allow  # type: ignore[method-assign]
        return found
