"""Values of a tree that lie in a few tables, so that a call costs the same for any leaves."""

from tensorspecs.packing.layout import Layout
from tensorspecs.packing.packed import Packed

__all__ = ["Layout", "Packed"]
