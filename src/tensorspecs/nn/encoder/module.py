"""The encoder, and which network it takes for each kind of spec."""

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor, nn

from tensorspecs.containers import Graph, OneOf, Sequence
from tensorspecs.containers.container import require_key
from tensorspecs.core.errors import Key, SpecError, dotted, map_entries
from tensorspecs.kinds import NonTensor
from tensorspecs.nn.encoder.containers import Entries, Items, Members, Nodes
from tensorspecs.nn.encoder.leaves import Characters, Vector, part_for_leaf
from tensorspecs.nn.encoder.overridden import Overridden
from tensorspecs.nn.encoder.part import Block, Context, Part
from tensorspecs.nn.spec_module import Kind, SpecModule
from tensorspecs.policy.codecs import StackCodec, codec_of
from tensorspecs.policy.leaf_codecs import Child, LeafCodec, TextCodec

Overrides = dict[Key, nn.Module | None]


class Encoder(SpecModule[Kind]):
    """Turns an observation of any spec into one vector, with a network that suits each entry.

    It scales its input by the spec, so it takes what `encode` gives, not normalised values. An
    entry without numbers, which is a NonTensor, is left out unless it is overridden.

    Args:
        obs_spec: The spec of the observations, or its layout.
        out_features: The size of the result, and of each item's embedding.
        overrides: Modules of your own by key, with `()` for the whole spec. Each gets that entry's
            unscaled values with one batch dim, and gives floats for each row. It is tried at once,
            to find out how many. `None` leaves an entry out.

    Raises:
        SpecError: If the spec has no numbers, or an entry's shape is dynamic.

    Example:
        >>> import torch
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(
        ...     camera=ts.Bounded(0, 255, (48, 64, 3), dtype=torch.uint8),
        ...     units=ts.Sequence(ts.Bounded(0, 100, (2,)), max_len=8),
        ... )
        >>> ts.nn.Encoder(spec, 32)(spec.rand((5,))).shape
        torch.Size([5, 32])
    """

    _spec_dtypes = (torch.float32, torch.float64)

    def __init__(
        self,
        obs_spec: Kind,
        out_features: int,
        overrides: Mapping[Any, nn.Module | None] | None = None,
    ) -> None:
        super().__init__(obs_spec)
        self.out_features = operator.index(out_features)
        if self.out_features < 1:
            raise ValueError(f"out_features is at least 1, got {out_features}")
        unused = _read_overrides(overrides or {})
        self._overridden = sorted(
            (dotted(key) or "()") + "=None" * (module is None) for key, module in unused.items()
        )
        part = _part_for(codec_of(self._plain_spec, None), (), self.out_features, unused)
        if unused:
            key = dotted(next(iter(unused)))
            raise SpecError(
                f"overrides names {key}, which is no entry, or lies in one that it names"
            )
        if part is None:
            raise SpecError("the spec has no numbers to encode; give overrides= a module for it")
        self.block = Block(part, self.out_features)
        _initialise(self.block)

    def forward(self, obs: Any, items: bool = False) -> Any:
        """Encode observations.

        Args:
            obs: A value, behind any leading dims. Padding may hold anything.
            items: Also give the embedding of each item of each Sequence, and of each Graph's nodes.

        Returns:
            Floats from -1 to 1, of shape `(*batch, out_features)`. With `items`, a pair of those
            and a dict by key of shape `(*batch, slots, out_features)`, which is 0 in padding.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(units=ts.Sequence(ts.Unbounded(2), max_len=8))
            >>> hidden, items = ts.nn.Encoder(spec, 32)(spec.rand((5,)), items=True)
            >>> (items["units"] @ hidden[..., None])[..., 0].shape  # a score for each unit
            torch.Size([5, 8])
        """
        block = self.block
        weight = block.first.weight
        context = Context(weight.dtype, weight.device, {})
        hidden = block(codec_of(self.spec, None), obs, context)
        if not items:
            return hidden
        return hidden, {key[0] if len(key) == 1 else key: x for key, x in context.items.items()}

    if TYPE_CHECKING:  # torch's annotations let a call of any module return anything

        @overload
        def __call__(self, obs: Any, items: Literal[False] = False) -> Tensor: ...
        @overload
        def __call__(self, obs: Any, items: Literal[True]) -> tuple[Tensor, dict[Any, Tensor]]: ...
        def __call__(self, obs: Any, items: bool = False) -> Any: ...

    def _settings(self) -> dict[str, str]:
        return {"overrides": ", ".join(self._overridden) or "none"}


def _initialise(module: nn.Module) -> None:
    """He's weights. With torch's default ones, a signal fades on its way through so many layers."""
    if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d)):
        nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")
    elif not isinstance(module, Overridden):
        for child in module.children():
            _initialise(child)


def _read_overrides(given: Mapping[Any, nn.Module | None]) -> Overrides:
    overrides: Overrides = {}
    for name, module in given.items():
        key = () if name == () else require_key(name)
        if not (module is None or isinstance(module, nn.Module)):
            raise TypeError(f"an override is a torch.nn.Module or None, got {module!r:.60}")
        if key in overrides:
            raise SpecError(f"overrides names {dotted(key)} twice; keep one")
        overrides[key] = module
    return overrides


def _part_for(codec: Child, key: Key, width: int, overrides: Overrides) -> Part | None:
    """The network for the spec at `key`, or `None` if it has no input. It pops its overrides."""
    spec = codec.spec
    if key in overrides:
        module = overrides.pop(key)
        return None if module is None else Overridden(codec, module)
    if isinstance(codec, LeafCodec):
        return part_for_leaf(codec, width)
    if isinstance(codec, TextCodec):
        count = codec.feature_dim() // max(spec.max_length, 1)
        return Characters(len(spec.charset), count) if count else None
    if isinstance(spec, NonTensor):
        return None
    children = codec.children
    if isinstance(codec, StackCodec):
        children = {str(position): member for position, member in enumerate(codec.members)}
    elif isinstance(spec, (Sequence, Graph)):
        children = {name: children[name] for name in spec._item_specs()}
    elif not codec.takes_keys:  # a Choice
        return Vector(codec.feature_dim(), is_open=True)
    found = map_entries(children, lambda name, c: _part_for(c, (*key, name), width, overrides))
    parts = {name: part for name, part in found.items() if part is not None}
    if isinstance(spec, Sequence):
        return Items(codec, parts.get("items"), width)
    if isinstance(spec, Graph):
        return Nodes(codec, parts, width)
    if not parts:
        return None
    if isinstance(codec, StackCodec):
        if codec.members_are_rows and len(parts) < len(children):
            raise SpecError("a member of the stack has no numbers to encode")
        return Members(codec, parts, width)
    vectors = [part for part in found.values() if isinstance(part, Vector) and not part.is_loose]
    if len(vectors) == len(found) and not isinstance(spec, OneOf):  # one call serves them all
        return Vector(sum(v.width for v in vectors), any(v.is_open for v in vectors))
    return Entries(codec, parts)
