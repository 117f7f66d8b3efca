"""YAML, read by PyYAML's safe loader without the guesses that would change a spec in silence.

PyYAML is optional, so this module is imported only when a YAML file is read.
"""

import re
from typing import Any

import yaml

from tensorspecs.files.errors import MAX_ALIASED_VALUES, MAX_BRACKETS, LoadError, brief

_TAG = "tag:yaml.org,2002:"
#: YAML 1.1 reads `010` as 8 and `1:30` as 90.
_OCTAL_OR_BASE_60 = re.compile(r"[+-]?0[0-9_]+|.*:.*")


def parse_yaml(text: str) -> Any:
    """The data in a YAML text."""
    try:
        return yaml.load(text, _Loader)
    except LoadError:
        raise
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise _error_at(error.problem_mark, f"invalid YAML: {cause}") from None
    except Exception as error:  # a tag can fail in any way, as in `!!bool maybe`
        raise LoadError(f"invalid YAML: {' '.join(str(error).split())}") from None


class _Loader(yaml.SafeLoader):
    """Checks each node as it is parsed, before any alias or merge key is expanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = 0
        self.values = 0
        self.aliased_values = 0
        #: How many values each finished anchor stands for.
        self.sizes: dict[str, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count_alias(event)
            return node
        if self.depth > MAX_BRACKETS:
            raise LoadError(f"it has more than {MAX_BRACKETS} levels, which is the limit")
        values_before = self.values
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.values += 1
        if isinstance(node, yaml.ScalarNode):
            self.values += len(node.value) // 16
        if event.anchor is not None:
            self.sizes[event.anchor] = self.values - values_before
        _check_tag(node)
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
        return node

    def _count_alias(self, alias: Any) -> None:
        if alias.anchor not in self.sizes:
            raise _error_at(alias.start_mark, f"the YAML anchor {brief(alias.anchor)} holds itself")
        self.values += self.sizes[alias.anchor]
        self.aliased_values += self.sizes[alias.anchor]
        if self.aliased_values > MAX_ALIASED_VALUES:
            raise LoadError(
                f"its YAML aliases repeat more than {MAX_ALIASED_VALUES:,} values, "
                "which is the limit"
            )


def _check_tag(node: Any) -> None:
    """Allow only the types that JSON has, and leave dates and dubious numbers as text."""
    name = node.tag.removeprefix(_TAG)
    is_dubious = name in ("int", "float") and _OCTAL_OR_BASE_60.fullmatch(node.value)
    if name == "python/tuple":  # which is how `yaml.dump` writes a shape
        node.tag = _TAG + "seq"
    elif name in ("timestamp", "value") or is_dubious:
        node.tag = _TAG + "str"
    elif name not in ("null", "bool", "int", "float", "str", "seq", "map", "merge"):
        cause = f"the YAML tag {brief(name)} is not read, as tags can run code; write plain values"
        raise _error_at(node.start_mark, cause)


def _check_keys(mapping: yaml.MappingNode) -> None:
    """Make each key the text that was typed, even `on` or `1`, and refuse one that repeats."""
    seen = set()
    for position, (key, value) in enumerate(mapping.value):
        if not isinstance(key, yaml.ScalarNode):
            raise _error_at(key.start_mark, "a YAML key must be a name, not a list or a mapping")
        if key.value in seen:
            raise _error_at(key.start_mark, f"the key {brief(key.value)} appears twice; keep one")
        seen.add(key.value)
        if key.tag != _TAG + "merge":  # a new node, as an alias may use the old one as a value
            mapping.value[position] = yaml.ScalarNode(_TAG + "str", key.value), value


def _error_at(mark: Any, cause: str) -> LoadError:
    return LoadError(f"line {mark.line + 1}, column {mark.column + 1}: {cause}")
