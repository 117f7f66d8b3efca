"""The folders that `TensorDict.memmap` writes: a meta.json, and a raw file for each tensor.

`TensorDict.load_memmap` is no use for a check: it leaves out an entry whose file is missing, pads a
truncated file in place, and unpickles non-tensor data. The tests hold this reader to folders that
tensordict has just written.
"""

import json
import math
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch

from tensorspecs.audit.readers.columns import Broken, Column, Objects, Raw, Tree, in_memory
from tensorspecs.core.shapes import Shape

META = "meta.json"


def open_memmap(path: Path, stack: ExitStack, batch: Shape = ()) -> Tree:
    """The entries of a folder, which lies in a TensorDict of the given batch size."""
    if (path / "_tensordict" / META).exists():  # a tensorclass
        return open_memmap(path / "_tensordict", stack)
    meta = json.loads((path / META).read_bytes())
    if "NonTensor" in meta["_type"]:
        return _non_tensor(meta, batch)
    if "stack_dim" in meta and "shape" not in meta:
        return Broken((), 0, "is a lazy stack; save its .contiguous() form")

    # Keys are only ever looked up among the names in the folder, so that none leads out of it.
    listed = list(path.iterdir())
    files = {file.name: file for file in listed} | {unquote(file.name): file for file in listed}

    def branch(name: str, entry: dict[str, Any]) -> Tree:
        if "type" not in entry:
            return _tensor(files.get(f"{name}.memmap"), entry, stack)
        if name not in files or not (files[name] / META).exists():
            return Broken((), 0, "has lost its folder")
        return open_memmap(files[name], stack, tuple(meta["shape"]))

    return {name: branch(name, entry) for name, entry in meta.items() if isinstance(entry, dict)}


def _tensor(file: Path | None, entry: dict[str, Any], stack: ExitStack) -> Column:
    shape, dtype = tuple(entry["shape"]), vars(torch).get(entry["dtype"].removeprefix("torch."))
    if entry.get("is_nested") or not isinstance(dtype, torch.dtype):
        return Broken((), 0, "is a nested tensor or has an unknown dtype; save a dense one")
    needed = math.prod(shape) * dtype.itemsize
    if not needed:  # tensordict writes no file for it
        return in_memory(torch.empty(shape, dtype=dtype, device="cpu"))
    if file is None:
        return Broken(shape, 0, "has lost its .memmap file")
    if (size := file.stat().st_size) < needed:
        return Broken(shape, 0, f"is truncated: it has {size} of {needed} bytes")
    stream = cache(lambda: stack.enter_context(file.open("rb")))
    return Raw(shape, dtype.itemsize, stream, 0, dtype)


def _non_tensor(meta: dict[str, Any], batch: Shape) -> Column:
    data = meta.get("data")
    if isinstance(data, str) and "Stack" not in meta["_type"]:
        return in_memory(np.broadcast_to(np.array(data, dtype=object), batch))
    if isinstance(data, list) and "Stack" in meta["_type"]:
        strings = np.array(data, dtype=object)
        if all(isinstance(item, str) for item in strings.flat):
            return in_memory(strings)
    return Objects(batch, 0, "holds Python objects, which are never unpickled")
