"""Checking a live environment against its own spaces, and against a spec."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Composite, Tuple
from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import MISSING, entry, is_batched_tree, is_tree, names_of
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.report import Report
from tensorspecs.core.shapes import Shape, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.columns import decoded, is_supported
from tensorspecs.datasets.coverage import Coverage, DataError, Location
from tensorspecs.datasets.findings import Findings, entry_violation
from tensorspecs.datasets.formats.minari import ALIASES
from tensorspecs.datasets.keys import entries_of, has_fixed_entries
from tensorspecs.datasets.players import UNDECLARED, Entry, is_instance, is_torchrl, play
from tensorspecs.datasets.selection import on_host
from tensorspecs.interop.forms import NoFormError
from tensorspecs.interop.gymnasium import from_gymnasium, is_space_of_strings
from tensorspecs.kinds import NonTensor, Unbounded


def check_env(
    env: Any,
    spec: TensorSpec | None = None,
    steps: int = 1000,
    seed: int = 0,
    *,
    strict: bool = False,
    finite: bool = True,
    progress: Callable[[int, int], object] | None = None,
) -> Report:
    """Play random legal actions, and check all that an environment gives against its spaces.

    Actions obey an `"action_mask"` in the info or the observation, or else the environment's
    `action_masks()`. In TorchRL the mask lies beside the action, and one of another name counts
    only if it reaches `env.rand_action`.

    Step 0 is the observation from `reset`. A batch is one long episode, with the member after the
    step in a violation's `index`.

    Args:
        env: An environment of Gymnasium, PettingZoo or TorchRL, or a batch of them. It is seeded
            and reset, and left open.
        spec: A Composite with further rules. For TorchRL it has the environment's keys. Otherwise
            it may have `observations`, `actions`, `rewards`, `terminations`, `truncations` and
            `infos`, each for all agents or by agent. It may describe one member of a batch.
        steps: How many steps to take, over as many episodes as they need.
        seed: The seed of the environment and of the actions.
        strict: Also report entries that no space or spec declares.
        finite: If false, infinity passes where the space allows it. NaN never does.
        progress: Is called after each step with the steps done and the steps in all.

    Returns:
        A report with the key, the episode, the step, the value and the bound of the first three
        faults of each kind. An error of the environment is not raised, but listed in `unread`.

    Raises:
        TypeError: If `env` is no such environment, or has a space for which there is no spec.

    Example:
        >>> import gymnasium, tensorspecs as ts
        >>> env = gymnasium.make("Pendulum-v1")
        >>> ts.check_env(env, steps=50).ok
        True
        >>> report = ts.check_env(env, ts.Composite(rewards=ts.Bounded(0, 1, ())), steps=50)
        >>> found = report.violations[0]
        >>> found.key, found.episode, found.row, found.reason
        (('rewards',), 0, 0, 'is below 0.0')
    """
    if not isinstance(steps, int) or steps < 1:
        raise SpecError(f"steps must be a whole number from 1 up, got {steps!r}")
    entries, batch = play(env, seed)
    given = _given_spec(on_host(spec), uses_aliases=not is_torchrl(env))
    check = _EnvCheck(Location(0, _name_of(env)), given, batch, strict, finite)
    coverage = Coverage()
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers go on as they would
        torch.default_generator.manual_seed(seed)
        while coverage.rows < steps:
            try:
                found = next(entries)
            except Exception as error:
                coverage.skip(check.start, f"{_cause(error)}, after {coverage.rows} steps")
                break
            if found is not None:
                check.add(found)
                continue
            coverage.rows += 1
            if progress is not None:
                progress(coverage.rows, steps)
    return check.report(coverage)


def _given_spec(spec: TensorSpec | None, uses_aliases: bool) -> TensorSpec:
    if spec is None:
        return Composite()
    if not (isinstance(spec, Composite) and has_fixed_entries(spec) and any(flat_entries(spec))):
        raise SpecError("an environment's spec must be a Composite of the entries of a step")
    _require_no_joint_rules(spec)
    if not uses_aliases:
        return spec
    entries = {ALIASES.get(name, name): part for name, part in entries_of(spec).items()}
    if len(entries) < len(entries_of(spec)):
        raise SpecError(f"the spec has one entry under two names: {list(entries_of(spec))}")
    return Composite(entries)


def _require_no_joint_rules(spec: TensorSpec | None) -> None:
    if isinstance(spec, Composite | Tuple):
        if has_new_rules(spec):
            raise SpecError(
                f"the entries of a step are checked one by one, so the rules that a "
                f"{type(spec).__name__} has across them cannot be; use a plain container"
            )
        for part in entries_of(spec).values():
            _require_no_joint_rules(part)


def _name_of(env: Any) -> str:
    if is_torchrl(env):  # it would hand other attributes on to the environments inside it
        return type(env).__name__
    if registered := getattr(env, "spec", None):
        return f"gym:{registered.id}"
    return type(env.unwrapped).__name__


def _cause(error: Exception) -> str:
    if isinstance(error, DataError):
        return str(error)
    return " ".join(f"raised {type(error).__name__}: {error!s:.200}".split())


class _EnvCheck:
    """Judges each entry by what the environment declares, and by the user's spec."""

    def __init__(
        self, start: Location, given: TensorSpec, batch: Shape, strict: bool, finite: bool
    ) -> None:
        self.start, self._given, self._batch, self._strict = start, given, batch, strict
        #: The spec that the environment declares for each key that has occurred.
        self._declared: dict[Key, TensorSpec | None] = {}
        self._by_own, self._by_given = _Judge((), strict, finite), _Judge(batch, strict, finite)

    def add(self, found: Entry) -> None:
        location, key = self.start._replace(episode=found.episode, row=found.step), found.key
        if found.declared is UNDECLARED and self._strict:
            self._by_own.note(key, "is not in the spec", location)
        given = _spec_at(self._given, key)
        if key not in self._declared:
            self._declared[key] = self._own_spec(found, has_other=given is not None)
        if (own := self._declared[key]) is not None:
            self._by_own.check(key, own, found.value, location)
            # The spec of a space of strings lets any data pass, so the space itself is asked.
            for inner in _refused_strings(found.declared, found.value, key):
                self._by_own.note(inner, "is not in its space", location)
        if given is not None:
            self._by_given.check(key, given, found.value, location)

    def _own_spec(self, found: Entry, has_other: bool) -> TensorSpec | None:
        if found.declared is None and found.key[:1] == ("rewards",) and not has_other:
            return Unbounded(self._batch, HOST, torch.float64)
        if found.declared is UNDECLARED and getattr(found.value, "dtype", None) in RANGES:
            return Unbounded((-1,) * found.value.ndim, HOST, found.value.dtype)  # to be finite
        if found.declared is None or found.declared is UNDECLARED:
            return None
        if isinstance(found.declared, TensorSpec):
            return found.declared
        try:
            spec: TensorSpec = from_gymnasium(found.declared, HOST)
        except NoFormError:
            if has_other or found.key[0] == "actions":  # which the space itself has drawn
                return None
            raise
        return spec

    def report(self, coverage: Coverage) -> Report:
        for key, _ in flat_entries(self._given):
            has_occurred = any(key[: len(seen)] == seen[: len(key)] for seen in self._declared)
            if not has_occurred and not coverage.failures:
                self._by_given.note(key, "is missing", self.start)
        own, given = (judge.findings.report(coverage) for judge in (self._by_own, self._by_given))
        # Both find a NaN, and the members of a batch that were not reset are seen twice.
        return replace(own, violations=tuple(dict.fromkeys(own.violations + given.violations)))


def _spec_at(spec: TensorSpec | None, key: Key) -> TensorSpec | None:
    """The entry of a spec at a key. A leaf on the way stands for all below it: all agents."""
    for name in key:
        if isinstance(spec, Composite):
            spec = entries_of(spec).get(name)
    return spec


def _refused_strings(space: Any, value: Any, key: Key) -> Iterator[Key]:
    """The keys at which a space of strings does not contain the value."""
    parts = getattr(space, "spaces", ())
    if isinstance(parts, Mapping) and isinstance(value, Mapping):
        for name in parts.keys() & value.keys():
            yield from _refused_strings(parts[name], value[name], (*key, name))
        return
    has_strings = is_instance(space, "gymnasium", "Space") and is_space_of_strings(space)
    if has_strings and not (isinstance(value, str) and value in space):
        yield key


class _Judge:
    """Checks values entry by entry, so that a malformed entry hides no other.

    Args:
        batch: Leading dims that a value may have beyond the shape of its spec.
        strict: Whether to report entries that the spec lacks.
        finite: Whether to report infinity that the spec allows.
    """

    def __init__(self, batch: Shape, strict: bool, finite: bool) -> None:
        self.findings, self._batch, self._strict, self._finite = Findings(), batch, strict, finite

    def note(self, key: Key, reason: str, location: Location) -> None:
        self.findings.note(entry_violation(key, reason, location.row), location)

    def check(self, key: Key, spec: TensorSpec, value: Any, location: Location) -> None:
        if value is MISSING:
            self.note(key, "is missing", location)
        elif isinstance(spec, LazyStack) and is_batched_tree(value):
            for i, pair in enumerate(zip(spec.members, value.unbind(spec.dim), strict=True)):
                self.check((*key, str(i)), *pair, location)
        elif isinstance(spec, Composite | Tuple):
            self._check_entries(key, spec, value, location)
        elif type(spec) is not NonTensor:
            try:
                chunk = self._sample(spec, value, any_dtype=key[:1] == ("rewards",)).unsqueeze(0)
            except SpecError as error:
                self.note(key, str(error), location)
                return
            batch_dims = chunk.ndim - spec.ndim if isinstance(spec, Leaf) else 1
            for name in reversed(key):
                chunk = {name: chunk}
            self.findings.check(
                Composite({key: spec}), chunk, location, batch_dims, False, self._finite
            )

    def _check_entries(self, key: Key, spec: TensorSpec, value: Any, location: Location) -> None:
        if isinstance(spec, Tuple) and isinstance(value, tuple | list | np.ndarray):
            value = {str(position): part for position, part in enumerate(value)}
        if not is_tree(value):
            expected = "tuple" if isinstance(spec, Tuple) else "mapping"
            self.note(key, f"is a {type(value).__name__}, not a {expected}", location)
            return
        entries = entries_of(spec)
        for name, entry_spec in entries.items():
            if entry_spec is not None:
                self.check((*key, name), entry_spec, entry(value, name), location)
        if self._strict and not is_batched_tree(value):  # TorchRL's specs each have only a part
            for name in set(names_of(value)) - entries.keys():
                self.note((*key, str(name)), "is not in the spec", location)

    def _sample(self, spec: TensorSpec, value: Any, any_dtype: bool) -> Any:
        """The value as a sample. An array keeps its dtype and shape, which `encode` would mend."""
        try:
            if is_batched_tree(value) or isinstance(value, Tensor):
                x = value.detach().to(HOST, spec.dtype) if any_dtype else value.detach().cpu()
            elif isinstance(spec, Leaf):
                x = _as_tensor(value, spec.dtype, any_dtype)
            else:
                x = spec.encode(value, batch_dims=0)
        except (ValueError, TypeError, KeyError) as error:
            raise SpecError(f"is a {type(value).__name__} that cannot be read: {error}") from None
        if isinstance(spec, Leaf):
            leading = tuple(x.shape[: max(x.ndim - spec.ndim, 0)])
            if leading not in ((), self._batch) or not ends_with(x.shape, spec.shape):
                raise SpecError(f"has shape {tuple(x.shape)}, not {tuple(spec.shape)}")
        return x


def _as_tensor(value: Any, dtype: torch.dtype, any_dtype: bool) -> Tensor:
    array = np.asarray(value)
    if not is_supported(array.dtype) or array.dtype.kind in "SU":
        raise SpecError("it holds no numbers")
    # As for Gymnasium, lists, Python's numbers and NumPy's integer scalars have no set dtype.
    if any_dtype or not isinstance(value, np.ndarray | np.floating):
        return exactly(as_tensor(array), dtype)
    x: Tensor = decoded(array.copy())
    return x
