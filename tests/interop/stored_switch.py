"""The checkpoints that each release's switch wrote, with what they hold.

Run this file under the switch, with a path, to write one.
"""

import sys
from pathlib import Path

import torch

import tensorspecs as ts

sys.path.append(str(Path(__file__).parents[1] / "files"))
import torchrl_samples

FILES = [
    Path(__file__).parent / "data" / "switch_0.2.0.pt",
    Path(__file__).parent / "data" / "portable_switch_0.2.0.pt",
    torchrl_samples.FOLDER.parent / "0.3.0" / "switch.pt",
]


def content(file):
    specs = torchrl_samples.every_kind(ts, (0, 15))
    specs["labelled"] = ts.Bounded(-1, 1, labels=["pan", "lift"], units="rad")
    specs["annotated"] = ts.Categorical(3)
    specs["annotated"].joint = "wrist"
    if "portable" not in file.name:
        specs["beyond"] = ts.Composite(a=ts.Sequence(ts.Binary(2)), b=ts.Categorical(2, start=1))
    return specs


def assert_opens(file, load):
    loaded, expected = load(file), content(file)
    assert loaded == expected
    assert loaded["annotated"].joint == "wrist"
    assert loaded["locked"].is_locked
    assert loaded["named"].names == ["env", None]


if __name__ == "__main__":
    import torchrl.data  # noqa: F401  (which completes the switch of 0.2.0)

    torch.save(content(Path(sys.argv[1])), sys.argv[1])
