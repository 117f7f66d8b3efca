"""Users' typed programs run, so what `make lint` has mypy say of them is true."""

import runpy
from pathlib import Path

import pytest

SCRIPTS = sorted(Path(__file__).parent.glob("*_script.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_script_runs(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
