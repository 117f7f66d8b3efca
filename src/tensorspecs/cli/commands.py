"""The commands."""

import errno
import json
import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from _tensorspecs_command import DEFAULT_STEPS, GYM_PREFIX
from tensorspecs.cli import inputs, output
from tensorspecs.compare import diff
from tensorspecs.core.devices import as_device
from tensorspecs.core.dtypes import as_dtype
from tensorspecs.core.errors import SpecError
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec, cast_floats
from tensorspecs.datasets import check_dataset, check_env, infer, stats
from tensorspecs.files.foreign_stats import for_lerobot, for_openpi, has_episode_stats
from tensorspecs.files.paths import is_replaceable, write_bytes
from tensorspecs.files.stats_files import write_stats
from tensorspecs.files.storing import require_saved, save, to_json
from tensorspecs.statistics import Stats
from tensorspecs.statistics.comparison import StatsDiff

T = TypeVar("T")

# The exit codes.
CLEAN = 0
FINDINGS = 1
UNUSABLE = 2
STANDARD_OUTPUT = "-"
# How a page and a drop list begin, by which an earlier one is known.
PAGE_START = b"<!doctype html>\n<!-- A report of tensorspecs -->"
LIST_START = b'{\n  "drop": ['
STATS_WRITERS = {"tensorspecs": write_stats, "lerobot": for_lerobot, "openpi": for_openpi}


def _show(arguments: Namespace) -> int:
    found = inputs.read_spec_or_stats(arguments.spec)
    if isinstance(found, Stats):
        output.print_stats(found)
    else:
        output.print_spec(found)
    return CLEAN


def _check(arguments: Namespace) -> int:
    is_env = arguments.data[0].startswith(GYM_PREFIX)
    rules = {"strict": arguments.strict, "finite": arguments.finite}
    _check_report_files(arguments)
    if is_env:
        spec, steps = _given_spec(arguments), arguments.steps or DEFAULT_STEPS
        with inputs.environment(arguments.data[0]) as env, output.progress_bar() as bar:
            report = check_env(env, spec, steps, arguments.seed or 0, progress=bar, **rules)
    else:
        roles = {"state": arguments.state, "action": arguments.action}
        report = _scan(check_dataset, arguments, decode=arguments.decode, **rules, **roles)
    _write_report_files(report, arguments)
    if arguments.json:
        output.print_json(report)
    else:
        output.print_report(report, "step" if is_env else "row")
    if report.unread:
        return UNUSABLE
    return FINDINGS if report.violations else CLEAN


def _check_report_files(arguments: Namespace) -> None:
    for path, start in ((arguments.html, PAGE_START), (arguments.drop_list, LIST_START)):
        if path is not None:
            _check_output(path, [], partial(_require_start, start))


def _require_start(start: bytes, path: str) -> None:
    with open(path, "rb") as file:
        if file.read(len(start)) not in (start, b""):
            raise SpecError(f"{path} exists and is no earlier output; choose another name")


def _write_report_files(report: Report, arguments: Namespace) -> None:
    """Write the page and the list of episodes to drop, if the arguments ask for them."""
    if arguments.html is not None:
        write_bytes(arguments.html, report.to_html().encode())
    if arguments.drop_list is not None:
        listed = {
            verdict: [found.to_dict() for found in report.episodes if found.verdict == verdict]
            for verdict in ("drop", "review")
        }
        write_bytes(arguments.drop_list, f"{json.dumps(listed, indent=2)}\n".encode())


def _given_spec(arguments: Namespace) -> TensorSpec | None:
    return None if arguments.spec is None else inputs.read_spec(arguments.spec)


def _scan(function: Callable[..., T], arguments: Namespace, **options: Any) -> T:
    """Call `check_dataset` or `stats` with the options that they share."""
    spec = _given_spec(arguments)
    with (
        inputs.executor(arguments.workers, arguments.scheduler, arguments.modules) as executor,
        output.progress_bar() as bar,
    ):
        return function(
            arguments.data,
            spec,
            executor,
            progress=bar,
            batch_dims=arguments.batch_dims,
            episodes=arguments.episodes,
            ignore=arguments.ignore,
            **options,
        )


def _diff(arguments: Namespace) -> int:
    a, b = inputs.read_spec_or_stats(arguments.a), inputs.read_spec_or_stats(arguments.b)
    if isinstance(a, Stats) or isinstance(b, Stats):
        if not (isinstance(a, Stats) and isinstance(b, Stats)) or arguments.for_policy:
            raise SpecError("statistics are compared with statistics, and not --for-policy")
        compared = StatsDiff(a, b)
        (output.print_json if arguments.json else output.print_stats_diff)(compared)
        return FINDINGS if compared.count else CLEAN
    differences = diff(a, b, arguments.for_policy)
    if arguments.json:
        output.print_json(differences)
    else:
        output.print_diff(differences, arguments.for_policy)
    if arguments.for_policy and differences.compatible:
        return CLEAN
    if differences:
        return FINDINGS
    return CLEAN


def _infer(arguments: Namespace) -> int:
    _check_output_option(arguments, arguments.data, require_saved)
    spec = infer(
        arguments.data,
        arguments.batch_dims,
        episodes=arguments.episodes,
        ignore=arguments.ignore,
        per_element=arguments.per_element,
    )
    _write_output(spec, arguments.output)
    return CLEAN


def _stats(arguments: Namespace) -> int:
    path = arguments.output
    if path is not None:
        _check_stats_output(path, arguments)
    found = _scan(stats, arguments, skip=arguments.skip)
    if path is not None:
        text = STATS_WRITERS[arguments.format or "tensorspecs"](found)
        if _is_repair(arguments):
            text = _with_stored_entries(text, Path(path))
        if path == STANDARD_OUTPUT:
            print(text)
        else:
            write_bytes(path, f"{text}\n".encode())
        if path == STANDARD_OUTPUT or not is_replaceable(path):
            return CLEAN
    if arguments.json:
        output.print_json(found)
    else:
        output.print_stats(found)
    return CLEAN


def _is_repair(arguments: Namespace) -> bool:
    """Whether the output is the file of statistics in a LeRobot dataset."""
    is_stored = Path(arguments.output).absolute().parts[-2:] == ("meta", "stats.json")
    return is_stored and arguments.format == "lerobot"


def _with_stored_entries(text: str, file: Path) -> str:
    """LeRobot's statistics, and the file's own for each feature that was ignored or left out."""
    with suppress(OSError, ValueError, TypeError):  # a damaged file has nothing to keep
        return json.dumps(json.loads(file.read_bytes()) | json.loads(text), indent=4)
    return text


def _check_stats_output(path: str, arguments: Namespace) -> None:
    """Of the inputs, only the statistics that a dataset stores may be replaced."""
    if _is_repair(arguments) and has_episode_stats(Path(path).parent):
        raise SpecError(f"LeRobot would not read {path}, as version 2.1 has statistics by episode")
    _check_output_option(arguments, [] if _is_repair(arguments) else arguments.data, _refuse_any)


def _refuse_any(path: str) -> None:
    raise SpecError(f"{path} exists; choose another -o, or replace it with --force")


def _convert(arguments: Namespace) -> int:
    _check_output_option(arguments, [arguments.spec], require_saved)
    spec = inputs.read_spec(arguments.spec, _parse_device(arguments.device))
    if arguments.dtype is not None:
        dtype = as_dtype(arguments.dtype)
        spec = cast_floats(spec, dtype) if dtype.is_floating_point else spec.to(dtype)
    _write_output(spec, arguments.output)
    return CLEAN


def _parse_device(name: str | None) -> torch.device | None:
    if name is None:
        return None
    try:
        return as_device(name)
    except RuntimeError:
        raise SpecError(f"{name!r} is no device; use one such as cpu or cuda:0") from None


def _check_output_option(
    arguments: Namespace, sources: list[str], judge: Callable[[str], None]
) -> None:
    """`_check_output` for `-o`, which may be standard output, and may be forced."""
    if arguments.output != STANDARD_OUTPUT:
        _check_output(arguments.output, sources, None if arguments.force else judge)


def _check_output(path: str, sources: list[str], judge: Callable[[str], None] | None) -> None:
    """Before the work, refuse a folder, a missing one, an input, and what `judge` refuses."""
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if not os.path.isfile(path):
        return
    if any(_lies_in(path, source) for source in sources):
        raise SpecError(f"{path} is an input, and inputs are never changed; choose another -o")
    if judge is not None and is_replaceable(path):
        judge(path)


def _lies_in(path: str, source: str) -> bool:
    """Whether a file is the source or is inside it, before or after following its link."""
    if not os.path.exists(source):
        return False
    folder = Path(path).parent.resolve()
    places = [Path(path), *Path(path).resolve().parents, folder, *folder.parents]
    return any(place.samefile(source) for place in places)


def _write_output(spec: TensorSpec, path: str) -> None:
    """Write the spec, and show it if it went to a file rather than to a stream."""
    if path == STANDARD_OUTPUT:
        print(to_json(spec))
        return
    save(spec, path, force=True)  # `_check_output` has decided
    if is_replaceable(path):
        output.print_spec(spec)


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "show": _show,
    "check": _check,
    "diff": _diff,
    "infer": _infer,
    "stats": _stats,
    "convert": _convert,
}
