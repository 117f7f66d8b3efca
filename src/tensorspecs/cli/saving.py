"""The `-o` option, which never loses a file by accident."""

import errno
import os
from pathlib import Path

from tensorspecs.cli import output
from tensorspecs.core.errors import SpecError
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files import save, to_json
from tensorspecs.files.destination import is_replaceable
from tensorspecs.files.storing import is_spec_file

STANDARD_OUTPUT = "-"


def check_output(path: str, sources: list[str], force: bool) -> None:
    """Refuse a folder, an input, and unless forced a file that is not a spec."""
    if path == STANDARD_OUTPUT:
        return
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not os.path.isfile(path):
        return
    if any(_lies_in(path, source) for source in sources):
        raise SpecError(f"{path} is an input, and inputs are never changed; choose another -o")
    if force or not is_replaceable(path) or os.path.getsize(path) == 0:
        return
    if not is_spec_file(path):
        raise SpecError(
            f"{path} exists and is not a spec file; choose another -o, or replace it with --force"
        )


def _lies_in(path: str, source: str) -> bool:
    """Whether a file is the source or is inside it, before or after following its link."""
    if not os.path.exists(source):
        return False
    folder = Path(path).parent.resolve()
    places = [Path(path), *Path(path).resolve().parents, folder, *folder.parents]
    return any(place.samefile(source) for place in places)


def write_output(spec: TensorSpec, path: str) -> None:
    """Write the spec, and show it if it went to a file rather than to a stream."""
    if path == STANDARD_OUTPUT:
        print(to_json(spec))
        return
    save(spec, path)
    if is_replaceable(path):
        output.print_spec(spec)
