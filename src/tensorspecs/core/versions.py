"""All tests of other libraries' versions. The README has the table of what old releases lack."""

import re
from importlib import metadata

from tensorspecs.core.optional import missing

Release = tuple[int, int]

#: The first and the last release of TorchRL whose private needs the switch was checked against.
SWITCH_RELEASES = ((0, 11), (0, 15))


def _release(version: str) -> Release:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def _named(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def require_torchrl_for_switch() -> None:
    """Raise unless the switch knows the installed TorchRL, which this does not import."""
    try:
        version = metadata.version("torchrl")
    except metadata.PackageNotFoundError:
        raise missing("torchrl", "torchrl") from None
    first, last = SWITCH_RELEASES
    if not first <= _release(version) <= last:
        raise RuntimeError(
            f"the switch is tested with TorchRL {_named(first)} to {_named(last)}, but {version} "
            "is installed; install a tested release, or convert with from_torchrl and to_torchrl"
        )
