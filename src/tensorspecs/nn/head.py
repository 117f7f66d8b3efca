"""The last layer of a policy."""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from tensorspecs.containers.container import Container, S, require_key
from tensorspecs.core.action_distribution import ActionDistribution
from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import is_tree, nest
from tensorspecs.core.shapes import expands_to
from tensorspecs.distributions.normal import LOG_SCALE_LIMIT
from tensorspecs.nn.spec_module import Kind, SpecModule
from tensorspecs.packing import Layout, Packed
from tensorspecs.policy import distribution
from tensorspecs.policy.codecs import codec_of
from tensorspecs.policy.leaf_codecs import Child

#: Small first weights make the first policy nearly the same in every state.
_INITIAL_GAIN = 0.01


class Head(SpecModule[Kind]):
    """A linear layer whose output is a distribution over the actions of a spec.

    In a 16-bit model the actions keep the spec's own dtype, which holds their limits exactly.

    Args:
        action_spec: Any spec that has a distribution.
        in_features: The size of the input's last dim.
        std: With `"state"` the layer gives the log-scales too. With `"param"` each continuous
            element has one learned log-scale, whatever the input.
        init_scale: The standard deviation with which each Normal starts, before any squashing.
        given: The keys of the entries whose params come with each call, not from the layer, as the
            scores of a pointer at entities do.

    Attributes:
        linear: The layer. Its weights start small, and the means and logits near zero.
        log_scale: The learned log-scales; `None` if there are none.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(3), aim=ts.Bounded(-90, 90, (1,)))
        >>> head = ts.nn.Head(spec, 16)
        >>> policy = head(torch.randn(8, 16), mask={"move": [False, True, False]})
        >>> policy.sample()["move"]
        tensor([1, 1, 1, 1, 1, 1, 1, 1])
    """

    _spec_dtypes = (torch.float32, torch.float64)
    # What a pickle has that was stored without these.
    init_scale = 1.0
    given: tuple[Key, ...] = ()

    def __init__(
        self,
        action_spec: Kind,
        in_features: int,
        std: Literal["state", "param"] = "state",
        *,
        init_scale: float = 1.0,
        given: Iterable[str | Key] = (),
    ) -> None:
        super().__init__(action_spec)
        if std not in ("state", "param"):
            raise ValueError(f"std is 'state' or 'param', got {std!r}")
        if not (init_scale > 0 and abs(math.log(init_scale)) <= LOG_SCALE_LIMIT):
            raise ValueError(f"init_scale is a number from 5e-5 to 2e4, got {init_scale!r}")
        if isinstance(given, str):
            raise TypeError(f"given is a list of keys, as in given=[{given!r}]")
        self.std, self.init_scale = std, float(init_scale)
        self.given = tuple(sorted({require_key(key) for key in given}))
        #: The keys of the layer's params, with their widths.
        self._widths = {key: codec.param_dim() for key, codec in self._own_parts().items()}
        is_learned = [flag and std == "param" for flag in self._find_log_scales()]
        #: The flat params as runs: whether each comes from `log_scale`, and its length.
        self._runs = [(flag, len(list(run))) for flag, run in itertools.groupby(is_learned)]
        with warnings.catch_warnings():  # all params may be given
            warnings.filterwarnings("ignore", "Initializing zero-element tensors")
            self.linear = torch.nn.Linear(in_features, len(is_learned) - sum(is_learned))
        self.log_scale: torch.nn.Parameter | None = None
        if any(is_learned):
            self.log_scale = torch.nn.Parameter(torch.empty(sum(is_learned)))
        self.reset_parameters()

    def _own_parts(self) -> dict[Key, Child]:
        return _parts_beside(self.given, codec_of(self._plain_spec, None), ())

    def _find_log_scales(self) -> list[bool]:
        """For each of the layer's params, whether it is a log-scale that this module sets."""
        parts = self._own_parts().values()
        if self.std == "state" and self.init_scale == 1:  # so a stack need not have them in line
            return [False] * sum(part.param_dim() for part in parts)
        return [flag for part in parts for flag in part.find_log_scales()]

    def reset_parameters(self) -> None:
        """Give the parameters their starting values again.

        Example:
            >>> import tensorspecs as ts
            >>> head = ts.nn.Head(ts.Unbounded(2), 16, std="param")
            >>> _ = torch.nn.init.ones_(head.log_scale)
            >>> head.reset_parameters()
            >>> head.log_scale.tolist()
            [0.0, 0.0]
        """
        bound = _INITIAL_GAIN / math.sqrt(max(self.linear.in_features, 1))
        torch.nn.init.uniform_(self.linear.weight, -bound, bound)
        torch.nn.init.zeros_(self.linear.bias)
        if self.log_scale is not None:
            torch.nn.init.constant_(self.log_scale, math.log(self.init_scale))
        elif self.init_scale != 1:
            biases = [flag * math.log(self.init_scale) for flag in self._find_log_scales()]
            with torch.no_grad():
                self.linear.bias.copy_(torch.tensor(biases))

    def forward(
        self, hidden: Tensor, mask: Any = None, fallback: Any = None, params: Any = None
    ) -> ActionDistribution:
        """The distribution for each row of `hidden`.

        Args:
            hidden: Floats of shape `(*batch, in_features)`.
            mask: What is allowed, as for `distribution`.
            fallback: The action that is certain where a mask row allows nothing.
            params: A mapping with the params of the `given` entries, as for `distribution`.

        Returns:
            A distribution with the batch shape `batch`.

        Example:
            >>> import tensorspecs as ts
            >>> head = ts.nn.Head(ts.Categorical(3), 16)
            >>> head(torch.zeros(16), mask=[True, False, True]).probs.tolist()
            [0.5, 0.0, 0.5]
            >>> head = ts.nn.Head(ts.Composite(target=ts.Categorical(-1)), 16, given=["target"])
            >>> head(torch.zeros(16), params={"target": torch.zeros(4)})["target"].probs
            tensor([0.2500, 0.2500, 0.2500, 0.2500])
        """
        outputs: Any = self.linear(hidden)
        if self.log_scale is not None:
            outputs = self._with_log_scales(outputs, self.log_scale)
        given = {} if params is None else _by_key(params, self.given, ())
        if given or self.given:
            outputs = self._with_given(outputs, given)
        return distribution(self.spec, outputs, mask, fallback)

    if TYPE_CHECKING:  # torch's annotations let a call of any module return anything

        @overload
        def __call__(
            self: "Head[Layout]",
            hidden: Tensor,
            mask: Any = None,
            fallback: Any = None,
            params: Any = None,
        ) -> ActionDistribution[Packed]: ...
        @overload
        def __call__(
            self: "Head[Leaf]",
            hidden: Tensor,
            mask: Any = None,
            fallback: Any = None,
            params: Any = None,
        ) -> ActionDistribution[Tensor]: ...
        @overload
        def __call__(
            self: "Head[Container[S]]",
            hidden: Tensor,
            mask: Any = None,
            fallback: Any = None,
            params: Any = None,
        ) -> ActionDistribution[S]: ...
        @overload
        def __call__(
            self, hidden: Tensor, mask: Any = None, fallback: Any = None, params: Any = None
        ) -> ActionDistribution: ...
        def __call__(
            self, hidden: Tensor, mask: Any = None, fallback: Any = None, params: Any = None
        ) -> ActionDistribution: ...

    def _with_given(self, outputs: Tensor, given: dict[Key, Any]) -> dict[Key, Any]:
        """The params of all entries by their keys."""
        if len(given) != len(self.given) or any(key not in given for key in self.given):
            raise SpecError(
                f"this Head has given={list(map(dotted, self.given))}, "
                f"but the params are for {list(map(dotted, given))}"
            )
        for key, x in given.items():
            if isinstance(x, Tensor) and not expands_to(x.shape[:-1], outputs.shape[:-1]):
                raise SpecError(
                    f"the params for {dotted(key)} have shape {tuple(x.shape)}, but they need the "
                    f"input's batch dims {tuple(outputs.shape[:-1])} and one last dim"
                )
        own = outputs.split_with_sizes(list(self._widths.values()), -1)
        return {**dict(zip(self._widths, own, strict=True)), **given}

    def _with_log_scales(self, outputs: Tensor, log_scale: Tensor) -> Tensor:
        """The flat params: the layer's outputs, with the learned log-scales in their places."""
        log_scale = log_scale.expand(*outputs.shape[:-1], -1)
        if len(self._runs) == 2:  # all log-scales come last
            return torch.cat([outputs, log_scale], -1)
        sources = {False: outputs, True: log_scale}
        used = {False: 0, True: 0}
        parts = []
        for is_learned, length in self._runs:
            parts.append(sources[is_learned].narrow(-1, used[is_learned], length))
            used[is_learned] += length
        return torch.cat(parts, -1)

    def _restore(self, version: int) -> None:
        if self._float_dtype is not None and self._float_dtype.itemsize < 4:  # as in 0.2.0
            self._keep(self._exact_spec().clone())
            self._float_dtype = None

    def _settings(self) -> dict[str, str]:
        if not self.given:
            return {"std": self.std}
        return {"std": self.std, "given": ", ".join(map(dotted, self.given))}


def _parts_beside(given: Sequence[Key], codec: Child, key: Key) -> dict[Key, Child]:
    """The largest parts of the spec at `key` that hold none of the given entries."""
    below = [entry for entry in given if entry[: len(key)] == key]
    if key in below:
        return {}
    if not below:
        for pointer in codec.unsized_pointers():
            path = key + pointer
            way_out = f"name it in given=, as in given=[{path if len(path) != 1 else path[0]!r}]"
            raise SpecError(
                "a layer cannot score a varying number of categories, as a Categorical(-1) has; "
                + (way_out if path else "pass its scores to ts.distribution")
            )
        return {key: codec}
    for entry in below:
        # The params of a OneOf with dims of its own are not those of its entries side by side.
        has_entries = codec.is_product or (codec.takes_keys and not codec.row)
        if not has_entries or entry[len(key)] not in codec.children:
            raise SpecError(f"given names {dotted(entry)}, which is no entry with params by key")
    parts = {}
    for name, child in codec.children.items():
        parts.update(_parts_beside(below, child, (*key, name)))
    return parts


def _by_key(params: Any, wanted: Sequence[Key], key: Key) -> dict[Key, Any]:
    """Nested params in a flat dict, which has the `wanted` keys if they are there."""
    if key in wanted or not is_tree(params):
        return {key: params}
    flat = {}
    for name, inner in nest(params).items():
        flat.update(_by_key(inner, wanted, (*key, name)))
    return flat
