"""Masks that are functions of earlier entries."""

import pytest
import torch

import tensorspecs as ts

REACH = torch.tensor([[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]], dtype=torch.bool)
PRICE = torch.tensor([1.0, 2.0, 3.0, 4.0])
ORDER = ts.Composite(unit=ts.Categorical(3), target=ts.Categorical(4), bid=ts.Bounded(0, 5, ()))
RULES = {
    "target": lambda earlier: REACH[earlier["unit"]],
    "bid": lambda earlier: ts.Within(low=PRICE[earlier["target"]]),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def is_legal(x):
    return REACH[x["unit"], x["target"]] & (x["bid"] >= PRICE[x["target"]])


def test_every_legal_combination_is_drawn_and_no_other():
    x = ORDER.rand((500,), mask=RULES)
    assert is_legal(x).all()
    assert torch.stack([x["unit"], x["target"]], 1).unique(dim=0).equal(REACH.nonzero())


def test_membership_and_projection_follow_the_functions():
    x = ORDER.rand((500,))
    legal = is_legal(x)
    assert ORDER.valid(x, RULES).equal(legal)
    assert not ORDER.is_in(x, RULES)
    assert {violation.key for violation in ORDER.check(x, RULES).violations} == {
        ("target",),
        ("bid",),
    }
    projected = ORDER.project(x.clone(), RULES)
    assert is_legal(projected).all()
    assert (projected[legal] == x[legal]).all()


def test_a_function_is_called_once_and_sees_only_members():
    seen = []

    def targets(earlier):
        seen.append(earlier["unit"].tolist())
        return REACH[earlier["unit"]]

    alive = torch.tensor([[0, 1, 0], [0, 0, 0]], dtype=torch.bool)
    x = ORDER.rand(mask={"unit": alive, "target": targets}, fallback=99)
    assert x["unit"].tolist() == [1, 99]
    x["unit"] = torch.tensor([-7, 99])
    assert not ORDER.valid(x, {"target": targets}).any()
    ORDER.project(x.clone(), {"target": targets})
    ORDER.is_in(x, {"unit": [0, 1, 0], "target": targets})
    assert seen == [[1, 2], [0, 2], [0, 2], [1, 1]]


def test_a_malformed_value_is_reported_rather_than_shown_to_a_function():
    assert "unit is missing" in str(ORDER.check(ORDER.rand().exclude("unit"), RULES))


@pytest.mark.parametrize("key", ["unit", ("order", "unit")])
def test_a_nested_function_sees_siblings_and_enclosing_entries(key):
    spec = ts.Composite(floor=ts.Bounded(0, 5, ()), order=ORDER)
    inner = {"target": lambda e: REACH[e[key]], "bid": lambda e: ts.Within(e["floor"])}
    for mask in {"order": inner}, {"order": lambda _: inner}:
        x = spec.rand((200,), mask=mask)
        assert REACH[x["order", "unit"], x["order", "target"]].all()
        assert (x["order", "bid"] >= x["floor"]).all()
        assert spec.is_in(x, mask)


def test_functions_work_in_tuples_sequences_and_stacks():
    pair = ts.Tuple([ts.Categorical(3), ts.Categorical(4)])
    x = pair.rand((99,), mask=(None, lambda earlier: REACH[earlier[0]]))
    assert REACH[x["0"], x["1"]].all()
    orders = ts.Sequence(ORDER, max_len=4)
    x = orders.rand((20,), mask={"items": RULES})
    assert is_legal(x["items"])[torch.arange(4) < x["length"][:, None]].all()
    assert orders.is_in(x, {"items": RULES})
    stack = torch.stack([ORDER, ts.Composite(**ORDER, extra=ts.Binary(1))])
    assert is_legal(stack.rand((50,), mask=(RULES, RULES))).all()
    with pytest.raises(ts.SpecError, match="tuple of its members' masks"):
        stack.rand(mask=RULES)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"unit": lambda e: REACH.T[e["target"]]}, "unit: its function asks for 'target'"),
        ({"target": lambda e: REACH.T[e["unit"]]}, r"target: the mask has shape .*\['unit'\]"),
        ({"target": lambda e: REACH[e["unit"][:, None]]}, r"target: .*\(5, 1\).*\['unit'\]"),
        (lambda e: None, "mapping by key"),
    ],
)
def test_a_wrong_function_is_named(mask, message):
    x = ORDER.rand((5,))
    for call in ORDER.is_in, ORDER.project, lambda _, mask: ORDER.rand((5,), mask):
        with pytest.raises(ts.SpecError, match=message):
            call(x, mask)


@pytest.mark.needs("full compile")
def test_functions_and_limits_compile_as_one_graph():
    def step(x):
        projected = ORDER.project(dict(x), RULES, fallback=0)
        return ORDER.rand((50,), mask=RULES), ORDER.valid(x, RULES), projected

    x = ORDER.rand((50,)).to_dict()
    drawn, valid, projected = torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    assert is_legal(drawn).all()
    assert is_legal(projected).all()
    assert valid.equal(is_legal(x))
