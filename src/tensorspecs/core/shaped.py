"""Every shape method, written once over the rebatch primitive."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from tensorspecs.core.declared import Declared
from tensorspecs.core.errors import DimError, SpecError
from tensorspecs.core.indexing import ALL, Index
from tensorspecs.core.printing import kind_of
from tensorspecs.core.reshaping import Expand, Regroup, Reshaping, infer
from tensorspecs.core.shapes import ShapeLike, as_dim, as_shape, as_sizes

F = TypeVar("F", bound=Callable[..., Any])


class Shaped(Declared):
    """A spec that is shaped like its samples: each method mirrors the one of `Tensor`."""

    #: How many trailing dims make up one value. No shape operation changes them.
    event_dims: ClassVar[int] = 0

    SPEC_HANDLED_FUNCTIONS: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}

    @property
    def _event_dims(self) -> int:
        return self.event_dims

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    def ndimension(self) -> int:
        """The number of dims."""
        return len(self.shape)

    def _rebatch(self, op: Reshaping) -> Self:
        """The rebatch primitive: one operation on the batch dims of every parameter and child."""
        twin = self._copy()
        state = twin.__dict__
        if op.old and len(op.old) > len(twin.shape) - twin._event_dims:
            raise DimError(
                f"this would change the last dim of a {kind_of(self)} of shape "
                f"{tuple(self.shape)}, which holds one whole value; use the dims before it"
            )
        if "shape" in state:
            state["shape"] = op.shape(state["shape"])
        for field in self._child_fields:
            change = (lambda child: child._rebatch(op)) if field.batched else _clone
            state[field.slot] = field.map(state[field.slot], change)
        return twin

    def expand(self, *shape: ShapeLike) -> Self:
        """Add leading dims or grow dims of size 1, at no cost. A size of -1 makes a dim dynamic."""
        return self._rebatch(Expand(self.shape, as_shape(shape[0] if len(shape) == 1 else shape)))

    def reshape(self, *shape: ShapeLike) -> Self:
        """The same elements in another shape.

        One size of -1 is worked out; in a spec with dynamic dims, -1 stands for those instead.
        """
        sizes = as_sizes(shape[0] if len(shape) == 1 else shape)
        return self._rebatch(Regroup.reshape(self.shape, as_shape(sizes)))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge the dims from `start_dim` to `end_dim`, both included."""
        start, end = (as_dim(dim, max(self.ndim, 1)) for dim in (start_dim, end_dim))
        if start > end:
            raise DimError(f"start_dim {start_dim} comes after end_dim {end_dim}")
        merged = self.shape[start : end + 1]
        size = -1 if -1 in merged else math.prod(merged)
        return self._rebatch(Regroup.replace(self.shape, start, end + 1, as_shape(size)))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """Split one dim into several."""
        dim = as_dim(dim, self.ndim)
        if self.shape[dim] == -1 or not len(sizes):
            raise SpecError(f"cannot split dim {dim} of {tuple(self.shape)} into {tuple(sizes)}")
        split = infer(self.shape[dim : dim + 1], as_sizes(sizes))
        return self._rebatch(Regroup.replace(self.shape, dim, dim + 1, split))

    def squeeze(self, dim: ShapeLike | None = None) -> Self:
        """Remove dims of size 1: the given ones, or all batch dims."""
        dims: Sequence[int] = range(self.ndim - self._event_dims)
        if dim is not None:
            dims = [as_dim(d, max(self.ndim, 1)) for d in as_sizes(dim)]
        return self._rebatch(Regroup.squeeze(self.shape, dims))

    def unsqueeze(self, dim: int) -> Self:
        """Insert a dim of size 1."""
        dim = as_dim(dim, self.ndim + 1)
        batch_dims = self.ndim - self._event_dims
        if all(size == 1 for size in self.shape[batch_dims:]):
            dim = min(dim, batch_dims)  # the same result, and a one-element value stays last
        return self._rebatch(Regroup.replace(self.shape, dim, dim, (1,)))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """The specs along one dim."""
        dim = as_dim(dim, self.ndim)
        if self.shape[dim] == -1 or dim >= self.ndim - self._event_dims:
            raise DimError(f"dim {dim} of {tuple(self.shape)} is not a batch dim of fixed size")
        return tuple(self._index((*[ALL] * dim, i)) for i in range(self.shape[dim]))

    def make_neg_dim(self, dim: int) -> None:
        """Make one dim dynamic, in place."""
        dim = as_dim(dim, self.ndim)
        self._become(self.expand(*self.shape[:dim], -1, *self.shape[dim + 1 :]))

    def _become(self, other: Self) -> None:
        """Take over the declared state of a derived spec."""
        for field in self._fields.values():
            self.__dict__[field.slot] = other.__dict__[field.slot]

    def __getitem__(self, index: Any) -> Self:
        return self._index(index)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind(0))

    def _index(self, index: Any) -> Self:
        return self._rebatch(Index(self.shape, index, self._event_dims))

    @classmethod
    def implements_for_spec(cls, torch_function: Callable[..., Any]) -> Callable[[F], F]:
        """A decorator that says what a torch function does when it is given specs."""

        def register(implementation: F) -> F:
            cls.SPEC_HANDLED_FUNCTIONS[torch_function] = implementation
            return implementation

        return register

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        implementation = cls.SPEC_HANDLED_FUNCTIONS.get(func)
        return NotImplemented if implementation is None else implementation(*args, **kwargs or {})


def _clone(spec: Shaped) -> Shaped:
    return spec.clone()


@Shaped.implements_for_spec(torch.squeeze)
def _squeeze(input: Shaped, dim: int | None = None) -> Shaped:
    return input.squeeze(dim)


@Shaped.implements_for_spec(torch.unsqueeze)
def _unsqueeze(input: Shaped, dim: int) -> Shaped:
    return input.unsqueeze(dim)


@Shaped.implements_for_spec(torch.index_select)
def _index_select(input: Shaped, dim: int, index: Tensor) -> Shaped:
    if index.ndim > 1 or index.dtype is torch.bool or bool((index < 0).any()):
        raise DimError("index_select takes a vector of ints that are not negative")
    return input._index((*[ALL] * as_dim(dim, input.ndim), index.reshape(-1)))
