"""A dry run of a pickle, which builds nothing.

The weights-only loader runs no foreign code, but a few bytes can still make it allocate
terabytes or hash a tuple for years. This finds such pickles first, and lists the names they use.
"""

import pickletools
import re
from dataclasses import dataclass, field
from typing import IO, Any

from tensorspecs.core.errors import Key
from tensorspecs.files.errors import LoadError
from tensorspecs.files.limits import MAX_BRACKETS, MAX_VALUES

_ATOMS = {"NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_STRINGS = {"BINUNICODE", "SHORT_BINSTRING"}
_EMPTY = {"EMPTY_LIST": "list", "EMPTY_DICT": "dict", "EMPTY_SET": "set"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_FILLS = {"APPEND": 1, "APPENDS": None, "SETITEM": 2, "SETITEMS": None}

#: Callables that would iterate over a tensor, whose shape may claim any length.
_ITERATING = re.compile(r"builtins\.\w+|collections\.\w+|torch\.Size")
#: Classes that a pickler mentions but never calls, as a call allocates whatever it is asked to.
_ALLOCATING = re.compile(r"torch\.[\w.]*(Tensor|Storage)")
#: Attributes that lie between a container and its entries, and are no part of a user's key.
_INNER = ("_specs", "entries")


@dataclass(slots=True)
class _Node:
    """What is known of one object."""

    form: str
    value: Any = None
    #: How many values it stands for, with every repeat spelled out.
    weight: int = 1
    depth: int = 0
    holds_tensors: bool = False
    #: Whether the pickle has come back to it, after which a list or a dict must not grow.
    recalled: bool = False
    parts: list[tuple[object, "_Node"]] = field(default_factory=list)

    def take(self, part: "_Node", key: object = None, deeper: int = 1) -> None:
        self.parts.append((key, part))
        self.weight += part.weight
        self.depth = max(self.depth, part.depth + deeper)
        self.holds_tensors |= part.holds_tensors
        if self.depth > MAX_BRACKETS:
            raise LoadError(f"it nests more than {MAX_BRACKETS} objects, which is the limit")


class Survey:
    """The outline of the next pickle in a stream.

    Attributes:
        names: The dotted names of the classes and functions that it asks for.
    """

    def __init__(self, stream: IO[bytes], data_size: int) -> None:
        self.names: set[str] = set()
        self._data_size = data_size
        self._stack: list[_Node] = []
        self._marks: list[list[_Node]] = []
        self._memo: dict[int, _Node] = {}
        self._repeated = 0
        try:
            for code, argument, _ in pickletools.genops(stream):
                self._step(code.name, argument)
            self._root = self._stack.pop()
        except LoadError:
            raise
        except (ValueError, LookupError) as error:
            raise LoadError("its pickle is damaged or cut short") from error

    def key_of(self, name: str) -> Key:
        """The place of the first object that asks for a name."""
        pending: list[tuple[Key, _Node]] = [((), self._root)]
        seen = set()
        while pending:
            key, node = pending.pop()
            if node.form == "name" and node.value == name:
                return key
            if id(node) not in seen:
                seen.add(id(node))
                for step, part in node.parts[::-1]:
                    named = step is not None and step not in _INNER
                    pending.append(((*key, str(step)) if named else key, part))
        return ()

    def _step(self, code: str, argument: Any) -> None:
        if code in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = self._stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            self._recall(self._memo[argument])
        elif code in _ATOMS:
            self._stack.append(_Node("atom", argument))
        elif code in _STRINGS:
            self._stack.append(_Node("string", argument, 1 + len(argument) // 16))
        elif code in _EMPTY:
            self._stack.append(_Node(_EMPTY[code]))
        elif code == "MARK":
            self._marks.append(self._stack)
            self._stack = []
        elif code in _TUPLES:
            node = _Node("tuple")
            for part in self._pop(_TUPLES[code]):
                node.take(part)
            self._stack.append(node)
        elif code in _FILLS:
            self._fill(self._pop(_FILLS[code]), keyed=code.startswith("SETITEM"))
        elif code == "GLOBAL":
            self.names.add(name := argument.replace(" ", ".").replace("__builtin__.", "builtins."))
            self._stack.append(_Node("name", name))
        elif code in ("REDUCE", "NEWOBJ"):
            self._call(*self._pop(2))
        elif code == "BUILD":
            self._build(*self._pop(2))
        elif code == "BINPERSID":
            self._storage(self._stack.pop())
        elif code == "PROTO" and argument != 2:
            raise LoadError(
                f"it uses pickle protocol {argument}, which torch cannot read safely; "
                "save it without pickle_protocol="
            )
        elif code not in ("PROTO", "STOP"):
            raise LoadError(f"its pickle is damaged, or uses {code}, which is not safe to load")

    def _pop(self, count: int | None) -> list[_Node]:
        """The last few objects, or with `None` all since the last mark."""
        if count is None:
            taken, self._stack = self._stack, self._marks.pop()
            return taken
        return [self._stack.pop() for _ in range(count)][::-1]

    def _recall(self, node: _Node) -> None:
        node.recalled = True
        self._stack.append(node)
        self._repeated += node.weight
        if self._repeated > MAX_VALUES:
            raise LoadError(f"it repeats more than {MAX_VALUES:,} values, which is the limit")

    def _fill(self, items: list[_Node], keyed: bool) -> None:
        holder = self._stack[-1]
        if holder.recalled:
            raise LoadError("a list or a dict in it holds itself")
        if not keyed:
            for item in items:
                holder.take(item, len(holder.parts))
            return
        for key, value in zip(items[::2], items[1::2], strict=True):
            holder.take(key)
            holder.take(value, key.value)

    def _call(self, callee: _Node, arguments: _Node) -> None:
        if callee.form != "name" or arguments.form != "tuple":
            raise LoadError("its pickle is damaged, or calls something that has no name")
        name = callee.value
        if not _is_usual(name, arguments):
            raise LoadError(f"it calls {name} in a way that torch.save never does")
        result = _Node("object", name, holds_tensors=name.startswith("torch._utils."))
        result.take(callee)
        result.take(arguments, deeper=0)
        self._stack.append(result)

    def _build(self, target: _Node, state: _Node) -> None:
        if state.holds_tensors and state.form != "dict":
            raise LoadError("it gives an object a state that is not safe to load")
        target.take(state)
        self._stack.append(target)

    def _storage(self, reference: _Node) -> None:
        length = reference.parts[4][1].value
        if not (isinstance(length, int) and 0 <= length <= self._data_size):
            raise LoadError("a tensor in it claims more data than the file has")
        self._stack.append(_Node("object", holds_tensors=True))


def _is_usual(name: str, arguments: _Node) -> bool:
    """Whether a call does no more work than the size of its arguments suggests."""
    given = [part.value for _, part in arguments.parts]
    if name == "builtins.bytearray":
        return given in ([], ["_codecs.encode"])
    if name == "_codecs.encode":
        return given[1:] == ["latin1"]
    if name == "torch._tensor._rebuild_from_type_v2":  # which calls its first argument
        return str(given[0]).startswith("torch._utils._rebuild")
    if name != "builtins.getattr" and _ITERATING.fullmatch(name):
        return not arguments.holds_tensors
    return not _ALLOCATING.fullmatch(name)
