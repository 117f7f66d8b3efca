"""Spec files: the JSON format, and readers of configs, models and other libraries' files."""

from tensorspecs.core.registry import register_kind
from tensorspecs.files.errors import LoadError
from tensorspecs.files.schema import json_schema
from tensorspecs.files.storing import from_dict, from_json, save, to_dict, to_json

__all__ = [
    "LoadError",
    "from_dict",
    "from_json",
    "json_schema",
    "register_kind",
    "save",
    "to_dict",
    "to_json",
]
