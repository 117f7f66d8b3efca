"""Files of tensors: safetensors, and what `torch.load` reads without running code."""

import pickle
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.audit.readers.columns import (
    Broken,
    Column,
    DataError,
    Objects,
    Sliced,
    Tree,
    in_memory,
)
from tensorspecs.core.extras import require


def open_safetensors(path: Path, stack: ExitStack) -> Tree:
    """The tensors of a safetensors file."""
    safetensors = require("safetensors", "safetensors")
    try:
        file = stack.enter_context(safetensors.safe_open(path, framework="pt"))
    except safetensors.SafetensorError as error:
        raise DataError(f"is truncated, or is no safetensors file: {error}") from None

    def column(name: str) -> Column:
        lazy = file.get_slice(name)
        shape = tuple(lazy.get_shape())
        if not shape or 0 in shape:  # such tensors cannot be sliced
            return in_memory(file.get_tensor(name))
        return Sliced(shape, lazy[:1].itemsize, lazy.__getitem__)

    names = file.keys()
    return {name: column(name) for name in names}


def open_pt(path: Path, stack: ExitStack) -> Tree:
    """The tensor, or the nested dicts, lists and tuples of tensors, that `torch.save` wrote."""
    try:
        data = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise DataError(
                "has the format from before torch 1.6, which is unsafe; save it anew"
            ) from None
        raise DataError(
            "is damaged, or holds objects that would run code when loaded; "
            "save plain dicts of tensors, such as tensordict.to_dict()"
        ) from None
    except (RuntimeError, EOFError, OSError, LookupError) as error:
        if isinstance(error, PermissionError):
            raise
        raise DataError("is truncated, or was not written by torch.save") from None
    return _tree(data)


def _tree(data: Any) -> Tree:
    if isinstance(data, Tensor):
        if data.is_nested or data.layout != torch.strided or data.is_meta:
            return Broken((), 0, "is a nested, sparse or meta tensor; save a dense one")
        return in_memory(data.detach())
    if isinstance(data, Mapping):
        return {str(name): _tree(part) for name, part in data.items()}
    if not isinstance(data, list | tuple):
        return Objects((), 0, f"is a {type(data).__name__}, not a tensor")
    if all(isinstance(item, str) for item in data):
        return in_memory(np.array(data, dtype=object))
    if all(isinstance(item, Tensor | Mapping) for item in data):
        return _tree(dict(enumerate(data)))
    return Objects((len(data),), 0, f"is a {type(data).__name__}, not a tensor")
