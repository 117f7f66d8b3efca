"""`load`, which takes the file of a spec or the folder of a dataset."""

import os
from typing import Any

from tensorspecs.core.devices import DeviceLike
from tensorspecs.files.storing import PathLike, read_file


def load(path: PathLike, device: DeviceLike | None = None) -> Any:
    """Read the spec in a file. No code from the file is ever run.

    Args:
        path: A JSON file of `save`, Minari or Isaac Lab; a `.yaml`, `.yml` or `.toml` file; a
            safetensors or `.onnx` file with specs in its metadata; a safetensors file with the
            weights of `tensorspecs.nn` modules; a `torch.save` file with specs of this library or
            of TorchRL; a robot's `.urdf`, or its MJCF in `.xml`; or the folder of a Minari or
            LeRobot dataset. `~` is the home folder.
        device: Replaces the stored devices, as `.to(device)` would.

    Returns:
        The spec, or saved statistics. A `torch.save` file gives all that it holds, with its specs
        converted, and a model with several specs a dict of them. The result is therefore typed as
        `Any`; write `spec: ts.Composite = ts.load(path)` to tell an editor what to expect.

    Raises:
        LoadError: If the file cannot be read, or describes no spec.
        ImportError: If the package for YAML, safetensors or ONNX is needed and not installed.

    Example:
        >>> import tensorspecs as ts
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "move.json")
        ...     _ = path.write_text('{"kind": "categorical", "n": 4}')
        ...     ts.load(path)
        Categorical(n=4, shape=(), dtype=int64, device=cpu)
    """
    source = os.path.expanduser(os.fsdecode(path))
    if not os.path.isdir(source):
        return read_file(source, device)
    from tensorspecs.datasets.formats import spec_of_dataset  # only now, as it takes a while

    return spec_of_dataset(source).to(device)
