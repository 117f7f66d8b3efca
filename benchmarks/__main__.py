"""Run the benchmarks on one thread, all or the named ones, and end with the manual's figures."""

import argparse
import importlib
import re
import time
from pathlib import Path

import torch

from benchmarks.timing import HEADLINE, TOPICS, Figure, markdown

ROOT = Path(__file__).parents[1]
#: `episodes` needs real recordings, and has a command of its own.
NAMES = sorted(
    {file.stem for file in ROOT.glob("benchmarks/*.py")} - {"__main__", "episodes", "timing"}
)


def run(name, device):
    """Let a benchmark print all of its rows, and give those that belong in the manual."""
    torch.manual_seed(0)
    print(f"\n## {name}")
    start = time.perf_counter()
    figures = importlib.import_module(f"benchmarks.{name}").main(device)
    print(f"\nThat took {time.perf_counter() - start:.0f} s.")
    return figures or []


def tables_by_page(figures):
    chosen = sorted((f for f in figures if f.headline), key=lambda f: TOPICS.index(f.topic))
    headline = [Figure(HEADLINE, f.label, f.topic.rival, *f.cells) for f in chosen]
    return {
        "docs/performance.md": tables(figures, TOPICS),
        "README.md": tables(headline, [HEADLINE]),
    }


def tables(figures, topics):
    rows = {topic: [(f.label, *f.cells) for f in figures if f.topic == topic] for topic in topics}
    return [markdown(topic.header, rows[topic]) for topic in topics if rows[topic]]


def replace_table(page, table):
    """Put a table in the place of the one that has the same header."""
    header = re.escape(table.splitlines()[0])
    text, count = re.subn(rf"{header}(\n\|.*)*", lambda _: table, page.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} has {count} tables that begin with {table.splitlines()[0]}")
    page.write_text(text, "utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--device", default="cpu", help="where specs and values live")
    parser.add_argument("--write", action="store_true", help="put the figures into the manual")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if arguments.write and arguments.names:
        parser.error("the manual's figures come from one run of all benchmarks")
    torch.set_num_threads(1)
    figures = [found for name in arguments.names or NAMES for found in run(name, arguments.device)]
    pages = tables_by_page(figures)
    for page, found in pages.items():
        print(f"\n## For {page}", *found, sep="\n\n")
    if arguments.write:
        for page, found in pages.items():
            for table in found:
                replace_table(ROOT / page, table)


if __name__ == "__main__":
    main()
