"""The specs in the frozen files under data/v1 and data/0.3.0, which every later release must read.

Those files are never written again: a new kind or format version gets new ones.
"""

import math
from pathlib import Path

import torch
from tensordict import NonTensorData

import tensorspecs as ts

FOLDER = Path(__file__).parent / "data" / "v1"


def every_kind():
    """A spec of each kind, which between them set every field."""
    legal = [False, True, True, False, True]
    hinted = ts.Unbounded((-1, 2), dtype=torch.float16)
    hinted = hinted._from_state(hinted._state() | {"low": -5, "high": 5})  # as only files give
    varying = ts.Categorical(-1, (2,), dtype=torch.int16, start=-1)
    varying.set_provisional_n(5)
    varying.update_mask(legal)
    registering = ts.OneHot(5, dtype=torch.float32, use_register=True, mask=legal, start=1)
    registering.encode("left")
    registerings = ts.MultiOneHot([3, 2], use_register=True, mask=legal, start=[0, 7])
    registerings.encode([40, 50])
    bit = ts.Binary(shape=(), dtype=torch.bool).expand(2)
    bit.update_mask([True, False])
    bits = ts.Binary(2)
    bits.n_is_shape = True
    arm = {
        "z": ts.Bounded(-(2**63), [[2**63 - 1], [2**53 + 1]], (2, 3), dtype=torch.int64),
        "a": ts.MultiCategorical(4, start=1).expand(2),
        "unknown": None,
        "größe\n": ts.Choice([NonTensorData("left"), NonTensorData("right")]).expand(2),
    }
    options = {"data_cls": dict, "step_mdp_static": True, "names": ["env"]}
    agents = [ts.Composite(obs=ts.Unbounded((3,))), ts.Composite(obs=ts.Unbounded((5,)))]
    return {
        "Binary": bit,
        "Bounded": ts.Bounded([-math.inf, 0.1], 1e30, (4, 2), device="cuda:7"),
        "Categorical": varying,
        "Choice": ts.Choice([ts.Bounded(0, 1, (1,)), ts.Bounded(4, 5, (1,))]),
        "Composite": ts.Composite({"arm": arm}, shape=(2,), **options).lock_(),
        "Graph": ts.Graph(ts.Unbounded((3,)), ts.Categorical(2), max_nodes=4, max_edges=6),
        "MultiCategorical": ts.MultiCategorical(
            [3, 2], (4, 2), dtype=torch.int32, mask=legal, remove_singleton=False, start=[0, 5]
        ),
        "MultiOneHot": registerings,
        "NonTensor": ts.NonTensor((2, 3), "cpu", torch.int8, {"task": ["lift", 2]}, feature_dims=1),
        "OneHot": registering,
        "OneOf": ts.OneOf([ts.Categorical(4), ts.Bounded(-1, 1, (2,))]).expand(3),
        "Permutation": ts.Permutation(5, 2, (3, 2), dtype=torch.int16, mask=legal),
        "Sequence": ts.Sequence(bits, max_len=5, stack=True),
        "Simplex": ts.Simplex(3, dtype=torch.bfloat16),
        "Stacked": torch.stack([ts.Bounded(0, 1, (2,)), ts.Bounded(0, 2, (2,))], 1),
        "StackedComposite": torch.stack(agents).lock_(),
        "Text": ts.Text(8, 2, 'ba"é', (2,)),
        "Tuple": ts.Tuple([ts.Categorical(32), ts.Text(3)]),
        "Unbounded": hinted,
    }


def assert_same(a, b):
    """Equal also in what `==` ignores: order, names, locks, hints and options."""
    assert type(a) is type(b)
    assert a == b
    ours, theirs = a._state(), b._state()
    for name, field in a._fields.items():
        if field in a._child_fields:
            assert field.form is not dict or list(ours[name]) == list(theirs[name])
        else:
            assert field.same(ours[name], theirs[name]), name
    for children in zip(a._children(), b._children(), strict=True):
        assert_same(*children)
