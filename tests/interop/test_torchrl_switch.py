"""The switch changes no result, and checkpoints cross it both ways."""

import pickle
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import tensorspecs as ts

HERE = Path(__file__).parent
PROGRAM = HERE / "switch_program.py"
WITHOUT_US = f"""
import runpy, sys
sys.modules["tensorspecs"] = None
runpy.run_path({str(PROGRAM)!r}, run_name="__main__")
"""
OWN_CALLS = """
import pickle, sys
from pathlib import Path
import numpy as np, pytest, torch
import tensorspecs as ts
from tensorspecs.interop.torchrl import install

install()
sys.path.append(sys.argv[1] + "/../..")
import torchrl.data as rl
from torchrl_samples import every_kind
from tensordict import TensorDict
from torchrl.modules import SafeModule

with pytest.raises(ts.SpecError, match="uint8 cannot hold 0.5"):
    rl.Bounded(0, 9, (1,), dtype=torch.uint8).encode(np.array([0.5]))
box = rl.Bounded(-1, 1, (1,))
assert box.project(torch.tensor([torch.nan]).double()) in box
scores = SafeModule(torch.nn.Identity(), ["x"], ["action"], spec=rl.OneHot(2), safe=True)
with pytest.raises(ts.SpecError, match="is NaN"):
    scores(TensorDict(x=torch.tensor([0, torch.nan])))
arm = SafeModule(torch.nn.Identity(), ["x"], ["action"], spec=rl.Bounded(0, 1, (2,)), safe=True)
with pytest.raises(ts.SpecError, match="shape"):  # TorchRL refuses it too
    arm(TensorDict(x=torch.zeros(2, 1)))

files = sorted(Path(sys.argv[1]).glob("*/kinds.pt"))
assert len(files) > 10
for file in files:
    release = tuple(map(int, file.parent.name.split(".")[:2]))
    assert torch.load(file, weights_only=False) == every_kind(ts, release), file
on_gpu = Path(sys.argv[1], "0.15.0/unit_cuda7.pt")
assert torch.load(on_gpu, "cpu", weights_only=False) == ts.Bounded(0, 1, ())
assert b"torchrl" not in pickle.dumps(rl.Binary(2))

install(portable=True)
install()
saved = pickle.dumps(ts.Bounded(1.5, 2.5, ()))
assert b"tensorspecs" not in saved
with pytest.raises(ts.SpecError, match="cannot restore TorchRL's Bounded.*low"):
    pickle.loads(saved.replace(np.float32(1.5).tobytes(), np.float32(3).tobytes()))
arm = ts.Unbounded(2, labels=["pan", "lift"])
assert pickle.loads(pickle.dumps(arm)).labels == arm.labels
with pytest.raises(ts.SpecError, match="arm.grip: TorchRL has no way.*Simplex.*portable"):
    pickle.dumps(ts.Composite({("arm", "grip"): ts.Simplex(2)}))
"""


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each run opens the checkpoint of the one before it."""
    folder = tmp_path_factory.mktemp("switch")
    run("-c", WITHOUT_US, folder, "plain")
    run("-m", "tensorspecs.interop.torchrl", "--portable", PROGRAM, folder, "switched", "plain")
    run("-c", WITHOUT_US, folder, "back", "switched")
    return folder


def test_a_program_computes_the_same_and_its_checkpoints_cross(folder):
    (plain, projected), (switched, projected_by_us) = (
        pickle.loads((folder / f"{name}.results").read_bytes()) for name in ("plain", "switched")
    )
    assert projected_by_us == projected
    # TorchRL 0.11 by itself hands a MultiDiscrete of two groups one number, which is no member.
    if metadata.version("torchrl").startswith("0.11."):
        assert plain["greys"][0]["action"] == "0"
        plain["greys"][0]["action"] = ("ndarray", "int64", (2,), "[0, 0]")
    for name in plain:
        assert switched[name][0] == plain[name][0], name

    greys, board = "uint8 cannot hold 76.9", "data of shape (2, 3) does not fit the shape (6,)"
    nested = {"eye": greys, "deep.board": board}
    expected = {
        "greys": {"observation": greys},
        "board": {"observation": board},
        "reward": {"reward": "float32 cannot hold 1e+300"},
        "fraction": {"observation": "int64 cannot hold 1.5"},
        "fraction as numbers": {"observation": "int64 cannot hold 1.5"},
        "nested": nested,
        "nested as numbers": nested,
        "pair": {"observation": greys},
        "team": {"data for ann": greys, "data for bob": greys},
    }
    for name, (_, warnings) in switched.items():
        causes = expected.get(name, {})
        assert len(warnings) == len(causes), (name, warnings)
        for warning, (key, cause) in zip(warnings, causes.items(), strict=True):
            assert f"'s {key} does not fit its spec: {cause}" in warning

    assert b"tensorspecs" not in (folder / "switched.pt").read_bytes()
    assert ts.load(folder / "switched_specs.pt") == ts.load(folder / "plain_specs.pt")


def test_own_calls_keep_the_laws_and_pickles_are_validated():
    run("-c", OWN_CALLS, HERE.parent / "files/data/torchrl")
