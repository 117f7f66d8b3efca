"""The whole of examples/robot.py."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore")
def test_the_other_arm_reaches_its_targets_and_no_nan_moves_it(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "robot.py"))
    dropped, worst_miss, strayed = example["main"](tmp_path)
    assert (dropped, strayed) == ([3, 17], 0)
    assert worst_miss < 0.02
