"""Settings for all tests. `HYPOTHESIS_PROFILE=deep` runs 50 times the examples on fresh seeds."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tensorspecs.core import versions

COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, **COMMON)
settings.register_profile("deep", max_examples=2000, print_blob=True, **COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    """`@pytest.mark.needs(feature)` skips a test where the installed release lacks the feature."""
    for mark in item.iter_markers("needs"):
        if not versions.has(*mark.args):
            pytest.skip(f"{mark.args[0]} {versions.needs(*mark.args)}")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
