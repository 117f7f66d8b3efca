"""Masks that are functions of a tree's earlier entries."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from tensorspecs.containers.container import project_child, require_key
from tensorspecs.core.call import Call
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.masks import is_function
from tensorspecs.core.nested import entry
from tensorspecs.core.shapes import Shape, expands_to
from tensorspecs.core.spec import TensorSpec

T = TypeVar("T")


def has_functions(option: Any) -> bool:
    """Whether a mask, or any part of it, is a function."""
    if isinstance(option, dict):
        return any(has_functions(part) for part in option.values())
    if isinstance(option, tuple):
        return any(has_functions(part) for part in option)
    return is_function(option)


class TreePass:
    """A pass over one tree's entries in key order, which records their values for later ones."""

    def __init__(self, specs: dict[str, TensorSpec]) -> None:
        self.specs = specs
        #: The name of the current entry, and the names that its functions have read.
        self.current = ""
        self.read: list[str] = []
        #: Each earlier entry's value, with the call under which it may still need projecting.
        self.values: dict[str, tuple[Any, Call | None]] = {}

    def begin(self, name: str) -> None:
        """Make this the current entry."""
        self.current, self.read = name, []

    def record(self, value: Any, call: Call, is_result: bool) -> None:
        """Record the current entry's value. Unless it is the call's result, it may be no member."""
        is_member = is_result and call.fallback is None
        self.values[self.current] = value, None if is_member else call

    def member(self, name: str) -> Any:
        """An earlier entry's value if it is a member, and else its projection."""
        value, call = self.values[name]
        if call is not None:
            spec = self.specs[name]
            fallback = 0 if call.fallback is None else call.fallback
            value = project_child(spec, value, Call(call.mask, fallback))
            value = project_child(spec, value, Call(fallback=0))  # a fallback need not be a member
            self.values[name] = value, None
        return value

    def evaluate(self, option: Any) -> Any:
        """The current entry's mask, after calling it if it is a function.

        Functions nested inside the mask run later. They are wrapped to see this tree as well.
        """
        if is_function(option):
            option = option(Earlier((self,)))
        return self._bind(option)

    def blame(self, error: SpecError) -> SpecError:
        """An error about the result of the current entry's function, with the keys that it read."""
        return SpecError(f"{error} (from a function of {sorted(set(self.read))})")

    def _bind(self, option: Any) -> Any:
        if not has_functions(option):
            return option
        if isinstance(option, dict):
            return {name: self._bind(part) for name, part in option.items()}
        if isinstance(option, tuple):
            return tuple([self._bind(part) for part in option])
        return lambda inner: self._bind(option(Earlier((*inner._passes, self))))


class Earlier(Mapping[Any, Any]):
    """What a function is given: the earlier entries of its tree, then those of enclosing trees."""

    def __init__(self, passes: tuple[TreePass, ...]) -> None:
        self._passes = passes

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int):  # a position in a Tuple
            key = str(key)
        name, *rest = require_key(key)
        value = self._find(name)
        for inner in rest:
            value = value[inner]
        return value

    def _find(self, name: str) -> Any:
        self._passes[0].read.append(name)
        for depth, tree_pass in enumerate(self._passes):
            if name in tree_pass.values:
                return tree_pass.member(name)
            if depth and name == tree_pass.current:  # the name of an enclosing tree
                return Earlier(self._passes[:depth])
            if name in tree_pass.specs:
                break
        raise SpecError(
            f"its function asks for {name!r}, but the entries before it are {list(self)}"
        )

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for tree_pass in self._passes for name in tree_pass.values))

    def __len__(self) -> int:
        return len({name for tree_pass in self._passes for name in tree_pass.values})

    def __contains__(self, name: object) -> bool:
        return any(name in tree_pass.values for tree_pass in self._passes)


def map_in_order(
    specs: dict[str, TensorSpec],
    calls: dict[str, Call],
    sample_shape: Shape,
    step: Callable[[str, TensorSpec, Call], T],
    given: Any = None,
    params: dict[str, Any] | None = None,
) -> dict[str, T]:
    """`step(name, spec, call)` for each entry, with the functions in its mask evaluated.

    Args:
        specs: The entries of a Composite or a Tuple.
        calls: The call of each entry.
        sample_shape: The leading dims of the values, to which a function's result must broadcast.
        step: What to do for one entry.
        given: The value whose entries the functions see; by default they see the steps' results.
        params: For a distribution, each entry's params. They are evaluated as the masks are, and
            replaced in this dict before the entry's step.
    """
    tree_pass = TreePass(specs)

    def visit(name: str, spec: TensorSpec) -> T:
        tree_pass.begin(name)
        original = calls[name]
        original_params = None
        if params is not None:
            original_params = params[name]
            params[name] = tree_pass.evaluate(original_params)
        mask = tree_pass.evaluate(original.mask)
        call = Call(mask, original.fallback, original.generator, original.reachable)
        try:
            if is_function(original.mask) and call.mask is not None:
                require_batch(spec._mask_batch(call.mask), sample_shape)
            result = step(name, spec, call)
        except SpecError as error:
            if not (is_function(original.mask) or is_function(original_params)):
                raise
            raise tree_pass.blame(error) from None
        if given is None:
            tree_pass.record(result, call, is_result=True)
        else:
            tree_pass.record(entry(given, name), call, is_result=False)
        return result

    return map_entries(specs, visit)


def require_batch(found: Shape, sample_shape: Shape) -> None:
    """Refuse the result of a function if it has leading dims that the earlier entries lack."""
    if not expands_to(found, sample_shape):
        raise SpecError(
            f"the result has the leading dims {tuple(found)}, not {tuple(sample_shape)}"
        )
