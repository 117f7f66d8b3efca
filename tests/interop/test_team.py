"""A Team on PettingZoo's own environments, and on one whose spaces and fates a test dictates."""

import math

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from gymnasium.utils.env_checker import data_equivalence
from mpe2 import simple_adversary_v3, simple_speaker_listener_v4, simple_world_comm_v3
from pettingzoo.utils import turn_based_aec_to_parallel
from tensordict import TensorDict

import tensorspecs as ts

INF = np.inf


class Given(pettingzoo.ParallelEnv):
    """Each agent observes and acts in the one space that it is given."""

    def __init__(self, *spaces, agents=("a", "b", "c")):
        self.spaces = dict(zip(agents, spaces, strict=False))
        self.possible_agents, self.agents = list(self.spaces), list(self.spaces)
        for seed, space in enumerate(spaces):
            space.seed(seed)

    def observation_space(self, agent):
        return self.spaces[agent]

    action_space = observation_space

    def observe(self):
        return {agent: space.sample() for agent, space in self.spaces.items()}


CHOICE = OneOf([Discrete(2), Box(0, 1, (2,))])
UNLIKE = {
    "widths": (Box(1, 2, (2,)), Box(1, 2, (4,))),
    "bounds": (Box(-0.001, 0.001, (2,)), Box(100, 200, (2,)), Box(0, INF, (1,))),
    "open": (Box(-INF, INF, (1,)), Box(-INF, INF, (3,))),
    "open and closed": (Box(-INF, INF, (1,)), Box(3, 4, (3,))),
    "scalars": (Box(0, 1, ()), Box(5, 6, ())),
    "float dtypes": (Box(0.1, 0.3, (2,)), Box(0.1, 0.7, (1,), np.float64)),
    "integers": (Box(3, 9, (2,), np.uint8), Box(-500, -400, (3,), np.int32)),
    "images": (Box(0, 255, (4, 6, 3), np.uint8), Box(0, 255, (5, 2, 1), np.uint8)),
    "sizes": (Discrete(3), Discrete(5)),
    "starts": (Discrete(3, start=-1), Discrete(2, start=4), Discrete(1, start=1)),
    "groups": (MultiDiscrete([2, 5], start=[1, 3]), MultiDiscrete([4, 2, 3], start=[0, 0, 7])),
    "group dtypes": (MultiDiscrete([2, 5], dtype=np.int8), MultiDiscrete([300])),
    "tables": (MultiDiscrete([[2, 3, 4]]), MultiDiscrete([[3], [2]], start=[[1], [1]])),
    "bits": (MultiBinary(2), MultiBinary(3)),
    "bit tables": (MultiBinary((1, 2)), MultiBinary((2, 1))),
    "keys": (
        Dict(move=Discrete(3), aim=Box(1, 2, (2,))),
        Dict(move=Discrete(4), say=Dict(word=Discrete(2, start=5), loud=MultiBinary(2))),
        Dict(),
    ),
    "tuples": (Tuple([Discrete(2)]), Tuple([Discrete(3), Box(-3, -2, (1,))])),
    "beside a OneOf": (Dict(x=CHOICE, y=Discrete(2)), Dict(x=CHOICE, y=Discrete(3))),
    "alike": (Box(-1, 1, (2,)), Box(-1, 1, (2,))),
}
unlike = pytest.mark.parametrize("spaces", UNLIKE.values(), ids=UNLIKE)


def first_policy(spec, *batch, mask=None):
    return ts.distribution(spec, torch.zeros(*batch, ts.param_dim(spec)), mask)


@unlike
def test_values_go_in_and_come_out_unchanged(spaces):
    env = Given(*spaces)
    team = ts.Team(env)
    for _ in range(5):
        seen = env.observe()
        obs, alive = team.encode(seen)
        team.observation_spec.assert_is_in(obs)
        assert alive.tolist() == [True] * len(spaces)
        for agent, value in team.to_dict(obs, alive).items():
            assert data_equivalence(value, seen[agent], exact=True)


@unlike
def test_the_row_of_an_absent_agent_is_a_member_and_may_act(spaces):
    team = ts.Team(Given(*spaces))
    obs, alive = team.encode({})
    team.observation_spec.assert_is_in(obs)
    assert len(obs) == len(spaces)
    assert team.to_dict(team.action_spec.rand((len(spaces),), mask=team.action_mask), alive) == {}


@unlike
def test_a_masked_policy_is_that_of_each_agents_own_space(spaces):
    """So the padding counts in neither the log-probability, the entropy nor a gradient."""
    env = Given(*spaces)
    team = ts.Team(env)
    spec, alive = team.action_spec, [True] * len(spaces)
    params = torch.zeros(len(spaces), ts.param_dim(spec), requires_grad=True)
    policy = ts.distribution(spec, params, team.action_mask)
    for _ in range(5):
        action = policy.sample()
        for row, (agent, value) in enumerate(team.to_dict(action, alive).items()):
            assert env.spaces[agent].contains(value)
            own = ts.from_gymnasium(env.spaces[agent])
            alone = first_policy(own)
            expected = float(alone.log_prob(own.encode(value))), float(alone.entropy())
            found = policy.log_prob(action)[row].item(), policy.entropy()[row].item()
            assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)
    (policy.log_prob(action) + policy.entropy()).sum().backward()
    assert params.grad.isfinite().all()


@unlike
def test_stored_rows_give_their_mask_again_in_any_order(spaces):
    team = ts.Team(Given(*spaces))
    spec, count = team.action_spec, len(spaces)
    policy = first_policy(spec, count, mask=team.action_mask)
    stored = TensorDict(legal=team.legal, agent=torch.arange(count), batch_size=[count])
    stored["action"] = policy.sample()
    stored["log_prob"] = policy.log_prob(stored["action"])
    batch = stored[torch.randint(count, (3, 4))]
    again = first_policy(spec, 3, 4, mask=team.mask_of(batch["legal"], batch["agent"]))
    torch.testing.assert_close(again.log_prob(batch["action"]), batch["log_prob"])


def test_the_widest_spec_is_no_wider_than_it_must_be():
    def spec(name):
        return ts.Team(Given(*UNLIKE[name])).action_spec

    assert spec("widths") == ts.Bounded(1, 2, (4,))
    assert spec("open") == ts.Unbounded((3,))
    assert spec("starts") == ts.Categorical(7, start=-1)
    assert spec("groups") == ts.MultiCategorical([4, 8, 3], start=[0, 0, 7])
    assert spec("images") == ts.Bounded(0, spec("images").high, dtype=torch.uint8)
    assert spec("alike") == ts.Bounded(-1, 1, (2,))


def test_observations_of_any_kind_may_be_lacking():
    items = Sequence(Box(1, 2, (2,)))
    env = Given(Dict(units=items, order=Text(5), x=CHOICE), Dict(units=items))
    env.action_space = lambda agent: Discrete(2)
    team = ts.Team(env, max_len=3)
    seen = {"units": (np.float32([1, 2]),), "order": "go", "x": (0, 1)}
    obs, _ = team.encode({"a": seen, "b": {"units": ()}})
    team.observation_spec.assert_is_in(obs)
    assert obs["units", "items"].shape == (2, 3, 2)
    assert (obs["units", "length"].tolist(), obs["order"][0]) == ([1, 0], "go")


@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        ((Discrete(2), Box(0, 1, ())), "'a' has a 0-d Categorical, but agent 'b' has a 0-d box"),
        ((Box(0, 1, (2,)), Box(0, 1, (2, 2))), "1-d box of floats, .* 2-d box of floats"),
        ((Box(0, 1, (2,)), Box(0, 1, (2,), int)), "floats, .* integers"),
        ((MultiBinary(2), MultiDiscrete([2, 2])), "Binary, .* MultiCategorical"),
        ((Dict(x=Text(2)), Dict(x=Text(3))), r"^observation\.x: the agents 'a' and 'b' differ"),
        ((Dict(x=CHOICE), Dict()), r"^action\.x: only one of the agents 'a' and 'b'"),
        ((Dict(x=Discrete(2)), Tuple([Discrete(2)])), "Composite, .* Tuple"),
    ],
)
def test_what_cannot_be_joined_is_refused_with_the_way_out(spaces, message):
    with pytest.raises(ts.SpecError, match=f"{message}.*agents="):
        ts.Team(Given(*spaces))
    assert ts.Team(Given(*spaces), agents=["b"]).action_spec == ts.from_gymnasium(spaces[1])


def test_rows_follow_the_agents_and_not_the_dicts():
    ids = (0, ("red", 1), "0")
    team = ts.Team(Given(Discrete(9), Discrete(9), Discrete(9), agents=ids))
    obs, alive = team.encode({"0": 3, "common": None, ("red", 1): 2, 0: 1})
    assert (team.agents, obs.tolist()) == (ids, [1, 2, 3])
    assert team.to_dict(obs, alive) == {0: 1, ("red", 1): 2, "0": 3}
    outcomes = team.outcomes({"0": np.float64([0.5]), 0: 2}, {"0": np.True_}, {0: True, "0": False})
    assert [x.tolist() for x in outcomes] == [[2, 0, 0.5], [0, 0, 1], [1, 0, 0]]
    assert [x.dtype for x in outcomes] == [torch.float32, torch.bool, torch.bool]


def test_agents_die_and_join():
    env = Given(Discrete(9), Discrete(9), Discrete(9))
    team = ts.Team(env)
    env.agents = ["c", "b"]  # "a" has just ended, and "c" has joined
    ended = {"a": {"action_mask": np.zeros(9, np.int8)}}
    obs, alive = team.encode({"a": 4, "b": 5, "c": 6}, ended)
    assert (obs.tolist(), alive.tolist()) == ([4, 5, 6], [False, True, True])
    assert team.action_mask.all()
    assert team.to_dict(torch.tensor([-1, 1, 2]), alive) == {"b": 1, "c": 2}
    env.agents = ["b", "d"]
    with pytest.raises(ts.SpecError, match="'d' is not among env.possible_agents"):
        team.encode({"b": 5, "d": 0}, {})
    assert ts.Team(env, agents=["b"]).encode({"b": 5, "d": 0})[1].tolist() == [True]


def test_own_masks_land_on_the_agents_own_categories():
    env = Given(*UNLIKE["starts"])
    team = ts.Team(env)
    infos = {"a": {"action_mask": np.int8([0, 1, 1])}, "b": {"action_mask": [0, 0]}, "c": {}}
    team.encode(env.observe(), infos)
    masked = team.action_mask
    allowed = [(row.nonzero().flatten() - 1).tolist() for row in masked]
    assert allowed == [[0, 1], [4], [1]]
    with pytest.raises(ts.SpecError, match="gives masks in its infos"):
        team.encode(env.observe())
    team.encode(env.observe(), {})
    assert (team.action_mask.sum(1).tolist(), masked.sum(1).tolist()) == ([3, 2, 1], [2, 1, 1])


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("groups", (np.int8([0, 1]), np.int8([0, 0, 0, 0, 0]))),
        ("tables", ((np.int8([0, 1]), np.int8([0, 0, 1]), np.int8([0, 1, 0, 0])),)),
        ("bit tables", np.int8([[1, 0]])),
        ("tuples", (np.int8([0, 1]),)),
    ],
)
def test_masks_in_gymnasiums_forms_mean_what_they_do_there(name, mask):
    env = Given(*UNLIKE[name])
    team = ts.Team(env)
    _, alive = team.encode(env.observe(), {"a": {"action_mask": mask}})
    for _ in range(10):
        action = team.to_dict(team.action_spec.rand((2,), mask=team.action_mask), alive)["a"]
        assert np.array_equal(action, env.spaces["a"].sample(mask))


def test_a_mask_may_name_some_keys_and_the_index_of_a_one_of():
    env = Given(*UNLIKE["beside a OneOf"])
    team = ts.Team(env)
    mask = {"x": {"index": [1, 0], "0": [0, 1]}}
    _, alive = team.encode(env.observe(), {"b": {"action_mask": mask}})
    policy = first_policy(team.action_spec, 2, mask=team.action_mask)
    assert team.to_dict(policy.sample(), alive)["b"]["x"] == (0, 1)
    assert policy.entropy()[1].item() == pytest.approx(math.log(3))


def test_bad_input_names_the_agent():
    env = Given(*UNLIKE["sizes"])
    team, both = ts.Team(env), [True, True]
    with pytest.raises(ts.SpecError, match="(?s)action of agent 'a'.*mask=team.action_mask"):
        team.to_dict(torch.tensor([4, 4]), both)
    with pytest.raises(ts.SpecError, match="3 rows, but there are 2 agents"):
        team.to_dict(torch.tensor([0, 0, 0]), both)
    with pytest.raises(ts.SpecError, match="there are 2 agents"):
        team.to_dict(torch.tensor([0, 0]), [True])
    with pytest.raises(ts.SpecError, match="observation of agent 'b'"):
        team.encode({"b": [1, 2]})
    with pytest.raises(ts.SpecError, match="action_mask of agent 'a': the mask has shape"):
        team.encode(env.observe(), {"a": {"action_mask": [1] * 5}})
    with pytest.raises(ts.SpecError, match="observations as a dict by agent"):
        team.encode((env.observe(), {}))
    for reward in ([1, 2], None):
        with pytest.raises(ts.SpecError, match="reward of agent 'a' must be one number"):
            team.outcomes({"a": reward}, {}, {})
    with pytest.raises(ts.SpecError, match="legal has shape"):
        team.mask_of(team.legal, torch.tensor([0]))
    with pytest.raises(ts.SpecError, match="must all differ"):
        ts.Team(env, agents=["a", "a"])
    with pytest.raises(TypeError, match="take turns"):
        ts.Team(pettingzoo.make("aec", "classic/tictactoe"))
    with pytest.raises(ts.SpecError, match="no state_space"):
        team.state()
    assert team.state_spec is None


@pytest.mark.parametrize("value", [math.nan, 7.0])
def test_a_continuous_action_outside_the_agents_space_is_refused(value):
    team = ts.Team(Given(*UNLIKE["open and closed"]))
    row = 0 if math.isnan(value) else 1
    with pytest.raises(ts.SpecError, match=f"action of agent {team.agents[row]!r}"):
        team.to_dict(torch.full((2, 3), value), [row == 0, row == 1])


def test_an_agents_own_key_is_never_taken_for_padding():
    team = ts.Team(Given(*UNLIKE["keys"]))
    with pytest.raises(ts.SpecError, match="observation of agent 'a': aim: .*lacks"):
        team.encode({"a": {"move": 0}})
    with pytest.raises(ts.SpecError, match="action of agent 'a': aim: .*lacks"):
        team.to_dict({"move": torch.zeros(3, dtype=int)}, [True, False, False])


def test_a_leaf_that_is_too_wide_is_not_cut_in_silence():
    team = ts.Team(Given(*UNLIKE["tuples"]))
    with pytest.raises(ts.SpecError, match=r"1: .*shape"):
        team.to_dict({"0": torch.tensor([0, 0]), "1": torch.full((2, 5), -2.5)}, [True, True])


def test_values_are_made_on_the_teams_device():
    env = Given(*UNLIKE["keys"])
    team = ts.Team(env, "meta")
    obs, alive = team.encode(env.observe())
    tensors = obs["aim"], alive, team.legal, team.action_mask["aim"].low, *team.outcomes({}, {}, {})
    assert {x.device.type for x in (*tensors, team.action_spec, team.observation_spec)} == {"meta"}


def zombies(**options):
    return pettingzoo.make("parallel", "butterfly/knights_archers_zombies", **options)


REAL = {
    "speaker": simple_speaker_listener_v4.parallel_env,
    "adversary": simple_adversary_v3.parallel_env,
    "continuous": lambda: simple_world_comm_v3.parallel_env(continuous_actions=True),
    "turns": lambda: turn_based_aec_to_parallel(pettingzoo.make("aec", "classic/connect_four")),
}


@pytest.mark.parametrize("make", REAL.values(), ids=REAL)
def test_a_real_episode(make):
    env = make()
    team = ts.Team(env)
    obs, alive = team.encode(*env.reset(seed=0))
    while alive.any():
        team.observation_spec.assert_is_in(obs)
        actions = team.to_dict(team.action_spec.rand(alive.shape, mask=team.action_mask), alive)
        assert all(env.action_space(agent).contains(actions[agent]) for agent in env.agents)
        seen, rewards, *ends, infos = env.step(actions)
        obs, alive = team.encode(seen, infos)
        reward, ended, cut = team.outcomes(rewards, *ends)
        assert reward.tolist() == pytest.approx([rewards[agent] for agent in team.agents])
        assert torch.equal(alive, ~(ended | cut))
    if team.state_spec is not None:
        assert team.state().tolist() == env.state().tolist()
    else:
        assert sorted(reward.tolist()) == [-1, 1]  # an illegal move would give -1 and 0


def test_real_agents_die_one_by_one():
    env = zombies(spawn_delay=2, max_zombies=30)
    team, counts = ts.Team(env), set()
    obs, alive = team.encode(*env.reset(seed=0))
    while alive.any():
        forward = team.to_dict(np.zeros(4, int), alive)
        assert list(forward) == env.agents
        counts.add(len(env.agents))
        seen, *_, infos = env.step(forward)
        obs, alive = team.encode(seen, infos)
        assert obs.shape == (4, *team.observation_spec.shape)
    assert len(counts) > 1


def test_padding_does_not_widen_a_range():
    """An encoder scales by the bounds, so with a 0 among them it would hardly see this element."""
    team = ts.Team(env := Given(Box(1e5, 1e5 + 10, (2,)), Box(1e5, 1e5 + 10, (1,))))
    assert team.observation_spec == team.action_spec == ts.Bounded(1e5, 1e5 + 10, (2,))
    assert team.encode(env.observe())[0][1, 1] == 1e5
    assert team.action_spec.rand((2,), mask=team.action_mask)[1, 1] == 1e5
