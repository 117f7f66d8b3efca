"""Specs cross files, processes and ranks."""

import io
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch_formats import ZIPPED

import tensorspecs as ts


def game(device="cpu"):
    move = ts.MultiCategorical([2, 3], device=device, mask=[0, 1, 0, 0, 1])
    return ts.Composite(move=move, box=ts.Bounded([0, 1], 2, device=device), device=device)


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("zipped", ZIPPED)
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (None, "cuda:7"),
        ("cpu", "cpu"),
        (torch.device("meta"), "meta"),
        ({"cuda:7": "cuda:1"}, "cuda:1"),
        ({"cuda:0": "cpu"}, "cuda:7"),
        (lambda storage, tag: storage, "cpu"),
        (lambda storage, tag: None, "cuda:7"),
    ],
)
def test_map_location_acts_as_on_a_tensor(where, expected, zipped):
    file = saved(game("cuda:7"), _use_new_zipfile_serialization=zipped)
    assert torch.load(file, map_location=where) == game(expected)


def test_a_failed_load_leaves_no_map_location_behind():
    with pytest.raises(pickle.UnpicklingError):
        torch.load(saved(range(3)), map_location="meta")
    assert pickle.loads(pickle.dumps(game())) == game()


def test_the_import_alone_lets_torch_load_read_specs(tmp_path):
    torch.save(game("cuda:7"), tmp_path / "spec.pt")
    code = """
import sys, tensorspecs, torch
spec = torch.load(sys.argv[1])
print(spec.device, spec["move"].to("cpu").rand().tolist(), "tensordict" in sys.modules)
"""
    assert python(code, tmp_path / "spec.pt").communicate()[0] == "cuda:7 [1, 2] False\n"


def test_a_spec_crosses_to_a_spawned_process_and_back():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(game("cuda:7").to, "cpu").result() == game()


def test_a_spec_crosses_between_two_ranks(tmp_path):
    code = """
import os, sys, torch.distributed as dist, tensorspecs as ts
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
gathered = [None, None]
own = ts.Categorical(2, device=f"cuda:{rank}", mask=[rank == 0, rank == 1])
dist.all_gather_object(gathered, own)
print([(str(spec.device), spec.cpu().rand().item()) for spec in gathered])
dist.destroy_process_group()
"""
    ranks = [python(code, rank, (tmp_path / "store").as_uri()) for rank in range(2)]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(output.endswith("[('cuda:0', 0), ('cuda:1', 1)]\n") for output in outputs)
