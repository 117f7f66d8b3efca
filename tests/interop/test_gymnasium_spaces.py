"""Spaces and their samples survive the trip through a spec."""

import pickle
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorspecs as ts
from tensorspecs.core import versions
from tensorspecs.testing.strategies import TENSOR_KINDS, shapes, specs

# Gymnasium warns about its own way of walking a batch of 0-d Boxes.
pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")

WHOLE = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32]


@st.composite
def arrays(draw, values, shape, dtype):
    return np.array([draw(values) for _ in np.ndindex(shape)], dtype).reshape(shape)


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from([np.float32, np.float64, np.float16, np.bool_, *WHOLE])))
    # A whole Box without dims samples a NumPy scalar, which its own `contains` warns about.
    shape = draw(shapes()) or (() if dtype.kind == "f" else (1,))
    sevenths = st.integers(-90, 90).map(lambda x: x / 7)
    ends = {"f": sevenths, "i": st.integers(-9, 9), "u": st.integers(0, 255)}
    low, high = np.sort(draw(arrays(ends.get(dtype.kind, st.booleans()), (2, *shape), dtype)), 0)
    if dtype.kind == "f":
        low = np.where(draw(arrays(st.booleans(), shape, bool)), -np.inf, low).astype(dtype)
        high = np.where(draw(arrays(st.booleans(), shape, bool)), np.inf, high).astype(dtype)
    return spaces.Box(np.asarray(low), np.asarray(high), shape, dtype)


@st.composite
def discretes(draw):
    dtype, shape = draw(st.sampled_from(WHOLE[::-1])), draw(shapes())
    starts = st.integers(max(np.iinfo(dtype).min, -100), 100)
    nvec, start = (draw(arrays(values, shape, dtype)) for values in (st.integers(1, 9), starts))
    if shape:
        return spaces.MultiDiscrete(nvec, dtype, start=start)
    options = {"dtype": dtype} if versions.has("Discrete dtype") else {}
    return spaces.Discrete(int(nvec), start=int(start), **options)


@st.composite
def texts(draw):
    fewest, most = sorted(draw(st.integers(0, 4)) for _ in range(2))
    return spaces.Text(most, min_length=fewest, charset=draw(st.sampled_from(["a", "zé 7"])))


BITS = st.builds(
    spaces.MultiBinary, st.integers(1, 4) | st.lists(st.integers(1, 3), min_size=1, max_size=3)
)
ARRAYS = boxes() | discretes() | BITS
KEYS = st.sampled_from(["b", "a", "shape", "device", "batch_size", "items", "length", "x.y", ""])


def nests(parts, fewest=0):
    pairs = st.lists(st.tuples(KEYS, parts), min_size=fewest, max_size=3)
    return st.builds(spaces.Dict, pairs) | st.builds(
        spaces.Tuple, st.lists(parts, min_size=fewest, max_size=3)
    )


# Gymnasium cannot walk a batch of other spaces, which Graph and a stacked Sequence must do.
STACKABLE = ARRAYS | nests(ARRAYS | nests(ARRAYS, 1), 1)
if versions.has("Graph of any space"):
    GRAPHS = st.builds(spaces.Graph, STACKABLE | texts(), st.none() | STACKABLE)
else:
    SIMPLE = boxes() | st.builds(spaces.Discrete, st.integers(1, 9))
    GRAPHS = st.builds(spaces.Graph, SIMPLE, st.none() | SIMPLE)
LEAVES = st.one_of(
    ARRAYS,
    texts(),
    GRAPHS,
    st.builds(spaces.Sequence, STACKABLE, stack=st.just(True)),
)


def containers(parts):
    branches = st.lists(parts, min_size=1, max_size=3)
    return nests(parts) | st.builds(spaces.Sequence, parts) | st.builds(spaces.OneOf, branches)


SPACES = LEAVES | containers(LEAVES) | containers(LEAVES | containers(ARRAYS | texts()))


def assert_same(a, b):
    """Equal in value and in type, down to dtypes and named tuples."""
    assert data_equivalence(a, b, exact=True), (a, b)


@settings(max_examples=3 * settings().max_examples)
@given(SPACES)
def test_a_space_and_its_samples_come_back_the_same(space):
    spec = ts.from_gymnasium(space)
    back = ts.to_gymnasium(spec)
    assert back == space
    assert repr(back) == repr(space)
    assert ts.from_gymnasium(back) == spec
    assert space.contains(spec.to_numpy(spec.rand()))
    space.seed(0)
    sample = space.sample()
    assert spec.is_in(spec.encode(sample))
    assert_same(spec.to_numpy(spec.encode(sample)), sample)


@given(SPACES, st.integers(1, 3))
def test_batches_are_laid_out_as_in_a_vector_env(space, n):
    spec = ts.from_gymnasium(space)
    space.seed(0)
    batch = concatenate(space, [space.sample() for _ in range(n)], create_empty_array(space, n))
    for own, encoded in [
        (spec, spec.encode(batch, batch_dims=1)),
        (spec.expand(n, *spec.shape), spec.expand(n, *spec.shape).encode(batch)),
    ]:
        assert own.is_in(encoded)
        assert_same(own.to_numpy(encoded), batch)
    assert batch_space(space, n).contains(spec.to_numpy(spec.rand(n)))
    assert ts.to_gymnasium(spec.expand(n, *spec.shape)).contains(batch)


def test_a_graph_of_bits_converts_or_the_error_names_the_release_that_it_needs():
    spec = ts.Graph(ts.Binary(1))
    if versions.has("Graph of any space"):
        assert ts.to_gymnasium(spec).node_space == spaces.MultiBinary(1)
    else:
        with pytest.raises(TypeError, match="needs gymnasium 1.4"):
            ts.to_gymnasium(spec)


GRAPH_KIND = ["Graph"] if versions.has("Graph of any space") else []


@given(specs([*TENSOR_KINDS, "Text", "Stacked", "Sequence", "OneOf", *GRAPH_KIND], depth=1))
def test_the_widened_space_of_a_spec_holds_its_samples(spec):
    assert ts.to_gymnasium(spec, widen=True).contains(spec.to_numpy(spec.rand()))


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Box(-1, 2, (3,)), ts.Bounded(-1, 2, (3,))),
        (spaces.Box(0, np.inf, (), np.float64), ts.Bounded(0, np.inf, (), dtype=torch.float64)),
        (spaces.Box(-np.inf, np.inf, (2,)), ts.Unbounded((2,))),
        (spaces.Box(-np.inf, np.inf, (2,), np.int8), ts.Unbounded((2,), dtype=torch.int8)),
        (spaces.Box(0, 1, (0,)), ts.Bounded(0, 1, (0,))),
        (spaces.Discrete(3, start=10), ts.Categorical(3, start=10)),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), ts.MultiCategorical([[2, 3], [4, 5]])),
        (spaces.MultiDiscrete(3), ts.MultiCategorical(3)),
        (spaces.MultiBinary(8), ts.Binary(8)),
        (spaces.MultiBinary([2, 3]), ts.Binary(shape=(2, 3))),
        (spaces.Text(6), ts.Text(6)),
        (spaces.Tuple([]), ts.Tuple([])),
        (spaces.Dict(), ts.Composite()),
    ],
    ids=str,
)
def test_each_space_has_its_kind(space, spec):
    if space.shape != (0,):  # bounds without elements have no values to keep
        assert ts.from_gymnasium(space) == spec
    assert ts.to_gymnasium(spec) == space


def test_a_discrete_keeps_its_dtype_or_the_error_names_the_release_that_it_needs():
    spec = ts.Categorical(3, dtype=torch.int8)
    if versions.has("Discrete dtype"):
        assert ts.to_gymnasium(spec).dtype == np.int8
    else:
        with pytest.raises(TypeError, match="int8 needs gymnasium 1.2.2"):
            ts.to_gymnasium(spec)


@pytest.mark.parametrize(
    ("spec", "space"),
    [
        (ts.Categorical(3, (2,), start=1), spaces.MultiDiscrete([3, 3], start=[1, 1])),
        (ts.OneHot(3, start=1), spaces.Discrete(3, start=1)),
        (ts.MultiOneHot([2, 3]), spaces.MultiDiscrete([2, 3])),
        (ts.Categorical(2, (1,), dtype=torch.bool), spaces.Box(0, 1, (1,), np.bool_)),
        (ts.Binary(2, dtype=torch.bool), spaces.Box(0, 1, (2,), np.bool_)),
        (ts.Categorical(256, dtype=torch.uint8), spaces.Box(0, 255, (), np.uint8)),
        (ts.Text(2, shape=(2,)), spaces.Tuple([spaces.Text(2)] * 2)),
        (torch.stack([ts.Categorical(2), ts.Categorical(5)]), spaces.MultiDiscrete([2, 5])),
        (
            torch.stack([ts.Composite(a=ts.Bounded(0, 1, (n,))) for n in (1, 2)]),
            spaces.Dict(a=spaces.Tuple([spaces.Box(0, 1, (n,)) for n in (1, 2)])),
        ),
        (ts.Composite(a=None, b=ts.Binary(2)), spaces.Dict(b=spaces.MultiBinary(2))),
    ],
    ids=lambda x: type(x).__name__,
)
def test_other_specs_become_the_space_of_their_numpy_values(spec, space):
    assert ts.to_gymnasium(spec) == space
    assert space.contains(spec.to_numpy(spec.rand()))


@pytest.mark.parametrize("n", [8, [8], []])
def test_multi_binary_keeps_how_its_size_was_written(n):
    space = spaces.MultiBinary(n)
    spec = pickle.loads(pickle.dumps(ts.from_gymnasium(space).clone()))
    assert ts.to_gymnasium(spec) == space
    assert space.contains(spec.to_numpy(spec.rand()))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("low", "high"), [(0, np.inf), (-np.inf, 5), (-np.inf, np.inf), (-3, 3)])
def test_whole_boxes_keep_infinite_bounds(low, high, dtype):
    space = spaces.Box(low, high, (2,), dtype)
    spec = ts.from_gymnasium(space)
    back = ts.to_gymnasium(spec)
    assert back.low.tolist() == space.low.tolist()
    assert back.high.tolist() == space.high.tolist()
    assert [back.is_bounded(side) for side in ("below", "above")] == [low > -np.inf, high < np.inf]
    assert spec.is_in(spec.encode(back.sample()))


def test_an_empty_nest_takes_the_batch_dims_of_its_neighbours():
    spec = ts.from_gymnasium(spaces.Dict(a=spaces.Tuple([]), b=spaces.Discrete(3)))
    batch = spec.encode({"a": (), "b": np.array([1, 2])}, batch_dims=1)
    assert spec.is_in(batch[0])
    assert spec.to_numpy(batch)["a"] == ()


def test_key_order_is_kept_through_batching_too():
    space = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(3))])
    spec = ts.from_gymnasium(space)
    back = ts.to_gymnasium(spec)
    assert list(spec) == list(spec.to_numpy(spec.rand())) == ["z", "a"]
    assert list(back) == ["z", "a"]
    if versions.has("Dict sort_keys"):
        assert list(batch_space(back, 2)) == ["z", "a"]


def test_spec_and_space_share_no_memory():
    space = spaces.Box(np.float32([0, 1]), np.float32([2, 3]))
    spec = ts.from_gymnasium(space)
    space.low[0] = -1
    ts.to_gymnasium(spec).high[0] = 9
    assert spec == ts.Bounded([0, 1], [2, 3])


def test_edits_of_a_spec_reach_its_space():
    spec = ts.Bounded(0, 1, (2,))
    spec.high[1] = 5
    assert ts.to_gymnasium(spec).high.tolist() == [1, 5]


@given(SPACES)
def test_conversion_never_touches_the_device(space):
    spec = ts.from_gymnasium(space, device="cuda:7")
    assert spec.device == torch.device("cuda:7")
    assert ts.to_gymnasium(spec) == space


@pytest.mark.parametrize(
    ("space", "text"),
    [
        (spaces.Space(), "a Space has no spec; .*register_gymnasium"),
        (spaces.Dict({1: spaces.Discrete(2)}), "the key 1 is not a string"),
        (spaces.Dict({("a", "b"): spaces.Discrete(2)}), "is not a string"),
    ],
)
def test_a_space_without_a_spec_is_refused_by_key(space, text):
    nest = spaces.Dict(arm=spaces.Tuple([spaces.Discrete(2), spaces.Sequence(space)]))
    with pytest.raises(TypeError, match=rf"^arm\.1\.items: .*{text}"):
        ts.from_gymnasium(nest)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (ts.NonTensor(), "a NonTensor has no Gymnasium space"),
        (ts.Choice([ts.Categorical(2)]), "a Choice has no Gymnasium space"),
        (ts.Unbounded((-1,)), "dynamic dim"),
        (ts.Categorical(0), "no categories"),
        (ts.Categorical(-1), "set_provisional_n"),
        (ts.OneHot(3, use_register=True), "use_register"),
        (torch.stack([ts.Composite(a=ts.Binary(1)), ts.Composite()]), "differ in their keys"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_spec_without_a_space_is_refused_by_key(spec, text):
    with pytest.raises(TypeError, match=rf"^arm\.0: .*{text}"):
        ts.to_gymnasium(ts.Composite(arm=ts.Tuple([spec])), widen=True)


@pytest.mark.parametrize(
    ("spec", "space"),
    [
        (ts.Categorical(2, mask=[1, 0]), spaces.Discrete(2)),
        (ts.Categorical(3, (1,), dtype=torch.float32), spaces.Box(0, 2, (1,))),
        (ts.Bounded(0, 1, (1,), dtype=torch.bfloat16), spaces.Box(0, 1, (1,))),
        (ts.Simplex(3), spaces.Box(0, 1, (3,))),
        (ts.Sequence(ts.Binary(1), max_len=2), spaces.Sequence(spaces.MultiBinary(1))),
        (ts.Graph(ts.Categorical(2), max_nodes=2), spaces.Graph(spaces.Discrete(2), None)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_nothing_is_lost_unless_the_caller_agrees(spec, space):
    with pytest.raises(TypeError, match="^a: .*widen=True"):
        ts.to_gymnasium(ts.Composite(a=spec))
    assert ts.to_gymnasium(ts.Composite(a=spec), widen=True)["a"] == space


def test_arguments_the_wrong_way_round_are_refused():
    with pytest.raises(TypeError, match="expected a Gymnasium space"):
        ts.from_gymnasium(ts.Binary(2))
    with pytest.raises(TypeError, match="expected a spec"):
        ts.to_gymnasium(spaces.Discrete(2))
    with pytest.raises(TypeError, match="expected a class"):
        ts.register_gymnasium(spaces.Discrete(2))


def test_registered_conversions_serve_subclasses_at_any_depth():
    class Weights(spaces.Box):
        pass

    class Portfolio(Weights):
        pass

    class Mixture(ts.Simplex):
        pass

    ts.register_gymnasium(Weights)(lambda space: Mixture(space.shape[0]))
    ts.register_gymnasium(Mixture)(lambda spec: Weights(0, 1, (spec.n,)))
    spec = ts.from_gymnasium(spaces.Dict(w=spaces.Sequence(Portfolio(0, 1, (3,)))), "meta")
    assert spec["w"].item == Mixture(3, device="meta")
    assert type(ts.to_gymnasium(spec)["w"].feature_space) is Weights

    ts.register_gymnasium(Portfolio)(lambda space: None)
    with pytest.raises(TypeError, match="^w: .*Portfolio must return a TensorSpec"):
        ts.from_gymnasium(spaces.Dict(w=Portfolio(0, 1, (3,))))


def test_without_gymnasium_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium.spaces", None)
    with pytest.raises(ImportError, match=r"\[gymnasium\]"):
        ts.to_gymnasium(ts.Binary(2))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 2**64 - 1, (2,), np.uint64),
        spaces.Box(3, 2**62 + 1, (2,), np.uint64),
        spaces.MultiDiscrete([2, 3], dtype=np.uint64),
    ],
)
def test_uint64_spaces_convert_both_ways(space):
    spec = ts.from_gymnasium(space)
    assert ts.to_gymnasium(spec) == space
    assert spec.to_numpy(spec.rand()) in space


@pytest.mark.parametrize("method", ["contains", "__contains__"])
def test_the_rule_of_a_subclass_is_not_dropped(method):
    even = type("Even", (spaces.Discrete,), {method: lambda space, x: x % 2 == 0})
    with pytest.raises(TypeError, match=f"a.0: Even overrides {method}.*register_gymnasium"):
        ts.from_gymnasium(spaces.Dict(a=spaces.Tuple([even(4)])))
    assert ts.from_gymnasium(type("Named", (spaces.Discrete,), {})(4)) == ts.Categorical(4)


def test_max_len_reaches_every_sequence_and_graph():
    item, box = spaces.Discrete(9), spaces.Box(0, 1, (2,))
    lists = spaces.Sequence(spaces.Dict(inner=spaces.Sequence(item, stack=True)))
    parts = [lists, spaces.OneOf([item, spaces.Graph(box, item)]), spaces.Graph(box, None)]
    spec = ts.from_gymnasium(spaces.Tuple(parts), max_len=3)
    item, box = ts.Categorical(9), ts.Bounded(0, 1, (2,))
    lists = ts.Sequence(ts.Composite(inner=ts.Sequence(item, 3, stack=True)), 3)
    graphs = ts.OneOf([item, ts.Graph(box, item, 3, 3)]), ts.Graph(box, max_nodes=3)
    assert spec == ts.Tuple([lists, *graphs])
    assert spec["0"].encode(({"inner": np.array([7])},))["items", "inner", "items"].shape == (3, 3)
    with pytest.raises(ts.SpecError, match="4 items, but the spec has room for 3"):
        spec["0"].encode(({"inner": np.arange(4)},))
    with pytest.raises(ts.SpecError, match="4 links"):
        spec["1"].encode((1, (np.zeros((2, 2)), np.arange(4), np.zeros((4, 2), int))))


def test_max_len_leaves_the_limits_and_the_specs_of_a_conversion_alone():
    class Units(spaces.Discrete):
        pass

    own = ts.Sequence(ts.Sequence(ts.Categorical(2)), max_len=5)
    ts.register_gymnasium(Units)(lambda space: own)
    spec = ts.from_gymnasium(Units(2), max_len=3)
    assert (spec.max_len, spec.item.max_len, own.item.max_len) == (5, 3, None)


@pytest.mark.parametrize("max_len", [-1, 2.5, True, "8"])
def test_max_len_is_a_count(max_len):
    with pytest.raises((TypeError, ts.SpecError), match="max_len"):
        ts.from_gymnasium(spaces.Sequence(spaces.Discrete(2)), max_len=max_len)
