"""Every Python block of the README and the manual runs, and so does the demo."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorspecs as ts

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


def run(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    run(script, tmp_path)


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
