"""Episodes that are groups of one file, such as `data/demo_0` and `data/demo_1`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from tensorspecs.core.errors import Key
from tensorspecs.datasets.errors import DataError
from tensorspecs.datasets.formats.columns import Broken, Objects, Tree
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.source import (
    ArraySource,
    Block,
    Measure,
    Source,
    Span,
    split_episodes,
)
from tensorspecs.statistics.names import natural_order


@dataclass(frozen=True)
class GroupEpisodes(Source):
    """The groups of another source that match a pattern."""

    inner: ArraySource
    pattern: str

    needs_spec = False

    @classmethod
    def detect(cls, path: Path) -> Self | None:
        return None

    @staticmethod
    def matching(source: Source, pattern: str) -> "GroupEpisodes":
        """The episodes of a source, whatever layout it was taken to have."""
        if isinstance(source, GroupEpisodes):
            source = source.inner
        if not isinstance(source, ArraySource):
            raise DataError("has episodes of its own, so it takes no pattern for them")
        return GroupEpisodes(source.path, source, pattern)

    def spans(self, files: OpenFiles, measure: Measure) -> list[Span]:
        keys = list(_matches(self.inner.open(files), self.pattern.strip("/").split("/")))
        if not keys:
            raise DataError(f"has no group that matches {self.pattern!r:.80}")
        by_number = _numbered(keys)
        spans = split_episodes(sorted(by_number), max(self.path.stat().st_size // len(keys), 1))
        return [span._replace(detail=[by_number[n] for n in span.numbers]) for span in spans]

    def read(self, files: OpenFiles, span: Span) -> Iterator[Block]:
        opened: dict[Key, Tree] = {(): self.inner.open(files)}

        def member(key: Key) -> Tree:
            if key[:-1] not in opened:
                opened[key[:-1]] = member(key[:-1])
            group = opened[key[:-1]]
            if isinstance(group, Mapping):
                return group[key[-1]]
            return group

        for number, key in zip(span.numbers, span.detail, strict=True):
            yield Block(member(key), None, number)


def _matches(tree: Tree, patterns: list[str]) -> Iterator[Key]:
    may_be_group = isinstance(tree, Broken) and not isinstance(tree, Objects)
    if may_be_group or (isinstance(tree, Mapping) and not patterns):
        yield ()
    elif isinstance(tree, Mapping):
        for name in sorted(tree, key=natural_order):
            if fnmatchcase(name, patterns[0]):
                yield from ((name, *key) for key in _matches(tree[name], patterns[1:]))


def _numbered(keys: list[Key]) -> dict[int, Key]:
    """By the last number in each name if that tells them all apart, and else by position."""
    by_number = {}
    for key in keys:
        if numbers := re.findall(r"\d+", "/".join(key)):
            by_number[int(numbers[-1])] = key
    if len(by_number) == len(keys):
        return by_number
    return dict(enumerate(keys))
