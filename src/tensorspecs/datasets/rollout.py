"""Checking a live Gymnasium environment against its own spaces."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tensorspecs.containers import Composite, Tuple
from tensorspecs.core.arrays import as_tensor, exactly
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.report import Report
from tensorspecs.core.shapes import ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.entries import entries_of
from tensorspecs.datasets.formats.columns import decoded, is_supported
from tensorspecs.datasets.formats.minari import ALIASES, OUTCOMES
from tensorspecs.datasets.tally import Tally, entry_violation
from tensorspecs.interop.gymnasium import from_gymnasium, is_space_of_strings
from tensorspecs.kinds import Unbounded
from tensorspecs.statistics.places import Place

STEP_KEYS = ("observations", "actions", *OUTCOMES, "infos")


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
    """Take random legal actions, and check each entry of the steps that the spec names.

    Steps are named and numbered as in a Minari episode: the observation from `reset` is step 0.
    """
    tally, start = Tally(), Place(0, name)
    specs = {key: entry for key, entry in entries_of(spec).items() if entry is not None}
    if not isinstance(spec, Composite) or not specs:
        tally.skip(start, f"has steps, so its spec must be a Composite of {', '.join(STEP_KEYS)}")
        return tally.report()
    for key in specs:
        if ALIASES.get(key, key) not in STEP_KEYS:
            tally.note(entry_violation((key,), "is missing"), start)
    specs.setdefault("rewards", Unbounded((), HOST, torch.float64))

    # The spec of a space of strings lets any data pass, so the space itself is asked.
    checks_strings = _is_spec_of(specs.get("observations"), env.observation_space)
    values = _play(env, steps, seed)
    while True:
        try:
            episode, step, step_key, value = next(values)
        except StopIteration:
            return tally.report()
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error!s:.200}".split())
            tally.skip(start, f"raised {cause}, after {tally.rows} steps")
            return tally.report()
        for key, entry_spec in specs.items():
            if ALIASES.get(key, key) == step_key:
                _check((key,), entry_spec, value, Place(0, name, episode, step), strict, tally)
        if step_key == "observations" and checks_strings:
            for path in _refused_strings(env.observation_space, value, ("observations",)):
                violation = entry_violation(path, "is not in its space", step)
                tally.note(violation, Place(0, name, episode, step))
        if step_key == "rewards":
            tally.rows += 1
            progress(tally.rows, steps)


def _play(env: Any, steps: int, seed: int) -> Iterator[tuple[int, int, str, Any]]:
    """The episode, the step, the name and the value of all that passes in and out."""
    env.action_space.seed(seed)
    generator = torch.Generator().manual_seed(seed)
    episode, step = 0, 0
    for _ in range(steps):
        if step == 0:
            observation, info = env.reset(seed=seed if episode == 0 else None)
            yield episode, 0, "observations", observation
            yield episode, 0, "infos", info
        action = _random_action(env, _action_mask(env, observation, info), generator)
        yield episode, step, "actions", action
        observation, reward, terminated, truncated, info = env.step(action)
        yield episode, step + 1, "observations", observation
        yield episode, step + 1, "infos", info
        yield episode, step, "rewards", reward
        yield episode, step, "terminations", terminated
        yield episode, step, "truncations", truncated
        step += 1
        if terminated or truncated:
            episode, step = episode + 1, 0


def _action_mask(env: Any, observation: Any, info: Any) -> Any:
    """The mask from wherever Gymnasium, PettingZoo or MaskablePPO would look for it, if any."""
    for source in (info, observation):
        if isinstance(source, Mapping) and "action_mask" in source:
            return source["action_mask"]
    try:
        method = env.get_wrapper_attr("action_masks")
    except AttributeError:
        return None
    if callable(method):
        return method()
    return None


def _random_action(env: Any, mask: Any, generator: torch.Generator) -> Any:
    """An action under a mask in Gymnasium's layout or in ours; under any other, any action."""
    space = env.action_space
    if mask is not None:
        with contextlib.suppress(Exception):  # Gymnasium refuses a mask in many ways
            return space.sample(mask)
        with contextlib.suppress(SpecError, TypeError):
            spec = from_gymnasium(space, HOST)
            return spec.to_numpy(spec.rand(mask=mask, generator=generator))
    return space.sample()


def _is_spec_of(spec: TensorSpec | None, space: Any) -> bool:
    try:
        return bool(spec == from_gymnasium(space, HOST))
    except SpecError:
        return False


def _refused_strings(space: Any, value: Any, key: Key) -> Iterator[Key]:
    """The keys at which a space of strings does not contain the value."""
    parts = getattr(space, "spaces", ())
    if isinstance(parts, Mapping) and isinstance(value, Mapping):
        for name in parts.keys() & value.keys():
            yield from _refused_strings(parts[name], value[name], (*key, name))
    elif is_space_of_strings(space) and not (isinstance(value, str) and value in space):
        yield key


def _check(
    key: Key, spec: TensorSpec, value: Any, place: Place, strict: bool, tally: Tally
) -> None:
    """Check one value, entry by entry, so that a malformed entry hides no other."""

    def note(key: Key, reason: str) -> None:
        tally.note(entry_violation(key, reason, place.row), place)

    if not isinstance(spec, Composite | Tuple):
        try:
            chunk = _sample(spec, value, key == ("rewards",)).unsqueeze(0)
        except SpecError as error:
            note(key, str(error))
            return
        for name in reversed(key):
            chunk = {name: chunk}
        tally.check(Composite({key: spec}), chunk, place, strict, 1)
        return

    if isinstance(spec, Tuple) and isinstance(value, tuple | list | np.ndarray):
        value = {str(position): part for position, part in enumerate(value)}
    if not isinstance(value, Mapping):
        expected = "tuple" if isinstance(spec, Tuple) else "mapping"
        note(key, f"is a {type(value).__name__}, not a {expected}")
        return
    entries = entries_of(spec)
    for name, entry_spec in entries.items():
        if name not in value:
            note((*key, name), "is missing")
        elif entry_spec is not None:
            _check((*key, name), entry_spec, value[name], place, strict, tally)
    if strict:
        for name in value.keys() - entries.keys():
            note((*key, str(name)), "is not in the spec")


def _sample(spec: TensorSpec, value: Any, any_dtype: bool) -> Any:
    """The value as a sample. An array keeps its dtype and shape, which `encode` would mend."""
    try:
        if not isinstance(spec, Leaf):
            return spec.encode(value)
        array = np.asarray(value)
        if not is_supported(array.dtype) or array.dtype.kind in "SU":
            raise SpecError("it holds no numbers")
        x = decoded(array.copy())
        # As for Gymnasium, lists, Python's numbers and NumPy's integer scalars have no set dtype.
        if x.shape == spec.shape and (any_dtype or not isinstance(value, np.ndarray | np.floating)):
            x = exactly(as_tensor(array), spec.dtype)
    except (ValueError, TypeError, KeyError) as error:
        raise SpecError(f"is a {type(value).__name__} that cannot be read: {error}") from None
    if x.ndim != spec.ndim or not ends_with(x.shape, spec.shape):
        raise SpecError(f"has shape {tuple(x.shape)}, not {tuple(spec.shape)}")
    return x
