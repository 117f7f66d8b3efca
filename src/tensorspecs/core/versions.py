"""Every check of another library's version, and what old releases lack."""

import re
import sys
import traceback
from functools import cache
from importlib import metadata

import torch

from tensorspecs.core.optional import missing

Release = tuple[int, ...]

#: The first and the last release of TorchRL that the switch supports.
SWITCH_RELEASES = ((0, 11), (0, 15))

_IS_TORCH_2_7 = torch.__version__.startswith("2.7.")

#: What old releases lack, each with the package and the first release that is known to have it.
FEATURES: dict[str, tuple[str, Release]] = {
    "Discrete dtype": ("gymnasium", (1, 2, 2)),
    "Graph of any space": ("gymnasium", (1, 4)),
    "Dict sort_keys": ("gymnasium", (1, 4)),
    "joint sampling in actors": ("tensordict", (0, 15)),
    "TensorDict in checkpoint": ("tensordict", (0, 15)),
    "memmap key with a slash": ("tensordict", (0, 15)),
    "reshaped strings": ("tensordict", (0, 15)),
    "indexed uint16": ("torch", (2, 13)),
    "simulated device": ("torch", (2, 13)),
    "FSDP2 on Gloo": ("torch", (2, 13)),  # older torch sums the gradients of any model
    "full compile": ("torch", (2, 13)),
}


@cache
def has(feature: str) -> bool:
    """Whether the installed package has one of the `FEATURES`."""
    package, first = FEATURES[feature]
    return _parse(metadata.version(package)) >= first


def needs(feature: str) -> str:
    """The end of an error about a feature that the installed package lacks."""
    package, first = FEATURES[feature]
    return f"needs {package} {_as_text(first)} or later, not {metadata.version(package)}"


def default_device() -> torch.device:
    """Torch's default device. Torch 2.7 does not count `with torch.device(...)` as setting it."""
    if _IS_TORCH_2_7:
        for mode in reversed(torch.overrides._get_current_function_mode_stack()):
            if type(mode).__name__ == "DeviceContext":
                return torch.device(mode.device)
    return torch.get_default_device()


def is_in_onnx_export() -> bool:
    """Whether `torch.onnx.export` is running. Older torch says so only for its legacy exporter."""
    if "torch.onnx" not in sys.modules:
        return False
    if torch.onnx.is_in_onnx_export():
        return True
    if _parse(torch.__version__) >= (2, 13):
        return False
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.onnx" in modules


# If an export fails, torch tries again through Dynamo, which must run this function rather than
# trace it. The decorator for that, `assume_constant_result`, is slow to import.
vars(is_in_onnx_export)["_dynamo_marked_constant"] = True


def _parse(version: str) -> Release:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


#: Whether Dynamo can tell two dicts apart and copy an object. Traced code cannot call `has`.
DYNAMO_TRACES_OBJECTS = _parse(torch.__version__) >= FEATURES["full compile"][1]


def _as_text(release: Release) -> str:
    return ".".join(map(str, release))


def require_torchrl_for_switch() -> None:
    """Raise unless the switch knows the installed TorchRL, which this does not import."""
    try:
        version = metadata.version("torchrl")
    except metadata.PackageNotFoundError:
        raise missing("torchrl", "torchrl") from None
    first, last = SWITCH_RELEASES
    if not first <= _parse(version)[:2] <= last:
        raise RuntimeError(
            f"the switch supports TorchRL {_as_text(first)} to {_as_text(last)}, but {version} "
            "is installed; install one of those, or convert with from_torchrl and to_torchrl"
        )
