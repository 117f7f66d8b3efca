"""Test tensorspecs on a device, and print a table to paste into a report."""

import argparse
import platform
import sys
import time
from importlib import metadata

import torch

from tensorspecs import __version__
from tensorspecs.core.devices import as_device
from tensorspecs.core.errors import printable
from tensorspecs.testing.device_checks import CHECKS, NotApplicableError


def main(arguments: list[str] | None = None) -> int:
    """Run every check. The result is 0 if none failed, and else 1."""
    parser = argparse.ArgumentParser(prog="python -m tensorspecs.testing", description=__doc__)
    parser.add_argument("--device", default="cpu", help="such as cuda, cuda:1 or mps")
    name = parser.parse_args(arguments).device
    try:
        device = as_device(name)
        torch.ones(1, device=device).item()
    except Exception as error:  # each back end has its own way to be missing
        parser.error(f"this torch cannot use the device {name!r}: {_one_line(error)}")
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    print(f"tensorspecs {__version__} on {device}{model}, {platform.platform()}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}", end=", ")
    print(f"tensordict {metadata.version('tensordict')}\n")
    print("| check | result | seconds | details |\n|---|---|--:|---|")
    results = []
    for title, check in CHECKS.items():
        torch.manual_seed(0)
        start = time.perf_counter()
        try:
            result, details = "ok", check(device)
        except NotApplicableError as reason:
            result, details = "skipped", str(reason)
        except Exception as error:
            result, details = "FAILED", _one_line(error)
        results.append(result)
        seconds = time.perf_counter() - start
        print(f"| {title} | {result} | {seconds:.1f} | {details} |", flush=True)
    return int("FAILED" in results)


def _one_line(error: Exception) -> str:
    """The error in a form that fits into a cell of the table."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return printable(text[:1000]).replace("|", "/")


if __name__ == "__main__":
    sys.exit(main())
