"""What a check says of each episode of a dataset."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from tensorspecs.core.errors import Key, dotted, printable

#: How many episodes a summary names.
MAX_LISTED = 10


@dataclass(frozen=True)
class EpisodeFinding:
    """One thing that is wrong with an episode, or looks so.

    Attributes:
        rule: `"unread"`, `"invalid"`, or the name of a rule that compares episodes.
        key: The nested key of the array, empty if the entire episode is meant.
        reason: What was found.
        rows: The rows of the episode in which it lies, or `None` for all.
        element: The position of the joint in a flattened row, or `None` for all.
        label: The name of that joint, if it has one.
    """

    rule: str
    key: Key
    reason: str
    rows: range | None = None
    element: int | None = None
    label: str | None = None

    def __str__(self) -> str:
        place = dotted(self.key)
        if self.element is not None:
            place += f"[{self.element}]"
        if self.label:
            place += f" ({self.label})"
        text = f"{place} {self.reason}".lstrip()
        if self.rows and len(self.rows) == 1:
            text += f" (row {self.rows[0]})"
        elif self.rows:
            text += f" (rows {self.rows[0]} to {self.rows[-1]})"
        return printable(text)


@dataclass(frozen=True)
class Episode:
    """The verdict on an episode. A file without episodes counts as one.

    Attributes:
        file: The file or folder, as it was named.
        episode: The number of the episode, or `None` if the file has no episodes.
        rows: How many of its rows were checked.
        verdict: `"drop"` if it breaks a rule or cannot be read, `"review"` if it looks wrong.
        findings: Why, with the likeliest cause first.
    """

    file: str
    episode: int | None
    rows: int
    verdict: Literal["keep", "review", "drop"]
    findings: tuple[EpisodeFinding, ...] = ()

    def __str__(self) -> str:
        place = self.file if self.episode is None else f"{self.file}, episode {self.episode}"
        text = f"{self.verdict}: {printable(place)}"
        if self.findings:
            text += f": {self.findings[0]}"
        if len(self.findings) > 1:
            text += f" (first of {len(self.findings)} findings)"
        return text

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data, in which a range of rows is its start and its stop."""
        findings = [
            vars(found) | {"rows": found.rows and (found.rows.start, found.rows.stop)}
            for found in self.findings
        ]
        return vars(self) | {"findings": findings}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        findings = tuple(
            EpisodeFinding(**found | {"rows": found["rows"] and range(*found["rows"])})
            for found in stored["findings"]
        )
        return cls(stored["file"], stored["episode"], stored["rows"], stored["verdict"], findings)


def worst_first(episodes: Sequence[Episode]) -> list[int]:
    """The positions of those that are not to be kept: drops first, and then by their findings."""
    suspects = [at for at, episode in enumerate(episodes) if episode.verdict != "keep"]
    return sorted(suspects, key=lambda at: (episodes[at].verdict, -len(episodes[at].findings)))


def summary(episodes: Sequence[Episode]) -> list[str]:
    """A line for each of the worst episodes, and one with the counts.

    Episodes of a file that are dropped as a whole for one cause share a line.
    """
    counts = Counter(episode.verdict for episode in episodes)
    by_cause: dict[object, list[Episode]] = {}
    for at in worst_first(episodes):
        episode = episodes[at]
        first = episode.findings[0]
        is_shared = episode.verdict == "drop" and first.rows is None
        by_cause.setdefault((episode.file, first) if is_shared else at, []).append(episode)
    groups = list(by_cause.values())
    lines = [_line(group) for group in groups[:MAX_LISTED]]
    if rest := sum(map(len, groups[MAX_LISTED:])):
        lines.append(f"and {rest:,} more episodes")
    tally = (
        f"{counts['keep']:,} to keep, {counts['review']:,} to review, {counts['drop']:,} to drop"
    )
    return [*lines, f"episodes: {tally}"]


def _line(group: list[Episode]) -> str:
    first = group[0]
    if len(group) == 1:
        return str(first)
    numbers = sorted(episode.episode for episode in group if episode.episode is not None)
    cause = first.findings[0]
    why = "unread, for the reason above" if cause.rule == "unread" else cause
    return f"drop: {printable(origin(first.file, numbers))}: {why}"


def origin(file: str, episodes: Sequence[int]) -> str:
    """A file, with the first few of some of its episodes."""
    if not episodes:
        return file
    noun = "episode" if len(episodes) == 1 else "episodes"
    text = f"{file}, {noun} {', '.join(map(str, episodes[:3]))}"
    if len(episodes) > 3:
        text += f" and {len(episodes) - 3} more"
    return text
