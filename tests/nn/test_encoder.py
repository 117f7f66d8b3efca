"""What an encoder must see of a value, and what it must not."""

import copy
import io
import math

import pytest
import torch
from safetensors.torch import load, save
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.nn import Encoder


def frames(*shape):
    return ts.Bounded(0, 255, shape, dtype=torch.uint8)


UNIT = ts.Composite(
    place=ts.Bounded(0, 100, (2,)),
    speed=ts.Unbounded(1),
    kind=ts.Categorical(3, start=1),
    name=ts.Categorical(500, start=7),
)
SPECS = {
    "scalar": ts.Unbounded(()),
    "vector": ts.Bounded([0, -math.inf], [5, math.inf]),
    "counts": ts.Unbounded(3, dtype=torch.int64),
    "small matrix": ts.Bounded(0, 1, (3, 3, 2)),
    "channels last": frames(37, 70, 3),
    "channels first": frames(4, 84, 84),
    "grey": frames(11, 13),
    "stacked colour": frames(2, 12, 12, 3),
    "depth": ts.Unbounded((1, 16, 16)),
    "planes": ts.Binary(shape=(6, 7, 2)),
    "flags": ts.Bounded(0, 1, (10, 10, 4), dtype=torch.bool),
    "one-hot map": ts.OneHot(12, (5, 8, 12)),
    "glyphs": ts.Categorical(5976, (21, 79), dtype=torch.int16),
    "cells": ts.MultiCategorical([11, 6, 3], (7, 7, 3)),
    "order": ts.Permutation(500, 20),
    "tokens": ts.Categorical(50_000, (6,)),
    "categories": ts.Tuple([ts.Categorical(3), ts.MultiOneHot([2, 3]), ts.Simplex(3)]),
    "choice": ts.Choice([ts.Bounded(0, 1, (2,)), ts.Bounded(5, 6, (2,))]),
    "units": ts.Sequence(UNIT, 5),
    "unlimited": ts.Sequence(ts.Categorical(4)),
    "views": ts.Sequence(frames(8, 8, 3), 3),
    "squads": ts.Sequence(ts.Composite(flag=ts.Binary(1), units=ts.Sequence(UNIT, 3)), 2),
    "graph": ts.Graph(UNIT, ts.Bounded(0, 9, (1,)), 5, 6),
    "edgeless": ts.Graph(ts.Categorical(3), max_nodes=4),
    "either": ts.OneOf([UNIT, frames(8, 8), ts.Sequence(ts.Unbounded(1), 2)]),
    "team": ts.Composite(
        view=frames(3, 8, 8),
        units=ts.Sequence(UNIT, 2).expand(3),
        own=ts.Bounded(0, torch.arange(1.0, 4.0)),
        shape=(3,),
    ),
    "flattened team": ts.Composite(
        units=ts.Sequence(UNIT, 2).expand(3), act=ts.OneOf([UNIT, ts.Binary(1)]).expand(2)
    ),
    "odd keys": ts.Composite({"a.b": frames(4, 4), "values": ts.Unbounded(1), "none": None}),
    "text": ts.Text(12),
    "notes": ts.Composite(words=ts.Sequence(ts.Text(4), 3), note=ts.NonTensor(example_data="x")),
    "unlike agents": ts.StackedComposite(
        ts.Composite(seen=ts.Unbounded(2)), ts.Composite(view=frames(8, 8))
    ),
}
WITH_OBJECTS = ("text", "notes", "unlike agents")


def encoder_of(spec, *args):
    torch.manual_seed(0)
    return Encoder(spec, 8, *args)


@pytest.mark.parametrize("name", SPECS)
def test_each_row_is_encoded_alone_behind_any_leading_dims(name):
    spec = SPECS[name]
    encoder, value = encoder_of(spec), spec.rand((2, 3))
    own_dims = spec.shape if spec.domain == "composite" else ()
    hidden = encoder(value)
    assert hidden.shape == (2, 3, *own_dims, 8)
    assert hidden.abs().max() <= 1
    assert hidden.flatten(0, 1).std(0).max() > 1e-4
    assert_close(encoder(value[1]), hidden[1])
    assert_close(encoder(value[1][2]), hidden[1, 2])
    hidden.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())
    if name not in WITH_OBJECTS:
        assert encoder(value[:0]).shape == (0, 3, *own_dims, 8)
    assert sum(weight.numel() for weight in encoder.parameters()) < 1e6


@pytest.mark.parametrize("name", SPECS)
def test_it_follows_casts_and_is_stored(name):
    spec = SPECS[name]
    encoder, value = encoder_of(spec), spec.rand((4,))
    hidden = encoder(value)
    assert_close(copy.deepcopy(encoder).double()(value).float(), hidden)
    assert_close(copy.deepcopy(encoder).bfloat16()(value).float(), hidden, atol=0.1, rtol=0)
    with torch.autocast("cpu"):
        assert_close(encoder(value).float(), hidden, atol=0.1, rtol=0)
    fresh = Encoder(spec, 8)
    fresh.load_state_dict(load(save(encoder.state_dict())))
    assert_close(fresh(value), hidden)
    torch.save(encoder, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(value), hidden)


def test_packed_values_and_dicts_give_the_same():
    for spec in [UNIT, ts.Composite(own=UNIT, units=SPECS["units"], view=frames(8, 8))]:
        value, layout = spec.rand((5,)), spec.layout()
        hidden = encoder_of(spec)(value)
        for encoder in (encoder_of(spec), encoder_of(layout)):
            assert_close(encoder(layout.pack(value)), hidden)
            assert_close(encoder({**value.to_dict(), "extra": torch.zeros(1)}), hidden)


@pytest.mark.parametrize("shape", [(3,), (16, 16)])
def test_the_unit_of_an_input_does_not_matter(shape):
    metres, millimetres = ts.Bounded(1, 3, shape), ts.Bounded(1000, 3000, shape)
    value = metres.rand((4,))
    assert_close(encoder_of(millimetres)(1000 * value), encoder_of(metres)(value))


def test_a_vector_goes_through_two_layers_with_its_open_ends_compressed():
    spec = ts.Composite(x=ts.Unbounded(2), move=ts.Categorical(2))
    encoder = encoder_of(spec)
    first, first_bias, second, second_bias = encoder.parameters()
    x = torch.tensor([-math.log(3e30), 90, 0, math.log(2)])
    expected = (second @ (first @ x + first_bias).tanh() + second_bias).tanh()
    assert_close(encoder({"x": torch.tensor([-3e30, math.inf]), "move": torch.tensor(1)}), expected)


def test_either_order_of_channels_gives_the_same():
    value = frames(20, 40, 3).rand((2,))
    first = encoder_of(frames(3, 20, 40))(value.movedim(-1, 1))
    assert_close(first, encoder_of(frames(20, 40, 3))(value))


@pytest.mark.parametrize("sides", [(4, 4), (10, 11), (12, 63), (64, 65), (66, 67), (5, 300)])
def test_every_pixel_counts(sides):
    encoder = encoder_of(ts.Bounded(-1, 1, sides))
    for weight in encoder.parameters():
        nn.init.constant_(weight, 1e-3)
    image = torch.zeros(sides, requires_grad=True)
    encoder(image).sum().backward()
    assert (image.grad > 0).all()


def test_small_codes_under_loose_bounds_stay_apart():
    """As in MiniGrid, whose codes up to 10 lie in a Box from 0 to 255."""
    encoder = encoder_of(frames(7, 7, 3))
    codes, pixels = (torch.randint(n, (64, 7, 7, 3), dtype=torch.uint8) for n in (11, 256))
    assert encoder(codes).std(0).mean() > encoder(pixels).std(0).mean() / 3


def spoiled(value, live, width):
    """The entry with more padding, which is full of what no spec allows."""

    def spoil(x):
        junk = math.nan if x.is_floating_point() else -12345
        wider = torch.full((len(x), width, *x.shape[2:]), junk, dtype=x.dtype)
        wider[:, : x.shape[1]][live] = x[live]
        return wider

    return spoil(value) if torch.is_tensor(value) else {k: spoil(x) for k, x in value.items()}


def assert_same_with_gradients(encoder, value, other):
    results = []
    for x in (value, other):
        hidden = encoder(x)
        results.append((hidden, torch.autograd.grad(hidden.sum(), list(encoder.parameters()))))
    assert_close(*results)


@pytest.mark.parametrize("overrides", [None, {("items", "speed"): nn.Linear(1, 3)}])
def test_neither_padding_nor_order_counts_in_a_sequence(overrides):
    spec = SPECS["units"]
    encoder, value = encoder_of(spec, overrides), spec.rand((20,))
    live, length = spec.live(value), value["length"]
    assert (length == 0).any()
    assert_same_with_gradients(
        encoder, value, {"items": spoiled(value["items"], live, 9), "length": length}
    )
    order = (torch.rand(20, 5) - 2.0 * live).argsort(-1)
    shuffled = {"items": value["items"][torch.arange(20)[:, None], order], "length": length}
    assert_same_with_gradients(encoder, value, shuffled)
    items, moved = (encoder(x, items=True)[1][()] for x in (value, shuffled))
    assert_close(moved, items[torch.arange(20)[:, None], order])
    assert not items[~live].any()
    none = {"items": value["items"][:, :0], "length": torch.zeros_like(length)}
    assert_close(encoder(none)[0], encoder(value)[length == 0][0])


def test_the_number_of_like_items_counts():
    spec = ts.Sequence(ts.Categorical(2), 4)
    hidden = encoder_of(spec)(spec.encode([(1,) * n for n in range(5)], batch_dims=1))
    assert torch.pdist(hidden).min() > 1e-3


def test_neither_padding_nor_numbering_counts_in_a_graph():
    spec = SPECS["graph"]
    encoder, value = encoder_of(spec), spec.rand((20,))
    nodes, edges = spec.live(value), torch.arange(6) < value["num_edges"][:, None]
    junk = value.to_dict() | {
        "nodes": spoiled(value["nodes"], nodes, 7),
        "edges": spoiled(value["edges"], edges, 8),
        "links": spoiled(value["links"], edges, 9),
    }
    assert_same_with_gradients(encoder, value, junk)
    order, rows = (torch.rand(20, 5) - 2.0 * nodes).argsort(-1), torch.arange(20)[:, None]
    renumbered = value.to_dict() | {
        "nodes": value["nodes"][rows, order],
        "links": order.argsort(-1)[rows[..., None], value["links"]],
    }
    assert_same_with_gradients(encoder, value, renumbered)


def test_links_and_their_direction_count():
    spec = ts.Graph(ts.Categorical(3), ts.Categorical(1), 3, 2)
    links = [[[0, 1]], [[1, 0]], [[0, 2]], [[0, 1], [0, 1]]]
    graphs = [([0, 1, 2], [0] * len(pairs), pairs) for pairs in links]
    assert torch.pdist(encoder_of(spec)(spec.encode(graphs, batch_dims=1))).min() > 1e-4


def test_only_the_chosen_branch_counts():
    spec = ts.OneOf([ts.Unbounded(1), ts.Categorical(3, start=1), ts.Unbounded(1)])
    encoder = encoder_of(spec)
    value = spec.encode([(0, [0.0]), (1, 2), (2, [0.0])], batch_dims=1)
    junk = value.clone()
    junk["0"][1:], junk["1"][::2], junk["2"][:2] = math.nan, 99, math.inf
    assert_same_with_gradients(encoder, value, junk)
    assert torch.pdist(encoder(value)).min() > 1e-3


def test_the_order_of_words_counts():
    spec = ts.Text(40, charset="abcdefghijklmnopqrstuvwxyz ")
    texts = ["red" + 20 * " " + "key", "key" + 20 * " " + "red", "", "a"]
    assert torch.pdist(encoder_of(spec)(spec.encode(texts, batch_dims=1))).min() > 1e-4


@pytest.mark.parametrize("shape", [(), (5, 5)])
@pytest.mark.parametrize("n", [3, 500])
def test_a_number_that_is_no_category_gives_nan(n, shape):
    value = torch.ones((3, *shape), dtype=torch.int64)
    value.view(3, -1)[:, 0] = torch.tensor([0, n, n + 1])
    hidden = encoder_of(ts.Categorical(n, shape, start=1))(value)
    assert hidden.isnan().all(-1).tolist() == [True, False, True]


def test_items_go_by_key():
    spec = ts.Composite(units=SPECS["units"], world=ts.Composite(roads=SPECS["graph"]))
    _, items = encoder_of(spec)(spec.rand((2, 3)), items=True)
    shapes = {key: x.shape for key, x in items.items()}
    assert shapes == {"units": (2, 3, 5, 8), ("world", "roads"): (2, 3, 5, 8)}


class Recorder(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.norm = read, nn.BatchNorm1d(1)

    def forward(self, x):
        self.seen = x
        return self.norm(self.read(x).float()[:, None])


def test_an_override_gets_unscaled_rows_and_is_trained():
    spec = ts.Composite(
        view=frames(8, 8), own=UNIT, mission=ts.NonTensor(example_data="go"), rest=ts.Unbounded(1)
    )
    view = Recorder(lambda x: x[:, 0, 0])
    own = Recorder(lambda x: x["kind"])
    mission = Recorder(lambda texts: torch.tensor([len(text) for text in texts]))
    encoder = encoder_of(spec, {"view": view, ("own",): own, "mission": mission, "rest": None})
    assert view.norm.training
    assert view.norm.num_batches_tracked == 0
    value = spec.rand((2, 3)).exclude("rest")
    encoder(value).sum().backward()
    assert torch.equal(view.seen, value["view"].flatten(0, 1))
    assert torch.equal(own.seen["place"], value["own", "place"].flatten(0, 1))
    assert mission.seen == ["go"] * 6
    assert view.norm.weight.grad.abs() > 0


def test_running_statistics_go_in_as_an_override():
    spec = ts.Bounded(0, 1e6, (2,))
    norm = ts.nn.Normalize(spec)
    encoder, value = encoder_of(spec, {(): norm}), torch.rand(50, 2)
    norm.update(value)
    assert_close(encoder(value), encoder_of(ts.Bounded(-1, 1, (2,)))(norm(value)))


@pytest.mark.parametrize(
    ("spec", "overrides", "message"),
    [
        (ts.Composite(note=ts.NonTensor()), None, "no numbers"),
        (ts.Composite(x=ts.Unbounded((-1, 3))), None, r"x: the shape \(-1, 3\) is dynamic"),
        (ts.Composite(user=ts.Categorical(10**9)), None, "user: 1000000000 categories"),
        (UNIT, {"plaec": None}, "names plaec"),
        (UNIT, {(): nn.Identity()}, "must give a tensor"),
        (ts.Composite(view=frames(4, 4)), {"view": nn.Linear(4, 2)}, "view: .* unscaled"),
    ],
)
def test_what_cannot_be_built_is_refused(spec, overrides, message):
    with pytest.raises(ts.SpecError, match=message):
        Encoder(spec, 8, overrides)


def test_a_wrong_value_is_refused_with_its_key():
    spec = ts.Composite(view=frames(8, 8), units=SPECS["units"])
    encoder, value = encoder_of(spec), spec.rand((2,)).to_dict()
    items = {**value["units"]["items"], "place": torch.zeros(2, 5, 3)}
    for change, message in [
        ({"view": value["view"] / 255}, "view: .*scale is in doubt"),
        ({"view": value["view"][0]}, "differ in their batch dims"),
        ({"units": {"items": items}}, "units: .*'length'"),
        ({"units": {**value["units"], "items": items}}, "units.items.place: "),
    ]:
        with pytest.raises(ts.SpecError, match=message):
            encoder(value | change)


def test_weights_load_with_room_for_more_items_but_not_for_other_items():
    def spec(slots, high):
        item = ts.Bounded(0, high, (2,))
        return ts.Composite(
            units=ts.Sequence(item, slots), roads=ts.Graph(item, item, slots, slots)
        )

    small, large = encoder_of(spec(4, 1)), Encoder(spec(16, 1), 8)
    large.load_state_dict(small.state_dict())
    value = small.spec.rand((6,))
    rows = small.spec.to_numpy(value)
    assert_close(large(large.spec.encode(rows, batch_dims=1)), small(value))
    with pytest.raises(ts.SpecError, match="high 1.0 -> 2.0"):
        Encoder(spec(4, 2), 8).load_state_dict(small.state_dict())
    pair = ts.Composite(a=ts.Unbounded(2), b=ts.Unbounded(2))
    weights = Encoder(pair, 8, {"a": nn.Identity(), "b": None}).state_dict()
    for overrides in [{"a": None, "b": nn.Identity()}, {"b": None}]:
        with pytest.raises(ts.SpecError, match="overrides"):
            Encoder(pair, 8, overrides).load_state_dict(weights)


def test_it_is_built_on_meta():
    spec = ts.Composite({name: SPECS[name] for name in ("grey", "cells", "graph", "vector")})
    trained, value = encoder_of(spec), spec.rand((2,))
    with torch.device("meta"):
        empty = Encoder(spec, 8)
    empty.load_state_dict(trained.state_dict(), assign=True)
    assert_close(empty(value), trained(value))


def test_a_tensordict_with_fewer_batch_dims_than_its_entries_will_do():
    value = SPECS["units"].rand((3,))
    encoder = encoder_of(SPECS["units"])
    assert_close(encoder(TensorDict(value.to_dict(), [])), encoder(value))


def test_the_gradient_of_an_open_input_is_right_at_zero_too():
    encoder = encoder_of(ts.Unbounded(3)).double()
    x = torch.tensor([0.0, -2.0, 40.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(encoder, (x,))


@pytest.mark.parametrize("shape", [(1,), (8, 8)])
@pytest.mark.parametrize(("low", "high"), [(0, 1e6), (99_000, 103_000), (47.6, 47.62)])
def test_a_16_bit_model_scales_by_the_exact_bounds(low, high, shape):
    spec = ts.Bounded(low, high, shape)
    value = spec.rand((9,))
    assert_close(encoder_of(spec).half()(value).float(), encoder_of(spec)(value), atol=0.01, rtol=0)


@pytest.mark.parametrize("shape", [(1,), (40, 40)])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 2**31 - 1, torch.int64),
        (0, 2**16 - 1, torch.int32),
        (-1e10, 1e10, torch.float32),
        (0, 2.0**63, torch.float32),
        (-3.4e38, 3.4e38, torch.float32),
    ],
)
def test_bounds_that_stand_for_infinity_hide_nothing(low, high, dtype, shape):
    spec = ts.Composite(x=ts.Bounded(low, high, shape, dtype=dtype), bit=ts.Binary(1))
    value = spec.zero((2,))
    value["x"][1] = 10
    assert torch.pdist(encoder_of(spec)(value)) > 0.03


class Direction(nn.Linear):
    def forward(self, x):
        return super().forward(x["place"] / x["place"].norm(dim=-1, keepdim=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_an_override_sees_only_members_and_floats_in_its_own_dtype(dtype):
    spec = ts.Sequence(ts.Composite(place=ts.Bounded(1, 100, (2,))), 4)
    encoder = encoder_of(spec, {"items": Direction(2, 3)}).to(dtype)
    encoder(spec.encode([{"place": [3.0, 4.0]}])).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())
