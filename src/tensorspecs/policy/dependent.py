"""The distribution of a tree in which masks or params are functions of earlier entries."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Generator, Tensor
from torch.distributions import register_kl

from tensorspecs.containers.dependent import has_functions, map_in_order, require_batch
from tensorspecs.containers.tree import Tree
from tensorspecs.containers.walk import entry_of
from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.call import Call
from tensorspecs.core.distribution import SpecDistribution, snapshot
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.gradients import carries_gradient, chance_factor
from tensorspecs.core.masks import is_function
from tensorspecs.core.nested import tensors_of
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape, broadcast, drop_last
from tensorspecs.core.spec import TensorSpec
from tensorspecs.policy.keyed_params import flat_params, params_by_name
from tensorspecs.policy.leaf_codecs import Child, LeafCodec
from tensorspecs.policy.pointers import with_sized_pointers
from tensorspecs.policy.product import Product, TreeDistribution

#: Draws from a part.
Draw = Callable[[SpecDistribution], Any]


class Dependent(TreeDistribution):
    """Each entry's distribution is made anew for every value, from the entries before it.

    Args:
        codec: That of the spec.
        params: What `read_params` gives.
        template: Any tensor with the batch shape, the dtype and the device of the params.
        call: The mask and the fallback.
    """

    def __init__(self, codec: Child, params: Any, template: Tensor, call: Call) -> None:
        row = tuple(codec.spec.shape[codec.batch_dims :])
        super().__init__(kind_of(codec.spec), template, row)
        # All of these are read again at each call, by when the caller may have changed them.
        self._codec: Child = codec.codec_of(codec.spec.clone(), codec.batch_dims)
        self._codec.pointer_sizes = codec.pointer_sizes
        self._params, self._template = snapshot(params), template
        self._call = Call(snapshot(call.mask), snapshot(call.fallback), reachable=call.reachable)

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        """This depends on the spec alone, so a distribution of any params tells."""
        if self._codec.unsized_pointers():
            return False
        zeros = self._template.new_zeros((*self.batch_shape, self._codec.param_dim()))
        call = Call(fallback=self._call.fallback, reachable=self._call.reachable)
        return self._codec.distribution(zeros, call).has_rsample

    def __getitem__(self, key: str | tuple[str, ...]) -> Any:
        """The distribution of an entry that has no function in its mask or its params."""
        codec, params, call = self._codec, self._params, self._call
        path = key if isinstance(key, tuple) else (key,)
        for name in path:
            if not codec.is_product or is_function(params) or is_function(call.mask):
                _refuse(f"the distribution of {key!r}")
            if name not in codec.children:
                known = list(codec.children)
                raise KeyError(f"the distribution has no entry {name!r}, only {known}")
            params = _shares(codec, params, self._device)[name]
            call = codec.spec._split_call(call)[name]
            codec = codec.children[name]
        if has_functions(params) or has_functions(call.mask):
            _refuse(f"the distribution of {key!r}")
        return codec.distribution(params.expand(*self.batch_shape, -1), call)

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Any:
        return self._draw(sample_shape, lambda part: part.draw((), generator))

    @property
    def mode(self) -> Any:
        """The mode of each entry in turn, which need not be the likeliest combination."""
        return self._draw((), lambda part: part.mode)

    def _draw(self, sample_shape: Shape, draw: Draw) -> Any:
        template = self._template.expand(*sample_shape, *self._template.shape)
        return _fix(self._codec, self._params, self._call, template, draw, None)[1]

    def given(self, value: Any) -> SpecDistribution:
        value, batch = _broadcast_value(self._codec, value, self.batch_shape, self._device)
        template = self._template.expand(*batch, -1)
        return _fix(self._codec, self._params, self._call, template, None, value)[0]

    def log_prob(self, value: Any) -> Tensor:
        return self.given(value).log_prob(value)

    def log_probs(self, value: Any) -> Any:
        return self.given(value).log_probs(value)

    def entropy(self, unit: bool = False) -> Tensor:
        _refuse("the entropy")

    def _matches(self, other: Any) -> bool:
        return isinstance(other, Dependent)

    def _kl(self, other: Self) -> Tensor:
        _refuse("a KL divergence")


class Conditioned(Product):
    """The entries of a tree, with all functions evaluated at one value.

    For a drawn value, the entropy and the KL divergence estimate those of the `Dependent`. So do
    their gradients, since each term also answers to the chance of the entries that it came from.

    Args:
        spec: The tree.
        template: A tensor with the batch shape, the dtype and the device.
        row: The dims of a sample behind the batch dims.
        parts: The distribution of each entry.
        value: The value of each entry.
        dependent_names: The entries whose mask or params have a function.
    """

    def __init__(
        self,
        spec: Tree,
        template: Tensor,
        row: Shape,
        parts: dict[str, Any],
        value: dict[str, Any],
        dependent_names: list[str],
    ) -> None:
        super().__init__(spec, template, row, parts)
        self._value, self._dependent_names = snapshot(value), dependent_names

    def given(self, value: Any) -> SpecDistribution:
        return self

    def entropy(self, unit: bool = False) -> Tensor:
        return self._estimate(lambda _, part: part.entropy(unit), self._dependent_names)

    def _kl(self, other: Self) -> Tensor:
        names = [*self._dependent_names, *getattr(other, "_dependent_names", [])]
        return self._estimate(lambda name, part: part.kl(other.parts[name]), names)

    def _estimate(
        self, term: Callable[[str, SpecDistribution], Tensor], dependent_names: list[str]
    ) -> Tensor:
        """The sum of the entries' terms, of which those named depend on the entries before them."""
        terms = map_entries(self.parts, term)
        remaining = set(dependent_names)
        log_probs: list[Tensor] = []
        for name, part in self.parts.items():
            if name in remaining and log_probs:
                terms[name] = terms[name] * chance_factor(self._add(log_probs))
            remaining.discard(name)
            # Through an `rsample` the gradient flows already.
            if remaining and not any(map(carries_gradient, tensors_of(self._value[name]))):
                log_probs.append(part.log_prob(self._value[name]))
        return self._add(terms.values())


def _refuse_kl(p: SpecDistribution, q: SpecDistribution) -> NoReturn:
    _refuse("a KL divergence")


register_kl(Dependent, Dependent)(_refuse_kl)
register_kl(Dependent, SpecDistribution)(_refuse_kl)
register_kl(SpecDistribution, Dependent)(_refuse_kl)


def _refuse(what: str) -> NoReturn:
    raise SpecError(f"{what} depends on earlier entries; ask policy.given(action) for it")


def _shares(codec: Child, params: Any, device: torch.device) -> dict[str, Any]:
    """The params of each entry, in a new dict."""
    if has_functions(params):
        return params_by_name(codec, params, device)
    return codec.param_shares(flat_params(codec, params, device))


def _fix(
    codec: Child, params: Any, call: Call, template: Tensor, draw: Draw | None, value: Any
) -> tuple[SpecDistribution, Any]:
    """The distribution with all functions evaluated at one value, and that value.

    Args:
        codec: That of the spec.
        params: In any form but a function.
        call: The mask, which may hold functions but is none itself, and the fallback.
        template: A tensor with the batch shape of the value, and one further dim.
        draw: Makes the value part by part; `None` if it is given.
        value: The given value, as `_broadcast_value` leaves it; `None` if it is to be drawn.
    """
    batch, codec = template.shape[:-1], with_sized_pointers(codec, params, call.mask)
    is_dependent = has_functions(params) or has_functions(call.mask)
    if is_dependent and codec.is_product:
        return _fix_entries(codec, params, call, template, draw, value)
    flat = flat_params(codec, params, template.device)
    require_batch(flat.shape[:-1], batch)
    part = codec.distribution(flat.expand(*batch, -1), call)
    if draw is not None:
        return part, draw(part)
    return part.given(value), value


def _fix_entries(
    codec: Child, params: Any, call: Call, template: Tensor, draw: Draw | None, value: Any
) -> tuple[SpecDistribution, Any]:
    """`_fix` for a Composite or a Tuple, whose entries are visited in key order."""
    codec.require_plain_rules()
    spec, batch = codec.spec, template.shape[:-1]
    shares, calls = _shares(codec, params, template.device), spec._split_call(call)
    dependent_names = [name for name in shares if has_functions((shares[name], calls[name].mask))]
    parts = {}

    def fix_entry(name: str, _: TensorSpec, entry_call: Call) -> Any:
        x = None if value is None else value[name]
        parts[name], x = _fix(codec.children[name], shares[name], entry_call, template, draw, x)
        return x

    specs = {name: child.spec for name, child in codec.children.items()}
    sample_shape = drop_last(batch, codec.batch_dims)
    values = map_in_order(specs, calls, sample_shape, fix_entry, value, shares)
    if draw is None:
        return Conditioned(spec, template, codec.row, parts, values, dependent_names), value
    drawn = spec._assemble(values, (*batch, *codec.row), template.device)
    return Product(spec, template, codec.row, parts), drawn


def _broadcast_value(
    codec: Child, value: Any, batch: Shape, device: torch.device
) -> tuple[Any, Shape]:
    """The value with its batch dims broadcast against `batch`, and the resulting dims."""
    shapes = []

    def as_tensor_and_note_batch(child: Child, x: Any) -> Any:
        if isinstance(child, LeafCodec) and not isinstance(x, Tensor):
            x = tensor_of(x, child.spec.shape).to(device)
        shapes.append(_batch_of(child, x))
        return x

    value = _map_leaves(codec, value, as_tensor_and_note_batch)
    for shape in shapes:
        batch = broadcast(batch, shape)
    value = _map_leaves(codec, value, lambda child, x: _expand(x, _batch_of(child, x), batch))
    return value, batch


def _map_leaves(codec: Child, value: Any, make: Callable[[Child, Any], Any]) -> Any:
    """`make` for each part of a value that is not a Composite's or a Tuple's."""
    if not codec.is_product:
        return make(codec, value)
    return map_entries(
        codec.children,
        lambda name, child: _map_leaves(child, entry_of(value, name, child.spec), make),
    )


def _batch_of(codec: Child, value: Any) -> Shape:
    shape = codec.spec._value_shape(value) or ()
    return drop_last(shape, codec.spec.ndim - codec.batch_dims)


def _expand(x: Any, old: Shape, new: Shape) -> Any:
    """A value with other leading dims."""
    if tuple(old) == tuple(new):
        return x
    if isinstance(x, dict):
        return {name: _expand(part, old, new) for name, part in x.items()}
    return x.expand((*new, *x.shape[len(old) :]))
