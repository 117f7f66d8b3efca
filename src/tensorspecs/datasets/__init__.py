"""Reading datasets: to check them, for their statistics, and to infer their spec."""

from tensorspecs.datasets.check import check_dataset
from tensorspecs.datasets.collect import stats
from tensorspecs.datasets.inference import infer

__all__ = ["check_dataset", "infer", "stats"]
