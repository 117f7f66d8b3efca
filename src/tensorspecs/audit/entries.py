"""The entries that a spec's values have."""

from tensorspecs.containers import Composite, Graph, OneOf, Sequence, StackedComposite, Tuple
from tensorspecs.core.spec import TensorSpec


def has_fixed_entries(spec: TensorSpec | None) -> bool:
    """Whether every value has the same keys, unlike those of a Choice or a lazy stack."""
    if isinstance(spec, StackedComposite):
        return False
    return isinstance(spec, Composite | Tuple | Sequence | Graph | OneOf)


def entries_of(spec: TensorSpec | None) -> dict[str, TensorSpec | None]:
    """The spec of each entry of a value. A leaf has none."""
    if spec is None:
        return {}
    return spec._entries()
