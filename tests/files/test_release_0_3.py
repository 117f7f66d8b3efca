"""The frozen specs and drop list of release 0.3.0 still mean what they did."""

import json
import pickle

import jsonschema
import pytest
import torch
from files.release_0_3 import FOLDER, specs, write_dataset

import tensorspecs as ts

READERS = {
    "JSON": lambda: ts.load(FOLDER / "specs.json"),
    "pickle": lambda: pickle.loads((FOLDER / "specs.pkl").read_bytes()),
    "torch.load": lambda: torch.load(FOLDER / "specs.pt", weights_only=True),
}


@pytest.mark.parametrize("reader", READERS)
def test_specs(reader):
    spec = READERS[reader]()
    assert spec == specs()
    assert spec["table"].rand().tolist() == [[1, 2], [0, 1]]


def test_the_schema_accepts_them():
    jsonschema.validate(json.loads((FOLDER / "specs.json").read_bytes()), ts.json_schema())


def test_a_drop_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset()
    stats = ts.stats("data", skip=FOLDER / "drop.json")
    assert (stats.rows, stats["x"].mean) == (3, 3)
