"""The names that the manual shows, and their signatures, are those on record.

To record a change, run `python tests/test_public_api.py`.
"""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import FunctionType

RECORD = Path(__file__).with_name("public_api.txt")
PAGES = " ".join(page.read_text() for page in (RECORD.parents[1] / "docs").glob("*.md"))
WORDS = set(re.findall(r"\w+", PAGES))
MODULES = ["", ".legacy", ".nn", ".testing", ".wrappers", ".interop.torchrl"]
DECLARATIONS = ("Param", "Static")  # only building these is public
HOOKS = (
    *("_rand", "_faults", "_project", "_validate", "_param", "_enclosing_box"),
    *("_feature_dim", "_to_features", "_from_features", "_to_unit", "_from_unit"),
    *("_param_dim", "_distribution"),
)


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    bare = [p.replace(default=...) if type(p.default) is object else p for p in bare]
    return str(inspect.Signature(bare))


def members(cls):
    """What the class has beyond, or other than, the public class that it derives from."""
    found = {}
    for base in cls.__mro__[::-1]:
        for name, member in vars(base).items() if base.__module__.startswith("tensorspecs") else ():
            if not name.startswith("_") or (name in HOOKS and cls.__name__ == "Leaf"):
                member = getattr(member, "__func__", member)
                found[name] = signature(member) if inspect.isfunction(member) else ""
    return found | dict.fromkeys(getattr(cls, "__dataclass_fields__", ()), "")


def is_shown(cls, name):
    """Whether a page has the member, or the reference has it from a docstring of the class."""
    own = vars(cls).get(name)
    is_documented = isinstance(own, FunctionType | property) and own.__doc__
    return name in WORDS or is_documented or re.search(rf"\b{name}\b", cls.__doc__)


def surface():
    common = members(importlib.import_module("tensorspecs").TensorSpec)
    for suffix in MODULES:
        module = importlib.import_module(f"tensorspecs{suffix}")
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"ts{suffix}.{name}"
            if name not in WORDS and suffix != ".legacy":
                continue
            if suffix == ".legacy":
                yield f"{path} = {value.__name__}"
            elif inspect.isclass(value):
                builds = inspect.isfunction(value.__init__) or issubclass(value, tuple)
                yield path + (signature(value) if builds else "")
                own = {} if name in DECLARATIONS else members(value)
                for member, shown in sorted(own.items()):
                    if is_shown(value, member) and (
                        name == "TensorSpec"
                        or common.get(member) != shown
                        or not hasattr(value, "rand")
                    ):
                        yield f"{path}.{member}{shown}"
            else:
                yield path + (signature(value) if callable(value) else "")


def test_the_public_surface_is_on_record():
    assert list(surface()) == RECORD.read_text().splitlines()


def test_type_checkers_see_every_public_name():
    library = importlib.import_module("tensorspecs")
    nodes = ast.walk(ast.parse(inspect.getsource(library)))
    exported = [node.asname for node in nodes if isinstance(node, ast.alias) and node.asname]
    # A star import of `nn` would hide torch's, and one of `wrappers` would need Gymnasium.
    assert sorted(exported) == sorted([*library.__all__, "nn", "wrappers"])


def test_the_modules_load_no_reader_of_datasets():
    code = "import sys, tensorspecs.nn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tensorspecs.statistics.stats" in loaded
    assert not [name for name in loaded if name.startswith("tensorspecs.datasets")]


def test_no_public_class_is_more_than_five_of_ours_deep():
    library = importlib.import_module("tensorspecs")
    for cls in filter(inspect.isclass, (getattr(library, name) for name in library.__all__)):
        assert sum(base.__module__.startswith("tensorspecs") for base in cls.__mro__) <= 5, cls


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")
