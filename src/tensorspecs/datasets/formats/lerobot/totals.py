"""The checks that need all rows, or none: the table of episodes, and version 3's statistics."""

from tensorspecs.datasets.formats.lerobot.metadata import Episode, Metadata
from tensorspecs.datasets.formats.lerobot.stored_stats import StoredStats
from tensorspecs.datasets.tally import Tally, entry_violation
from tensorspecs.statistics.places import Place


def inspect_totals(metadata: Metadata, place: Place, tally: Tally) -> None:
    """Add these checks to the tally of all spans."""

    def compare(name: str, found: int, what: str) -> None:
        stated = metadata.info.get(name)
        if stated != found:
            reason = f"is {stated!r:.40} in info.json, but {found} {what} are listed"
            tally.note(entry_violation((name,), reason), place)

    with tally.skipping(place):
        compare("total_tasks", metadata.count_tasks(), "tasks")
    episodes = metadata.episodes()
    compare("total_episodes", len(episodes), "episodes")
    compare("total_frames", sum(episode.length for episode in episodes), "frames")
    _inspect_table(episodes, place, tally)
    # Otherwise the stored statistics describe rows that were not read.
    if tally.moments and tally.counts["listed_files"] >= len({row.file for row in episodes}):
        _inspect_stats(metadata, episodes, place, tally)


def _inspect_table(episodes: list[Episode], place: Place, tally: Tally) -> None:
    """The numbers, the ranges of rows and the files of the episodes must all follow on."""

    def note(episode: Episode, name: str, rule: str, reason: str) -> None:
        tally.note_episode(rule, entry_violation((name,), reason), place, episode.number)

    number, start, file = 0, 0, ""
    for episode in episodes:
        if episode.number != number:
            note(episode, "episode_index", "order", f"is listed where {number} is due")
        found, stop = episode.indices, start + episode.length
        if (found.start, found.stop) != (start, stop):
            due = f"from {start} to {stop}"
            reason = f"runs from {found.start} to {found.stop} in the metadata, not {due}"
            note(episode, "index", "range", reason)
        if episode.file < file:  # LeRobot joins the files in the order of their names
            reason = f"is in {episode.file}, but the episode before it in {file}"
            note(episode, "episode_index", "file", reason)
        number, start, file = episode.number + 1, found.stop, episode.file


def _inspect_stats(metadata: Metadata, episodes: list[Episode], place: Place, tally: Tally) -> None:
    longest, stats = max((episode.length for episode in episodes), default=0), metadata.stats()
    for (_, name), moments in tally.moments.items():
        feature = metadata.features[name]
        stored = StoredStats.parse(name, stats[name], feature)
        for _, violation in stored.stale(name, feature, moments, tally.counts["rows"], longest):
            tally.note(violation, place)
