"""Safetensors files, whose library verifies that the tensors fill the file."""

from functools import partial
from pathlib import Path
from typing import Any, Self

from tensorspecs.core.optional import require
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import Column, Group, Sliced, Tree, in_memory
from tensorspecs.datasets.formats.disk import OpenFiles, first_bytes
from tensorspecs.datasets.formats.source import ArraySource
from tensorspecs.files.signatures import is_safetensors


class SafetensorsFile(ArraySource):
    """Tensors by name."""

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        if is_safetensors(first_bytes(path)):
            return cls(path)
        return None

    def open(self, files: OpenFiles) -> Tree:
        library = require("safetensors", "safetensors")
        try:
            file = files.enter_context(library.safe_open(files.watch(self.path), framework="pt"))
        except library.SafetensorError as error:
            raise DataError(f"is a truncated or damaged safetensors file: {error}") from None
        names = file.keys()
        return Group((name, partial(_column, file, name)) for name in names)


def _column(file: Any, name: str) -> Column:
    tensor = file.get_slice(name)
    shape = tuple(tensor.get_shape())
    if not shape or 0 in shape:  # such tensors cannot be sliced
        return in_memory(file.get_tensor(name))
    return Sliced(tensor.__getitem__, shape, tensor[:1].itemsize)
