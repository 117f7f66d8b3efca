"""Dividing a source into parts, and checking one part wherever it is sent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tensorspecs.audit import chunks
from tensorspecs.audit.readers import is_seekable, open_arrays, why
from tensorspecs.audit.readers.columns import Column, DataError, columns
from tensorspecs.audit.readers.minari import ALIASES, OUTCOMES, Episode, Minari, data_folder
from tensorspecs.audit.tally import Place, Tally
from tensorspecs.containers import Composite
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Unbounded

#: About how much data a part has. Each part opens its file anew, which also bounds how much of a
#: memory-mapped file is resident.
PART_BYTES = 2**27
MOST_EPISODES = 256


@dataclass(frozen=True)
class Part:
    """Some rows of a file, or some episodes of a dataset: the unit of work for an executor."""

    place: Place
    path: Path
    spec: TensorSpec
    strict: bool
    span: range
    #: Its share of the work, in bytes.
    size: int
    minari: Minari | None = None


def divide(place: Place, spec: TensorSpec | None, strict: bool) -> list[Part]:
    """The parts of one source. They depend on nothing but the source and the spec."""
    path = Path(place.file).absolute()  # a worker may have another working directory
    if folder := data_folder(path):
        minari = Minari.at(folder)
        spec = minari.spec if spec is None else spec
        if not isinstance(spec, Composite) or not spec._entries():
            raise DataError("has episodes, so its spec must be a Composite of their entries")
        each = max(minari.stored_bytes() // minari.episodes, 1)
        spans = _split(minari.episodes, min(PART_BYTES // each, MOST_EPISODES))
        return [Part(place, path, spec, strict, s, len(s) * each, minari) for s in spans]
    with ExitStack() as stack:
        tree = open_arrays(path, stack)
        if spec is None:
            raise DataError("brings no spec of its own, as only Minari datasets do; give one")
        tree = _select(spec, tree)
        if chunks.is_one_sample(spec, tree) or not any(columns(tree)):
            return [Part(place, path, spec, strict, range(0), 1)]
        rows, each = chunks.count_rows(tree), chunks.row_bytes(tree)
    if not rows:
        raise DataError("has no rows")
    spans = _split(rows, PART_BYTES // each if is_seekable(path) else rows)
    return [Part(place, path, spec, strict, span, len(span) * each) for span in spans]


def _split(count: int, most: int) -> list[range]:
    step = max(most, 1)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def _select(spec: TensorSpec, tree: Any) -> Any:
    if not isinstance(tree, Column):
        if not tree:
            raise DataError("holds no arrays")
        if isinstance(spec, Leaf) and len(tree) == 1:  # some formats must name even a lone array
            (tree,) = tree.values()
    return chunks.select(spec, tree)


def scan(part: Part, advance: Callable[[float], None] = lambda size: None) -> Tally:
    """Check a part, telling `advance` how much of its size is done. Bad data never raises."""
    tally = Tally()
    try:
        with ExitStack() as stack:
            steps = _scan_episodes if part.minari else _scan_rows
            for done in steps(part, tally, stack):
                advance(part.size * done / len(part.span))
    except Exception as error:  # each format's library has errors of its own for damaged files
        tally.skip(part.place, why(error))
    return tally


def _scan_rows(part: Part, tally: Tally, stack: ExitStack) -> Iterator[int]:
    tree = _select(part.spec, open_arrays(part.path, stack))
    if not part.span:
        tally.check(part.spec, chunks.read_all(tree), part.place, part.strict)
        tally.rows += any(columns(tree))
    for start, stop in chunks.spans(tree, part.span):
        place = part.place._replace(row=start)
        tally.check(part.spec, chunks.read(tree, start, stop), place, part.strict)
        tally.rows += stop - start
        yield stop - part.span.start


def _scan_episodes(part: Part, tally: Tally, stack: ExitStack) -> Iterator[int]:
    assert part.minari is not None
    episode_at = part.minari.reader(stack)
    # Observations outnumber actions, so each entry is checked by itself.
    specs = {name: Composite({name: spec}) for name, spec in part.spec._entries().items()}
    for done, number in enumerate(part.span, 1):
        place = part.place._replace(episode=number)
        try:
            episode = episode_at(number)
            for spec, tree in _entries(specs, episode):
                _scan_entry(spec, chunks.select(spec, tree), place, part.strict, tally)
            tally.rows += chunks.count_rows(episode["rewards"])
        except Exception as error:  # one bad episode must not hide the next
            tally.skip(place, why(error))
        yield done


def _scan_entry(spec: TensorSpec, tree: Any, place: Place, strict: bool, tally: Tally) -> None:
    if not any(columns(tree)):
        tally.check(spec, chunks.read_all(tree), place, strict)
    for start, stop in chunks.spans(tree, range(chunks.count_rows(tree))):
        tally.check(spec, chunks.read(tree, start, stop), place._replace(row=start), strict)


def _entries(specs: dict[str, Composite], episode: Episode) -> Iterator[tuple[TensorSpec, Any]]:
    """Each entry of an episode under its name in the spec, with a Composite of only that entry."""
    spare = dict(episode)
    for name, spec in specs.items():
        stored = name if name in episode else ALIASES.get(name, name)
        spare.pop(stored, None)
        yield spec, {name: episode[stored]} if stored in episode else {}
    for name, tree in spare.items():
        if name in OUTCOMES and isinstance(tree, Column) and tree.shape[0]:
            # No space describes these, so any dtype will do, but `strict` still finds a NaN.
            first = tree.read(0, 1)
            if isinstance(first, Tensor) and first.dtype in RANGES:
                yield Composite({name: Unbounded((), HOST, first.dtype)}), {name: tree}
        elif name not in (*OUTCOMES, "infos"):
            yield Composite(), {name: tree}
