"""Every Python block of the README and the manual runs and prints what it shows. So does the demo.

A block shows its output in a `text` block right after it, or else in the comments of its `print`s.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorspecs as ts

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
COMMENT = re.compile(r"^ *print\(.*\)  # (.*\n)", re.MULTILINE)
END_OF_BLOCK = "-- end of block --"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text("utf-8"))
]


def run(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_of_a_page_print_what_it_shows(page, tmp_path):
    source, shown = "", []
    for code, text in BLOCK.findall(page.read_text("utf-8")):
        source += f"{code}print({END_OF_BLOCK!r})\n"
        shown.append(text or "".join(COMMENT.findall(code)))
    script = tmp_path / "page.py"
    script.write_text(source, "utf-8")
    assert run(script, tmp_path).split(f"{END_OF_BLOCK}\n") == [*shown, ""]


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: tensorspecs\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(ts.__all__)


def test_the_demo_plays_finds_the_fault_and_travels(tmp_path):
    output = run(ROOT / "examples/connect_four.py", tmp_path)
    for part in (
        "256 games",
        " 0 of them illegal",
        "observation[17, 5, 3, 0] = 9",
        "cuda:7",
        "True",
    ):
        assert part in output
