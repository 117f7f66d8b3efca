"""What the verdicts on episodes cost, and what they find.

`python -m benchmarks.episodes [EPISODES]` times a check of synthetic teleoperation in LeRobot's
layout, with and without verdicts. `python -m benchmarks.episodes FOLDER...` instead plants faults,
one at a time, in the frames of LeRobot datasets with absolute actions, and counts those found.
"""

import math
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch

import tensorspecs as ts
from benchmarks import lerobot
from benchmarks.datasets import megabytes
from benchmarks.timing import table
from tensorspecs.datasets import check
from tensorspecs.datasets.scan import Accumulator
from tests.dataset_checks.teleop import FAULTS, planted, save, teleop

#: One episode in this many has a fault, of each kind in turn that leaves its length alone.
SPOILT = 100
SAME_LENGTH = [fault for fault in FAULTS if fault not in ("cut", "aborted", "trimmed copy")]
TRIALS = 20


def episode(number, total, counted=lerobot.episode):
    state, action = teleop(number, lerobot.FRAMES)
    if number % SPOILT == SPOILT - 1:
        fault = SAME_LENGTH[number // SPOILT % len(SAME_LENGTH)]
        peers = [teleop(number - 1, lerobot.FRAMES), (state, action)]
        state, action = planted(fault, peers, 1, np.random.default_rng(number))
    return counted(number, total) | {"observation.state": state, "action": action}


class Idle(Accumulator):
    def add(self, chunk):
        pass

    def merge(self, later):
        pass


def check_without_verdicts(folder):
    with (
        mock.patch.object(check, "Episodes", return_value=Idle()),
        mock.patch.object(check, "with_verdicts", lambda _, found, read: found.report(read)),
    ):
        return ts.check_dataset(folder)


def measure(folder):
    """The best CPU seconds without and with verdicts, the peak memory, and the report."""
    torch.set_num_threads(1)
    calls, best = (check_without_verdicts, ts.check_dataset), [math.inf, math.inf]
    imports = megabytes("VmRSS")
    for _ in range(3):
        for i, call in enumerate(calls):
            start = time.process_time()
            report = call(folder)
            best[i] = min(best[i], time.process_time() - start)
    return *best, megabytes("VmHWM") - imports, report


def costs(episodes):
    for total in (episodes // 10, episodes):
        with tempfile.TemporaryDirectory() as name:
            with mock.patch.object(lerobot, "episode", episode):
                lerobot.write(Path(name), "v3.0", total)
            with ProcessPoolExecutor(1, lerobot.SPAWN) as fresh:
                without, checking, memory, report = fresh.submit(measure, Path(name)).result()
            named = [found.episode for found in report.episodes if found.verdict != "keep"]
            assert named == list(range(SPOILT - 1, total, SPOILT)), named
            page = len(report.to_html().encode()) / 1e6
            yield (
                f"{total:,}",
                f"{without:.2f}",
                f"{checking:.2f}",
                checking / without,
                memory,
                page,
            )
            if total == episodes:
                lerobot.require_same_on_executors(Path(name), (report, ts.stats(name)))


def recorded(folder):
    """The state and the action of each episode, from the tables that have them."""
    for path in sorted(folder.glob("data/*/*.parquet")):
        columns = pq.read_table(path).to_pydict()
        state = columns.get("observation.state") or columns.get("state")
        action = columns.get("action") or columns.get("actions")
        if state and action:
            numbers = np.array(columns["episode_index"])
            for number in np.unique(numbers):
                yield [np.float32(x)[numbers == number] for x in (state, action)]


def suspects(folder):
    return {e.episode: e.findings for e in ts.check_dataset(folder).episodes if e.findings}


def detections(folder):
    episodes, random, missed = list(recorded(folder)), np.random.default_rng(1), []
    with tempfile.TemporaryDirectory() as name:
        flagged = suspects(save(Path(name), episodes))
        sound = [number for number in range(len(episodes)) if number not in flagged]
        for fault in FAULTS * TRIALS:
            number = random.choice(sound)
            file = Path(name, f"episode_{number}.npz")
            before, (state, action) = file.read_bytes(), planted(fault, episodes, number, random)
            np.savez(file, state=state, action=action)
            found = suspects(name)
            # Of two equal episodes, the later one is named.
            is_repeated = any(found[n][0].reason.endswith(str(file)) for n in found)
            if number not in found and not is_repeated:
                missed.append(fault)
            file.write_bytes(before)
    total = len(FAULTS) * TRIALS
    kinds = ", ".join(f"{missed.count(fault)} {fault}" for fault in FAULTS if fault in missed)
    untouched = f"{len(flagged)} of {len(episodes)}"
    return folder.name, untouched, f"{total - len(missed)} of {total}", kinds


def main(device="cpu", episodes=10_000):
    """Datasets are checked on the host, whatever the device."""
    header = ["episodes", "without, s", "with verdicts, s", "ratio", "MB above imports", "page, MB"]
    table(header, costs(episodes))
    print("\nOne process, a pool and Dask gave the same report and statistics.")


if __name__ == "__main__":
    if all(argument.isdecimal() for argument in sys.argv[1:]):
        main("cpu", *map(int, sys.argv[1:]))
    else:
        header = ["dataset", "untouched, flagged", "planted, found", "missed"]
        table(header, (detections(Path(folder)) for folder in sys.argv[1:]))
