"""The episodes that a scan is to pass over."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from tensorspecs.core.errors import SpecError, printable
from tensorspecs.core.verdicts import Episode
from tensorspecs.datasets.coverage import Location
from tensorspecs.files.errors import LoadError
from tensorspecs.files.text import loads

#: The real path of a file, or `None` for any; and the number of an episode, or `None` for all.
Named = tuple[str | None, int | None]


class Skip:
    """Episodes by their numbers, as a report lists them, or as the file of a drop list does."""

    def __init__(self, episodes: Any = ()) -> None:
        if isinstance(episodes, (str, os.PathLike)):
            episodes = _read_drop_list(os.path.expanduser(episodes))
        if isinstance(episodes, Mapping) or not isinstance(episodes, Iterable):
            raise TypeError(f"skip is a list of episodes or a path, got {episodes!r:.60}")
        self._named = set(map(_name, episodes))

    def __bool__(self) -> bool:
        return bool(self._named)

    def takes(self, location: Location, number: int | None, met: set[tuple[Named, str]]) -> bool:
        """Whether to skip an episode, or with `None` a file. `met` gains what has matched."""
        if not self._named:
            return False
        file = os.path.realpath(location.file)
        names = self._named & {(file, number), (file, None), (None, number)}
        met.update((name, location.file) for name in names)
        return bool(names)

    def require_met(self, met: set[tuple[Named, str]]) -> None:
        """Raise unless each that was named has been found, and in only one file."""
        for file, number in sorted(self._named, key=str):
            files = sorted(found for name, found in met if name == (file, number))
            if not files:
                place = [file] if file else []
                place += [] if number is None else [f"episode {number}"]
                raise SpecError(printable(f"cannot skip {', '.join(place)}: it is not in the data"))
            if file is None and len(files) > 1:
                raise SpecError(
                    printable(f"both {files[0]} and {files[1]} have an episode {number}; ")
                    + "skip it as report.episodes gives it, with its file"
                )


def _name(episode: Any) -> Named:
    if isinstance(episode, Integral) and not isinstance(episode, bool):
        return None, int(episode)
    fields = vars(episode) if isinstance(episode, Episode) else episode
    if isinstance(fields, Mapping) and isinstance(fields.get("file"), str):
        number = fields.get("episode", "")
        if number is None or type(number) is int:
            return os.path.realpath(os.path.expanduser(fields["file"])), number
    raise TypeError(
        f"expected the number of an episode, or one of report.episodes: {episode!r:.60}"
    )


def _read_drop_list(path: str) -> list[Any]:
    """Those to drop. The ones to review are kept, until a person moves them."""
    try:
        with open(path, "rb") as stream:
            data = loads(stream.read())
        listed = data.get("drop") if isinstance(data, dict) else data
        if not isinstance(listed, list):
            raise LoadError('it is no drop list, which has its episodes under "drop"')
    except LoadError as error:
        error.source = path
        raise
    for episode in listed:  # a check that ran in the list's folder named its files from there
        if isinstance(episode, dict) and not os.path.exists(file := str(episode.get("file"))):
            episode["file"] = os.path.join(os.path.dirname(path), file)
    return listed
