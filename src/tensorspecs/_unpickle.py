"""The one function that pickles of specs name, and its place on `torch.load`'s allow-list.

Stored files refer to `tensorspecs._unpickle.restore`, so it can never move. This module does not
import torch, which lets the command line answer `--help` at once.
"""

import sys
from typing import Any


def restore(version: object, kind: object, fields: object, extras: object) -> Any:
    """Rebuild a pickled spec, checking all that it is given."""
    import tensorspecs.containers  # noqa: F401  (registers the built-in kinds)
    from tensorspecs.core.pickling import rebuild

    return rebuild(version, kind, fields, extras)


def allow_in_torch_load() -> None:
    """Let the weights-only loader call `restore`: now, or as soon as torch is imported."""
    if not _try_to_allow():
        sys.meta_path.insert(0, _TorchWatcher())


def _try_to_allow() -> bool:
    serialization = sys.modules.get("torch.serialization")
    add_safe_globals = getattr(serialization, "add_safe_globals", None)
    if add_safe_globals is None:
        return False
    add_safe_globals([restore])
    return True


class _TorchWatcher:
    """Is told of every import, and takes part in none. It leaves once torch has an allow-list.

    Torch has no way to register a function before it is imported. It imports hundreds of its
    modules after `torch.serialization`, so this is called in time.
    """

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name.startswith("torch.") and _try_to_allow():
            # A new list, as the import that called this is still looping over the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
