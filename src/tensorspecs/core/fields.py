"""Fields, with which a kind declares its state. `Param`, for tensors, is in `params.py`."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from tensorspecs.core.errors import map_entries

if TYPE_CHECKING:
    from tensorspecs.core.spec import TensorSpec

T = TypeVar("T")

#: The default of a field that has none.
REQUIRED: Any = object()


class Field:
    """One declared piece of a spec's state. Copying, comparing and saving loop over these."""

    name: str
    #: The instance attribute that holds the value.
    slot: str

    def __init__(self, default: Any = REQUIRED, compare: bool = True) -> None:
        self.default = default
        self.compare = compare

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.slot = name

    def read(self, value: Any) -> Any:
        """The value to store for input from a caller or a file, which may be anything."""
        return value

    def same(self, a: Any, b: Any) -> bool:
        """Whether two stored values are equal."""
        return same_value(a, b)

    def is_default(self, value: Any) -> bool:
        """Whether the value is the default, and so is left out of the repr and of files."""
        return self.default is not REQUIRED and self.same(value, self.default)


class _Attribute(Field, Generic[T]):
    """A field that type checkers see as an attribute of type `T`."""

    if TYPE_CHECKING:  # at run time the instance's own attribute is found first

        @overload
        def __get__(self, spec: None, owner: type) -> Self: ...
        @overload
        def __get__(self, spec: object, owner: type) -> T: ...
        def __get__(self, spec: object, owner: type) -> Any: ...
        def __set__(self, spec: object, value: Any) -> None: ...


class Static(_Attribute[T]):
    """Declares a plain value of a kind, such as a count or a flag.

    Moves, casts and shape operations leave it alone. It is printed, compared and saved.

    Args:
        read: Turns what a caller or a file gives into the value, or raises. `int`, `float`,
            `bool` and `str` check the type rather than convert it. The value should be immutable.
        default: The value when none is given.
        compare: Whether the value counts for equality.

    Example:
        >>> import tensorspecs as ts
        >>> class Sensor(ts.Unbounded):
        ...     rate = ts.Static(int, default=30)
        >>> spec = Sensor((3,))
        >>> spec.rate = 60
        >>> spec.expand(8, 3)
        Sensor(rate=60, shape=(8, 3), dtype=float32, device=cpu)
    """

    def __init__(
        self, read: Callable[[Any], T], *, default: Any = REQUIRED, compare: bool = True
    ) -> None:
        super().__init__(default, compare)
        self.reader = read

    def read(self, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        accepted = _ACCEPTED_TYPES.get(self.reader)
        if accepted is not None:
            if getattr(value, "ndim", None) == 0:
                value = value.item()
            if not isinstance(value, accepted) or isinstance(value, bool) != (accepted is bool):
                raise TypeError(f"{self.name} must be {self.reader.__name__}, got {value!r:.60}")
        return self.reader(value)


#: The readers that check the type of a value rather than convert it, with what each accepts.
_ACCEPTED_TYPES: dict[object, Any] = {int: int, float: (int, float), bool: bool, str: str}


class Child(_Attribute[T]):
    """Other specs: one, a list of them, or a dict of them by name. A missing one is `None`.

    Args:
        form: `list`, `dict`, or `None` for a single spec.
        batched: Whether the children's shapes start with their parent's, so that shape
            operations reach them. If not, they describe one element of the parent.
        default: The value when none is given.
    """

    def __init__(
        self, form: type | None = None, *, batched: bool = True, default: Any = REQUIRED
    ) -> None:
        super().__init__(default)
        self.form = form
        self.batched = batched

    def read(self, value: Any) -> Any:
        from tensorspecs.core.spec import TensorSpec

        if self.form is dict and isinstance(value, Mapping):
            value = dict(value)
            if not all(isinstance(key, str) for key in value):
                raise TypeError(f"the keys of {self.name} must be strings, got {list(value)!r:.60}")
        elif self.form is list and isinstance(value, (list, tuple)):
            value = list(value)
        elif self.form is not None:
            raise TypeError(f"{self.name} must be a {self.form.__name__}, got {value!r:.60}")
        may_lack = self.form is dict or (self.form is None and self.default is None)
        for child in self._all(value):
            if not isinstance(child, TensorSpec) and not (child is None and may_lack):
                raise TypeError(f"{self.name} must hold specs, got {child!r:.60}")
        return value

    def specs(self, value: Any) -> Iterator["TensorSpec"]:
        """The children that are present."""
        return (child for child in self._all(value) if child is not None)

    def map(self, value: Any, change: Callable[[Any], Any]) -> Any:
        """The same arrangement of changed children."""
        if self.form is dict:
            return value | map_entries(value, lambda _, child: change(child))
        if self.form is list:
            return [change(child) for child in value]
        if value is None:
            return None
        return change(value)

    def _all(self, value: Any) -> Any:
        if self.form is dict:
            return value.values()
        if self.form is list:
            return value
        return [value]


def same_value(a: Any, b: Any) -> bool:
    """Equality of arbitrary values, arrays included, as a bool."""
    if a is b:
        return True
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same_value, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_value(a[key], b[key]) for key in a)
    try:
        result = a == b
        if isinstance(result, bool):
            return result or bool(a != a and b != b)
        return getattr(a, "shape", ()) == getattr(b, "shape", ()) and bool(result.all())
    except RecursionError:  # which says nothing about the values
        raise
    except Exception:  # a payload can be any object
        return False
