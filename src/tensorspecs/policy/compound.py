"""Distributions that are made of others: over lazy stacks and OneOfs."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Generator, Tensor

from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.slots import blend
from tensorspecs.core.distribution import SpecDistribution
from tensorspecs.core.errors import map_entries
from tensorspecs.core.gradients import chance_factor
from tensorspecs.core.nested import join, require_tree
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape
from tensorspecs.policy.product import Product


class Members(SpecDistribution):
    """The independent members of a lazy stack.

    Args:
        spec: The stack.
        params: The network's output, which gives the batch shape, the dtype and the device.
        row: The dims of a sample behind the batch dims.
        parts: The distribution of each member.
    """

    def __init__(
        self, spec: LazyStack, params: Tensor, row: Shape, parts: list[SpecDistribution]
    ) -> None:
        super().__init__(kind_of(spec), params, row)
        self._stack, self._params, self._parts = spec, params, parts
        #: Where the stack dim lies, counted from the end of the batch: negative if within it.
        self._dim = spec.dim - (spec.ndim - len(row))
        self.has_rsample = all(part.has_rsample for part in parts)

    @property
    def arrangement(self) -> tuple[int, int]:
        """Where the stack dim lies, and how long it is."""
        return self._dim, len(self._parts)

    def __getitem__(self, position: int) -> SpecDistribution:
        """The distribution of a member."""
        if isinstance(position, (str, tuple)):
            raise KeyError(f"the parts of a lazy stack go by position, as in [0][{position!r}]")
        return self._parts[position]

    def _combine(self, terms: list[Tensor]) -> Tensor:
        if self._dim < 0:
            return torch.stack(terms, self._dim)
        return self._add(terms)

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Any:
        dim = len(sample_shape) + len(self.batch_shape) + self._dim
        return join([part.draw(sample_shape, generator) for part in self._parts], dim)

    @property
    def mode(self) -> Any:
        return join([part.mode for part in self._parts], len(self.batch_shape) + self._dim)

    def _shares(self, value: Any) -> list[tuple[SpecDistribution, Any]]:
        """Each member's distribution, with its share of a value."""
        return list(zip(self._parts, self._stack._member_values(value), strict=True))

    def log_prob(self, value: Any) -> Tensor:
        return self._combine([part.log_prob(share) for part, share in self._shares(value)])

    def given(self, value: Any) -> SpecDistribution:
        parts = [part.given(share) for part, share in self._shares(value)]
        if all(new is old for new, old in zip(parts, self._parts, strict=True)):
            return self
        return Members(self._stack, self._params, self._row, parts)

    def entropy(self, unit: bool = False) -> Tensor:
        return self._combine([part.entropy(unit) for part in self._parts])

    def _matches(self, other: Any) -> bool:
        return isinstance(other, Members) and self.arrangement == other.arrangement

    def _kl(self, other: Self) -> Tensor:
        return self._combine([p.kl(q) for p, q in zip(self._parts, other._parts, strict=True)])


class Tagged(Product):
    """The `"index"` of a OneOf, and then a value of the branch that it names.

    The parts count the dims of the OneOf among their batch dims.
    """

    is_tagged = True
    #: The names of the branches whose functions `given` has evaluated, and that action's index.
    fixed_branches: tuple[str, ...] = ()
    fixed_index: Tensor

    def given(self, value: Any) -> SpecDistribution:
        fixed = super().given(value)
        if isinstance(fixed, Tagged) and fixed is not self:
            names = [name for name, part in self.parts.items() if fixed.parts[name] is not part]
            fixed.fixed_branches = tuple(names)
            fixed.fixed_index = self.parts["index"].read(self._entry(value, "index")).clone()
        return fixed

    def _values(self, make: Callable[[SpecDistribution], Any], sample_shape: Shape) -> Any:
        values = map_entries(self.parts, lambda _, part: make(part))
        index = values.pop("index")
        entries = {name: blend(index == int(name), x) for name, x in values.items()}
        return self._spec._assemble({"index": index, **entries}, index.shape, self._device)

    def _sum(self, term: Callable[[str, SpecDistribution], Tensor]) -> Tensor:
        first, *others = map_entries(self.parts, term).values()
        return self._total(sum(others, first), len(self._row))

    def _weighted(self, name: str, term: Tensor) -> Tensor:
        """A branch's term times its probability; the term of the index as it is."""
        if name == "index":
            return term
        if name in self.fixed_branches:
            return self._where_chosen(name, term, self.fixed_index)
        log_mass = self.parts["index"].log_masses[..., int(name)]
        infinite = term == math.inf
        product: Tensor = log_mass.exp() * term.masked_fill(infinite, 0)
        return product.masked_fill(infinite & (log_mass > -math.inf), math.inf)

    def _where_chosen(self, name: str, term: Tensor, index: Tensor) -> Tensor:
        """A branch's term for a drawn index. Elsewhere its functions saw padding, so it is 0."""
        log_mass = self.parts["index"].log_masses[..., int(name)]
        return torch.where(index == int(name), term, 0) * chance_factor(log_mass)

    def log_prob(self, value: Any) -> Tensor:
        require_tree(value)
        return self._sum(lambda name, part: self._score(name, part, value))

    def _log_probs_of(self, name: str, part: SpecDistribution, value: Any) -> Tensor:
        return self._total(self._score(name, part, value), len(self._row))

    def _score(self, name: str, part: SpecDistribution, value: Any) -> Tensor:
        """The log-probability of an entry, which is 0 for a branch that the index does not name."""
        x = self._entry(value, name)
        if name == "index":
            return part.log_prob(x)
        # Padding may hold anything, which must reach neither the result nor its gradient.
        chosen = self.parts["index"].read(self._entry(value, "index")) == int(name)
        return torch.where(chosen, part.log_prob(blend(chosen, x)), 0)

    def entropy(self, unit: bool = False) -> Tensor:
        return self._sum(lambda name, part: self._weighted(name, part.entropy(unit)))

    def _matches(self, other: Any) -> bool:
        return super()._matches(other) and self.event_shape == other.event_shape

    def _kl(self, other: Self) -> Tensor:
        def term(name: str, part: SpecDistribution) -> Tensor:
            divergence = part.kl(other.parts[name])
            if name in other.fixed_branches:
                return self._where_chosen(name, divergence, other.fixed_index)
            return self._weighted(name, divergence)

        return self._sum(term)
