"""Users' typed programs pass `mypy --strict`, and run."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted(Path(__file__).parent.glob("*_script.py"))


def test_the_scripts_pass_mypy():
    # From the root, mypy has the settings and the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", "--strict", "src", *SCRIPTS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "source files" in result.stdout, result.stdout + result.stderr  # it ran to the end
    # `src` is left to `make lint`, as the annotations of older releases of torch differ.
    errors = [line for line in result.stdout.splitlines() if ": error: " in line]
    assert not [line for line in errors if not line.startswith("src")], result.stdout


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_script_runs(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
