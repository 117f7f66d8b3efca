"""The action masks that environments give, read leaf by leaf."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Composite, OneOf, Tuple
from tensorspecs.containers.walk import flat_entries
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import Key, SpecError, errors_at_key
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import Within
from tensorspecs.core.nested import nest
from tensorspecs.core.spec import TensorSpec
from tensorspecs.interop.forms import Array, form_of
from tensorspecs.kinds import Binary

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
    return {key: end for key, end in flat_entries(spec, _TREES) if isinstance(end, Leaf)}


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
        self._grid = self._support.categories.grid(tuple(leaf.shape))
        self._is_two_bits = isinstance(leaf, Binary) and leaf.shape == (2,)

    def read(self, mask: Any) -> Array:
        """The row of flags. An element for which none is set gets its first, as in Gymnasium."""
        if self._is_two_bits and np.shape(mask) == (2,) and np.asarray(mask).dtype != np.int8:
            raise SpecError("two flags do not say what each bit may be; give each bit a pair")
        given: Any = self._support.restrict(mask).mask
        shape = self._support.categories.mask_shape
        if given.ndim > len(shape):
            raise SpecError(f"expected one mask of shape {shape}, not a batch of them")
        row = torch.empty(self._grid.width, device=HOST)
        flags: Array = self._grid.flags(given, row).numpy().copy()
        offsets = self.offsets.ravel()
        flags[offsets[~np.logical_or.reduceat(flags, offsets)]] = True
        return flags

    def as_mask(self, flags: Tensor) -> Tensor:
        """Rows of flags, behind any leading dims, in the shape in which the leaf takes a mask."""
        return self._grid.as_mask(flags)  # type: ignore[no-any-return]


def choices_of(spec: TensorSpec) -> dict[Key, Choices]:
    """The `Choices` of each discrete leaf of an action."""
    return {
        key: Choices(leaf)
        for key, leaf in action_leaves(spec).items()
        if leaf._support_on(HOST).categories is not None
    }


def read_mask(spec: TensorSpec, choices: dict[Key, Choices], mask: Any) -> Any:
    """An environment's mask as a `mask=` for the action's spec, which always allows something."""
    shares = split_mask(spec, mask)
    for key, share in shares.items():
        with errors_at_key(*key):
            if key in choices:
                shares[key] = choices[key].as_mask(torch.from_numpy(choices[key].read(share)))
            elif not isinstance(share, (Within, Mapping)):  # the second is that of a Sequence
                raise SpecError("only categories take flags")
    return join_mask(shares)
