"""The frozen files of release 0.2.0 still open, and still mean what they did.

So do the same results as 0.3.0 pickled them.
"""

import io
import json
import math
import pickle
import subprocess
import sys

import jsonschema
import pytest
import safetensors.torch
import torch
from files.release_0_2 import FOLDER, STATS_COMMAND, arm, labelled, model, write_dataset
from pytest import approx  # noqa: PT013

import tensorspecs as ts
from tensorspecs.cli import main

SPEC_READERS = {
    "JSON": lambda: ts.load(FOLDER / "labels.json"),
    "pickle": lambda: pickle.loads((FOLDER / "labels.pkl").read_bytes()),
    "torch.load": lambda: torch.load(FOLDER / "labels.pt", weights_only=True),
    "checkpoint": lambda: ts.load(FOLDER / "labels.pt"),
    "portable checkpoint": lambda: ts.load(FOLDER / "portable.pt"),
}
UNDER_THE_SWITCH = """
import sys, torch, tensorspecs as ts
from tensorspecs.interop.torchrl import install
install()
print(ts.to_json(torch.load(sys.argv[1], weights_only=False)))
"""


@pytest.mark.parametrize("reader", SPEC_READERS)
def test_labels_and_units(reader):
    spec = SPEC_READERS[reader]()
    assert spec == labelled()
    assert (spec["arm"].labels, spec["arm"].units) == (("pan", "größe"), ("rad", "mm"))
    assert spec["arm"].high.tolist() == [3, 80]
    (violation,) = spec["column"].check(torch.tensor([[0.0], [90.0]])).violations
    assert (violation.label, violation.unit) == ("größe", "mm")
    (violation,) = spec["force"][0].check(torch.tensor([0, 0, math.nan]), strict=True).violations
    assert (violation.label, violation.unit) == ("z", "N")


def test_the_schema_accepts_labels_and_units():
    jsonschema.validate(json.loads((FOLDER / "labels.json").read_bytes()), ts.json_schema())


def test_a_portable_checkpoint_opens_under_the_switch():
    command = [sys.executable, "-c", UNDER_THE_SWITCH, FOLDER / "portable.pt"]
    assert ts.from_json(subprocess.check_output(command)) == labelled()


def with_weights(weights):
    modules = model()
    modules.load_state_dict(weights)
    return modules


MODEL_READERS = {
    "pickled modules": lambda: torch.load(FOLDER / "modules.pt", weights_only=False),
    "torch.load": lambda: with_weights(torch.load(FOLDER / "state_dict.pt", weights_only=True)),
    "load": lambda: with_weights(ts.load(FOLDER / "state_dict.pt")),
    "safetensors": lambda: with_weights(
        safetensors.torch.load_file(FOLDER / "state_dict.safetensors")
    ),
}


@pytest.fixture(params=MODEL_READERS)
def modules(request):
    return MODEL_READERS[request.param]()


def test_a_module_has_its_spec_and_can_be_cast_and_saved_again(modules):
    assert modules["arm"].spec == arm()
    model().load_state_dict(modules.double().state_dict())
    assert modules["arm"].spec == arm().double()


@pytest.mark.parametrize("name", ["state_head", "param_head"])
def test_a_head_gives_the_same_policy(modules, name):
    policy = modules[name](torch.ones(1))
    assert policy["move"].probs.tolist() == approx([1 / 8, 2 / 8, 5 / 8])
    assert policy["aim"].scale.item() == approx(math.exp(-1))
    assert policy.mode["aim"].item() == approx(2 * math.tanh(0.5))


def test_normalize_gives_the_same_values(modules):
    x, image = torch.tensor([0.5, 80.0]), torch.full((2, 2, 3), 30, dtype=torch.uint8)
    y = modules["mean_std"]({"arm": x, "image": image})
    assert y["arm"].tolist() == approx([(0.5 - 1) / 1, 5])  # (80 - 20) / 10 is clipped
    assert y["image"][1, 1].tolist() == approx([(30 - 10) / 10, 0, (30 - 150) / 50])
    assert modules["min_max"](x).tolist() == approx([-0.5, 6])
    ends = modules["quantile"].inverse(torch.tensor([[-1.0], [1.0]]))
    assert ends.flatten().tolist() == approx([1, 99], abs=1)


def test_normalize_goes_on_from_its_stored_statistics(modules):
    modules["min_max"].update(torch.tensor([[4.0, 50.0]]))
    stats = modules["min_max"].stats_of()
    assert (stats.count.tolist(), stats.mean.tolist()) == ([3, 3], approx([2, 30]))
    assert stats.std.tolist() == approx([math.sqrt(8 / 3), math.sqrt(800 / 3)])
    modules["quantile"].update(torch.arange(101.0, 201.0)[:, None])
    ends = modules["quantile"].inverse(torch.tensor([[-1.0], [1.0]]))
    assert ends.flatten().tolist() == approx([2, 198], abs=3)


def test_the_weights_still_tell_what_they_were_made_for():
    specs = ts.load(FOLDER / "state_dict.safetensors")
    assert (sorted(specs), specs["min_max"]) == (sorted(model()), arm())
    other = model()
    other["min_max"] = ts.nn.Normalize(arm()[[1, 0]], mode="mean_std")
    with pytest.raises(ts.SpecError, match="(?s)labels.*mode 'min_max' -> 'mean_std'"):
        other.load_state_dict(torch.load(FOLDER / "state_dict.pt", weights_only=True))


@pytest.fixture(params=["0.2.0", "0.3.0"])
def results(request):
    return pickle.loads((FOLDER.with_name(request.param) / "results.pkl").read_bytes())


def test_results_are_pickled_whole_as_versioned_plain_data(results):
    class OnlyResults(pickle.Unpickler):
        def find_class(self, module, name):
            assert name in ("Stats", "Report", "Diff")
            return super().find_class(module, name)

    for name in ("stats", "report", "dataset report", "diff"):
        result = results[name]
        copy = OnlyResults(io.BytesIO(pickle.dumps(result))).load()
        assert (copy, str(copy)) == (result, str(result))
        with pytest.raises(ts.SpecError, match="format 2; upgrade"):
            copy.__setstate__(result.__getstate__() | {"version": 2})


def test_statistics(results):
    stats = results["stats"]
    assert (stats.rows, list(stats)) == (4, ["arm"])
    found = stats["arm"]
    assert (found.count.tolist(), found.mean.tolist()) == ([3, 4], [2, 40])
    assert found.std.tolist() == approx([math.sqrt(8 / 3), math.sqrt(500)])
    assert (found.min.tolist(), found.max.tolist()) == ([0, 10], [4, 70])
    assert (found.quantile(0.5).tolist(), found.quantile_error) == ([2, 40], 0)
    (unusual,) = stats.unusual
    assert (unusual.file, unusual.episode, unusual.key) == ("day1.npz", None, ("arm",))
    norm = ts.nn.Normalize(arm(), found, mode="min_max")
    assert norm(torch.tensor([1.0, 70.0])).tolist() == [-0.5, 1]


def test_reports(results):
    (violation,) = results["report"].violations
    assert (violation.key, violation.index, violation.value) == (("arm",), (1,), 90)
    assert (violation.label, violation.unit) == ("größe", "mm")
    report = results["dataset report"]
    places = [(found.file, found.row, found.label) for found in report.violations]
    assert places == [("day1.npz", 2, "pan"), ("day1.npz", 3, "pan")]
    (unread,) = report.unread
    assert (report.ok, report.rows, unread.file) == (False, 4, "cut.npz")


def test_a_diff(results):
    (difference,) = results["diff"]
    assert (difference.key, difference.what) == (("arm",), "units")
    assert not results["diff"].compatible


def test_limits():
    results = pickle.loads((FOLDER / "results.pkl").read_bytes())
    assert arm().project(torch.tensor([-3.0, 50.0]), results["within"]).tolist() == [0, 20]


def test_the_stats_command_still_writes_every_field(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_dataset()
    main(STATS_COMMAND)
    written = json.loads(capsys.readouterr().out)
    frozen = json.loads((FOLDER / "stats.json").read_bytes())
    (entry,), (unusual,) = frozen["stats"], frozen["unusual"]
    assert (entry["labels"], entry["mean"], entry["q50"]) == (["pan", "größe"], [2, 40], [2, 40])
    assert written["rows"] == frozen["rows"] == 4
    assert written["unusual"][0].keys() >= unusual.keys()
    for name, value in entry.items():
        assert written["stats"][0][name] == approx(value), name
