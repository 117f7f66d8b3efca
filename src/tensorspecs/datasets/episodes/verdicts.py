"""Adding a verdict on every episode to the report of a check."""

from dataclasses import replace
from typing import Literal

from tensorspecs.core.errors import SpecError, printable
from tensorspecs.core.report import Report
from tensorspecs.core.verdicts import Episode, EpisodeFinding
from tensorspecs.datasets.coverage import Coverage, EpisodeId
from tensorspecs.datasets.episodes.accumulator import MAX_JOINTS, MAX_ROWS, Episodes
from tensorspecs.datasets.episodes.comparison import Comparison
from tensorspecs.datasets.episodes.figures import figures
from tensorspecs.datasets.findings import Findings


def with_verdicts(scanned: Episodes, findings: Findings, coverage: Coverage) -> Report:
    """The report of a check, with its episodes and what the page draws of them."""
    report, comparison = findings.report(coverage), Comparison(scanned)
    for role, found in (("state", comparison.state), ("action", comparison.action)):
        if role in scanned.given and found is None and not report.unread:
            raise SpecError(
                f"the {role} {scanned.given[role]!r} is no array of up to {MAX_JOINTS} numbers "
                f"in each of up to {MAX_ROWS:,} rows of an episode"
            )
    faults = _faults(scanned, findings, coverage)
    suspects = {comparison.episodes[at]: found for at, found in comparison.findings.items()}
    # What is wrong with a dataset as a whole, such as a total in its metadata, is no episode's.
    datasets = {shard for shard, _, number in (*scanned.rows, *faults) if number is not None}
    ids = [
        at for at in {**scanned.rows, **faults} if at.number is not None or at.shard not in datasets
    ]

    episodes = {}
    for episode in sorted(ids, key=lambda episode: episode.order):
        verdict: Literal["keep", "review", "drop"] = "keep"
        if episode in faults:
            verdict = "drop"
        elif episode in suspects:
            verdict = "review"
        why = (*faults.get(episode, ()), *suspects.get(episode, ()))
        episodes[episode] = Episode(
            episode.file, episode.number, scanned.rows[episode], verdict, why
        )
    return replace(
        report,
        notes=(*report.notes, *map(printable, comparison.notes)),
        episodes=tuple(episodes.values()),
        figures=figures(comparison, episodes, coverage.pictures),
    )


def _faults(
    scanned: Episodes, findings: Findings, coverage: Coverage
) -> dict[EpisodeId, list[EpisodeFinding]]:
    """Why each episode fails the check."""
    faults: dict[EpisodeId, list[EpisodeFinding]] = {}
    for (shard, file, reason), numbers in coverage.failures.items():
        for number in numbers or (None,):
            found = EpisodeFinding("unread", (), reason)
            faults.setdefault(EpisodeId(shard, file, number), []).append(found)
    for (episode, _), found in sorted(findings.by_episode.items(), key=lambda item: item[0][1]):
        faults.setdefault(episode, []).append(found)
    for episode in scanned.rows:
        if episode.shard in scanned.tables and episode.number is not None:
            for found in faults.get(episode._replace(number=None), ()):
                if found.rows is None:
                    faults.setdefault(episode, []).append(found)
    return faults
