"""What the verdicts on episodes find: `python -m benchmarks.episodes FOLDER...`.

It plants faults, one at a time, in the frames of LeRobot datasets with absolute actions.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import tensorspecs as ts
from benchmarks.timing import table
from tests.dataset_checks.teleop import FAULTS, planted, save

TRIALS = 20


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


if __name__ == "__main__":
    header = ["dataset", "untouched, flagged", "planted, found", "missed"]
    table(header, (detections(Path(folder)) for folder in sys.argv[1:]))
