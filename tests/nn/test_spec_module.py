import copy
import pickle

import pytest
import torch
from safetensors.torch import load_model, save_file, save_model
from torch import nn

import tensorspecs as ts
from tensorspecs.cli import main

ARM = ts.Bounded(-3.14, 3.14, labels=["pan", "lift"], units="rad")
ACTION = ts.Composite(arm=ARM, move=ts.Categorical(3))


def policy(spec=ACTION, **options):
    return nn.ModuleDict({"head": ts.nn.Head(spec, 4, **options), "value": nn.Linear(4, 1)})


def test_the_spec_follows_the_model():
    model = nn.Sequential(ts.nn.SpecModule(ACTION.to("cuda:7")))
    assert model.half()[0].spec == ACTION.half().to("cuda:7")
    assert model.share_memory()[0].spec == ACTION.half().to("cuda:7")
    assert model.cpu()[0].spec == ACTION.half().cpu()
    assert model.to("meta", torch.bfloat16)[0].spec == ACTION.bfloat16().to("meta")
    assert model.to_empty(device="cpu")[0].spec == ACTION.bfloat16().cpu()
    assert model.float()[0].spec == ACTION.cpu()  # with the bounds that it had at first
    assert ACTION["arm"].dtype is torch.float32


def test_edits_of_the_spec_are_kept_and_saved():
    module = ts.nn.SpecModule(ARM).half()
    module.spec.high = 2
    assert module.float().spec.high.tolist() == [2, 2]
    with pytest.raises(ts.SpecError, match=r"high 2.0 -> 3.14"):
        ts.nn.SpecModule(ARM).load_state_dict(module.state_dict())


def test_a_device_or_a_float_dtype_is_no_obstacle_to_loading(tmp_path):
    trained, fresh = policy(ACTION.to("cuda:7")).bfloat16().float().half(), policy()
    save_model(trained, tmp_path / "policy.safetensors")
    load_model(fresh, tmp_path / "policy.safetensors")
    assert torch.equal(fresh.head.linear.weight.half(), trained.head.linear.weight)
    assert fresh.head.spec == ACTION
    fresh.load_state_dict({key: x.half() for key, x in trained.state_dict().items()})
    assert copy.deepcopy(fresh).head.spec == pickle.loads(pickle.dumps(fresh)).head.spec == ACTION


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: policy(ts.Composite(arm=ARM[::-1], move=ACTION["move"])), "arm: labels"),
        (lambda: policy(ts.Composite(move=ACTION["move"], arm=ARM)), "key order"),
        (lambda: policy(ts.Composite(arm=ARM, move=ts.Categorical(3, start=1))), "move: start"),
        (lambda: policy(std="param"), "std 'param' -> 'state'"),
    ],
)
def test_weights_with_another_meaning_are_refused_and_change_nothing(other, message, strict):
    model = policy()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ts.SpecError, match=rf"weights for head (.|\n)*{message}"):
        model.load_state_dict(other().state_dict(), strict=strict)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_module_checks_the_modules_inside_it_before_it_loads_any():
    def agent(action_spec):
        module = ts.nn.SpecModule(ARM)
        module.trunk, module.head = nn.Linear(2, 4), ts.nn.Head(action_spec, 4)
        return module

    model = agent(ARM)
    before = model.trunk.weight.clone()
    with pytest.raises(ts.SpecError, match="weights for head"):
        model.load_state_dict(agent(ARM[::-1]).state_dict())
    assert torch.equal(model.trunk.weight, before)


def test_the_refusal_has_a_way_out():
    weights, model = policy().state_dict(), policy(ts.Composite(a=ARM, move=ACTION["move"]))
    del weights["head._extra_state"]
    model.load_state_dict(weights, strict=False)
    assert torch.equal(model.head.linear.weight, weights["head.linear.weight"])


@pytest.mark.parametrize("damage", [lambda x: x[:99], lambda x: x[1:], lambda x: None])
def test_a_damaged_spec_is_refused(damage):
    module = ts.nn.SpecModule(ARM)
    with pytest.raises(ts.SpecError, match="cannot read the spec"):
        module.load_state_dict({"_extra_state": damage(module.get_extra_state())})


def test_a_spec_that_could_not_be_saved_is_refused_at_once():
    class Unregistered(ts.Unbounded):
        pass

    with pytest.raises(ts.SpecError, match="register_kind"):
        ts.nn.SpecModule(Unregistered(2))


def test_checkpoints_give_their_specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    both = nn.ModuleDict({"norm": ts.nn.Normalize(ARM), "actor": policy()})
    save_file(both.state_dict(), "both.safetensors")
    assert ts.load("both.safetensors") == {"actor.head": ACTION, "norm": ARM}
    torch.save({"model": policy(ARM).state_dict()}, "policy.pt")
    ts.save(ARM.half(), "same.json")
    ts.save(ARM[::-1], "other.json")
    assert main(["diff", "policy.pt", "same.json", "--for-policy"]) == 0
    assert main(["diff", "policy.pt", "other.json", "--for-policy"]) == 1


@pytest.mark.parametrize("tau", [0.001, 0.005, 0.01, 0.05, 0.1, 0.3])
def test_an_average_of_two_state_dicts_loads(tau):
    online, target = policy(), policy()
    old = copy.deepcopy(target.state_dict())
    mixed = {key: x * tau + old[key] * (1 - tau) for key, x in online.state_dict().items()}
    target.load_state_dict(mixed)
    assert torch.equal(target.head.linear.weight, mixed["head.linear.weight"])
    with pytest.raises(ts.SpecError, match="another meaning"):
        policy(ts.Composite(arm=ARM[[1, 0]], move=ts.Categorical(3))).load_state_dict(mixed)


def test_the_stored_spec_has_one_size_on_every_device_and_with_any_options():
    specs = [ACTION, ACTION.cpu(), ACTION.to("cuda:127"), ACTION.to("meta")]
    modules = [*map(ts.nn.Normalize, specs), ts.nn.Normalize(ACTION, clip=1 / 3, channel_dim=-3)]
    assert len({module.get_extra_state().shape for module in modules}) == 1


def test_a_model_can_be_built_on_meta():
    def build():
        arm = ts.Bounded([-1, 0], [1, 5])
        return nn.Sequential(ts.nn.Normalize(arm), ts.nn.Head(arm, 2, std="param"))

    trained, x = build(), torch.randn(9, 2)
    trained[0].update(x)
    with torch.device("meta"):
        emptied, assigned = build(), build()
    for model in (emptied.to_empty(device="cpu"), build().to("meta").to_empty(device="cpu")):
        assert torch.equal(model[0](x), x)
        model.load_state_dict(trained.state_dict())
        assert torch.equal(model(x).mode, trained(x).mode)
    assigned.load_state_dict(trained.state_dict(), assign=True)
    assert torch.equal(assigned(x).mode, trained(x).mode)


def test_a_pickle_of_a_later_release_is_refused():
    module = ts.nn.SpecModule(ARM)
    with pytest.raises(ts.LoadError, match="later release"):
        module.__setstate__(module.__getstate__() | {"tensorspecs": 99})
