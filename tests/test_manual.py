"""Every Python block of the README and the manual runs and prints what it shows.

A block shows its output in a `text` block right after it, or else in the comments of its `print`s.
"""

import multiprocessing
import re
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


# Each page needs a process of its own. These are forked from one that has imported torch.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo", "tensordict"])


def run(script, folder):
    output, errors = folder / ".stdout", folder / ".stderr"
    start = f"""
import os, runpy, sys
os.chdir({str(folder)!r})
sys.stdout, sys.stderr = open({str(output)!r}, "w"), open({str(errors)!r}, "w")
sys.argv = [{str(script)!r}]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    process = PROCESSES.Process(target=exec, args=(start, {}))
    process.start()
    process.join()
    assert process.exitcode == 0, errors.read_text()
    return output.read_text()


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
