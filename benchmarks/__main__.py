"""Run the benchmarks on one thread: all of them, or the named ones."""

import argparse
import importlib
from pathlib import Path

import torch

NAMES = sorted({file.stem for file in Path(__file__).parent.glob("*.py")} - {"__main__", "timing"})

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--device", default="cpu", help="where specs and values live")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    torch.set_num_threads(1)
    for name in arguments.names or NAMES:
        torch.manual_seed(0)
        print(f"\n## {name}")
        importlib.import_module(f"benchmarks.{name}").main(arguments.device)
