"""Nested keys: a string, or tuples of strings to any depth."""

from typing import Any

from tensorspecs.core.errors import Key, dotted

NestedKey = str | tuple[Any, ...]


def as_key(key: object) -> Key | None:
    """A string or nested tuples of strings as one flat tuple; `None` for anything else."""
    if isinstance(key, str):
        return (key,)
    if not (isinstance(key, tuple) and key):
        return None
    parts = [as_key(part) for part in key]
    return None if None in parts else tuple(name for part in parts for name in part or ())


def require_key(key: object) -> Key:
    """`as_key`, raising for what is no key."""
    path = as_key(key)
    if path is None:
        raise TypeError(f"a key is a string or a tuple of strings, got {key!r}")
    return path


def find(spec: Any, path: Key) -> Any:
    """The entry at the end of a path."""
    for depth, name in enumerate(path):
        try:
            if spec is None:
                raise KeyError(name)
            spec = spec._get(name)
        except KeyError:
            place = dotted(path[:depth]) or "the spec"
            keys = list(spec._names()) if spec is not None else []
            raise KeyError(f"{place} has no entry {name!r}; its keys are {keys}") from None
    return spec
