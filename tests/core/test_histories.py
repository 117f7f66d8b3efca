"""After any history of uses, edits, masks and moves, a spec acts like one that was just built."""

import copy
import pickle

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import tensorspecs as ts
from tensorspecs.testing.values import disturbed, identical, map_tensors

BOXES = [("arm", "angle"), ("arm", "speed"), ("force",)]
MASKS = st.sampled_from([None, [1, 0, 1, 0, 1], [0, 1, 0, 1, 0], [1, 1, 1, 0, 0]])
HIGHS = st.sampled_from([0.5, 1.0, 4.0])


def build(model):
    """The spec that plain data describes."""
    shape, dtype = model["shape"], model["dtype"]
    entries = {
        key: ts.Bounded(0, model[key], (*shape, 2), dtype=dtype) for key in BOXES if key in model
    }
    entries["move",] = ts.Categorical(5, shape, mask=model["move"])
    entries["arm", "grip"] = ts.MultiOneHot([2, 3], (*shape, 5), mask=model["grip"])
    entries["gears",] = ts.MultiCategorical(model["nvec"], (*shape, 2))
    return ts.Composite({key: entries[key] for key in model["order"]}, shape=shape)


def answers(spec, value, mask):
    def fresh():
        return map_tensors(value, torch.clone)

    generator = torch.Generator().manual_seed(0)
    policy = ts.distribution(spec, torch.linspace(-1, 1, ts.param_dim(spec)), mask, 0)
    return (
        spec.rand((3,), mask, generator, 0),
        *[spec.is_in(value[row], mask) for row in range(4)],
        *[spec[key].is_in(value[key][0]) for key in spec.keys(True, True)],
        spec.valid(value, mask),
        str(spec.check(value, mask)),
        spec.project(fresh(), mask, 0),
        ts.to_features(spec, value),
        ts.to_unit(spec, value),
        policy.mode,
        policy.log_prob(value),
    )


class History(RuleBasedStateMachine):
    """Makes each change to a spec and to plain data, and compares only now and then."""

    def __init__(self):
        super().__init__()
        self.model = {key: [1.0, 2.0] for key in BOXES}
        self.model |= {"shape": (), "dtype": torch.float32, "nvec": [3, 4]}
        self.model |= {"move": None, "grip": None}
        self.model["order"] = [*BOXES[:2], ("arm", "grip"), BOXES[2], ("move",), ("gears",)]
        self.spec = build(self.model)
        self.compare(None, 0)

    @rule(mask=MASKS, seed=st.integers(0, 9))
    def compare(self, mask, seed):
        torch.manual_seed(seed)
        expected = build(self.model)
        plain = build(self.model | {"move": None, "grip": None, "nvec": [4, 4]})
        value = disturbed(plain.rand((4,)), extreme=False)
        value[0] = plain.rand()
        mask = mask and {"move": mask}
        assert identical(answers(self.spec, value, mask), answers(expected, value, mask))
        assert self.spec == expected
        assert ts.from_json(ts.to_json(self.spec)) == expected

    @rule(key=st.sampled_from(BOXES), high=HIGHS, how=st.sampled_from(range(5)))
    def change_a_bound(self, key, high, how):
        if key not in self.model:
            return
        leaf, highs = self.spec[key], [self.model[key][0], high]
        if how == 0:
            leaf.high[..., 1] = high
        elif how == 1:
            leaf.space.high.numpy()[..., 1] = high
        elif how == 2:
            leaf.high = torch.tensor(highs).expand(leaf.shape)
        elif how == 3:
            self.spec[key] = ts.Bounded(0, highs, leaf.shape, dtype=leaf.dtype)
        else:
            leaf.high, highs = high, [high, high]
        self.model[key] = highs

    @rule(name=st.sampled_from(["move", "grip"]), mask=MASKS, how=st.sampled_from(range(3)))
    def change_a_mask(self, name, mask, how):
        leaf = self.spec["move"] if name == "move" else self.spec["arm", "grip"]
        if how == 0 and mask and self.model[name]:
            leaf.mask[...] = torch.tensor(mask, dtype=torch.bool)
        elif how == 1:  # for every row, since a write to a mask that has yet to grow is refused
            leaf.mask = mask and torch.tensor(mask).expand(*self.model["shape"], 5).tolist()
        else:
            leaf.update_mask(mask)
        self.model[name] = mask

    @rule(n=st.integers(1, 4))
    def change_nvec(self, n):
        self.spec["gears"].nvec[..., 0] = n
        self.model["nvec"] = [n, 4]

    @rule(key=st.sampled_from(BOXES))
    def read_a_bound(self, key):
        if key in self.model:
            assert self.spec[key].high.flatten()[-2:].tolist() == self.model[key]

    @rule()
    def add_or_remove_an_entry(self):
        key, model = ("force",), self.model
        if key in model:
            del self.spec[key], model[key]
            model["order"] = [other for other in model["order"] if other != key]
        else:
            model[key], model["order"] = [1.0, 1.0], [*model["order"], key]
            self.spec[key] = ts.Bounded(0, 1, (*model["shape"], 2), dtype=model["dtype"])

    @rule(in_place=st.booleans())
    def cast(self, in_place):
        dtype = torch.float64 if self.model["dtype"] is torch.float32 else torch.float32
        self.model["dtype"] = dtype
        if not in_place:
            self.spec = self.spec.double() if dtype is torch.float64 else self.spec.float()
        for key in BOXES:
            if key in self.model:
                self.spec[key].dtype = dtype

    @precondition(lambda self: not self.model["shape"])
    @rule()
    def expand(self):
        self.spec, self.model["shape"] = self.spec.expand(2), (2,)

    @precondition(lambda self: self.model["shape"])
    @rule()
    def index(self):
        self.spec, self.model["shape"] = self.spec[1], ()

    @rule(how=st.sampled_from([ts.TensorSpec.clone, copy.copy, copy.deepcopy, pickle, "meta"]))
    def copy_or_move(self, how):
        if how is pickle:
            self.spec = pickle.loads(pickle.dumps(self.spec))
        elif how == "meta":
            self.spec = self.spec.to("meta").to("cpu").clear_device_()
        else:
            self.spec = how(self.spec)

    def teardown(self):
        self.compare(None, 0)


TestHistory = History.TestCase
TestHistory.settings = settings(stateful_step_count=15)
