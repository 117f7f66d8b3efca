"""The `tensorspecs` command."""

import io
import os
import sys
from collections.abc import Sequence

from tensorspecs.cli.arguments import UNUSABLE, parse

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
        # Torch takes seconds to import, and `--help` and mistakes in usage need none of it.
        from tensorspecs.cli import commands

        return commands.run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return UNUSABLE
