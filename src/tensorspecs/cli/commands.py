"""The five commands."""

import os
from argparse import Namespace
from collections.abc import Callable

import torch

from tensorspecs.audit import check_dataset, diff
from tensorspecs.audit.inference import infer_files
from tensorspecs.audit.rollout import check_rollout, spec_of
from tensorspecs.cli import inputs, output
from tensorspecs.cli.arguments import CLEAN, FINDINGS, GYM, STEPS, UNUSABLE
from tensorspecs.core.devices import as_device
from tensorspecs.core.dtypes import as_dtype
from tensorspecs.core.errors import SpecError
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files import save


def run(arguments: Namespace) -> int:
    """The exit code of a command."""
    try:
        inputs.import_modules(arguments.modules)
        return _COMMANDS[arguments.command](arguments)
    except BrokenPipeError:
        raise
    except OSError as error:
        output.complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, TypeError, ImportError) as error:
        output.complain(str(error))
    except Exception as error:  # a traceback would exit with 1, which means findings
        output.complain(f"{type(error).__name__}: {error}")
    return UNUSABLE


def _show(arguments: Namespace) -> int:
    output.print_spec(inputs.read_spec(arguments.spec))
    return CLEAN


def _check(arguments: Namespace) -> int:
    live = arguments.data[0].startswith(GYM)
    spec = None if arguments.spec is None else inputs.read_spec(arguments.spec)
    report = (_check_env if live else _check_files)(arguments, spec)
    if arguments.json:
        output.print_json(output.report_data(report))
    else:
        output.print_report(report, "step" if live else "row")
    return UNUSABLE if report.unread else FINDINGS if report.violations else CLEAN


def _check_files(arguments: Namespace, spec: TensorSpec | None) -> Report:
    with (
        inputs.executor(arguments.workers, arguments.scheduler, arguments.modules) as executor,
        output.progress_bar() as bar,
    ):
        return check_dataset(arguments.data, spec, executor, strict=arguments.strict, progress=bar)


def _check_env(arguments: Namespace, spec: TensorSpec | None) -> Report:
    (name,) = arguments.data
    with inputs.environment(name) as env, output.progress_bar() as bar:
        return check_rollout(
            env,
            name,
            spec_of(env) if spec is None else spec.cpu(),
            steps=arguments.steps or STEPS,
            seed=arguments.seed or 0,
            strict=arguments.strict,
            progress=bar,
        )


def _diff(arguments: Namespace) -> int:
    differences = diff(inputs.read_spec(arguments.a), inputs.read_spec(arguments.b))
    if arguments.json:
        output.print_json(output.diff_data(differences))
    else:
        output.print_diff(differences)
    return FINDINGS if differences else CLEAN


def _infer(arguments: Namespace) -> int:
    _spare_inputs(arguments.output, arguments.data)
    return _write(infer_files(arguments.data), arguments.output)


def _convert(arguments: Namespace) -> int:
    _spare_inputs(arguments.output, [arguments.spec])
    dtype = None if arguments.dtype is None else as_dtype(arguments.dtype)
    spec = inputs.read_spec(arguments.spec, _device(arguments.device))
    if dtype is not None:  # as `.half()` does, a float dtype spares categories and flags
        spec = spec._to(None, dtype, dtype.is_floating_point)
    return _write(spec, arguments.output)


def _device(name: str | None) -> torch.device | None:
    try:
        return None if name is None else as_device(name)
    except RuntimeError:
        raise SpecError(f"{name!r} is no device; use one such as cpu or cuda:0") from None


def _spare_inputs(target: str, sources: list[str]) -> None:
    """Refuse to write over an input, or over a file in an input folder."""
    real = os.path.realpath(target)
    for source in map(os.path.realpath, sources):
        if os.path.exists(real) and (real == source or real.startswith(source + os.sep)):
            raise SpecError(
                f"{target} is an input, and inputs are never changed; choose another -o"
            )


def _write(spec: TensorSpec, path: str) -> int:
    save(spec, path)
    if os.path.isfile(path):  # and so not standard output itself
        output.print_spec(spec)
    return CLEAN


_COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "show": _show,
    "check": _check,
    "diff": _diff,
    "infer": _infer,
    "convert": _convert,
}
