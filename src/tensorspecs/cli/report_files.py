"""The files that a check writes on request: the page, and the list of episodes to drop."""

import json
import os
from argparse import Namespace

from tensorspecs.core.errors import SpecError
from tensorspecs.core.report import Report
from tensorspecs.files.paths import is_replaceable, write_bytes

# How each begins, by which an earlier one is known.
PAGE_START = b"<!doctype html>\n<!-- A report of tensorspecs -->"
LIST_START = b'{\n  "drop": ['


def require_writable(arguments: Namespace) -> None:
    """Before a long check, refuse a missing folder, or a file that no earlier check wrote."""
    for path, start in ((arguments.html, PAGE_START), (arguments.drop_list, LIST_START)):
        if path is None:
            continue
        if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
            raise SpecError(f"{path} is no file in a folder that exists")
        if os.path.exists(path) and is_replaceable(path):
            with open(path, "rb") as file:
                if file.read(len(start)) not in (start, b""):
                    raise SpecError(f"{path} exists and is no earlier output; choose another name")


def write(report: Report, arguments: Namespace) -> None:
    """Write those that the arguments ask for."""
    if arguments.html is not None:
        write_bytes(arguments.html, report.to_html().encode())
    if arguments.drop_list is not None:
        listed = {
            verdict: [found.to_dict() for found in report.episodes if found.verdict == verdict]
            for verdict in ("drop", "review")
        }
        write_bytes(arguments.drop_list, f"{json.dumps(listed, indent=2)}\n".encode())
