"""Every public function, class and method says what it takes and gives, and has an example.

A method without a docstring has that of the method it overrides. `--doctest-modules` runs the
examples.
"""

import doctest
import importlib
import inspect
import re

import pytest
import torch
from test_public_api import DECLARATIONS, MODULES, members

#: Only torch calls these, and its manual describes them.
CALLED_BY_TORCH = set(vars(torch.nn.Module)) - {"forward"}


def public_objects():
    """Each public function, class, method and property once, by the name under which it is met."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"tensorspecs{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                found.setdefault(value, (name, inspect.getdoc(value)))
            if inspect.isclass(value) and name not in DECLARATIONS:
                found |= public_members(value)
    return [pytest.param(value, docstring, id=name) for value, (name, docstring) in found.items()]


def public_members(cls):
    found = {}
    for name in members(cls):
        owners = [base for base in cls.__mro__ if name in vars(base)]
        if not owners or (issubclass(cls, torch.nn.Module) and name in CALLED_BY_TORCH):
            continue
        versions = [getattr(vars(base)[name], "__func__", vars(base)[name]) for base in owners]
        versions = [v for v in versions if inspect.isfunction(v) or isinstance(v, property)]
        if versions:
            docstring = next((inspect.cleandoc(v.__doc__) for v in versions if v.__doc__), None)
            found[versions[0]] = (f"{owners[0].__name__}.{name}", docstring)
    return found


def section(docstring, titles):
    return "".join(re.findall(rf"^(?:{titles}):\n((?:    .*\n|\n)+)", f"{docstring}\n", re.M))


def parameters(value):
    """The arguments. A class that inherits its constructor leaves them to its base."""
    if inspect.isclass(value) and "__init__" not in vars(value) and not issubclass(value, tuple):
        return set()
    return set(inspect.signature(value).parameters) - {"self", "cls"}


@pytest.mark.parametrize(("value", "docstring"), public_objects())
def test_the_docstring_is_complete(value, docstring):
    assert docstring
    if isinstance(value, property):
        return
    described = re.findall(r"^    \**(\w+):", section(docstring, "Args|Attributes"), re.M)
    assert parameters(value) <= set(described), "arguments are missing"
    if inspect.isfunction(value) and inspect.signature(value).return_annotation is not None:
        assert section(docstring, "Returns|Yields"), "the result is missing"
    examples = doctest.DocTestParser().get_examples(section(docstring, "Example"))
    assert any(example.want for example in examples), "no example shows its output"
