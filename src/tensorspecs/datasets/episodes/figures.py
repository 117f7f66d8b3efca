"""What the page draws, as plain data: traces, the bands of peers, histograms and pictures."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorspecs.core.errors import dotted
from tensorspecs.core.page import MAX_FINDINGS
from tensorspecs.core.verdicts import Episode, EpisodeFinding, worst_first
from tensorspecs.datasets.coverage import EpisodeId
from tensorspecs.datasets.episodes.comparison import Comparison
from tensorspecs.datasets.episodes.rules import joint_name
from tensorspecs.datasets.episodes.summaries import POINTS, Summaries
from tensorspecs.statistics.quantiles import Array

# These keep the page of any dataset to a few megabytes.
MAX_PLOTS = 2000
MAX_BANDS = 512
MAX_PICTURES = 8
PICTURE_SIZE = 320
#: Bands and histograms are made from at most this many episodes.
MAX_PEERS = 500
BINS = 30


def figures(
    comparison: Comparison, episodes: Mapping[EpisodeId, Episode], pictures: Mapping[str, Array]
) -> dict[str, Any]:
    """The plots are by the positions of the episode and of its finding, as in `"12 0"`."""
    plots: dict[str, Any] = {}
    bands: dict[str, Any] = {}
    ids, verdicts = list(episodes), list(episodes.values())
    positions = {episode: at for at, episode in enumerate(comparison.episodes)}
    for at in worst_first(verdicts):
        for number, finding in enumerate(verdicts[at].findings[:MAX_FINDINGS]):
            if len(plots) < MAX_PLOTS and len(bands) < MAX_BANDS and ids[at] in positions:
                plots[f"{at} {number}"] = _plot(comparison, positions[ids[at]], finding, bands)
    by_joint = filter(None, (comparison.state, comparison.action))
    return {
        "plots": plots,
        "bands": bands,
        "histograms": [_histograms(array) for array in by_joint if array["is_finite"].any()],
        "pictures": [_picture(name, pictures[name]) for name in sorted(pictures)[:MAX_PICTURES]],
    }


def _plot(
    comparison: Comparison, at: int, finding: EpisodeFinding, bands: dict[str, Any]
) -> dict[str, Any] | None:
    """The joint of a finding, or else the liveliest, with its partner. Its band is added."""
    state, action = comparison.state, comparison.action
    named = [array for array in comparison.arrays if array.key == finding.key]
    if finding.rule == "short" and state:
        named = [state]
    array = next((array for array in named if array.record_of(at) is not None), None)
    if array is None or finding.rule == "unread":
        return None
    joint = finding.element if array.labels else 0
    if joint is None:
        joint = int(array.spans.argmax())
    name = f"{dotted(array.key)} {joint_name(array, joint) if array.labels else '(mean size)'}"
    if name not in bands:
        band = np.quantile(array.values(joint, of=_some(array)), [0.1, 0.9], 0)
        bands[name] = [_rounded(edge) for edge in band]
    lines = [_line(array, at, joint)]
    for pair in comparison.pairs:
        if array is state and action and pair.joint == joint:
            lines.append(_line(action, at, pair.command, pair.gain))
        elif array is action and state and pair.command == joint:
            lines.append(_line(state, at, pair.joint, 1 / pair.gain))
    return {"name": name, "lines": [line for line in lines if line]}


def _line(array: Summaries, at: int, joint: int, gain: float = 1.0) -> dict[str, Any] | None:
    if (position := array.record_of(at)) is None:
        return None
    record = array.records[position]
    low, high = record["low"][joint], record["high"][joint]
    return {
        "key": dotted(array.key),
        "rows": int(record["rows"]),
        "range": [float(low * gain), float(high * gain)],
        "levels": _text(record["levels"][joint, :POINTS]),
        "turn_row": int(record["turn_row"][joint]),
        "turn": _rounded((record["turn"][joint] + low) * gain),
    }


def _histograms(array: Summaries) -> dict[str, Any]:
    """Each sampled row counts for those around it, so that long episodes weigh more."""
    array = array.only(array["is_finite"])
    some, joints = _some(array), []
    for joint in range(len(array.spans)):
        values = array.values(joint, slice(POINTS, None), some)
        low, high = float(array["low"][:, joint].min()), float(array["high"][:, joint].max())
        bins = np.minimum((values - low) / (high - low or 1) * BINS, BINS - 1).astype(int)
        counts = np.bincount(bins.ravel(), array["rows"][some].repeat(values.shape[1]), BINS)
        shares = _rounded(counts / counts.sum())
        joints.append({"name": joint_name(array, joint), "range": [low, high], "shares": shares})
    return {"key": dotted(array.key), "joints": joints}


def _picture(name: str, frame: Array) -> dict[str, Any]:
    step = -(-max(frame.shape[:2]) // PICTURE_SIZE)
    small = frame[::step, ::step]
    return {"name": name, "shape": small.shape, "pixels": _text(small)}


def _some(array: Summaries) -> Array:
    return np.unique(np.linspace(0, len(array) - 1, MAX_PEERS).astype(int))


def _rounded(values: Array) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


def _text(values: Array) -> str:
    return b64encode(values.tobytes()).decode()
