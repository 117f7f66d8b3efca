"""Tests that `test_torchrl_switch.py` runs under the switch."""

import multiprocessing
import os
import pickle
import re
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchrl.data as rl
from joblib.externals import loky
from tensordict import TensorDict
from torchrl import envs

import tensorspecs as ts
from tensorspecs.interop.torchrl import install

sys.path.append(str(Path(__file__).parent))
import programs_script as programs
import stored_switch
from programs_script import torchrl_samples

FOLDER = Path(os.environ["SWITCH_FOLDER"])
STORED = Path(__file__).parents[1] / "files" / "data"
PLAIN, PLAIN_SIZE = pickle.loads((FOLDER / "plain.pkl").read_bytes())

#: The programs to which TorchRL gives a wrong result, each with its mistake.
WRONG = {
    r"samples/agents": "a stack refuses its own samples with leading dims",
    r"changing_masks/one-hots?/(?!single)": "the first mask of a worker holds for ever",
    r"observations/(Norm, cast|ToTensorImage)/.*(categor|group|bits)": "0.8 counts as a category",
    r"(observations|actions)/Unsqueeze/.*(group|one-hot)": "the spec's samples lack its shape",
    r"actions/ActionScaling/pixels": "a bound of -1 wraps around in uint8",
    r"actions/FlattenAction/unbounded": "every sample is the largest float",
    r"gain/": "see the test of these",
}
if programs.RELEASE < (0, 15):
    WRONG[r".*(pixels|counts|int64|tree|to int)"] = "no sample of integers is the upper bound"
if programs.RELEASE < (0, 12):
    WRONG["gym/greys/one-hots"] = "two groups become one number"
#: Those that the switch refuses, each with its error.
REFUSED = {r"derived/(groups|one group)/index": "would change the last dim"}


def look_up(table, name):
    return next((text for pattern, text in table.items() if re.match(pattern, name)), None)


@pytest.mark.parametrize(
    "name", [name for name in PLAIN if isinstance(PLAIN[name], tuple) and not look_up(WRONG, name)]
)
def test_a_program_gives_torchrls_result(name):
    ours, theirs = programs.run(name), PLAIN[name]
    if error := look_up(REFUSED, name):
        assert error in ours
        return
    assert isinstance(ours, tuple), ours
    if isinstance(theirs[0], dict) and theirs[0].get("holds", "True") != "True":
        # TorchRL's transform has left a spec that does not describe its data.
        ours, theirs = ((result["steps"], random) for result, random in (ours, theirs))
    assert ours == theirs


def test_the_programs_do_run_in_torchrl():
    families = {name.partition("/")[0] for name in PLAIN} - {"gain", "world_model"}
    for family in families:
        results = [result for name, result in PLAIN.items() if name.partition("/")[0] == family]
        assert sum(isinstance(result, tuple) for result in results) > len(results) / 3, family


@pytest.mark.parametrize("name", programs.GAINS)
def test_a_program_that_fails_in_torchrl_works(name):
    assert programs.run(f"gain/{name}")[0] == "True"
    assert PLAIN[f"gain/{name}"][0] != "True"


@pytest.mark.parametrize("kind", programs.ACTIONS)
@pytest.mark.parametrize("batch", ["serial", "serial of two functions"])
def test_a_batched_env_is_bound_by_no_mask_of_the_past(kind, batch):
    env = programs.BATCHES[batch](lambda: programs.turns(programs.ACTIONS[kind]))
    assert env.action_spec == programs.ACTIONS[kind]().expand(env.action_spec.shape)
    masked = envs.TransformedEnv(env, envs.ActionMask())
    masked.reset()
    assert masked.action_spec_unbatched == programs.ACTIONS[kind]()
    assert masked.action_spec.mask.tolist() == [programs.flags("10010").tolist()] * 2
    assert masked.action_spec.expand(3, *env.action_spec.shape).mask is not None


@pytest.mark.parametrize("transform", ["CatFrames", "Flatten", "Permute", "Unsqueeze"])
@pytest.mark.parametrize("kind", ["rows of one-hots", "rows of groups", "rows of bits"])
def test_a_transformed_spec_holds_its_data_and_can_be_saved(transform, kind):
    spec = programs.LEAVES[kind]()
    env = envs.TransformedEnv(programs.Noise(spec), programs.OF_OBSERVATIONS[transform](spec))
    spec = env.observation_spec["o"]
    assert spec.check(env.rollout(20)["o"]).ok
    assert ts.from_json(ts.to_json(spec)) == pickle.loads(pickle.dumps(spec)) == spec


def test_joined_frames_keep_their_groups_and_moved_ones_are_not_sampled():
    spec = rl.OneHot(3)
    spec.shape = (6,)
    assert spec == rl.MultiOneHot([3, 3])
    spec.shape = (6, 1)
    with pytest.raises(ts.SpecError, match="a transform has moved the last dim"):
        spec.clone().rand()


def test_samples_are_finite_where_torchrls_are_not():
    low, high = torch.tensor([[-torch.inf, 3, -torch.inf, -3e38], [torch.inf, torch.inf, -3, 3e38]])
    spec = rl.Bounded(low, high)
    x = spec.rand((500,))
    assert spec.check(x, strict=True).ok
    assert (x.std(0) > 0.3).all()


def test_a_call_with_more_than_torchrls_arguments_keeps_the_laws():
    box = rl.Bounded(2, 3, (1,), dtype=torch.uint8)
    assert box.project(torch.tensor([torch.nan]), mask=None).tolist() == [2]
    assert rl.OneHot(2).project(torch.tensor([0.49, 0.51]).expand(50, 2), None)[:, 1].all()
    with pytest.raises(ts.SpecError, match="uint8 cannot hold 0.5"):
        box.encode(np.array([0.5]), batch_dims=0)


@pytest.mark.parametrize("kind", [*programs.LEAVES, *programs.MASKED, "tree"])
def test_features_keep_the_laws(kind):
    spec = programs.KINDS[kind]()
    features = torch.rand(7, ts.feature_dim(spec)) * 2
    first, second = (ts.from_features(spec, features) for _ in range(2))
    assert spec.check(first).ok
    assert torch.equal(ts.to_features(spec, first), ts.to_features(spec, second))
    assert spec.check(ts.from_unit(spec, ts.to_unit(spec, first))).ok


def test_our_own_calls_see_writes_to_shared_tensors():
    legal, high = programs.flags("111"), torch.ones(2)
    tree = rl.Composite({f"move {i}": rl.Categorical(3, mask=legal) for i in range(4)})
    for name in "abcd":
        tree[name] = programs.assigned(rl.Bounded(0, 9, (2,)), high=high)
    before = tree.rand((50,), mask={})
    legal[:2], high[:] = False, 0
    assert not tree.valid(before).any()
    after = ts.distribution(tree, torch.zeros(ts.param_dim(tree))).sample()
    assert (after["move 3"], after["d"].tolist()) == (2, [0, 0])


def test_check_env_is_not_misled_by_torchrls_results():
    assert ts.check_env(programs.turns(programs.ACTIONS["one-hot"]), steps=9).ok
    assert "76.9" in str(ts.check_env(programs.Constant(*programs.SLOPPY["greys"]), steps=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.OneHot(2).project(torch.tensor([0, torch.nan])), "is NaN"),
        (lambda: rl.OneHot(2).to_numpy(torch.tensor([0, torch.nan])), "NaN"),
        (lambda: rl.OneHot(2).to_numpy(torch.tensor(1)), "categorical_action_encoding=True"),
        (lambda: rl.Bounded(0, 1, (2,)).project(torch.zeros(2, 1)), "does not end in"),
        (lambda: rl.Categorical(2, mask=programs.flags("00")).rand(), "allows nothing"),
        (lambda: rl.Composite(a=rl.Unbounded(2)).encode({"a": [1, 2, 3]}), "a: data of shape"),
    ],
)
def test_what_torchrl_gets_wrong_or_refuses_is_an_error(call, message):
    with pytest.raises(ts.SpecError, match=message):
        call()


def test_arrays_are_copied_both_ways():
    spec, array = rl.Unbounded(2), np.zeros(2, np.float32)
    x = spec.encode(array)
    array[0] = spec.to_numpy(x)[1] = 1
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("clean", []),
        ("greys", ["dtype uint8 was given float64 values that it cannot hold"]),
        (
            "nested",
            ["(2,) and dtype uint8", "(6,) and dtype float32 was given data of shape (2, 3)"],
        ),
    ],
)
def test_data_that_is_changed_to_fit_warns_once(name, causes):
    with warnings.catch_warnings(record=True, action="default") as caught:
        programs.gym(programs.SLOPPY[name], True)
    messages = [
        str(warning.message) for warning in caught if "TorchRL does" in str(warning.message)
    ]
    assert len(messages) == len(causes)
    assert all(any(cause in message for message in messages) for cause in causes)


def test_check_env_specs_names_the_bad_value():
    env = programs.Noise(rl.Bounded(0, 1, (2,)))
    env._reset = lambda *_, **__: TensorDict(o=torch.tensor([0, 7.25]), p=torch.zeros(2))
    with pytest.raises(AssertionError, match=r"o\[1\] = 7.25 is above 1"):
        env.check_env_specs()


def test_spawned_workers_get_the_switch_and_specs():
    names = ["uneven box", "unbounded", "rows of groups", "masked one-hot"]
    specs = rl.Composite({name: programs.KINDS[name]() for name in names}).clone()
    specs["shared"] = programs.MASKED["masked category"]()
    code = "assert spec['shared'].mask.sum() == 4 and spec.check(spec.rand()).ok"
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=[code, {"spec": specs}])
    worker.start()
    with loky.ProcessPoolExecutor(1) as executor:
        assert "_Switch" in executor.submit(eval, "repr(__import__('sys').meta_path)").result()
    worker.join()
    assert worker.exitcode == 0
    assert specs.is_in(specs.rand())


# Checkpoints


def test_checkpoints_cross_the_switch():
    programs.use(torch.load(FOLDER / "plain.pt", weights_only=False))
    torch.save(programs.checkpoint(), FOLDER / "switched.pt")
    programs.use(torch.load(FOLDER / "switched.pt", weights_only=False))
    head = ts.nn.Head(ts.Bounded(-1, 1, labels=["pan", "lift"]), 3)
    torch.save(head, FOLDER / "head.pt")
    assert programs.size_of_images() < 1.05 * PLAIN_SIZE


@pytest.mark.parametrize(
    "file", sorted(STORED.glob("torchrl/*/kinds.pt")), ids=lambda f: f.parent.name
)
def test_the_files_of_each_torchrl_open(file):
    release = tuple(map(int, file.parent.name.split(".")[:2]))
    assert torch.load(file, weights_only=False) == torchrl_samples.every_kind(ts, release)


def test_a_file_follows_map_location_and_is_validated():
    on_gpu = STORED / "torchrl/0.15.0/unit_cuda7.pt"
    assert torch.load(on_gpu, "cpu", weights_only=False) == ts.Bounded(0, 1, ())
    saved = pickle.dumps(ts.Bounded(1.5, 2.5, ()))
    with pytest.raises(ts.SpecError, match="cannot restore TorchRL's Bounded.*low"):
        pickle.loads(saved.replace(np.float32(1.5).tobytes(), np.float32(3).tobytes()))


def test_a_mask_is_saved_for_a_gpu_that_the_machine_lacks():
    spec = ts.Categorical(3, mask=[False, True, False]).to("cuda:63")
    loaded = pickle.loads(pickle.dumps(spec))
    assert (loaded.device, loaded.cpu().rand()) == (torch.device("cuda:63"), 1)


@pytest.mark.parametrize("file", stored_switch.FILES, ids=lambda file: file.name)
def test_the_files_of_each_switch_open(file):
    stored_switch.assert_opens(file, partial(torch.load, weights_only=False))


def test_what_torchrl_lacks_is_pickled_whole_as_ours_or_refused():  # last, as it changes the rest
    spec = ts.Composite({("arm", "grip"): ts.Simplex(2), "aim": ts.Sequence(ts.Binary(2))})
    assert b"torchrl" not in pickle.dumps(spec)
    assert pickle.loads(pickle.dumps(spec)) == spec
    install(portable=True)
    install()
    assert b"tensorspecs" not in pickle.dumps(ts.Binary(2))
    with pytest.raises(ts.SpecError, match="arm.grip: TorchRL has no way.*Simplex.*portable"):
        pickle.dumps(spec)
