"""Types for the annotations of containers. They have no effect at run time."""

from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from torch import Tensor

from tensorspecs.core.spec import TensorSpec

_IndexItem = int | slice | EllipsisType | None | Tensor | list[Any]
#: What indexes the batch dims of a spec, as opposed to a key.
BatchIndex = _IndexItem | tuple[_IndexItem, ...]


class _HasBatchSize(Protocol):
    @property
    def batch_size(self) -> Any: ...


#: A TensorDict or a tensorclass. Checkers take those for dicts too, as their bases are dynamic.
Batch = TypeVar("Batch", bound=_HasBatchSize)

if TYPE_CHECKING:

    class AnySpec(TensorSpec, Any):  # type: ignore[misc]
        """A spec of a kind that is known only at run time.

        An editor offers the methods of `TensorSpec` with their types. As the class derives from
        `Any`, a checker also accepts `.low` or `.keys()`, and the spec where a Bounded is expected.
        """

        def encode(self, val: Any, **options: Any) -> Any: ...
        def type_check(self, value: Any, *args: Any, **options: Any) -> None: ...

    #: What a key gives. `Any` stands for the rare `None`, for which a caller need not test.
    EntrySpec: TypeAlias = AnySpec | Any
else:
    EntrySpec = Any
