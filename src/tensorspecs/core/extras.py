"""Optional packages, imported when first needed."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an `ImportError` that says which extra of tensorspecs brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise ImportError(
            f"this needs the package {missing}: install tensorspecs with its extra [{extra}], "
            f'as in pip install ".[{extra}]" from its source folder'
        ) from None
