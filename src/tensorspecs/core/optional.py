"""Optional packages, imported when first needed."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an `ImportError` that says which extra of tensorspecs brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing((error.name or module).partition(".")[0], extra) from None


def missing(package: str, extra: str) -> ImportError:
    """The error for an optional package that is not installed."""
    return ImportError(
        f"this needs the package {package}: install tensorspecs with its extra [{extra}], "
        f'as in pip install ".[{extra}]" from its source folder'
    )
