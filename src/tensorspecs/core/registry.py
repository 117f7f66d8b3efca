"""The names under which kinds are stored. A file can name only what is listed here."""

import inspect
import re
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from tensorspecs.core.spec import TensorSpec

K = TypeVar("K", bound="type[TensorSpec]")

KINDS: dict[str, "type[TensorSpec]"] = {}
NAMES: dict[type, str] = {}
BUILT_IN: set[type] = set()
#: For a kind that has them, its subclasses for integer and for floating dtypes, in that order.
VARIANTS: dict[type, tuple[type, type]] = {}
_BASES: dict[type, type] = {}

#: The members of a stored spec that are no fields.
KIND_KEY, VERSION_KEY = "kind", "tensorspecs"


def built_in(kind: K, name: str | None = None) -> K:
    """Register one of the library's own kinds, by default under its class name."""
    name = name or kind.__name__
    KINDS[name], NAMES[kind] = kind, name
    BUILT_IN.add(kind)
    return kind


def register_kind(cls: K, name: str | None = None) -> K:
    """Let a kind of your own be stored in JSON, and be read by a weights-only `torch.load`.

    A program that loads such a file must register the kind too. Also works as a class decorator.

    Args:
        cls: The kind. All of its state must be declared as fields.
        name: What files call it, by default the name of the class. It may hold letters, digits,
            `_` and `.`; a prefix such as `mylab.` keeps it apart from other people's kinds.

    Returns:
        The class.

    Raises:
        ValueError: If the name belongs to another class.

    Example:
        >>> import tensorspecs as ts
        >>> @ts.register_kind
        ... class Thermometer(ts.Unbounded):
        ...     scale = ts.Static(str, default="Celsius")
        >>> ts.from_json(ts.to_json(Thermometer((2,))))
        Thermometer(shape=(2,), dtype=float32, device=cpu)
    """
    from tensorspecs.core.spec import TensorSpec

    if not (isinstance(cls, type) and issubclass(cls, TensorSpec)) or inspect.isabstract(cls):
        raise TypeError(f"expected a class of specs without abstract methods, got {cls!r:.60}")
    if name is None:
        name = cls.__name__
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.]*", name)):
        raise ValueError(f"the name of a kind holds letters, digits, _ and ., got {name!r:.60}")
    if base_kind(cls) in BUILT_IN:
        raise ValueError(f"{cls.__name__} is built in, so it needs no registering")
    for key in (KIND_KEY, VERSION_KEY):
        if key in cls._fields:
            raise ValueError(f"files use {key!r} themselves; rename that field of {cls.__name__}")
    holder = find_kind(name)
    # A notebook cell that runs again defines a new class in the place of the old one.
    if holder and (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
        owner = f"{holder.__module__}.{holder.__qualname__}"
        raise ValueError(f"the name {name!r} belongs to {owner}; pass another as name=")
    KINDS[name], NAMES[cls] = cls, name
    return cls


def find_kind(name: str) -> "type[TensorSpec] | None":
    """The kind of a name, whatever its case and its underscores."""
    if name in KINDS:
        return KINDS[name]
    for known, kind in KINDS.items():
        if _folded(known) == _folded(name):
            return kind
    return None


def _folded(name: str) -> str:
    return name.replace("_", "").casefold()


def follow_dtype(kind: type, discrete: type, continuous: type) -> None:
    """Make every spec of `kind` an instance of the subclass that suits its dtype."""
    for cls in (kind, discrete, continuous):
        VARIANTS[cls], _BASES[cls] = (discrete, continuous), kind


def base_kind(cls: type) -> type:
    """The class, or the kind of which it is the variant for a dtype."""
    return _BASES.get(cls, cls)
