"""The manual's page on checking shows what is really printed."""

import re
from pathlib import Path

from audit.recording import push_one_action, record

from tensorspecs.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "checking.md"


def test_the_page_shows_real_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    record(tmp_path, "Pendulum-v1", spoil=push_one_action)
    namespace, commands = {}, set()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        if language == "python":
            capsys.readouterr()
            exec(block, namespace)
        elif language == "text":
            assert capsys.readouterr().out == block
        else:
            for line, shown in re.findall(r"\$ tensorspecs (.*)\n([^$]*)", block):
                main(line.split())
                assert capsys.readouterr().out == shown
                commands.add(line.split()[0])
    assert commands == {"show", "check", "diff", "infer", "convert"}
