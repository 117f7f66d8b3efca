"""Specs that are stored as JSON texts in the metadata of a safetensors file."""

import os
from typing import Any

import torch

from tensorspecs.core.optional import require
from tensorspecs.core.registry import KIND_KEY, VERSION_KEY, find_kind
from tensorspecs.files.errors import LoadError, located
from tensorspecs.files.reader import read_spec
from tensorspecs.files.spaces import translate_spaces
from tensorspecs.files.text import loads


def read_safetensors(path: str, device: torch.device | None) -> Any:
    """The one spec in the metadata, or a dict of several by their keys. No tensor is read."""
    if not os.path.isfile(path):
        raise LoadError("it is a safetensors file, which cannot be read from a pipe")
    safetensors = require("safetensors", "safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise LoadError(f"it is a damaged safetensors file; is it cut short? ({error})") from None
    specs = {}
    for key, text in sorted(metadata.items()):
        if key == "spec" or _is_meant_as_spec(text):
            try:
                specs[key] = read_spec(translate_spaces(loads(text)), device)
            except LoadError as error:
                error = located(error, key)
                error.cause += " (in the safetensors metadata)"
                raise error from None
    if not specs:
        raise LoadError(
            "it is a safetensors file with no spec in its metadata; "
            'store one with metadata={"spec": to_json(spec)}'
        )
    if len(specs) == 1:
        return specs.popitem()[1]
    return specs


def _is_meant_as_spec(text: str) -> bool:
    """Whether a text is a spec, even a damaged one, rather than a note or another tool's JSON."""
    try:
        data = loads(text)
    except LoadError:
        return text.lstrip().startswith("{") and f'"{VERSION_KEY}"' in text
    if not isinstance(data, dict) or KIND_KEY not in data:
        return False
    return VERSION_KEY in data or find_kind(str(data[KIND_KEY])) is not None
