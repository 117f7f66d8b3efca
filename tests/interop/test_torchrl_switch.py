"""The switch changes no result, and checkpoints cross it both ways.

It holds for a whole process, so one process runs the programs without it, and another runs the
tests of `switch_script.py` under it. `SWITCH_PROGRAMS=all` runs all of the programs.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensorspecs as ts

HERE = Path(__file__).parent
WITHOUT_TENSORSPECS = """
import sys
sys.modules["tensorspecs"] = None
import programs_script
programs_script.main(sys.argv[1])
"""


def run(*arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.filterwarnings("ignore:memoized encoding", "ignore:Creating .*WeightUpdater")
def test_programs_and_checkpoints_do_not_notice_the_switch(tmp_path, monkeypatch):
    run("-c", WITHOUT_TENSORSPECS, tmp_path)
    tests = ["pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "switch_script.py"]
    variables = {"SWITCH_FOLDER": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run("-m", "tensorspecs.interop.torchrl", "-m", *tests, **variables)

    monkeypatch.syspath_prepend(HERE)
    import programs_script

    assert b"tensorspecs" not in (tmp_path / "switched.pt").read_bytes()
    loaded = torch.load(tmp_path / "switched.pt", weights_only=False)
    programs_script.use(loaded)
    assert type(loaded["actor"].spec).__module__ == "torchrl.data.tensor_specs"
    head = torch.load(tmp_path / "head.pt", weights_only=False)
    assert head.spec == ts.Bounded(-1, 1, labels=["pan", "lift"])
    assert head(torch.zeros(3)).sample() in head.spec
