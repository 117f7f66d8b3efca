"""The writer of data/0.3.0/verdicts.pkl, the first pickle of a report with episodes and figures.

It ran once, from tests/, as `python -m files.verdicts_0_3`, and the file is never written again.
"""

import contextlib
import pickle
import tempfile
from pathlib import Path

from dataset_checks.teleop import save, teleop

import tensorspecs as ts

FILE = Path(__file__).parent / "data" / "0.3.0" / "verdicts.pkl"

if __name__ == "__main__":
    episodes = [teleop(number) for number in range(5)]
    episodes[1][0][100, 1] += 150
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        FILE.write_bytes(pickle.dumps(ts.check_dataset(save(Path("arm"), episodes)), protocol=4))
