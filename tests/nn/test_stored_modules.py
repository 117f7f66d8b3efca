"""Frozen modules of each release still compute what they did, apart from what was wrong."""

import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from nn import stored_agent
from nn.stored_modules import batches, model, results
from torch.testing import assert_close

TESTS = Path(__file__).parents[1]
FOLDERS = {"0.2.0": TESTS / "nn/data/0.2.0", "0.3.0": TESTS / "files/data/0.3.0"}


def with_weights(weights):
    modules = model()
    modules.load_state_dict(weights)
    return modules


def saved(modules):
    file = io.BytesIO()
    torch.save(modules, file)
    return io.BytesIO(file.getvalue())


@pytest.fixture(params=FOLDERS)
def folder(request):
    return FOLDERS[request.param]


@pytest.fixture(params=["nn_modules.pt", "nn_state_dict.pt"])
def modules(request, folder):
    stored = torch.load(folder / request.param, weights_only=False)
    return with_weights(stored) if isinstance(stored, dict) else stored


def test_they_compute_the_same_also_once_stored_again(modules, folder):
    expected = torch.load(folder / "nn_results.pt")
    expected["rare"] = torch.tensor([[-1.0], [-1.0], [-1.0], [1.0]])  # 0.2.0 ended in 1e10
    unpickled = torch.load(saved(modules), weights_only=False)
    for same in (modules, with_weights(modules.state_dict()), unpickled):
        assert_close(results(same), expected)


def test_they_go_on_from_their_statistics(modules):
    before = results(modules)
    for name, batch in batches().items():
        modules[name].update(batch)
    assert_close(results(modules), before)
    modules["unused"].update(torch.tensor([[3.0, -9.0], [5.0, -7.0]]))
    assert modules["unused"](torch.tensor([3.0, -7.0])).tolist() == [-1, 1]


def test_a_joint_that_stood_still_is_not_magnified(modules):
    assert modules["still"](torch.tensor([0.5, 0.75])).tolist() == pytest.approx([0, 0.5], abs=1e-6)


def test_a_16_bit_head_keeps_its_limits(modules):
    action = modules["head"](torch.zeros(1, dtype=torch.bfloat16)).mode
    assert action.item() == pytest.approx(2.9671 * 0.9999092, abs=1e-5)


def test_a_pickle_names_only_public_classes():
    with zipfile.ZipFile(saved(model())) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    named = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in named if name.startswith("tensorspecs.nn")} == {
        "tensorspecs.nn.head Head",
        "tensorspecs.nn.normalize Normalize",
    }


@pytest.mark.parametrize("folder", [FOLDERS["0.2.0"]])
def test_the_inverse_of_old_weights_still_pins_a_joint_that_stood_still(modules):
    for same in (modules, with_weights(modules.state_dict())):
        assert same["still"].inverse(torch.tensor([0.0, 0.05])).tolist() == [0.5, 0.25]
        assert same["unused"].inverse(torch.tensor([2.0, 3.0])).tolist() == [2, 3]


def test_a_stored_agent_computes_the_same():
    loaded = stored_agent.model()
    loaded.load_state_dict(safetensors.torch.load_file(stored_agent.FOLDER / "agent.safetensors"))
    unpickled = torch.load(stored_agent.FOLDER / "agent_modules.pt", weights_only=False)
    expected = torch.load(stored_agent.FOLDER / "agent_results.pt")
    assert expected["return"] == 1.5
    for modules in (loaded, unpickled):
        assert_close(stored_agent.results(modules), expected)
