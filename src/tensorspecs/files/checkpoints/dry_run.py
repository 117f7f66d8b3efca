"""A dry run of the pickle in a `torch.save` file, which builds nothing.

The weights-only loader runs no foreign code, but a few bytes can still make it allocate
terabytes or hash a tuple for years. This finds such pickles first, and lists the names they use.
"""

import io
import pickle
import pickletools
import re
import zipfile
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from tensorspecs.core.errors import Key
from tensorspecs.files.errors import MAX_BRACKETS, MAX_BYTES, MAX_VALUES, LoadError, brief
from tensorspecs.files.module_state import STATE_KEY
from tensorspecs.files.paths import USE_INFER

_ATOMS = {"NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_STRINGS = {"BINUNICODE", "SHORT_BINSTRING"}
_EMPTY = {"EMPTY_LIST": "list", "EMPTY_DICT": "dict", "EMPTY_SET": "set"}
#: How many objects each opcode takes from the stack; `None` is all since the last mark.
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_FILLS = {"APPEND": 1, "APPENDS": None, "SETITEM": 2, "SETITEMS": None}

#: Callables that would iterate over a tensor, whose shape may claim any length.
_ITERATING = re.compile(r"builtins\.\w+|collections\.\w+|torch\.Size")
#: Classes that a pickler mentions but never calls, as a call allocates whatever it is asked to.
_ALLOCATING = re.compile(r"torch\.[\w.]*(Tensor|Storage)")
#: Attributes that lie between a container and its entries, and are no part of a user's key.
_HIDDEN_KEYS = ("_specs", "entries")
ZIP_START = b"PK\x03\x04"
PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


@dataclass(slots=True)
class _Node:
    """What is known of one object."""

    form: str
    value: Any = None
    #: The number of values in it, counting a shared object each time that it occurs.
    size: int = 1
    depth: int = 0
    holds_tensors: bool = False
    #: Whether the pickle has referred to it again, after which a list or a dict must not grow.
    is_shared: bool = False
    children: list[tuple[object, "_Node"]] = field(default_factory=list)

    def add(self, child: "_Node", key: object = None, extra_depth: int = 1) -> None:
        self.children.append((key, child))
        self.size += child.size
        self.depth = max(self.depth, child.depth + extra_depth)
        self.holds_tensors |= child.holds_tensors
        if self.depth > MAX_BRACKETS:
            raise LoadError(f"it nests more than {MAX_BRACKETS} objects, which is the limit")


class DryRun:
    """Walks the next pickle in a stream, and raises if loading it would be past the limits.

    Attributes:
        names: The dotted names of the classes and functions that it asks for.
        has_module_state: Whether it has a tensor where modules keep their specs.
    """

    def __init__(self, stream: IO[bytes], data_size: int) -> None:
        self.names: set[str] = set()
        self.has_module_state = False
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
        """The key of the first object that asks for a name."""
        pending: list[tuple[Key, _Node]] = [((), self._root)]
        seen = set()
        while pending:
            key, node = pending.pop()
            if node.form == "name" and node.value == name:
                return key
            if id(node) not in seen:
                seen.add(id(node))
                for step, child in node.children[::-1]:
                    if step is None or step in _HIDDEN_KEYS:
                        pending.append((key, child))
                    else:
                        pending.append(((*key, str(step)), child))
        return ()

    def _step(self, code: str, argument: Any) -> None:
        if code in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = self._stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            self._push_from_memo(self._memo[argument])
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
            for child in self._pop(_TUPLES[code]):
                node.add(child)
            self._stack.append(node)
        elif code in _FILLS:
            self._fill(self._pop(_FILLS[code]), is_dict=code.startswith("SETITEM"))
        elif code == "GLOBAL":
            name = argument.replace(" ", ".").replace("__builtin__.", "builtins.")
            name = name.replace("copy_reg.", "copyreg.")
            self.names.add(name)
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

    def _push_from_memo(self, node: _Node) -> None:
        node.is_shared = True
        self._stack.append(node)
        self._repeated += node.size
        if self._repeated > MAX_VALUES:
            raise LoadError(f"it repeats more than {MAX_VALUES:,} values, which is the limit")

    def _fill(self, items: list[_Node], is_dict: bool) -> None:
        container = self._stack[-1]
        if container.is_shared:
            raise LoadError("a list or a dict in it holds itself")
        if not is_dict:
            for item in items:
                container.add(item, len(container.children))
            return
        for key, value in zip(items[::2], items[1::2], strict=True):
            container.add(key)
            container.add(value, key.value)
            if key.form == "string" and key.value.endswith(STATE_KEY):
                self.has_module_state |= value.form == "object" and value.holds_tensors

    def _call(self, callee: _Node, arguments: _Node) -> None:
        if callee.form != "name" or arguments.form != "tuple":
            raise LoadError("its pickle is damaged, or calls something that has no name")
        name = callee.value
        if not _is_cheap_call(name, arguments):
            raise LoadError(f"it calls {name} in a way that torch.save never does")
        if name == "pkgutil.resolve_name":  # by which the TorchRL switch names classes
            self.names.update(str(x.value).replace(":", ".") for _, x in arguments.children)
        result = _Node("object", name, holds_tensors=name.startswith("torch._utils."))
        result.add(callee)
        result.add(arguments, extra_depth=0)
        self._stack.append(result)

    def _build(self, target: _Node, state: _Node) -> None:
        if state.holds_tensors and state.form != "dict":
            raise LoadError("it gives an object a state that is not safe to load")
        target.add(state)
        self._stack.append(target)

    def _storage(self, reference: _Node) -> None:
        length = reference.children[4][1].value  # ("storage", type, key, location, length)
        if not (isinstance(length, int) and 0 <= length <= self._data_size):
            raise LoadError("a tensor in it claims more data than the file has")
        self._stack.append(_Node("object", holds_tensors=True))


def _is_cheap_call(name: str, arguments: _Node) -> bool:
    """Whether a call does no more work than the size of its arguments suggests."""
    given = [child.value for _, child in arguments.children]
    if name == "builtins.bytearray":
        return given in ([], ["_codecs.encode"])
    if name == "_codecs.encode":
        return given[1:] == ["latin1"]
    if name == "torch._tensor._rebuild_from_type_v2":  # which calls its first argument
        return str(given[0]).startswith("torch._utils._rebuild")
    if name != "builtins.getattr" and _ITERATING.fullmatch(name):
        return not arguments.holds_tensors
    return not _ALLOCATING.fullmatch(name)


def dry_run_file(file: IO[bytes], size: int) -> DryRun:
    """The dry run of the pickle that holds the file's objects."""
    file.seek(0)
    start = file.read(len(_LEGACY_START))
    if start.startswith(ZIP_START):
        return DryRun(io.BytesIO(_read_zipped_pickle(file, size)), size + MAX_BYTES)
    if start != _LEGACY_START:
        raise LoadError(
            "it is a plain pickle, which can run any code; if you trust it, open it with "
            "pickle.load and write it again with torch.save"
        )
    stream = io.BytesIO(file.read(MAX_BYTES))
    # The old format is four pickles in a row, and torch will load them all.
    _version, _platform, objects, _storages = (DryRun(stream, size) for _ in range(4))
    return objects


def _read_zipped_pickle(file: IO[bytes], size: int) -> bytes:
    try:
        with zipfile.ZipFile(file) as archive:
            record = _find_pickle(archive.infolist(), size)
            if record.CRC == 0:  # torch can be told to leave the checksums out
                del record.CRC
            with archive.open(record) as content:
                return content.read(record.file_size)
    except LoadError:
        raise
    except Exception as error:  # zipfile has no one exception for a bad archive
        raise LoadError("it is a damaged zip archive; is it cut short?") from error


def _find_pickle(records: list[zipfile.ZipInfo], size: int) -> zipfile.ZipInfo:
    folder = records[0].filename.partition("/")[0] if records else ""
    pickles = [r for r in records if r.filename.lower() == f"{folder}/data.pkl".lower()]
    if len(pickles) != 1:
        raise LoadError(_describe_other_archive([record.filename for record in records]))
    if any(record.filename == f"{folder}/constants.pkl" for record in records):
        raise LoadError("it is a TorchScript program, which holds no specs")
    if pickles[0].file_size > MAX_BYTES:
        raise LoadError(f"apart from tensors it holds over {MAX_BYTES >> 20} MiB, the limit")
    if sum(record.file_size for record in records) > size + MAX_BYTES:
        raise LoadError(f"it unpacks to over {MAX_BYTES >> 20} MiB more than its size, the limit")
    return pickles[0]


def _describe_other_archive(names: list[str]) -> str:
    if names and all(name.endswith(".npy") for name in names):
        return f"it is a NumPy .npz archive, not one that torch.save wrote; {USE_INFER}"
    return f"it is a zip archive of {brief(names)}, not one that torch.save wrote"
