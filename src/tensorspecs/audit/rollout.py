"""Checking a live Gymnasium environment against its own spaces."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tensorspecs.audit.readers.columns import decoded, is_supported
from tensorspecs.audit.tally import Place, Tally
from tensorspecs.containers import Composite, Tuple
from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.report import Report, Violation
from tensorspecs.core.shapes import ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.gymnasium import from_gymnasium
from tensorspecs.kinds import Unbounded


def spec_of(env: Any) -> Composite:
    """The two spaces of an environment, under the keys that a Minari dataset's spec has."""
    return Composite(
        observations=from_gymnasium(env.observation_space, HOST),
        actions=from_gymnasium(env.action_space, HOST),
    )


def check_rollout(
    env: Any,
    name: str,
    spec: TensorSpec,
    *,
    steps: int,
    seed: int,
    strict: bool,
    progress: Callable[[int, int], object],
) -> Report:
    """Take random actions, and check each entry of the steps that the spec names.

    Steps are numbered as in a Minari episode: the observation from `reset` is step 0.
    """
    specs = {"rewards": Unbounded((), HOST, torch.float64), **spec._entries()}
    tally, rows = Tally(), _play(env, steps, seed)
    while True:
        try:
            episode, step, key, value = next(rows)
        except StopIteration:
            return tally.report()
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error!s:.200}".split())
            tally.skip(Place(0, name), f"raised {cause}, after {tally.rows} steps")
            return tally.report()
        place = Place(0, name, episode, step)
        for own in (key, key.removesuffix("s")):
            for path, leaf, part in _leaves((own,), specs.get(own), value, strict):
                _check(path, leaf, part, place, strict, tally)
        if key == "rewards":
            tally.rows += 1
            progress(tally.rows, steps)


def _play(env: Any, steps: int, seed: int) -> Iterator[tuple[int, int, str, Any]]:
    """The episode, the step, the name and the value of all that passes in and out."""
    env.action_space.seed(seed)
    episode, step = 0, 0
    for taken in range(steps):
        if step == 0:
            yield episode, 0, "observations", env.reset(seed=None if taken else seed)[0]
        action = env.action_space.sample()
        yield episode, step, "actions", action
        observation, reward, terminated, truncated, _ = env.step(action)
        yield episode, step + 1, "observations", observation
        yield episode, step, "rewards", reward
        episode, step = (episode + 1, 0) if terminated or truncated else (episode, step + 1)


def _leaves(
    key: Key, spec: TensorSpec | None, value: Any, strict: bool
) -> Iterator[tuple[Key, Any, Any]]:
    """The leaves of a value with their specs; in place of a spec, what is wrong with the nest."""
    if not isinstance(spec, Composite | Tuple):
        yield from [] if spec is None else [(key, spec, value)]
        return
    if isinstance(spec, Tuple) and isinstance(value, tuple | list | np.ndarray):
        value = {str(position): part for position, part in enumerate(value)}
    if not isinstance(value, Mapping):
        wanted = "tuple" if isinstance(spec, Tuple) else "mapping"
        yield key, f"is a {type(value).__name__}, not a {wanted}", None
        return
    entries = spec._entries()
    for name, inner in entries.items():
        if name in value:
            yield from _leaves((*key, name), inner, value[name], strict)
        else:
            yield (*key, name), "is missing", None
    for name in value if strict else ():
        if name not in entries:
            yield (*key, str(name)), "is not in the spec", None


def _check(key: Key, spec: Any, value: Any, place: Place, strict: bool, tally: Tally) -> None:
    try:
        if isinstance(spec, str):
            raise SpecError(spec)
        chunk = _sample(spec, value, key == ("rewards",)).unsqueeze(0)
    except SpecError as error:
        tally.note(Violation(key, (), None, str(error), 1, row=place.row), place)
        return
    for name in key[::-1]:
        chunk = {name: chunk}
    tally.check(Composite({key: spec}), chunk, place, strict)


def _sample(spec: TensorSpec, value: Any, any_dtype: bool) -> Any:
    """The value as a sample. An array keeps its dtype and shape, which `encode` would mend."""
    try:
        if not isinstance(spec, Leaf):
            return spec.encode(value)
        array = np.asarray(value)
        if not is_supported(array.dtype) or array.dtype.kind in "SU":
            raise SpecError("it holds no numbers")
        x = decoded(array.copy())
        # As for Gymnasium, lists, Python's numbers and NumPy's whole scalars have no set dtype.
        if x.shape == spec.shape and (any_dtype or not isinstance(value, np.ndarray | np.floating)):
            x = exactly(as_tensor(array), spec.dtype)
    except (ValueError, TypeError, KeyError) as error:
        raise SpecError(f"is a {type(value).__name__} that cannot be read: {error}") from None
    if x.ndim != spec.ndim or not ends_with(x.shape, spec.shape):
        raise SpecError(f"has shape {tuple(x.shape)}, not {tuple(spec.shape)}")
    return x
