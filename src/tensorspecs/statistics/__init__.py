"""Statistics by element, and the accumulators that they are made of. Nothing here reads a file."""

from tensorspecs.statistics.stats import Stats

__all__ = ["Stats"]
