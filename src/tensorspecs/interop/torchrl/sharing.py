"""Under the switch: masks and bounds that stay the caller's own tensors, as TorchRL's do.

Later writes to such a tensor count, reading it gives it back, and gradients reach it.
"""

# ruff: noqa: SLF001

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.lazy_stack import LazyStack
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.edits import Edits, WritableCopy
from tensorspecs.core.fields import Field
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.params import Param
from tensorspecs.core.shape_ops import ShapeOp
from tensorspecs.core.shapes import concrete, expands_to
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.tracing import is_tracing
from tensorspecs.kinds import (
    Bounded,
    Categorical,
    ContinuousBox,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
)
from tensorspecs.kinds.discrete import Discrete
from tensorspecs.kinds.interval import Interval

L = TypeVar("L", bound=Leaf)

# Our own methods, on which their replacements build.
_INIT, _DEEP_COPY = Leaf.__init__, Leaf.__deepcopy__
_UPDATE_MASK, _ASSIGN = Discrete.update_mask, Leaf._assign
_STACK = Leaf.SPEC_HANDLED_FUNCTIONS[torch.stack]


class _SharingEdits(Edits):
    """Edits that also follow tensors which the leaf shares with its user."""

    #: By the name of its parameter, each shared tensor with the means to notice a write.
    shared: dict[str, WritableCopy]

    def are_pending(self) -> bool:
        return super().are_pending() or any(copy.is_written() for copy in self.shared.values())

    def assign(self, leaf: Leaf, field: Field, value: Any) -> None:
        self.shared.pop(field.name, None)
        super().assign(leaf, field, value)

    def lend(self, leaf: Leaf, param: Param[Any]) -> Tensor | None:
        if param.name not in self.shared:
            return super().lend(leaf, param)
        tensor = self.shared[param.name].tensor.to(leaf.device)
        if param.role == "mask":
            return tensor.expand(concrete(param.shape(leaf)))
        return tensor

    def checked_copy(self, leaf: L, without: str = "") -> L:
        return super().checked_copy(self._with_shared(leaf), without)

    def unchecked_copy(self, leaf: L) -> L:
        return super().unchecked_copy(self._with_shared(leaf))

    def _with_shared(self, leaf: L) -> L:
        result = leaf._unedited_copy()
        if not isinstance(leaf, Unbounded):  # whose bounds limit nothing
            for name, copy in self.shared.items():
                vars(result)[leaf._fields[name].slot] = copy.tensor.detach()
        return result

    def apply(self, leaf: Leaf) -> None:
        super().apply(leaf)
        vars(leaf)["_edits"] = self
        self.shared = {name: _watch(copy.tensor) for name, copy in self.shared.items()}


def _watch(tensor: Tensor) -> WritableCopy:
    with torch.inference_mode(False):
        if tensor.is_inference():  # which keeps no count of writes; a new view of its memory does
            tensor = torch.utils.dlpack.from_dlpack(tensor)
        return WritableCopy(tensor, tensor.detach().clone())


def _share(leaf: Leaf, name: str, tensor: Tensor) -> None:
    edits: Any = leaf._open_edits()
    if not isinstance(edits, _SharingEdits):
        edits.__class__, edits.shared = _SharingEdits, {}
    edits.copies.pop(name, None)
    edits.shared[name] = _watch(tensor)


def shared_tensors(leaf: Leaf) -> dict[str, Tensor]:
    """The tensors that a leaf shares, by the names of their parameters."""
    if not isinstance(leaf._edits, _SharingEdits):
        return {}
    return {name: copy.tensor for name, copy in leaf._edits.shared.items()}


# Masks


def share_mask(spec: Any, mask: Any) -> None:
    """Follow the mask that the spec has just stored, unless storing it had to convert it."""
    if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.flags.carray:
        mask = torch.from_numpy(mask)
    if is_tracing() or type(mask) is not Tensor or mask.is_meta:
        return
    if (mask.dtype, mask.device) == (torch.bool, spec.device):
        full = spec._mask_shape
        if mask.shape[-1:] != full[-1:] and mask.numel() == full[-1]:  # a board, or a column
            mask = mask.reshape(-1)
        if mask.shape[-1:] == full[-1:] and expands_to(mask.shape, concrete(full)):
            _share(spec, "mask", mask)


def _update_mask(spec: Any, mask: Any) -> None:
    """Store a mask, and follow later writes to it."""
    if isinstance(spec._edits, _SharingEdits):
        spec._edits.shared.pop("mask", None)
    _UPDATE_MASK(spec, mask)
    share_mask(spec, mask)


def _rebatch_with_mask(spec: Any, op: ShapeOp) -> Any:
    """The result of a shape operation follows a view of the mask, wherever torch gives one."""
    result = Leaf._rebatch(spec, op)
    if "mask" in shared_tensors(spec):
        share_mask(result, op.tensor(spec.mask))
    return result


def _unshared(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`to_one_hot_spec` or its inverse, whose result must not share the stored mask it is given."""

    def method(spec: Any) -> Any:
        return convert(spec).clone()

    return method


# Bounds


def bounds_of(spec: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The bounds of a Bounded as small as they broadcast, or the learned tensors themselves."""
    low, high = spec._support_on(device).bounds
    learned = _learned_bounds(spec)
    return learned.get("low", low).to(device), learned.get("high", high).to(device)


def _learned_bounds(spec: Leaf) -> dict[str, Tensor]:
    return {name: bound for name, bound in shared_tensors(spec).items() if bound.requires_grad}


def _share_learned(spec: Leaf, name: str, bound: Tensor) -> None:
    """Keep a copy of a learned bound, through which its gradient flows."""
    if spec.dtype.is_floating_point and not is_tracing():
        _share(spec, name, bound.to(spec.device, spec.dtype).expand(concrete(spec.shape)).clone())


def _bound_property(name: str) -> property:
    """`low` or `high` of a box, which shares a tensor that is assigned to it with its spec."""
    ours = getattr(ContinuousBox, name)

    def assign(box: ContinuousBox, bound: Any) -> None:
        spec = box._owner
        if not (isinstance(spec, Leaf) and isinstance(bound, Tensor)) or is_tracing():
            ours.fset(box, bound)
            return
        _share(spec, name, bound)
        spec._open_edits().unchecked = True

    return property(ours.fget, assign, doc=ours.__doc__)


def _assign_box(spec: Interval, box: ContinuousBox) -> None:
    spec.space.low, spec.space.high = box.low, box.high


def _keep_bounds(spec: Bounded, dtype: torch.dtype) -> None:
    """Leave the bounds as they read, unless a later cast to the new dtype would wrap around."""
    least, most = map(float, RANGES[dtype])
    for name, bound in {"low": spec.low, "high": spec.high}.items():
        exact = bound.detach().to(HOST, torch.float64)
        if ((least <= exact) & (exact <= most)).all():
            _share(spec, name, bound)


def _with_gradients(derive: Callable[..., Any], moves_elements: bool = False) -> Callable[..., Any]:
    """A method that derives a Bounded from another, with its learned bounds carried over."""

    def method(spec: Leaf, *arguments: Any) -> Any:
        result = derive(spec, *arguments)
        for name, bound in _learned_bounds(spec).items():
            if moves_elements:
                bound = arguments[0].tensor(bound.expand(concrete(spec.shape)))
            _share_learned(result, name, bound)
        return result

    return method


# Building, editing and copying


def _init(spec: Leaf, shape: Any, device: Any = None, dtype: Any = None, **fields: Any) -> None:
    _INIT(spec, shape, device, dtype, **fields)
    if isinstance(spec, Discrete):
        share_mask(spec, fields.get("mask"))
    elif isinstance(spec, Bounded):
        for name in ("low", "high"):
            if getattr(fields.get(name), "requires_grad", False):
                _share_learned(spec, name, fields[name])


def _assign(spec: Leaf, field: Field, value: Any) -> None:
    is_readable = not is_tracing() and spec.device.type != "meta"
    if field.name == "dtype" and isinstance(spec, Bounded) and is_readable:
        _keep_bounds(spec, field.read(value))
    _ASSIGN(spec, field, value)
    if field.name == "mask" and isinstance(spec, Discrete):
        share_mask(spec, value)


def _stack(*arguments: Any, **options: Any) -> Any:
    """Equal specs become one, which must not follow the mask of the first alone."""
    result = _STACK(*arguments, **options)
    return result if isinstance(result, LazyStack) else result.clone()


def _deep_copy(spec: Leaf, memo: dict[int, Any]) -> Leaf:
    """A copy of an environment or a module shares with its own spec what the original does."""
    result = _DEEP_COPY(spec, memo)
    for name, tensor in shared_tensors(spec).items():
        _share(result, name, deepcopy(tensor, memo) if tensor.is_leaf else tensor.clone())
    return result


ATTRIBUTES: dict[type, dict[str, Any]] = {
    Leaf: {"__init__": _init, "_assign": _assign, "__deepcopy__": _deep_copy},
    TensorSpec: {
        "SPEC_HANDLED_FUNCTIONS": TensorSpec.SPEC_HANDLED_FUNCTIONS | {torch.stack: _stack}
    },
    Interval: {"space": property(ContinuousBox._view, _assign_box)},
    Discrete: {"update_mask": _update_mask, "_rebatch": _rebatch_with_mask},
    Categorical: {"to_one_hot_spec": _unshared(Categorical.to_one_hot_spec)},
    MultiCategorical: {"to_one_hot_spec": _unshared(MultiCategorical.to_one_hot_spec)},
    OneHot: {"to_categorical_spec": _unshared(OneHot.to_categorical_spec)},
    MultiOneHot: {"to_categorical_spec": _unshared(MultiOneHot.to_categorical_spec)},
    Bounded: {
        "clone": _with_gradients(Bounded.clone),
        "_convert": _with_gradients(Bounded._convert),
        "_rebatch": _with_gradients(Bounded._rebatch, moves_elements=True),
    },
    ContinuousBox: {"low": _bound_property("low"), "high": _bound_property("high")},
}
