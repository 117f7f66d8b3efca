"""A missing package says nothing about the data, so it stops a scan and gives no verdict."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from dataset_checks.recording import Sampler, record
from dataset_checks.samples import unpack, write_maniskill
from safetensors.torch import save_file

import tensorspecs as ts
from tensorspecs.cli import main

CASES = [
    ("so101_v2", "pyarrow", "lerobot"),
    ("so101_v3", "pyarrow", "lerobot"),
    ("so101_v2", "av", "lerobot"),
    ("lerobot_v3_image", "PIL", "lerobot"),
    ("lerobot_processor", "safetensors", "safetensors"),
    ("a.safetensors", "safetensors", "safetensors"),
    ("diffusion_policy.zarr", "zarr", "zarr"),
    ("log.parquet", "pyarrow", "parquet"),
    ("robomimic.hdf5", "h5py", "hdf5"),
    ("maniskill.h5", "h5py", "hdf5"),
    ("aloha", "h5py", "hdf5"),
    ("mobile_aloha", "PIL", "hdf5"),
    ("rlds", "tfrecord", "rlds"),
    ("a.csv", "duckdb", "csv"),
    ("a.csv", "pyarrow", "csv"),
    ("hdf5", "h5py", "minari"),
    ("hdf5", "PIL", "minari"),
    ("arrow", "pyarrow", "minari"),
    ("parquet", "pyarrow", "minari"),
]


def write(name):
    if name in ("hdf5", "arrow", "parquet"):
        env = Sampler(gym.spaces.Box(0, 255, (32, 32, 3), np.uint8))
        return record(Path.cwd(), env, name, episodes=2)
    if name == "a.csv":
        Path(name).write_text("a,b\n1,2\n")
    elif name == "a.safetensors":
        save_file({"x": torch.ones(3)}, name)
    elif name == "maniskill.h5":
        write_maniskill(name)
    else:
        unpack(name)
    return name


@pytest.mark.parametrize(("name", "package", "extra"), CASES)
def test_a_missing_extra_is_named(name, package, extra, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = write(name)
    for module in [package, *(m for m in sys.modules if m.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    capsys.readouterr()

    assert main(["check", str(path), "--drop-list", "drop.json", "--html", "page.html"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert f"extra [{extra}]" in err
    assert not {"drop.json", "page.html"} & set(os.listdir())
    with ThreadPoolExecutor(1) as pool:
        for function in (ts.check_dataset, ts.stats):
            with pytest.raises(ImportError, match=rf"extra \[{extra}\]"):
                function(path, None, pool)
