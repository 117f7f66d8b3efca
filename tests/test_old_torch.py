"""Code that `torch.compile` may trace evaluates no `A | B` of types, which torch 2.7 refuses."""

import ast
from pathlib import Path

import pytest

import tensorspecs as ts

SOURCE = Path(ts.__file__).parent
TRACED = ("core", "distributions", "supports", "kinds", "containers", "policy", "packing", "nn")


def evaluated_types(function):
    """What a function hands to `isinstance`, and the annotations of the functions inside it."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            yield node.args[1]
        elif isinstance(node, ast.FunctionDef) and node is not function:
            arguments = [part for part in ast.walk(node.args) if isinstance(part, ast.arg)]
            yield from filter(None, [node.returns, *(part.annotation for part in arguments)])


def lines_with_unions(source):
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    return {
        expression.lineno
        for function in functions
        for expression in evaluated_types(function)
        if any(isinstance(part, ast.BitOr) for part in ast.walk(expression))
    }


def test_the_search_finds_unions():
    source = """def outer(x: A | B):
        isinstance(x, (A, B))
        isinstance(x, A | B)
        def quoted(y: "A | None"): ...
        def inner(y: A | None): ...
    """
    assert lines_with_unions(source) == {3, 5}


@pytest.mark.parametrize("layer", TRACED)
def test_traced_code_evaluates_no_union(layer):
    files = list((SOURCE / layer).rglob("*.py"))
    assert files
    found = [f"{file}:{line}" for file in files for line in lines_with_unions(file.read_text())]
    assert not found, "give isinstance a tuple, or put the annotation in quotes"
