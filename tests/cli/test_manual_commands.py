"""The manual's pages on data show what is really printed."""

import re
import shlex
from pathlib import Path

import pytest
from audit.recording import push_one_action, record
from audit.samples import unpack

from tensorspecs.cli import main

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("checking.md", {"show", "check", "diff", "infer", "convert"}),
        ("robots.md", {"check", "stats"}),
    ],
)
def test_the_page_shows_real_output(page, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    record(tmp_path, "Pendulum-v1", spoil=push_one_action)
    unpack("so101_v3")
    unpack("lerobot_v3_bad")
    namespace, commands = {}, set()
    text = (DOCS / page).read_text("utf-8")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            capsys.readouterr()
            exec(block, namespace)
        elif language == "text":
            assert capsys.readouterr().out == block
        else:
            for line, shown in re.findall(r"\$ tensorspecs (.*)\n([^$]*)", block):
                main(shlex.split(line))
                assert capsys.readouterr().out == shown
                commands.add(line.split()[0])
    assert commands == expected
