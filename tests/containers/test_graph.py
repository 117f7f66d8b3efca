"""Nodes, and edges that join them."""

import sys

import numpy as np
import pytest
from gymnasium.spaces import GraphInstance

import tensorspecs as ts

SPEC = ts.Graph(ts.Bounded(1, 2, ()), ts.Categorical(3, start=1), max_nodes=3, max_edges=2)


def test_sampled_links_reach_every_node_and_no_padding():
    batch = SPEC.rand(300)
    assert batch["num_nodes"].unique().tolist() == [1, 2, 3]
    assert batch["num_edges"].unique().tolist() == [0, 1, 2]
    assert (batch["links"].amax((1, 2)) < batch["num_nodes"]).all()
    assert batch["links"].max() == 2


def test_a_link_to_a_missing_node_is_reported_and_mended():
    value = SPEC.encode(([1, 2], [3], [[0, 2]]))
    assert str(SPEC.check(value)).startswith("links[0, 1] = 2 is none of the 2 nodes")
    assert SPEC.project(value)["links"][0].tolist() == [0, 1]


def test_links_in_the_padding_do_not_count():
    value = SPEC.encode(([1], [3], [[0, 0]]))
    value["links"][1] = 99
    assert SPEC.is_in(value)


def test_a_graph_without_nodes_projects_to_one_without_edges():
    value = SPEC.encode(([], [3], [[0, 0]]))
    assert not SPEC.is_in(value)
    assert SPEC.project(value)["num_edges"] == 0


def test_numpy_values_are_gymnasiums():
    graph = SPEC.to_numpy(SPEC.encode(([1, 2], [3], [[0, 1]])))
    assert type(graph) is GraphInstance
    assert (graph.edge_links.dtype, graph.edge_links.tolist()) == (np.int32, [[0, 1]])
    assert SPEC.to_numpy(SPEC.encode(([1], None, None)))[1:] == (None, None)


def test_without_gymnasium_numpy_values_have_the_same_fields(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium.spaces", None)
    assert SPEC.to_numpy(SPEC.rand())._fields == GraphInstance._fields


def test_without_an_edge_spec_there_are_no_edges():
    spec = ts.Graph(ts.Binary(2))
    assert "edges" not in spec.rand()
    assert not spec.rand(20)["num_edges"].any()
    with pytest.raises(ts.SpecError, match="no edge spec"):
        spec.encode(([[0, 1]], [1], None))


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (([1] * 4, None, None), "4 nodes, but the spec has room for 3"),
        (([1], [1, 1], [[0, 0]]), "2 edges but 1 links"),
        ([1, 2], "expected a GraphInstance"),
    ],
)
def test_data_that_is_no_such_graph_is_refused(data, text):
    with pytest.raises(ts.SpecError, match=text):
        SPEC.encode(data)


def test_one_graph_is_not_mistaken_for_a_batch_of_three():
    with pytest.raises(ts.SpecError, match="a batch of a Graph is a tuple of values"):
        SPEC.encode(GraphInstance([1], None, None), batch_dims=1)


def test_edges_that_are_missing_and_links_beyond_int32_are_not_converted():
    value = SPEC.encode(([1, 2], [1, 2], [[0, 1], [1, 0]])).to_dict()
    with pytest.raises(ts.SpecError, match="num_edges is 2, but edges has 1 slots"):
        SPEC.to_numpy(value | {"edges": value["edges"][:1]})
    with pytest.raises(ts.SpecError, match="int32 cannot hold 4294967296"):
        SPEC.to_numpy(value | {"links": value["links"] + 2**32})
