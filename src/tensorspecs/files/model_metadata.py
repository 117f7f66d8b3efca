"""Specs that travel with a model: in the metadata of a safetensors or ONNX file, or in modules."""

import os
from collections.abc import Mapping
from typing import IO, Any

import torch

from tensorspecs.core.optional import require
from tensorspecs.core.registry import KIND_KEY, VERSION_KEY, find_kind
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.errors import LoadError, located
from tensorspecs.files.module_state import STATE_KEY, is_module_state, read_module_state
from tensorspecs.files.reader import read_spec
from tensorspecs.files.spaces import translate_spaces
from tensorspecs.files.text import loads

Specs = dict[str, TensorSpec]


def read_safetensors(path: str, device: torch.device | None) -> Any:
    """The specs in the metadata, or if there are none, those of the modules. No weight is read."""
    if not os.path.isfile(path):
        raise LoadError("it is a safetensors file, which cannot be read from a pipe")
    safetensors = require("safetensors", "safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            specs = _specs_in_metadata(file.metadata() or {}, device, "safetensors")
            specs = specs or _specs_of_modules(file, device)
    except safetensors.SafetensorError as error:
        raise LoadError(f"it is a damaged safetensors file; is it cut short? ({error})") from None
    return _one_or_all(specs, "a safetensors file", 'metadata={"spec": to_json(spec)}')


def read_onnx(file: IO[bytes], device: torch.device | None) -> Any:
    """The specs in the metadata. Files of weights that the model refers to are not opened."""
    onnx = require("onnx", "onnx")
    decode_error = require("google.protobuf.message", "onnx").DecodeError
    try:
        model = onnx.load_model_from_string(file.read())
    except decode_error:
        raise LoadError("it is a damaged ONNX model; is it cut short?") from None
    metadata = {_as_text(entry.key): entry.value for entry in model.metadata_props}
    if len(metadata) < len(model.metadata_props):
        raise LoadError("a key of its ONNX metadata appears twice; keep one")
    specs = _specs_in_metadata(metadata, device, "ONNX")
    how = 'program.model.metadata_props["spec"] = to_json(spec)'
    return _one_or_all(specs, "an ONNX model", how)


def _as_text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not valid UTF-8."""
    if isinstance(field, bytes):
        return field.decode(errors="replace")
    return field


def _one_or_all(specs: Specs, what: str, how_to_store: str) -> Any:
    if not specs:
        raise LoadError(f"it is {what} with no spec in its metadata; store one with {how_to_store}")
    if len(specs) == 1:
        return specs.popitem()[1]
    return specs


def _specs_in_metadata(
    metadata: Mapping[str, str | bytes], device: torch.device | None, format_name: str
) -> Specs:
    specs = {}
    for key, text in sorted(metadata.items()):
        if key == "spec" or _is_meant_as_spec(_as_text(text)):
            try:
                specs[key] = read_spec(translate_spaces(loads(text)), device)
            except LoadError as error:
                error = located(error, key)
                error.cause += f" (in the {format_name} metadata)"
                raise error from None
    return specs


def _specs_of_modules(file: Any, device: torch.device | None) -> Specs:
    """The spec of each module in a safetensors file, by the module's name."""
    specs = {}
    for key in sorted(file.keys()):
        module, _, name = key.rpartition(".")
        if name == STATE_KEY and is_module_state(state := file.get_tensor(key)):
            try:
                specs[module], _ = read_module_state(state, device)
            except LoadError as error:
                raise located(error, key) from None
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
