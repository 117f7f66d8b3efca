"""The commands."""

from argparse import Namespace
from collections.abc import Callable

import torch

from tensorspecs.cli import inputs, output, saving, stats_table
from tensorspecs.cli.arguments import CLEAN, DEFAULT_STEPS, FINDINGS, GYM_PREFIX, UNUSABLE
from tensorspecs.compare import diff
from tensorspecs.core.devices import as_device
from tensorspecs.core.dtypes import as_dtype
from tensorspecs.core.errors import SpecError
from tensorspecs.core.report import Report
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets import check_dataset, infer, stats
from tensorspecs.datasets.rollout import check_rollout, spec_of


def run(arguments: Namespace) -> int:
    """Run a command and return its exit code. An error becomes one line on standard error."""
    try:
        inputs.import_modules(arguments.modules)
        with output.notices():
            return _COMMANDS[arguments.command](arguments)
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.filename:
            output.complain(f"{error.filename}: {error.strerror}")
        else:
            output.complain(str(error))
    except (ValueError, TypeError, ImportError) as error:
        output.complain(str(error))
    except Exception as error:  # a traceback would exit with 1, which means findings
        output.complain(f"{type(error).__name__}: {error}")
    return UNUSABLE


def _show(arguments: Namespace) -> int:
    output.print_spec(inputs.read_spec(arguments.spec))
    return CLEAN


def _check(arguments: Namespace) -> int:
    spec = None
    if arguments.spec is not None:
        spec = inputs.read_spec(arguments.spec)
    if arguments.data[0].startswith(GYM_PREFIX):
        report, unit = _check_env(arguments, spec), "step"
    else:
        report, unit = _check_files(arguments, spec), "row"
    if arguments.json:
        output.print_json(output.report_data(report))
    else:
        output.print_report(report, unit)
    if report.unread:
        return UNUSABLE
    if report.violations:
        return FINDINGS
    return CLEAN


def _check_files(arguments: Namespace, spec: TensorSpec | None) -> Report:
    with (
        inputs.executor(arguments.workers, arguments.scheduler, arguments.modules) as executor,
        output.progress_bar() as bar,
    ):
        return check_dataset(
            arguments.data,
            spec,
            executor,
            strict=arguments.strict,
            progress=bar,
            batch_dims=arguments.batch_dims,
            episodes=arguments.episodes,
            finite=arguments.finite,
            ignore=arguments.ignore,
        )


def _check_env(arguments: Namespace, spec: TensorSpec | None) -> Report:
    (name,) = arguments.data
    with inputs.environment(name) as env, output.progress_bar() as bar:
        if spec is None:
            spec = spec_of(env)
        return check_rollout(
            env,
            name,
            spec.cpu(),
            steps=arguments.steps or DEFAULT_STEPS,
            seed=arguments.seed or 0,
            strict=arguments.strict,
            progress=bar,
        )


def _diff(arguments: Namespace) -> int:
    a, b = inputs.read_spec(arguments.a), inputs.read_spec(arguments.b)
    differences = diff(a, b, arguments.for_policy)
    if arguments.json:
        output.print_json(output.diff_data(differences))
    else:
        output.print_diff(differences, arguments.for_policy)
    if arguments.for_policy and differences.compatible:
        return CLEAN
    if differences:
        return FINDINGS
    return CLEAN


def _infer(arguments: Namespace) -> int:
    saving.check_output(arguments.output, arguments.data, arguments.force)
    spec = infer(
        arguments.data,
        arguments.batch_dims,
        episodes=arguments.episodes,
        ignore=arguments.ignore,
        per_element=arguments.per_element,
    )
    saving.write_output(spec, arguments.output)
    return CLEAN


def _stats(arguments: Namespace) -> int:
    spec = None
    if arguments.spec is not None:
        spec = inputs.read_spec(arguments.spec)
    with (
        inputs.executor(arguments.workers, arguments.scheduler, arguments.modules) as executor,
        output.progress_bar() as bar,
    ):
        found = stats(
            arguments.data,
            spec,
            executor,
            progress=bar,
            batch_dims=arguments.batch_dims,
            episodes=arguments.episodes,
            ignore=arguments.ignore,
        )
    if arguments.json:
        output.print_json(stats_table.stats_data(found))
    else:
        stats_table.print_stats(found)
    return CLEAN


def _convert(arguments: Namespace) -> int:
    saving.check_output(arguments.output, [arguments.spec], arguments.force)
    spec = inputs.read_spec(arguments.spec, _parse_device(arguments.device))
    if arguments.dtype is not None:
        spec = _cast(spec, as_dtype(arguments.dtype))
    saving.write_output(spec, arguments.output)
    return CLEAN


def _parse_device(name: str | None) -> torch.device | None:
    if name is None:
        return None
    try:
        return as_device(name)
    except RuntimeError:
        raise SpecError(f"{name!r} is no device; use one such as cpu or cuda:0") from None


def _cast(spec: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """Cast the floating leaves to a float dtype, or all leaves to any other."""
    float_casts = {
        torch.float16: spec.half,
        torch.bfloat16: spec.bfloat16,
        torch.float32: spec.float,
        torch.float64: spec.double,
    }
    if dtype in float_casts:
        return float_casts[dtype]()
    return spec.to(dtype)


_COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "show": _show,
    "check": _check,
    "diff": _diff,
    "infer": _infer,
    "stats": _stats,
    "convert": _convert,
}
