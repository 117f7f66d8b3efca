"""Each limit of files that the manual states, at the limit and just past it."""

import functools
import re

import pytest
import torch

import tensorspecs as ts
from tensorspecs.files.text import as_plain, check_size
from tensorspecs.files.yaml_text import parse_yaml

past = pytest.mark.parametrize("extra", [0, 1], ids=["at", "past"])


def is_refused(read, *arguments):
    try:
        read(*arguments)
    except ts.LoadError as error:
        if not re.search("limit|more than|at most", str(error)):
            raise
        return True
    return False


def nested(levels, value=0):
    return functools.reduce(lambda inner, _: [inner], range(levels), value)


@past
def test_the_size_of_a_text(extra, tmp_path):
    assert is_refused(check_size, 128 * 2**20 + extra) == extra
    (tmp_path / "a.toml").write_text('kind = "binary"\nn = 1 #'.ljust(4 * 2**20 + extra))
    assert is_refused(ts.load, tmp_path / "a.toml") == extra


@past
def test_the_levels_of_a_mapping_a_yaml_text_and_a_checkpoint(extra, tmp_path):
    assert is_refused(as_plain, nested(256 + extra)) == extra
    assert is_refused(parse_yaml, str(nested(256 + extra))) == extra
    torch.save([ts.Binary(1), nested(255 + extra)], tmp_path / "a.pt")
    assert is_refused(ts.load, tmp_path / "a.pt") == extra


@past
def test_the_dims_of_an_array(extra):
    data = {"kind": "Bounded", "low": 0, "high": {"empty": [0] * 64}, "shape": [0] * 64}
    if extra:
        data["high"] = nested(65)
    assert is_refused(ts.from_dict, data) == extra


@past
def test_the_values_that_references_repeat(extra):
    row, hollow = [0] * (2**12 - 1), []  # a list counts as a value too
    assert is_refused(as_plain, [row] * (1 + 2**12) + [hollow] * (1 + extra)) == extra
    text = f"[&row {[0] * (2**10 - 1)}, &one 1{', *row' * 2**10}{', *one' * extra}]"
    assert is_refused(parse_yaml, text) == extra
