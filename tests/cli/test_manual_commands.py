"""Every command in a `console` block of the README and the manual prints what it shows."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from dataset_checks.recording import record

from tensorspecs.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```console" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_of_a_page_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    record(tmp_path, "Pendulum-v1").rename("pendulum-v0")
    runpy.run_path(ROOT / "examples/recording.py")["record"](Path("demo/arm"))
    namespace = {}
    text = page.read_text("utf-8")
    for language, block in re.findall(r"```(python|console)\n(.*?)```", text, re.DOTALL):
        if language == "python":  # it may write the files that a command reads
            exec(block, namespace)
            continue
        commands = re.findall(r"\$ tensorspecs (.*)\n([^$]*)", block)
        assert commands
        for line, shown in commands:
            capsys.readouterr()
            main(shlex.split(line))
            assert capsys.readouterr().out == shown
