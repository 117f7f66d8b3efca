"""The names under which kinds are stored. A file can name only what is listed here."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from tensorspecs.core.declared import Declared

K = TypeVar("K", bound="type[Declared]")

KINDS: dict[str, "type[Declared]"] = {}
BUILT_IN: set[type] = set()
#: For a kind that has them, its subclasses for whole and for floating dtypes, in that order.
VARIANTS: dict[type, tuple[type, type]] = {}
_BASES: dict[type, type] = {}


def built_in(kind: K) -> K:
    """Register one of the library's own kinds under its class name."""
    KINDS[kind.__name__] = kind
    BUILT_IN.add(kind)
    return kind


def follow_dtype(kind: type, discrete: type, continuous: type) -> None:
    """Make every spec of `kind` an instance of the subclass that suits its dtype."""
    for cls in (kind, discrete, continuous):
        VARIANTS[cls], _BASES[cls] = (discrete, continuous), kind


def base_kind(cls: type) -> type:
    """The class, or the kind of which it is the variant for a dtype."""
    return _BASES.get(cls, cls)
