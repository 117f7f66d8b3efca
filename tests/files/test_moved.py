"""Pickles of earlier releases find their classes and functions, wherever those are now."""

import pickle
import subprocess
import sys
from pathlib import Path

DATA = Path(__file__).parent / "data"


def test_all_that_a_pickle_of_0_2_can_name_is_found():
    found = pickle.loads((DATA / "names_of_0.2.0.pkl").read_bytes())
    assert len(found) == 94
    assert all(callable(value) for value in found.values())


def test_an_old_pickle_may_be_the_first_use_of_the_library():
    code = r"import pickle; print(pickle.loads(b'ctensorspecs.audit.statistics\nStats\n.'))"
    assert b"statistics.stats.Stats" in subprocess.check_output([sys.executable, "-c", code])
