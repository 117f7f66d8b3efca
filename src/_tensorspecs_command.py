"""The arguments of the `tensorspecs` command, and its entry point.

This module lies outside the package, which imports torch, so that `--help` answers at once.
"""

from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from os.path import expanduser

GYM_PREFIX = "gym:"
DEFAULT_STEPS = 1000

_SPEC_HELP = "a spec file, a Minari or LeRobot dataset, or an environment such as gym:CartPole-v1"
_DATA_HELP = (
    ".npy, .npz, .safetensors, .pt, HDF5, Parquet or CSV files, zarr stores, memmap folders, "
    "replay buffers, Minari, LeRobot or RLDS datasets, or folders of these"
)


def main() -> int:
    """Run the command of this process."""
    parse(None)
    from tensorspecs import cli

    return cli.main()


def parse(argv: Sequence[str] | None) -> Namespace:
    """Parse the command line. This exits after the help, the version or a mistake in usage."""
    parser = ArgumentParser(
        prog="tensorspecs",
        description="Show, compare and convert specs, and check data against them.",
        epilog="The exit code is 0 when clean, 1 for violations or differences, "
        "and 2 for input that cannot be used.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.set_defaults(modules=[])
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    show = add_command("show", "print a spec as a tree, or stored statistics")
    _add_spec(show, "spec", _SPEC_HELP)

    check = add_command(
        "check", "find the values of a dataset or an environment that break its spec"
    )
    _add_check_arguments(check)

    diff = add_command("diff", "list how two specs, or two files of statistics, differ")
    _add_spec(diff, "a", f"the spec that data was made for: {_SPEC_HELP}")
    _add_spec(diff, "b", "the spec that the data should now suit")
    diff.add_argument(
        "--for-policy",
        action="store_true",
        help="ask whether trained weights mean the same under both, and exit with 0 if they do",
    )
    diff.add_argument("--json", action="store_true", help="print the differences as JSON")

    infer = add_command("infer", "write a spec that contains the data")
    _add_reading_arguments(infer, 1)
    infer.add_argument(
        "--per-element", action="store_true", help="give each element its own bounds"
    )
    _add_output_arguments(infer)

    stats = add_command("stats", "print the statistics of a dataset, and its unusual episodes")
    _add_spec(stats, "--spec", f"chooses and labels the arrays: {_SPEC_HELP}")
    _add_reading_arguments(stats, 1)
    stats.add_argument(
        "--skip",
        type=expanduser,
        default=(),
        metavar="FILE",
        help='leave out the episodes under "drop" in the --drop-list of a check',
    )
    stats.add_argument("--json", action="store_true", help="print the statistics as JSON")
    stats.add_argument(
        "--format",
        choices=("tensorspecs", "lerobot", "openpi"),
        help="whose file to write with -o (default tensorspecs)",
    )
    _add_output_arguments(stats, required=False)
    _add_executor_arguments(stats)

    convert = add_command(
        "convert", "write any spec as JSON, on another device or in another dtype"
    )
    _add_spec(convert, "spec", _SPEC_HELP)
    convert.add_argument("--device", metavar="D", help="such as cpu or cuda:0")
    convert.add_argument(
        "--dtype", metavar="T", help="a float dtype casts the floating leaves, any other all leaves"
    )
    _add_output_arguments(convert)

    for command in (show, check, diff, stats, convert):
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import a module that registers environments or kinds",
        )

    arguments = parser.parse_args(argv)
    if arguments.command == "check":
        _refuse_conflicting_options(check, arguments)
    if arguments.command == "stats" and arguments.format and not arguments.output:
        stats.error("--format needs -o FILE, or -o - for standard output")
    return arguments


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from tensorspecs import __version__

        print(parser.prog, __version__)
        parser.exit()


def _add_spec(command: ArgumentParser, name: str, summary: str) -> None:
    command.add_argument(name, type=expanduser, metavar="SPEC", help=summary)


def _add_reading_arguments(
    command: ArgumentParser, min_batch_dims: int, data_help: str = _DATA_HELP
) -> None:
    command.add_argument("data", type=expanduser, metavar="DATA", nargs="+", help=data_help)
    command.add_argument(
        "--batch-dims",
        type=_at_least(min_batch_dims),
        default=1,
        metavar="N",
        help="how many leading dims of every array count rows (default 1)",
    )
    command.add_argument(
        "--episodes",
        metavar="PATTERN",
        help="the groups of a file that are episodes, such as 'data/demo_*'",
    )
    command.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="leave out a key, which may have wildcards; can be repeated",
    )


def _add_executor_arguments(command: ArgumentParser) -> None:
    parallel = command.add_mutually_exclusive_group()
    parallel.add_argument("--workers", type=_at_least(1), metavar="N", help="read in N processes")
    parallel.add_argument("--scheduler", metavar="ADDRESS", help="read on a Dask cluster")


def _add_output_arguments(command: ArgumentParser, required: bool = True) -> None:
    command.add_argument(
        "-o",
        "--output",
        type=expanduser,
        required=required,
        metavar="FILE",
        help="the JSON file, or - for standard output",
    )
    command.add_argument("--force", action="store_true", help="replace FILE, whatever it holds")


def _add_check_arguments(check: ArgumentParser) -> None:
    _add_spec(check, "--spec", f"{_SPEC_HELP}; Minari, LeRobot and environments have their own")
    check.add_argument("--strict", action="store_true", help="also report keys that the spec lacks")
    check.add_argument(
        "--finite",
        action=BooleanOptionalAction,
        default=True,
        help="report infinity even where the spec allows it (default); NaN is always reported",
    )
    check.add_argument(
        "--decode",
        choices=("sample", "all", "none"),
        default="sample",
        help="which frames of each video to decode (default sample)",
    )
    _add_reading_arguments(check, 0, f"{_DATA_HELP}; or one gym:ENV to play")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument("--html", type=expanduser, metavar="FILE", help="write it as a web page")
    check.add_argument(
        "--drop-list",
        type=expanduser,
        metavar="FILE",
        help="write the episodes to drop and to review as JSON",
    )
    check.add_argument("--state", metavar="KEY", help="the measured joints, if unusually named")
    check.add_argument("--action", metavar="KEY", help="their commands, likewise")
    _add_executor_arguments(check)
    check.add_argument(
        "--steps",
        type=_at_least(1),
        metavar="N",
        help=f"steps of gym:ENV (default {DEFAULT_STEPS})",
    )
    check.add_argument("--seed", type=_at_least(0), metavar="S", help="seed of gym:ENV (default 0)")


def _refuse_conflicting_options(check: ArgumentParser, arguments: Namespace) -> None:
    if any(source.startswith(GYM_PREFIX) for source in arguments.data):
        if len(arguments.data) > 1:
            check.error("gym:ENV is checked alone; to check files against it, pass it as --spec")
        if arguments.workers or arguments.scheduler:
            check.error("--workers and --scheduler are for files, not for gym:ENV")
        if arguments.batch_dims != 1:
            check.error("--batch-dims is for files, not for gym:ENV")
        if arguments.episodes or arguments.ignore:
            check.error("--episodes and --ignore are for files, not for gym:ENV")
        if arguments.state or arguments.action or arguments.drop_list:
            check.error("--state, --action and --drop-list are for files, not for gym:ENV")
    elif arguments.steps is not None or arguments.seed is not None:
        check.error("--steps and --seed are for gym:ENV, not for files")


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise ArgumentTypeError(f"expected a whole number from {minimum} up, got {text!r}")
        return int(text)

    return integer
