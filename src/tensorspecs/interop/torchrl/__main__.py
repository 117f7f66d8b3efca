"""Run a script or a module with the switch on."""

import runpy
import sys
from pathlib import Path

from tensorspecs.interop.torchrl import install

USAGE = (
    "usage: python -m tensorspecs.interop.torchrl [--portable] (SCRIPT | -m MODULE) [ARGUMENT ...]"
)


def main(arguments: list[str]) -> None:
    """Install the switch, then run the program as `python` itself would."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    portable = arguments[:1] == ["--portable"]
    if portable:
        arguments = arguments[1:]
    if arguments in ([], ["-m"]):
        sys.exit(USAGE)
    if arguments[0] != "-m" and not Path(arguments[0]).exists():
        sys.exit(f"there is no script {arguments[0]!r}")
    try:
        install(portable)
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    if arguments[0] == "-m":
        sys.argv[:] = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = arguments
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(arguments[0]).resolve().parent)
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
