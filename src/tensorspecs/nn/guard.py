"""The last module before the motors."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from tensorspecs.containers import Composite, Tuple
from tensorspecs.containers.container import descendants
from tensorspecs.containers.walk import leaves, map_leaves, paths_to
from tensorspecs.core.arrays import nudged, tensor_of
from tensorspecs.core.devices import HOST, widest_float
from tensorspecs.core.errors import Key, SpecError, assert_none, errors_at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import nest
from tensorspecs.core.overrides import has_new_rules
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import align, drop_last, expands_to
from tensorspecs.core.tracing import is_symbolic, is_tracing
from tensorspecs.kinds.interval import Interval
from tensorspecs.nn.spec_module import Constant, Convert, Kind, SpecModule

_COUNTED = ("nan", "bounds", "step")
_BAD_STATE = "the state{} is not finite, so no command is safe"


class Guard(SpecModule[Kind]):
    """Makes a command that lies within the bounds, and within `max_step` of the robot's state.

    Where both cannot hold, as the robot stands outside its bounds, it steps towards them by
    `max_step`. A row whose action has a NaN or an infinity holds the whole pose. Rounding never
    breaks a limit, in any float dtype, and a cast of the model leaves the limits as they are.

    Args:
        spec: A Bounded or an Unbounded of floats, or a Composite or a Tuple of such. Its elements
            are positions, in the units of the state. Leading dims, and a container's own, are rows.
        max_step: How far a command may be from the state: a number, or one for each element. For
            a container, a number or a mapping by key. By default any distance.

    Example:
        >>> import tensorspecs as ts
        >>> guard = ts.nn.Guard(ts.Bounded(-1, 1, (2,)), max_step=0.25)
        >>> state = torch.tensor([0.0, 0.875])
        >>> guard(torch.tensor([0.5, 9.0]), state), guard(torch.tensor([0.0, torch.nan]), state)
        (tensor([0.2500, 1.0000]), tensor([0.0000, 0.8750]))
        >>> guard.counts
        {'nan': 1, 'bounds': 1, 'step': 1}
    """

    _counts: Tensor

    _spec_dtypes = ()

    def __init__(self, spec: Kind, max_step: Any = None) -> None:
        super().__init__(spec)
        for part in (self._plain_spec, *descendants(self._plain_spec)):
            is_floats = isinstance(part, Interval) and part.dtype.is_floating_point
            if has_new_rules(part) or not (is_floats or type(part) in (Composite, Tuple)):
                raise SpecError(
                    f"a Guard cannot keep the rules of a {kind_of(part)} of {part.dtype}; "
                    "give it only the positions, as floats"
                )
        self._max_step = _plain(max_step)
        device = next((leaf.spec.device for leaf in leaves(self._plain_spec, 0)), HOST)
        self._start_counting(device)
        self._prepare()

    def _start_counting(self, device: torch.device | None) -> None:
        with torch.inference_mode(False):  # whose tensors nothing else may write to
            counts = torch.zeros(len(_COUNTED), dtype=torch.int64, device=device or HOST)
        self.register_buffer("_counts", counts, persistent=False)

    def _apply(self, fn: Convert, recurse: bool = True) -> Self:
        counts = self._counts
        super()._apply(fn, recurse)
        self._start_counting(self._counts.device)
        if not counts.is_meta:  # `to_empty` would leave any numbers there
            self._counts.copy_(counts)
        return self

    def _prepare(self) -> None:
        self._steps: dict[Key, Constant] = {}
        specs = {leaf.key: leaf.spec for leaf in leaves(self._plain_spec, 0)}
        if not specs:
            raise SpecError("the spec has no element to guard")
        for key, leaf in specs.items():
            with errors_at_key(*key):
                self._steps[key] = Constant(_step_of(self._max_step, key, leaf))
        self._paths = paths_to(specs)

    @property
    def counts(self) -> dict[str, int]:
        """How many rows were held for a `"nan"`, or limited by the `"bounds"` or by the `"step"`.

        Reading them waits for the device. An exported or traced guard does not count.
        """
        return dict(zip(_COUNTED, self._counts.tolist(), strict=True))

    def forward(self, action: Any, state: Any) -> Any:
        """The command for an action, without waiting for the device.

        Args:
            action: The positions that the policy asks for, behind any leading dims.
            state: The measured positions, in the same shape.

        Returns:
            The command, in the wider of the two dtypes.

        Raises:
            SpecError: If the state is not finite, the shapes differ, or the dtype has no value
                within the bounds. An accelerator asserts instead, and so fails at a later call.

        Example:
            >>> import tensorspecs as ts
            >>> guard = ts.nn.Guard(ts.Bounded(0, 1, (1,)), max_step=0.5)
            >>> guard(torch.tensor([1.0]), state=torch.tensor([3.0]))
            tensor([2.5000])
        """
        spec, actions, states = self._plain_spec, self._read(action), self._read(state)
        given = (*actions.values(), *states.values())
        batches = [tuple(drop_last(x.shape, leaf.ndim)) for leaf, x in given]
        if any(batch != batches[0] for batch in batches):
            raise SpecError(f"the action and the state differ in their leading dims: {batches}")
        # Each agent or environment of a Composite's own dims is a row of its own.
        row_dims = len(batches[0]) + (spec.ndim if spec.domain == "composite" else 0)

        def in_any(flags: list[Tensor]) -> Tensor:
            return reduce(torch.logical_or, [x[..., None].flatten(row_dims).any(-1) for x in flags])

        holds = in_any([~_is_finite(x) for _, x in actions.values()])
        nothing = _require_none(in_any([~_is_finite(x) for _, x in states.values()]))
        commands, beyond, too_far = {}, [], []
        for key, (leaf, x) in actions.items():
            pose = states[key][1]
            dtype = torch.promote_types(x.dtype, pose.dtype)
            pose, held = pose.to(dtype), align(holds, x.ndim)
            wanted = torch.where(held, pose, x.to(dtype))
            allowed = _within_bounds(wanted, leaf)
            command = _within_step(allowed, pose, self._steps[key].on(x.device))
            beyond.append(allowed != wanted)
            too_far.append(command != allowed)
            command = torch.where(held, pose, command)
            commands[key] = command if nothing is None else command + nothing.to(dtype)
        if not is_tracing() or (is_compiling() and not is_exporting()):
            rows = torch.stack([holds, in_any(beyond) & ~holds, in_any(too_far) & ~holds])
            self._counts += rows.reshape(len(_COUNTED), -1).sum(1).to(self._counts.device)
        return map_leaves(spec, action, lambda key, *_: commands[key], self._paths)

    def _read(self, value: Any) -> dict[Key, tuple[Leaf, Tensor]]:
        found = {}

        def collect(key: Key, leaf: Leaf, x: Any, _: "Tensor | None") -> Any:
            tensor = tensor_of(x, leaf.shape)
            if not tensor.is_floating_point():
                raise SpecError(f"a Guard takes floats, got {tensor.dtype}")
            found[key] = leaf, tensor
            return x

        map_leaves(self._plain_spec, value, collect, self._paths)
        return found

    def _leave_meta(self, weights: list[Any]) -> None:
        super()._leave_meta(weights)
        if self._counts.is_meta:
            self._start_counting(self._plain_spec.device)

    def _options(self) -> dict[str, Any]:
        return {"max_step": self._max_step}

    def _take_options(self, stored: dict[str, Any]) -> None:
        self._max_step = self._agreed("max_step", self._max_step, _plain(stored.get("max_step")))
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_steps"], state["_paths"]
        return state

    def _restore(self, version: int) -> None:
        self._prepare()


def _plain(max_step: Any) -> Any:
    """`max_step` as nested dicts, lists and strings, since JSON has no infinity."""
    if isinstance(max_step, Mapping):
        return {name: _plain(inner) for name, inner in nest(dict(max_step)).items()}
    if isinstance(max_step, Tensor):
        max_step = max_step.detach().to(HOST, torch.float64)
    return None if max_step is None else np.asarray(max_step, np.float64).astype(str).tolist()


def _step_of(max_step: Any, key: Key, leaf: Leaf) -> Any:
    """The part of `max_step` for one leaf, as numbers."""
    for name in key:
        if isinstance(max_step, dict):
            if name not in max_step:
                raise SpecError(f"max_step has only {list(max_step)}; give math.inf for no limit")
            max_step = max_step[name]
    if isinstance(max_step, dict):
        raise SpecError("max_step is a number, or one for each element in their order")
    step = np.asarray(math.inf if max_step is None else max_step, np.float64)
    if not expands_to(step.shape, leaf.shape):
        raise SpecError(f"max_step has shape {step.shape}, but the spec {tuple(leaf.shape)}")
    if not (step >= 0).all():
        raise SpecError(f"max_step may not be negative or NaN, got {step.tolist()}")
    return step.tolist()


def _is_finite(x: Tensor) -> Tensor:
    return x.abs() < math.inf  # ONNX has no test for infinity in every dtype


def _require_none(bad: Tensor) -> Tensor | None:
    """Raise for a bad state. For a tracer, give a zero to add, which raises in the traced code."""
    if is_symbolic() or not is_tracing():
        assert_none(bad, _BAD_STATE)
    if not is_tracing():
        return None
    # ONNX and `torch.jit.trace` drop assertions, but an index out of range stops them.
    return torch.zeros(1, device=bad.device).index_select(0, bad.any().long()[None])[0]


def _within_bounds(x: Tensor, leaf: Leaf) -> Tensor:
    """The nearest values of the same dtype within the bounds."""
    support: Any = leaf._support_on(x.device)
    low, high = (bound.to(widest_float(x.device)) for bound in support.bounds)
    rounded = torch.minimum(torch.maximum(x.to(low.dtype), low), high).to(x.dtype)
    wide = rounded.to(low.dtype)
    inside = nudged(rounded, wide > high, wide < low)
    if x.dtype is not leaf.dtype:
        wide = inside.to(low.dtype)
        assert_none(~((wide >= low) & (wide <= high)), "the dtype has no value within the bounds{}")
    return inside


def _within_step(x: Tensor, state: Tensor, step: Tensor) -> Tensor:
    """The nearest values of the same dtype within a step of the state."""
    start = state.to(step.dtype)
    rounded = torch.minimum(torch.maximum(x.to(step.dtype), start - step), start + step).to(x.dtype)
    distance = rounded.to(step.dtype) - start
    return nudged(rounded, distance > step, distance < -step)
