"""The networks for values that are made of others: trees, stacks, Sequences and Graphs."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tensorspecs.containers.padded import PaddedTree
from tensorspecs.containers.walk import entry_of
from tensorspecs.core.errors import SpecError, at_key, map_entries
from tensorspecs.core.nested import require_tree
from tensorspecs.core.tracing import is_readable
from tensorspecs.nn.encoder.part import Block, Context, Part, pooled
from tensorspecs.policy.codecs import StackCodec, require_same_batch
from tensorspecs.policy.leaf_codecs import Child

#: How many edges far a node sees.
_ROUNDS = 2


class Entries(Part):
    """The entries of a Composite, a Tuple or a OneOf side by side. Padding gives constants."""

    def __init__(self, codec: Child, parts: dict[str, Part]) -> None:
        super().__init__()
        # A ModuleDict would refuse keys such as "values" and "arm.pos".
        self.names, self.parts = list(parts), nn.ModuleList(parts.values())
        self.is_padded = isinstance(codec.spec, PaddedTree)
        self.width = sum(part.width for part in parts.values())
        if self.is_padded:
            self.width *= math.prod(codec.row)

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        require_tree(value)
        live = codec.spec._live_slots(value) if self.is_padded else {}

        def encode(name: str, part: Any) -> Tensor:
            return _encode_entry(part, codec, value, name, context.at(name, live.get(name)))

        found = map_entries(dict(zip(self.names, self.parts, strict=True)), encode)
        require_same_batch(found)
        x = torch.cat(list(found.values()), -1)
        return _with_flat_row(x, codec) if self.is_padded else x

    def extra_repr(self) -> str:
        return repr(self.names)


def _encode_entry(part: Part, codec: Child, value: Any, name: str, context: Context) -> Tensor:
    child = codec.children[name]
    return part(child, entry_of(value, name, child.spec), context)  # type: ignore[no-any-return]


def _with_flat_row(x: Tensor, codec: Child) -> Tensor:
    """The features of each element of a padded kind, with those of one row side by side."""
    return x.flatten(-len(codec.row) - 1)


class Members(Part):
    """The members of a lazy stack: side by side, or each with layers of its own as a row."""

    def __init__(self, codec: StackCodec, parts: dict[str, Part], width: int) -> None:
        super().__init__()
        if codec.members_are_rows:
            parts = {name: Block(part, width) for name, part in parts.items()}
        self.parts = nn.ModuleDict(parts)
        self.width = width if codec.members_are_rows else sum(part.width for part in parts.values())

    def forward(self, codec: StackCodec, value: Any, context: Context) -> Tensor:
        values = codec.spec._member_values(value)

        def encode(name: str, part: Any) -> Any:
            return part(codec.members[int(name)], values[int(name)], context.at(name))

        found = list(map_entries(dict(self.parts.items()), encode).values())
        return torch.stack(found, codec.dim - 1) if codec.members_are_rows else torch.cat(found, -1)


class _Presence(Part):
    """For items without numbers, which can still be counted."""

    width = 1

    def forward(self, codec: Child, value: Any, context: Context) -> Any:
        live: Any = context.live
        return live[..., None].to(context.dtype)


class _Slots(Block):
    """The embedding of each slot of one entry of a padded kind, and zeros in its padding."""

    def __init__(self, name: str, part: Part | None, width: int) -> None:
        super().__init__(part or _Presence(), width)
        self.name = name

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        try:
            features = _encode_entry(self.part, codec, value, self.name, context)
        except SpecError as error:
            raise at_key(self.name, error) from None
        live: Any = context.live
        if not is_readable(features):
            return context.cleared(self._layers(features))
        # The host can skip the padding, which is often most of the slots.
        rows, places = features.flatten(0, -2), live.flatten().nonzero()[:, 0]
        items = self._layers(rows.index_select(0, places))
        slots = items.new_zeros((len(rows), self.width)).index_copy_(0, places, items)
        return slots.view(*live.shape, self.width)

    def _layers(self, features: Tensor) -> Tensor:
        return torch.relu(self.second(self.first(features).relu()))


class Items(Part):
    """A Sequence: the same layers on each item, pooled so that their order does not count."""

    def __init__(self, codec: Child, part: Part | None, width: int) -> None:
        super().__init__()
        self.item = _Slots("items", part, width)
        self.width = (2 * width + 1) * math.prod(codec.row)

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        slots: Any = context.at("items", codec.spec.live(value))
        items = context.items[context.key] = self.item(codec, value, slots)
        return _with_flat_row(pooled(items, slots.live), codec)


class Nodes(Part):
    """A Graph: the same layers on all nodes and all edges, messages along those, and pooling."""

    def __init__(self, codec: Child, parts: dict[str, Part], width: int) -> None:
        super().__init__()
        self.node = _Slots("nodes", parts.get("nodes"), width)
        self.edge: _Slots | None = None
        self.rounds = nn.ModuleList()
        if codec.spec.edge is not None:
            self.edge = _Slots("edges", parts.get("edges"), width)
            self.rounds.extend(_Messages(width) for _ in range(_ROUNDS))
        self.width = (2 * width + 1) * math.prod(codec.row)

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        live = codec.spec._live_slots(value)
        slots: Any = context.at("nodes", live["nodes"])
        nodes = self.node(codec, value, slots)
        if self.edge is not None:
            # Links and edges may be padded to unlike widths.
            count = min(live["edges"].shape[-1], live["links"].shape[-1])
            edges = self.edge(codec, value, context.at("edges", live["edges"]))[..., :count, :]
            is_link: Any = context.at("links", live["links"][..., :count]).live
            # The links of padding lead to a spare node behind the others.
            links = torch.where(is_link[..., None], value["links"][..., :count, :], nodes.shape[-2])
            for messages in self.rounds:
                nodes = slots.cleared(messages(nodes, edges, links))
        context.items[context.key] = nodes
        return _with_flat_row(pooled(nodes, slots.live), codec)


class _Messages(nn.Module):
    """One round, in which each edge sends a message to its source and another to its target."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.send, self.update = nn.Linear(3 * width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, nodes: Tensor, edges: Tensor, links: Tensor) -> Tensor:
        width = nodes.shape[-1]
        spare = nn.functional.pad(nodes, (0, 0, 0, 1))
        ends = links.flatten(-2)[..., None].expand(*links.shape[:-2], -1, width)
        pairs = spare.gather(-2, ends).reshape(*links.shape[:-1], 2 * width)
        sent = self.send(torch.cat([pairs, edges], -1)).relu().reshape(ends.shape)
        # The sum tells a node its degree, and the logarithm keeps that of a hub in range.
        received = torch.zeros_like(spare).scatter_add(-2, ends, sent.to(spare.dtype)).log1p()
        return (nodes + self.update(torch.cat([nodes, received[..., :-1, :]], -1))).relu()  # type: ignore[no-any-return]
