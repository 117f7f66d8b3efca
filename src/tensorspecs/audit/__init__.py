"""Finding out what is wrong: differences between specs, specs from data, and dataset checks."""

from tensorspecs.audit.datasets import check_dataset
from tensorspecs.audit.differences import Diff, Difference, diff
from tensorspecs.audit.inference import infer
from tensorspecs.audit.statistics import Stats, stats

__all__ = ["Diff", "Difference", "Stats", "check_dataset", "diff", "infer", "stats"]
