"""What `keys`, `values` and `items` return."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from tensorspecs.containers.container import as_key

T = TypeVar("T")


class View(Collection[T]):
    """The keys, values or items of a spec. Iteration is over a snapshot, so edits are safe."""

    def __init__(self, walk: Callable[[], Iterator[T]], of_keys: bool = False) -> None:
        self._walk = walk
        self._of_keys = of_keys

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._walk()))

    def __len__(self) -> int:
        return sum(1 for _ in self._walk())

    def __contains__(self, item: object) -> bool:
        if self._of_keys and isinstance(item, tuple):
            path = as_key(item) or ()
            item = path[0] if len(path) == 1 else path
        return item in list(self._walk())

    def __repr__(self) -> str:
        return repr(list(self))
