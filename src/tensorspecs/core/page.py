"""A report as one HTML page, which needs no other file and no network."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tensorspecs.core.errors import printable
from tensorspecs.core.verdicts import Episode

#: The most findings that the page has for an episode, and the most lines in any other list.
MAX_FINDINGS = 3
MAX_LINES = 200


def page(report: Mapping[str, Any], problems: list[str], figures: Mapping[str, Any]) -> str:
    """The page for a report's `to_dict()`, the lines of its problems, and its figures."""
    import jinja2  # only for a page, as it takes a while

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tensorspecs.core", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    # Each file and each sentence is stored once, since thousands of episodes may share it.
    texts: dict[str, int] = {}

    def number_of(text: str) -> int:
        return texts.setdefault(text, len(texts))

    rows = []
    for stored in report["episodes"]:
        episode = Episode.restored(stored)
        findings = [
            (found.rule, number_of(f"{found!s:.200}"), plain["rows"])
            for found, plain in zip(
                episode.findings[:MAX_FINDINGS], stored["findings"], strict=False
            )
        ]
        place = number_of(episode.file), episode.episode
        rows.append((*place, episode.rows, episode.verdict, len(episode.findings), findings))
    return templates.get_template("page.html").render(
        report=report,
        files=[printable(file) for file in dict.fromkeys(e["file"] for e in report["episodes"])],
        counts=Counter(episode["verdict"] for episode in report["episodes"]),
        problems=problems,
        max_lines=MAX_LINES,
        data={"episodes": rows, "texts": list(texts), "pictures": [], "histograms": [], **figures},
    )
