"""How two specs differ."""

from tensorspecs.compare.differences import Diff, Difference, diff

__all__ = ["Diff", "Difference", "diff"]
