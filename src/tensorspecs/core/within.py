"""The mask of a Bounded or an Unbounded: limits for one call."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Within:
    """Limits on a Bounded or an Unbounded for one call, given wherever a category takes a mask.

    They are intersected with the spec's bounds. An element that they leave without a value, as a
    limit of NaN does, is like a mask row that allows nothing.

    Args:
        low: The least allowed value, or `None` for no limit. A tensor, array or list broadcasts to
            the spec's shape, behind any leading dims, which are batch dims.
        high: The greatest allowed value, likewise.

    Example:
        >>> import tensorspecs as ts
        >>> cash = torch.tensor([3.0, 50.0])
        >>> ts.Bounded(0, 10, ()).project(torch.tensor([20.0, 20.0]), mask=ts.Within(high=cash))
        tensor([ 3., 10.])
    """

    low: Any = None
    high: Any = None

    def _parts(self) -> list[Any]:
        return [self.low, self.high]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # A TensorDict asks for `numpy` before it wraps an object as data without batch dims.
            if name == "numpy" and not all(map(is_number, self._parts())):
                raise TypeError(
                    "a TensorDict would not index or shuffle the limits of a Within with its rows; "
                    "store the tensors, and make the Within from them where you need it"
                )
            raise AttributeError(f"a Within has no attribute {name!r}")


@dataclass(frozen=True, eq=False)
class PartlyWithin(Within):
    """Limits that hold only where `applies` is true, such as outside padding."""

    applies: Tensor | None = None

    def _parts(self) -> list[Any]:
        return [self.low, self.high, self.applies]


def is_number(limit: Any) -> bool:
    """Whether a limit is a single number or `None`, rather than an array."""
    return limit is None or isinstance(limit, (int, float))
