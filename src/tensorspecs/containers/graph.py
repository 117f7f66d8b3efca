"""Nodes, and edges between them."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tensorspecs.containers.items import decode_items, encode_rows, read_count
from tensorspecs.containers.padded import COUNT, PaddedTree, Widths, check_limit, count_findings
from tensorspecs.containers.slots import blend, first_slots
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Child, Static
from tensorspecs.core.nested import entry
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape
from tensorspecs.core.spec import TensorSpec
from tensorspecs.kinds import Unbounded
from tensorspecs.supports import uniform

_LINK = Unbounded((2,), HOST, torch.int64)
_GYMNASIUM_LINK = Unbounded((2,), HOST, torch.int32)


class GraphInstance(NamedTuple):
    """What `to_numpy` gives where Gymnasium, which has a class like this, is not installed."""

    nodes: Any
    edges: Any
    edge_links: Any


@built_in
class Graph(PaddedTree):
    """A graph with a varying number of nodes and edges, each of which has features.

    A value is a TensorDict of padded `"nodes"`, `"edges"` and `"links"`, and the counts
    `"num_nodes"` and `"num_edges"`. A link is the pair of node indices that an edge joins. As in
    Gymnasium, a graph without an `edge` spec has no edges: it lacks `"edges"`, and its
    `"num_edges"` is zero.

    Args:
        node: The spec of one node.
        edge: The spec of one edge.
        max_nodes: The most nodes, if there is a limit. Without one, samples have up to 10.
        max_edges: The most edges, if there is a limit. Without one, samples have up to 20.
        device: By default that of the node and the edge.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Graph(ts.Categorical(9), ts.Categorical(2), max_nodes=3, max_edges=2)
        >>> value = spec.encode(([7, 8], [1], [[0, 1]]))
        >>> value["nodes"], value["num_nodes"], value["num_edges"]
        (tensor([7, 8, 0]), tensor(2), tensor(1))
    """

    node = Child[TensorSpec](batched=False)
    edge = Child[TensorSpec | None](batched=False, default=None)
    max_nodes = Static[int | None](int, default=None)
    max_edges = Static[int | None](int, default=None)
    _default_widths: ClassVar = {"nodes": 10, "edges": 20, "links": 20}
    _control_names = ("links", "num_nodes", "num_edges")

    def __init__(
        self,
        node: TensorSpec,
        edge: TensorSpec | None = None,
        max_nodes: int | None = None,
        max_edges: int | None = None,
        device: DeviceLike | None = None,
    ) -> None:
        limits = {"max_nodes": max_nodes, "max_edges": max_edges}
        self._declare_on(device, [node, edge], node=node, edge=edge, **limits)

    def _validate(self) -> None:
        super()._validate()
        check_limit("max_nodes", self.max_nodes)
        check_limit("max_edges", self.max_edges)

    def live(self, value: Any) -> Tensor:
        """Tell which slots of `"nodes"` are no padding, as the mask of a pointer at them.

        Args:
            value: A value, behind any leading dims.

        Returns:
            Bools with those dims, and one for the slots.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Graph(ts.Categorical(9), max_nodes=3)
            >>> spec.live(spec.encode(([7, 8], None, None)))
            tensor([ True,  True, False])
        """
        return self._live_slots(value)["nodes"]

    def _entries(self) -> dict[str, TensorSpec | None]:
        edges = {} if self.edge is None else {"edges": self.edge}
        return {"nodes": self.node, **edges, "links": _LINK, "num_nodes": COUNT, "num_edges": COUNT}

    def _max_counts(self) -> dict[str, int | None]:
        edges = 0 if self.edge is None else self.max_edges
        return {"nodes": self.max_nodes, "edges": edges, "links": edges}

    def _capacities(self, widths: Widths) -> tuple[int, int]:
        """The most nodes and the most edges that a value of these widths can have."""
        edges = min(self._capacity("edges", widths), widths["links"])
        return self._capacity("nodes", widths), edges

    def _draw_controls(self, batch: Shape, calls: dict[str, Call]) -> dict[str, Tensor]:
        nodes, edges = self._capacities(self._sample_widths())
        generator = calls["links"].generator
        options = (batch, torch.int64, self.device, generator)
        num_nodes = uniform.integers(min(nodes, 1), nodes, *options)
        num_edges = uniform.integers(0, edges if nodes else 0, *options)
        random_ints = uniform.words((*batch, edges, 2), self.device, generator)
        links = random_ints % num_nodes.clamp(min=1)[..., None, None]
        links = blend(first_slots(num_edges, edges), links)
        return {"links": links, "num_nodes": num_nodes, "num_edges": num_edges}

    def _live_from(self, controls: Any, widths: Widths) -> dict[str, Tensor]:
        counts = {"nodes": "num_nodes", "edges": "num_edges", "links": "num_edges"}
        return {name: first_slots(entry(controls, n), widths[name]) for name, n in counts.items()}

    def _control_findings(self, val: Any, widths: Widths) -> list[Finding]:
        nodes, edges = self._capacities(widths)
        links, num_nodes = entry(val, "links"), entry(val, "num_nodes")[..., None, None]
        dangling = Fault((links < 0) | (links >= num_nodes), "is none of the {} nodes", num_nodes)
        findings = count_findings(val, "num_nodes", nodes)
        findings += count_findings(val, "num_edges", edges)
        return [*findings, Finding(dangling, links, ("links",))]

    def _nearest_controls(self, controls: dict[str, Tensor], widths: Widths) -> dict[str, Tensor]:
        nodes, edges = self._capacities(widths)
        num_nodes = controls["num_nodes"].clamp(0, nodes)
        num_edges = controls["num_edges"].clamp(0, edges) * (num_nodes > 0)
        links = controls["links"].minimum(num_nodes[..., None, None] - 1).clamp(min=0)
        return {"links": links, "num_nodes": num_nodes, "num_edges": num_edges}

    # The links depend on the nodes, so the values are not the combinations of the entries.
    cardinality, enumerate = TensorSpec.cardinality, TensorSpec.enumerate

    def _encode_each(self, rows: list[Any]) -> dict[str, Any]:
        for row in rows:
            if not (isinstance(row, tuple) and len(row) == 3):
                raise SpecError(
                    f"expected a GraphInstance or (nodes, edges, links), got {row!r:.60}"
                )
        nodes, edges, links = map(list, zip(*rows, strict=True))
        entries = {}
        entries["nodes"], num_nodes = encode_rows(self.node, nodes, self.max_nodes, "nodes")
        padded_links, num_edges = encode_rows(_LINK, links, self._max_counts()["links"], "links")
        if self.edge is not None:
            entries["edges"], counts = encode_rows(self.edge, edges, self.max_edges, "edges")
            for edge_count, link_count in zip(counts, num_edges, strict=True):
                if edge_count != link_count:
                    raise SpecError(f"there are {edge_count} edges but {link_count} links")
        elif any(row is not None for row in edges):
            raise SpecError("the data has edges, but this Graph has no edge spec")
        return entries | {
            "links": padded_links,
            "num_nodes": torch.tensor(num_nodes, device=HOST),
            "num_edges": torch.tensor(num_edges, device=HOST),
        }

    def _decode_one(self, val: Any, safe: bool | None) -> Any:
        try:
            from gymnasium.spaces import GraphInstance as Instance
        except ModuleNotFoundError:
            Instance = GraphInstance  # type: ignore[assignment, misc]
        num_nodes = read_count(val, "num_nodes", "nodes")
        nodes = decode_items(self.node, entry(val, "nodes"), num_nodes, safe)
        count = read_count(val, "num_edges", "links")
        if self.edge is None or not count:
            return Instance(nodes, None, None)
        num_edges = read_count(val, "num_edges", "edges")
        edges = decode_items(self.edge, entry(val, "edges"), num_edges, safe)
        links = _GYMNASIUM_LINK.encode(entry(val, "links")[:count], batch_dims=1)
        return Instance(nodes, edges, links.numpy())
