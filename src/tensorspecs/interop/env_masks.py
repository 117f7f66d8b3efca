"""The action masks that environments give, read leaf by leaf."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Composite, OneOf, Tuple
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import nest
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import Array, errors_at_key, form_of

MASK = "action_mask"
#: The containers of a fixed size. Their mask is a mapping by key.
_TREES = (Composite, Tuple, OneOf)


def mask_in(info: Any, observation: Any) -> Any:
    """The mask from where Gymnasium and PettingZoo keep it, if there is one."""
    for source in (info, observation):
        if isinstance(source, Mapping) and source.get(MASK) is not None:
            return source[MASK]
    return None


def asked_mask(env: Any) -> Any:
    """The mask from the method that MaskablePPO calls, if there is one."""
    try:
        method = env.get_wrapper_attr("action_masks")
    except AttributeError:
        return None
    return method() if callable(method) else None


def action_leaves(spec: TensorSpec) -> dict[Key, Leaf]:
    """The leaves of an action that a mask can name, among which is the index of a OneOf."""
    if isinstance(spec, Leaf):
        return {(): spec}
    if not isinstance(spec, _TREES):
        return {}
    return {
        (name, *key): leaf
        for name, child in spec._entries().items()
        if child is not None
        for key, leaf in action_leaves(child).items()
    }


def split_mask(spec: TensorSpec, mask: Any) -> dict[Key, Any]:
    """The share of each leaf that has one, from a mask in any form that the spec takes."""
    if mask is None:
        return {}
    if not isinstance(spec, _TREES):
        return {(): mask}
    shares: dict[Key, Any] = {}
    children = spec._entries()
    for name, call in spec._split_call(Call(mask)).items():
        if (child := children[name]) is not None:
            with errors_at_key(name):
                shares |= {(name, *key): x for key, x in split_mask(child, call.mask).items()}
    return shares


def join_mask(shares: dict[Key, Any]) -> Any:
    """The inverse of `split_mask`."""
    if () in shares:
        return shares[()]
    return nest(shares) or None


class Choices:
    """The categories of a discrete leaf on the host, with a flag for each in one row.

    Attributes:
        first: Each element's first category.
        counts: How many categories each element has.
        offsets: Where in the row each element's flags begin.
    """

    def __init__(self, leaf: Leaf) -> None:
        form = form_of(leaf, widen=True)
        assert form is not None
        self.first, last = (end.astype(np.int64) for end in form.full_bounds())
        self.counts = np.asarray(last - self.first + 1)
        self.offsets = np.cumsum(self.counts).reshape(form.shape) - self.counts
        self._support = leaf._support_on(HOST)
        # In the leaf's own mask, a row with fewer categories than another ends in unused flags.
        *rows, width = self._support.categories.mask_shape
        self._in_use = np.arange(width) < self.counts.reshape(*rows, -1).sum(-1, keepdims=True)

    def read(self, mask: Any) -> Array:
        """The row of flags. An element for which none is set gets its first, as in Gymnasium."""
        given = self._support.restrict(mask).mask
        assert given is not None
        shape = self._in_use.shape
        if given.ndim > len(shape):
            raise SpecError(f"expected one mask of shape {shape}, not a batch of them")
        flags: Array = np.broadcast_to(given.numpy(), shape)[self._in_use]
        offsets = self.offsets.ravel()
        flags[offsets[~np.logical_or.reduceat(flags, offsets)]] = True
        return flags

    def as_mask(self, flags: Tensor) -> Tensor:
        """Rows of flags, behind any leading dims, in the shape in which the leaf takes a mask."""
        shape = (*flags.shape[:-1], *self._in_use.shape)
        if self._in_use.all():
            return flags.reshape(shape)
        in_use = torch.from_numpy(self._in_use).to(flags.device)
        return flags.new_zeros(shape).masked_scatter(in_use, flags)


def choices_of(spec: TensorSpec) -> dict[Key, Choices]:
    """The `Choices` of each discrete leaf of an action."""
    return {
        key: Choices(leaf)
        for key, leaf in action_leaves(spec).items()
        if leaf._support_on(HOST).categories is not None
    }
