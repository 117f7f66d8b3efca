"""Verdicts on episodes: the scan summarises each, and rules then compare the summaries."""

from tensorspecs.datasets.episodes.accumulator import Episodes
from tensorspecs.datasets.episodes.comparison import Comparison
from tensorspecs.datasets.episodes.verdicts import with_verdicts

__all__ = ["Comparison", "Episodes", "with_verdicts"]
