"""The sizes of pointers: Categoricals with `n=-1`, which take theirs from each call."""

import math
from typing import Any

from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.call import Call
from tensorspecs.core.errors import map_entries
from tensorspecs.core.masks import as_mask, is_function
from tensorspecs.core.nested import is_tree, nest
from tensorspecs.policy.leaf_codecs import Child, Sizes


def with_sized_pointers(codec: Child, params: Any, mask: Any) -> Child:
    """The codec in which each pointer has the size that its mask or its params show.

    One whose params are a function stays without a size, until that function has been called.
    """
    if not codec.unsized_pointers():
        return codec
    return codec.sized({**codec.pointer_sizes, **_find_sizes(codec, params, mask)})


def _find_sizes(codec: Child, params: Any, mask: Any) -> Sizes:
    unsized = codec.unsized_pointers()
    if not unsized or is_function(params):
        return {}
    sizes = {}
    if is_function(mask):
        mask = None
    if codec.takes_keys:
        shares = nest(params) if is_tree(params) else {}
        calls = codec.spec._split_call(Call(mask))
        found = map_entries(
            codec.children,
            lambda name, child: _find_sizes(child, shares.get(name), calls[name].mask),
        )
        sizes = {(name, *key): n for name, inner in found.items() for key, n in inner.items()}
    else:
        flags = None if mask is None else as_mask(mask)
        if flags is None or not flags.ndim:
            flags = codec.spec._state()["mask"]
        if flags is not None:
            sizes = {(): flags.shape[-1]}
    left = [key for key in unsized if key not in sizes]
    if len(left) == 1 and params is not None and not is_tree(params):
        # It has the flat params that the other entries leave.
        known = {**codec.pointer_sizes, **sizes}
        without, with_one = (codec.sized({**known, left[0]: n}).param_dim() for n in (0, 1))
        width = math.prod(as_tensor(params).shape[-1:])
        sizes[left[0]] = max(width - without, 0) // max(with_one - without, 1)
    return sizes
