"""The distribution of a Composite or a Tuple: independent parts, one for each step of a plan."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from torch import Generator, Tensor

from tensorspecs.containers.bundles import Bundle, Entry, Step
from tensorspecs.containers.plan import Node, Plan
from tensorspecs.containers.tree import Tree
from tensorspecs.containers.walk import entry_of
from tensorspecs.core.distribution import SpecDistribution
from tensorspecs.core.errors import SpecError, at_key, map_entries
from tensorspecs.core.nested import MISSING, require_tree, tensordict
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape, ShapeLike, broadcast, drop_last
from tensorspecs.core.tracing import derived, is_tracing
from tensorspecs.policy.joining import Part

T = TypeVar("T")


class TreeDistribution(SpecDistribution):
    """A distribution whose samples are TensorDicts.

    TorchRL's actors merge such a sample's log-probability into it, and so need a TensorDict. They
    look for the two methods below. These give the sum under one key: with one for each entry,
    TorchRL's PPO would subtract each from `log_prob`, and compute a wrong ratio without an error.
    """

    def sample_and_log_prob(self, sample_shape: ShapeLike = ()) -> tuple[Any, Any]:
        """For TorchRL: a sample, and a TensorDict with its `"action_log_prob"`."""
        return self._with_log_prob(self.sample(sample_shape))

    def rsample_and_log_prob(self, sample_shape: ShapeLike = ()) -> tuple[Any, Any]:
        """For TorchRL: `sample_and_log_prob` with an `rsample`."""
        return self._with_log_prob(self.rsample(sample_shape))

    def _with_log_prob(self, sample: Any) -> tuple[Any, Any]:
        from tensordict.nn import composite_lp_aggregate

        log_prob = self.log_prob(sample)
        if composite_lp_aggregate():  # which is how its SAC asks for a tensor
            return sample, log_prob
        return sample, tensordict({"action_log_prob": log_prob}, log_prob.shape, None)


class Product(TreeDistribution):
    """Independent entries. Those of a bundle have one distribution between them.

    Args:
        spec: The tree.
        params: The network's output, which gives the batch shape, the dtype and the device.
        row: The dims of a sample behind the batch dims.
        parts: Those of the plan's steps. Without a plan, the distribution of each entry by name.
        plan: A plan of the tree.
    """

    #: Whether only one of the entries counts, as in a OneOf.
    is_tagged = False

    def __init__(
        self, spec: Tree, params: Tensor, row: Shape, parts: Any, plan: Plan | None = None
    ) -> None:
        super().__init__(kind_of(spec), params, row)
        if plan is None:
            plan = Plan(spec)
            if not parts.keys() <= plan.nodes[0].places.keys():
                raise SpecError("the spec has lost an entry since this distribution was made")
            parts = [Part(step, parts[step.name]) for step in plan.entries if step.name in parts]
        self._spec, self._params, self.plan = spec, params, plan
        self.step_parts: list[Part] = parts
        self.has_rsample = all(part.distribution.has_rsample for part in parts)

    @derived
    def parts(self) -> dict[str, Any]:
        """The distribution of each of the tree's own entries, made when it is first needed."""

        def wrap(node: Node, parts: dict[str, Any]) -> Any:
            return Product(node.spec, self._params, node.row, parts) if node.key else parts

        by_entry = [MISSING] * len(self.plan.entries)
        for joined in self.step_parts:
            for part in joined.apart():
                by_entry[part.step.members[0].index] = part.distribution
        return self.plan.nest(by_entry, wrap)  # type: ignore[no-any-return]

    def __getitem__(self, key: str | tuple[str, ...]) -> Any:
        """The distribution of an entry. A tuple of names reaches into nested entries."""
        path = key if isinstance(key, tuple) and key else (key,)
        name, *rest = path
        if name not in self.parts:
            raise KeyError(f"the distribution has no entry {name!r}, only {list(self.parts)}")
        part = self.parts[str(name)]
        if not rest:
            return part
        if not isinstance(part, Product):
            raise KeyError(f"the distribution of {name!r} has no entries, so none is {rest[0]!r}")
        return part[tuple(rest)]

    def map_parts(self, make: Callable[[Step, Any], T], parts: list[Part] | None = None) -> list[T]:
        """`make(step, distribution)` for each part. An error names the entry."""
        results = []
        for part in self.step_parts if parts is None else parts:
            try:
                results.append(make(part.step, part.distribution))
            except SpecError as error:
                if isinstance(part.step, Entry):
                    raise at_key(part.step.key, error) from None
                self.map_parts(make, part.apart())  # to find the member that is at fault
                raise
        return results

    def _values(self, make: Callable[[SpecDistribution], Any], sample_shape: Shape) -> Any:
        values, parts = [MISSING] * len(self.plan.entries), self.step_parts
        if is_tracing():  # which may not see a bundle's detour through NumPy
            parts = [part for joined in parts for part in joined.apart()]
        self.map_parts(lambda step, part: step.scatter(make(part), values), parts)
        batch = (*sample_shape, *self._batch_shape, *self._row)
        return self.plan.assemble(self._spec, values, batch, self._device)

    def _sum(self, term: Callable[[str, SpecDistribution], Tensor]) -> Tensor:
        return self._add(map_entries(self.parts, term).values())

    def _entry(self, value: Any, name: str) -> Any:
        return entry_of(value, name, self._spec[name])

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Any:
        return self._values(lambda part: part.draw(sample_shape, generator), sample_shape)

    @property
    def mode(self) -> Any:
        return self._values(lambda part: part.mode, ())

    def log_prob(self, value: Any) -> Tensor:
        require_tree(value)
        values, parts = self._entry_values(value), []
        for part in self.step_parts:
            is_joinable = not isinstance(part.step, Bundle) or _are_alike(part.step, values)
            parts += [part] if is_joinable else part.apart()
        return self._add(
            self.map_parts(lambda step, part: part.log_prob(step.gather(values)), parts)
        )

    def _entry_values(self, value: Any) -> list[Any]:
        """The value of each entry of the plan."""
        found = None if is_tracing() else self.plan.read(value)
        if found is not None:
            return found[0]
        values = []
        for step in self.plan.entries:
            x = value
            for depth, name in enumerate(step.key):
                try:
                    x = entry_of(x, name, step.spec)
                    if depth + 1 < len(step.key):
                        require_tree(x)
                except SpecError as error:
                    raise at_key(step.key[: depth + 1], error) from None
            values.append(x)
        return values

    def given(self, value: Any) -> SpecDistribution:
        require_tree(value)
        if self.plan.is_flat:
            return self._given_by_step(value) if self.plan.others else self
        parts = map_entries(self.parts, lambda name, part: part.given(self._entry(value, name)))
        if all(parts[name] is part for name, part in self.parts.items()):
            return self
        return type(self)(self._spec, self._params, self._row, parts)

    def _given_by_step(self, value: Any) -> SpecDistribution:
        """`given` that leaves the bundles joined, as their leaves depend on no value."""
        values = self._entry_values(value)

        def fix(step: Step, part: SpecDistribution) -> SpecDistribution:
            return part.given(step.gather(values)) if isinstance(step, Entry) else part

        pairs = list(zip(self.step_parts, self.map_parts(fix), strict=True))
        if all(fixed is part.distribution for part, fixed in pairs):
            return self
        parts = [old if new is old.distribution else Part(old.step, new) for old, new in pairs]
        return Product(self._spec, self._params, self._row, parts, self.plan)

    def log_probs(self, value: Any) -> Any:
        require_tree(value)
        terms = map_entries(self.parts, lambda name, part: self._log_probs_of(name, part, value))
        batch: Shape = self.batch_shape
        for term in terms.values():
            batch = broadcast(batch, term.shape)
        return tensordict({name: term.expand(batch) for name, term in terms.items()}, batch, None)

    def _log_probs_of(self, name: str, part: SpecDistribution, value: Any) -> Any:
        return part.log_probs(self._entry(value, name))

    def entropy(self, unit: bool = False) -> Tensor:
        return self._add(self.map_parts(lambda _, part: part.entropy(unit)))

    def _has_same_steps(self, other: "Product") -> bool:
        pairs = zip(self.step_parts, other.step_parts, strict=False)
        return self.plan is other.plan and all(p.step is q.step for p, q in pairs)

    def _matches(self, other: Any) -> bool:
        if not isinstance(other, Product) or self.is_tagged != other.is_tagged:
            return False
        return self._has_same_steps(other) or self.parts.keys() == other.parts.keys()

    def _kl(self, other: Self) -> Tensor:
        if not self._has_same_steps(other):
            return self._sum(lambda name, part: part.kl(other.parts[name]))
        theirs = {part.step: part.distribution for part in other.step_parts}
        return self._add(self.map_parts(lambda step, part: part.kl(theirs[step])))


def _are_alike(bundle: Bundle, values: list[Any]) -> bool:
    """Whether the members' values can be joined. One with a gradient is scored as an `rsample`."""
    first = values[bundle.indices[0]]
    if not isinstance(first, Tensor):
        return False
    batch = drop_last(first.shape, len(bundle.members[0].row))
    dtype, requires_grad = first.dtype, first.requires_grad
    for member in bundle.members:
        x = values[member.index]
        if not (isinstance(x, Tensor) and x.dtype is dtype and x.requires_grad == requires_grad):
            return False
        if x.shape != batch + member.row:
            return False
    return True
