"""Any of torch's distributions, as the distribution of a kind whose hook returns it."""

import math
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution, Independent, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

from tensorspecs.core.call import EMPTY_ROW, Call
from tensorspecs.core.distribution import LeafDistribution, refuse_nan, snapshot
from tensorspecs.core.dtypes import inexact, saturate, widen
from tensorspecs.core.errors import SpecError, refuse_any
from tensorspecs.core.shapes import Shape

if TYPE_CHECKING:
    from tensorspecs.core.hooks import Hooks

#: How to fill a tensor in place of the operations that take no generator in older torch.
_FILLERS: dict[str, Any] = {"rand_like": Tensor.uniform_, "randn_like": Tensor.normal_}


class HookDistribution(LeafDistribution):
    """Casts the samples, sums over the values of a row, and scores what is no member `-inf`.

    Args:
        support: The leaf's support.
        params: The network's output.
        row: The dims of a sample behind the batch dims.
        call: The fallback, and the rows that can be drawn.
        inner: What the hook returned.
    """

    def __init__(
        self, support: "Hooks", params: Tensor, row: Shape, call: Call, inner: Distribution
    ) -> None:
        super().__init__(support, params, row)
        shape, wanted = (*inner.batch_shape, *inner.event_shape), (*params.shape[:-1], *row)
        if shape != wanted or len(inner.event_shape) > len(support.event_shape):
            raise SpecError(
                f"_distribution of this {support.kind} gave samples of shape {shape}, but {wanted} "
                f"is needed, with no more than {support.event_shape} as the event shape"
            )
        self._hooks, self._inner, self.has_rsample = support, inner, inner.has_rsample
        self._params = params.detach()
        self._is_discrete = support.leaf.domain == "discrete"
        #: What the inner distribution drew last. A transform with a cache knows it by identity.
        self._last_draw: Tensor | None = None
        #: How many dims of a row run over its values.
        self._value_dims = len(row) - len(support.event_shape)
        self._empty = empty = support.empty_rows
        self._fallback = 0 if call.fallback is None else snapshot(call.fallback)
        if empty is not None and call.fallback is None:
            if call.reachable is not None:
                empty = empty & call.reachable[(..., *[None] * self._value_dims)]
            refuse_any(empty, EMPTY_ROW)

    def __getattr__(self, name: str) -> Any:
        if name in ("probs", "logits", "loc", "scale"):
            return getattr(self._inner, name)
        raise AttributeError(f"this distribution has no attribute {name!r}")

    def _values(self, drawn: Tensor) -> Tensor:
        """What the inner distribution gave, in the spec's dtype and with the fallback."""
        if self._is_discrete:
            refuse_nan(self._params, "hold NaN")
        return self._cast(drawn)

    def _cast(self, x: Tensor) -> Tensor:
        # `to` would turn a NaN, such as the mode of torch's Bernoulli at a tie, into any integer.
        return self._hooks.fall_back(saturate(x, self._hooks.dtype), self._fallback)

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Tensor:
        sampler = self._inner.rsample if self.has_rsample else self._inner.sample
        if generator is None:
            drawn = sampler(torch.Size(sample_shape))
        else:
            if generator.device.type != self._device.type:
                raise SpecError(
                    f"the generator is on {generator.device}, but the params are on {self._device}"
                )
            with _DrawingFrom(generator):
                drawn = sampler(torch.Size(sample_shape))
        self._last_draw = drawn if drawn.requires_grad else None
        return self._values(drawn)

    @property
    def mode(self) -> Tensor:
        return self._values(self._inner.mode)

    def _sum(self, terms: Tensor) -> Tensor:
        """The sum over a row of the inner distribution's terms. A fallback adds nothing."""
        terms = self._total(terms, len(self._hooks.event_shape) - len(self._inner.event_shape))
        if self._empty is not None:
            terms = terms.masked_fill(self._empty, 0)
        return self._total(terms, self._value_dims)

    def log_prob(self, value: Any) -> Tensor:
        given, hooks = self.read(value), self._hooks
        is_last_draw = given is self._last_draw
        shape = torch.broadcast_shapes(given.shape, (*self.batch_shape, *self.event_shape))
        given = given.expand(shape)
        x, event_dims = saturate(given, hooks.dtype), len(hooks.event_shape)
        is_member = hooks.leaf.valid(x, batch_dims=x.ndim - event_dims).to(x.device)
        # The inner distribution sees only members, as it may raise or give NaN for others.
        # Zero would often project onto a bound, where a density may be infinite.
        stand_in = hooks.without_empty_rows()._project(torch.full_like(x, 0.5, dtype=self._dtype))
        precise = given if x.is_floating_point() else widen(x)
        scored = torch.where(is_member[(..., *[None] * event_dims)], precise, widen(stand_in))
        if is_last_draw:
            scored = value
        elif not scored.is_floating_point():
            scored = scored.to(self._dtype if _wants_floats(self._inner) else torch.int64)
        if self._empty is not None:
            is_fallback = ~_any(widen(x) != widen(self._cast(stand_in)), event_dims)
            is_member = torch.where(self._empty, is_fallback, is_member)
        outside = ~is_member | _any(inexact(given, x), event_dims)
        return self._rule_out(self._sum(self._inner.log_prob(scored)), outside, self._value_dims)

    def entropy(self, unit: bool = False) -> Tensor:
        return self._sum(self._inner.entropy())

    def _kl(self, other: Self) -> Tensor:
        divergence = self._sum(kl_divergence(self._inner, other._inner))
        if self._empty is None or other._empty is None:
            return divergence
        return divergence.masked_fill(_any(self._empty != other._empty, self._value_dims), math.inf)


class _DrawingFrom(TorchDispatchMode):
    """Hands a generator to the random operations of this thread, as torch's samplers take none."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name in _FILLERS:
            return _FILLERS[name](torch.empty_like(*args, **kwargs), generator=self._generator)
        return func.overloadpacket(*args, **(kwargs | {"generator": self._generator}))


def _any(flags: Tensor, dims: int) -> Tensor:
    """Whether any flag is set in the last dims."""
    if dims:
        return flags.flatten(-dims).any(-1)
    return flags


def _wants_floats(inner: Distribution) -> bool:
    """Whether it is one of torch's distributions of integers, which score them only as floats."""
    while isinstance(inner, Independent):
        inner = inner.base_dist
    bases = [cls for cls in type(inner).__mro__ if "log_prob" in vars(cls)]
    return bases[0].__module__.startswith("torch.")
