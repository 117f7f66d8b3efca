"""Distributions that are made of others: over records, lazy stacks and OneOfs."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

from tensorspecs.containers import OneOf
from tensorspecs.containers.padding import blend
from tensorspecs.containers.record import Record
from tensorspecs.containers.stack import Stack
from tensorspecs.core.shapes import Shape
from tensorspecs.core.trees import entry, is_lazy, is_tree, join, names_of, require_tree
from tensorspecs.policy.heads.categorical import MaskedCategorical
from tensorspecs.policy.heads.head import Head
from tensorspecs.policy.heads.rsamples import Rsamples
from tensorspecs.policy.values import entry_of, record_of


class Product(Head):
    """Independent entries."""

    def __init__(self, spec: Record, params: Tensor, event: Shape, parts: dict[str, Head]) -> None:
        super().__init__(spec, params, event)
        self._record, self._parts = spec, parts
        self.has_rsample = all(part.has_rsample for part in parts.values())

    def _values(self, make: Callable[[Head], Any], sample_shape: Shape) -> Any:
        entries = self._record._each(lambda name, _: make(self._parts[name]))
        batch = (*sample_shape, *self.batch_shape, *self._event)
        return record_of(self._record, entries, batch, self._device)

    def _sum(self, term: Callable[[str, Head], Tensor]) -> Tensor:
        terms = self._record._each(lambda name, _: term(name, self._parts[name]))
        return _added(terms.values(), self)

    def _draw(self, sample_shape: Shape) -> Any:
        return self._values(lambda part: part._draw(sample_shape), sample_shape)

    @property
    def mode(self) -> Any:
        return self._values(lambda part: part.mode, ())

    def log_prob(self, value: Any) -> Tensor:
        require_tree(value)
        return self._sum(lambda name, part: part.log_prob(entry_of(value, name, part._spec)))

    def entropy(self) -> Tensor:
        return self._sum(lambda _, part: part.entropy())

    def _matches(self, other: Self) -> bool:
        return self._parts.keys() == other._parts.keys()

    def _kl(self, other: Self) -> Tensor:
        return self._sum(lambda name, part: part.kl(other._parts[name]))


class Members(Head):
    """The independent members of a lazy stack.

    Args:
        spec: The stack.
        params: As for any head.
        event: Likewise.
        parts: The distribution of each member.
    """

    def __init__(self, spec: Stack, params: Tensor, event: Shape, parts: list[Head]) -> None:
        super().__init__(spec, params, event)
        self._stack, self._parts = spec, parts
        #: Where the stack dim lies, counted from the end of the batch: negative if within it.
        self._dim = spec.dim - (spec.ndim - len(event))
        self.has_rsample = all(part.has_rsample for part in parts)
        #: The members' samples that were stacked into each tensor. Members know only those.
        self._rsamples: Rsamples[list[Any]] = Rsamples()

    def _combine(self, terms: list[Tensor]) -> Tensor:
        if self._dim < 0:
            return torch.stack(terms, self._dim)
        return _added(terms, self)

    def _draw(self, sample_shape: Shape) -> Any:
        dim = len(sample_shape) + len(self.batch_shape) + self._dim
        samples = [part._draw(sample_shape) for part in self._parts]
        stacked = join(samples, dim)
        if self.has_rsample and torch.is_grad_enabled():
            self._remember(stacked, samples)
        return stacked

    def _remember(self, stacked: Any, samples: list[Any]) -> None:
        if isinstance(stacked, Tensor):
            self._rsamples.remember(stacked, samples)
        elif is_tree(stacked) and not is_lazy(stacked):  # a lazy stack holds the samples themselves
            for name in names_of(stacked):
                self._remember(entry(stacked, name), [entry(sample, name) for sample in samples])

    def _with_rsamples(self, value: Any, share: Any, member: int) -> Any:
        """A member's share of a value, with its samples in place of views of their stack."""
        if isinstance(value, Tensor):
            samples = self._rsamples.source_of(value)
            return share if samples is None else samples[member]
        if not is_tree(value) or is_lazy(value):
            return share
        return {
            name: self._with_rsamples(entry(value, name), entry(share, name), member)
            for name in names_of(share)
        }

    @property
    def mode(self) -> Any:
        return join([part.mode for part in self._parts], len(self.batch_shape) + self._dim)

    def log_prob(self, value: Any) -> Tensor:
        shares = self._stack._usable_parts(value)
        if self.has_rsample:
            shares = [self._with_rsamples(value, share, i) for i, share in enumerate(shares)]
        pairs = zip(self._parts, shares, strict=True)
        return self._combine([part.log_prob(share) for part, share in pairs])

    def entropy(self) -> Tensor:
        return self._combine([part.entropy() for part in self._parts])

    def _matches(self, other: Self) -> bool:
        return (self._dim, len(self._parts)) == (other._dim, len(other._parts))

    def _kl(self, other: Self) -> Tensor:
        return self._combine([p.kl(q) for p, q in zip(self._parts, other._parts, strict=True)])


class Tagged(Head):
    """A tag, and then a value of the branch that it names.

    Args:
        spec: The OneOf.
        params: As for any head.
        event: Likewise.
        tag: The distribution of the tag. To it and to the branches, `event` is part of the batch.
        branches: The distribution of each branch, by name.
    """

    def __init__(
        self,
        spec: OneOf,
        params: Tensor,
        event: Shape,
        tag: MaskedCategorical,
        branches: dict[str, Head],
    ) -> None:
        super().__init__(spec, params, event)
        self._record, self._tag, self._branches = spec, tag, branches

    def _values(self, make: Callable[[Head], Any]) -> Any:
        heads = {"index": self._tag, **self._branches}
        values = self._record._each(lambda name, _: make(heads[name]))
        index = values.pop("index")
        entries = {name: blend(index == int(name), x) for name, x in values.items()}
        return record_of(self._record, {"index": index, **entries}, index.shape, self._device)

    def _sum(self, term: Callable[[str, Head], Tensor]) -> Tensor:
        heads = {"index": self._tag, **self._branches}
        terms = list(self._record._each(lambda name, _: term(name, heads[name])).values())
        return self._total(sum(terms[1:], terms[0]), len(self._event))

    def _weighted(self, name: str, term: Tensor) -> Tensor:
        """A branch's term times its probability; the tag's own term as it is."""
        if name == "index":
            return term
        log_mass = self._tag.log_masses[..., 0, int(name)]
        infinite = term == math.inf
        product = log_mass.exp() * term.masked_fill(infinite, 0)
        return product.masked_fill(infinite & (log_mass > -math.inf), math.inf)

    def _draw(self, sample_shape: Shape) -> Any:
        return self._values(lambda head: head._draw(sample_shape))

    @property
    def mode(self) -> Any:
        return self._values(lambda head: head.mode)

    def log_prob(self, value: Any) -> Tensor:
        require_tree(value)

        def term(name: str, head: Head) -> Tensor:
            x = entry_of(value, name, head._spec)
            if name == "index":
                return head.log_prob(x)
            # Padding may hold anything, which must reach neither the result nor its gradient.
            live = self._tag._read(entry_of(value, "index", self._tag._spec)) == int(name)
            return torch.where(live, head.log_prob(blend(live, x)), 0)

        return self._sum(term)

    def entropy(self) -> Tensor:
        return self._sum(lambda name, head: self._weighted(name, head.entropy()))

    def _matches(self, other: Self) -> bool:
        return (self._event, len(self._branches)) == (other._event, len(other._branches))

    def _kl(self, other: Self) -> Tensor:
        theirs = {"index": other._tag, **other._branches}
        return self._sum(lambda name, head: self._weighted(name, head.kl(theirs[name])))


def _added(terms: Iterable[Tensor], head: Head) -> Tensor:
    return sum(terms, torch.zeros(head.batch_shape, dtype=head._dtype, device=head._device))
