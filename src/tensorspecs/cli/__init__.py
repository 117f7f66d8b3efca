"""The `tensorspecs` command."""

import io
import os
import sys
from collections.abc import Sequence

from _tensorspecs_command import parse
from tensorspecs.cli import inputs, output
from tensorspecs.cli.commands import COMMANDS, UNUSABLE

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The words after `tensorspecs`; by default those of this process.

    Returns:
        The exit code: 0 if all is well, 1 for findings, or 2 for unusable input.

    Example:
        >>> main(["diff", "gym:CartPole-v1", "gym:CartPole-v1"])
        no differences
        0
    """
    arguments = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a key may be beyond the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        inputs.import_modules(arguments.modules)
        with output.notices():
            return COMMANDS[arguments.command](arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        output.complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, TypeError, ImportError) as error:
        output.complain(str(error))
    except Exception as error:  # a traceback would exit with 1, which means findings
        output.complain(f"{type(error).__name__}: {error}")
    return UNUSABLE
