"""The writer of data/0.3.0/results.pkl, the first pickles of results as versioned plain data.

It ran once, from tests/, as `python -m files.results_0_3`, and the file is never written again.
"""

import contextlib
import pickle
import tempfile
from pathlib import Path

from files.release_0_2 import results, write_dataset

FILE = Path(__file__).parent / "data" / "0.3.0" / "results.pkl"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_dataset()
        content = {name: result for name, result in results().items() if name != "within"}
    FILE.write_bytes(pickle.dumps(content, protocol=4))
