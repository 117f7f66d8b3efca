"""`python -m tensorspecs.testing`. Its run on a second device is in test_devices.py."""

import pytest
import torch

import tensorspecs as ts
from tensorspecs.testing import KINDS, device_checks
from tensorspecs.testing.__main__ import main
from tensorspecs.testing.values import examples


def test_it_passes_on_the_cpu(capsys):
    status, table = main([]), capsys.readouterr().out
    assert status == 0, table
    assert (table.count("| ok |"), table.count("| skipped |")) == (6, 2)


def test_it_has_an_example_of_every_kind():
    kinds = {getattr(ts, kind) for kind in KINDS}
    assert {
        kind for kind in kinds for spec in examples().values() if kind in type(spec).__mro__
    } == kinds


def test_an_unfair_back_end_fails_it(monkeypatch, capsys):
    monkeypatch.setattr(torch, "randint", lambda n, size, **options: torch.zeros(size).long())
    for title in set(device_checks.CHECKS) - {"fair samples"}:
        monkeypatch.delitem(device_checks.CHECKS, title)
    assert main([]) == 1
    assert "FAILED" in (table := capsys.readouterr().out)
    assert "Categorical has the counts [40000, 0, 0, 0, 0]" in table


def test_a_missing_device_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--device", "cuda:99"])
    assert "this torch cannot use the device 'cuda:99'" in capsys.readouterr().err
