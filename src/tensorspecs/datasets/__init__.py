"""Checking datasets and environments, and the statistics and the spec of data."""

from tensorspecs.datasets.check import check_dataset
from tensorspecs.datasets.collect import stats
from tensorspecs.datasets.environments import check_env
from tensorspecs.datasets.inference import infer

__all__ = ["check_dataset", "check_env", "infer", "stats"]
