"""What the commands take and give. This file imports neither torch nor Rich."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence

import tensorspecs

CLEAN, FINDINGS, UNUSABLE = 0, 1, 2
GYM = "gym:"
STEPS = 1000

_SPEC = "a spec file, a Minari dataset, or an environment such as gym:CartPole-v1"
_DATA = ".npy, .npz, .safetensors, .pt or HDF5 files, memmap folders or Minari datasets"


def parse(argv: Sequence[str] | None) -> Namespace:
    """The arguments, or else an exit after the help, the version or a mistake."""
    parser = ArgumentParser(
        prog="tensorspecs",
        description="Show, compare and convert specs, and check data against them.",
        epilog="The exit code is 0 when clean, 1 for violations or differences, "
        "and 2 for input that cannot be used.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {tensorspecs.__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, takes_specs: bool = True) -> ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(modules=[])
        if takes_specs:
            own.add_argument(
                "--import",
                dest="modules",
                action="append",
                metavar="MODULE",
                help="first import a module that registers environments or kinds",
            )
        return own

    show = command("show", "print a spec as a tree")
    show.add_argument("spec", metavar="SPEC", help=_SPEC)

    check = command("check", "find the values of a dataset or an environment that break its spec")
    _add_check_arguments(check)

    diff = command("diff", "list how two specs differ, and whether data stays valid")
    diff.add_argument("a", metavar="SPEC", help=f"the spec that data was made for: {_SPEC}")
    diff.add_argument("b", metavar="SPEC", help="the spec that the data should now suit")
    diff.add_argument("--json", action="store_true", help="print the differences as JSON")

    infer = command("infer", "write a spec that contains the data", takes_specs=False)
    infer.add_argument("data", metavar="DATA", nargs="+", help=_DATA)

    convert = command("convert", "write any spec as JSON, on another device or in another dtype")
    convert.add_argument("spec", metavar="SPEC", help=_SPEC)
    convert.add_argument("--device", metavar="D", help="such as cpu or cuda:0")
    convert.add_argument(
        "--dtype", metavar="T", help="a float dtype casts the floating leaves, any other all leaves"
    )
    for writer in (infer, convert):
        writer.add_argument("-o", "--output", required=True, metavar="FILE", help="the JSON file")

    arguments = parser.parse_args(argv)
    if arguments.command == "check" and (mistake := _check_mistake(arguments)):
        check.error(mistake)
    return arguments


def _add_check_arguments(check: ArgumentParser) -> None:
    add = check.add_argument
    add("data", metavar="DATA", nargs="+", help=f"{_DATA}; or one gym:ENV to roll out")
    add("--spec", metavar="SPEC", help=f"{_SPEC}; Minari datasets and environments have their own")
    add("--strict", action="store_true", help="also report extra keys, and NaN or inf anywhere")
    add("--json", action="store_true", help="print the report as JSON")
    spread = check.add_mutually_exclusive_group().add_argument
    spread("--workers", type=_at_least(1), metavar="N", help="check in N processes")
    spread("--scheduler", metavar="ADDRESS", help="check on a Dask cluster")
    add("--steps", type=_at_least(1), metavar="N", help=f"steps of gym:ENV (default {STEPS})")
    add("--seed", type=_at_least(0), metavar="S", help="seed of gym:ENV (default 0)")


def _check_mistake(arguments: Namespace) -> str | None:
    if not any(source.startswith(GYM) for source in arguments.data):
        given = arguments.steps is not None or arguments.seed is not None
        return "--steps and --seed are for gym:ENV, not for files" if given else None
    if len(arguments.data) > 1:
        return "gym:ENV is checked alone; to check files against it, pass it as --spec"
    if arguments.workers or arguments.scheduler:
        return "--workers and --scheduler are for files, not for gym:ENV"
    return None


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"expected a whole number from {least} up, got {text!r}")
        return int(text)

    return whole_number
