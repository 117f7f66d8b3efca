"""The rule that episodes agree in their keys and in the shapes of their rows."""

from collections import Counter
from collections.abc import Iterator

from tensorspecs.core.shapes import Shape
from tensorspecs.datasets.coverage import Coverage, Layout, Location


def disagreements(coverage: Coverage) -> Iterator[tuple[Location, str, str]]:
    """Each file or episode that differs from most of its peers, with the flat name and the reason.

    Datasets that are given together may differ from each other, which only gets a note.
    """
    groups: dict[int | None, dict[Layout, set[Location]]] = {}
    for (peers, layout), locations in coverage.layouts.items():
        groups.setdefault(peers, {})[layout] = locations
    if len({frozenset().union(*group) for group in groups.values()}) > 1:
        coverage.notes.add("the datasets differ from each other in their keys or shapes")
    for group in groups.values():
        shapes = {layout: dict(layout) for layout in group}
        for name in sorted({name for layout in group for name, _ in layout}):
            counts = Counter[Shape | None]()
            for layout, locations in group.items():
                counts[shapes[layout].get(name)] += len(locations)
            usual = max(counts, key=lambda shape: (counts[shape], shape is not None))
            for layout, locations in group.items():
                if (shape := shapes[layout].get(name)) != usual:
                    for location in sorted(locations, key=lambda at: (at.shard, at.episode)):
                        yield location, name, _reason(shape, usual)


def _reason(shape: Shape | None, usual: Shape | None) -> str:
    if shape is None:
        return "is missing, though other files or episodes have it"
    if usual is None:
        return "is here, but missing from most files or episodes"
    return f"has rows of shape {shape}, but of {usual} in other files or episodes"
