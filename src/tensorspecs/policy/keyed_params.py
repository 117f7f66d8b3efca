"""Reading params that are given by key, as means and log-scales, or as functions."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorspecs.containers.dependent import TreePass, has_functions
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.dtypes import at_least_single
from tensorspecs.core.errors import SpecError, map_entries
from tensorspecs.core.masks import is_function
from tensorspecs.core.nested import is_tree, nest
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape, broadcast, common_batch, ends_with
from tensorspecs.policy.leaf_codecs import Child, Codec, has_log_scales, read_flat
from tensorspecs.policy.pointers import with_sized_pointers


def flat_params(codec: Codec[Any], params: Any, device: torch.device) -> Tensor:
    """Params in any form as one float tensor. What is not a tensor yet is put on `device`."""
    if is_tree(params):
        return _join_entries(codec, params, device)
    if _is_pair(codec, params):
        return _join_pair(codec, params, device)
    if is_function(params):
        raise SpecError("params can be a function only for an entry of a Composite or a Tuple")
    flat = read_flat(params, "params", codec.param_sizes())
    if not flat.is_floating_point():
        raise TypeError(f"params are floats, but these are {flat.dtype}; cast them")
    if not isinstance(params, Tensor):
        flat = flat.to(device)
    return flat.to(at_least_single(flat.dtype))


def read_params(codec: Child, params: Any, device: torch.device, is_first: bool = True) -> Any:
    """Params that may hold functions, as a flat tensor, a function, or a dict of such by name.

    A function of the very first entry has nothing to depend on. It is called here, as it may be all
    that shows the batch shape.
    """
    if not (has_functions(params) and isinstance(params, dict) and codec.is_product):
        return flat_params(codec, params, device)
    given, names = params_by_name(codec, params, device), list(codec.children)

    def read(name: str, child: Child) -> Any:
        share, comes_first = given[name], is_first and name == names[0]
        if not is_function(share):
            return read_params(child, share, device, comes_first)
        if not comes_first:
            return share
        share = TreePass({}).evaluate(share)
        return read_params(with_sized_pointers(child, share, None), share, device, False)

    return map_entries(codec.children, read)


def template_of(params: Any, device: torch.device) -> Tensor:
    """An empty tensor with the batch shape, dtype and device of what `read_params` gives."""
    if isinstance(params, Tensor):
        return params.new_zeros((*params.shape[:-1], 0))
    if is_function(params):
        return torch.zeros(0, dtype=torch.float32, device=device)
    parts = {name: template_of(share, device) for name, share in params.items()}
    batch = _batch_of_params(parts)
    return next(iter(parts.values())).new_zeros((*batch, 0))


def params_by_name(codec: Child, params: Any, device: torch.device) -> dict[str, Any]:
    """The params of each entry, from a mapping. An entry that takes none may be left out."""
    given, names = nest(params), list(codec.children)
    for name in given:
        if name not in codec.children:
            raise SpecError(f"the params have an entry {name!r}, but the keys are {names}")

    def look_up(name: str, child: Child) -> Any:
        if given.get(name) is not None:
            return given[name]
        if child.unsized_pointers() or child.param_dim():
            raise SpecError(f"the params lack this entry; they have {list(given)}")
        return torch.zeros(0, dtype=torch.float32, device=device)

    return map_entries(codec.children, look_up)


def _batch_of_params(parts: dict[str, Tensor]) -> Shape:
    """The shape to which the batch dims of the entries' flat params broadcast."""
    shapes = {name: tuple(part.shape[:-1]) for name, part in parts.items()}
    return common_batch(shapes, "the params' batch dims")


def _join_entries(codec: Codec[Any], params: Any, device: torch.device) -> Tensor:
    if not codec.takes_keys:
        raise SpecError(
            f"a {kind_of(codec.spec)} takes no params by key; "
            f"give one tensor with a last dim of {codec.param_dim()}"
        )
    given = params_by_name(codec, params, device)
    parts = map_entries(codec.children, lambda name, child: flat_params(child, given[name], device))
    batch = _batch_of_params(parts)
    if not parts:
        return torch.zeros(0, dtype=torch.float32, device=device)
    joined = torch.cat([part.expand(*batch, -1) for part in parts.values()], -1)
    if codec.is_product or not codec.row:
        return joined
    # The entries of a OneOf describe one element of it.
    if not ends_with(batch, codec.row):
        raise SpecError(f"the params' batch dims {tuple(batch)} do not end in {codec.row}")
    return joined.flatten(-len(codec.row) - 1)


def _is_pair(codec: Codec[Any], params: Any) -> bool:
    if not (isinstance(params, tuple) and len(params) == 2):
        return False
    if any(isinstance(item, (tuple, list)) for item in params):  # two rows of flat params
        return False
    spec = codec.spec
    if has_log_scales(spec):
        return True
    if any(getattr(item, "ndim", 0) for item in params):
        raise SpecError(f"a {kind_of(spec)} takes no pair of means and log-scales")
    return False


def _join_pair(codec: Codec[Any], pair: tuple[Any, Any], device: torch.device) -> Tensor:
    loc, log_scale = (_as_floats(item, device) for item in pair)
    row = codec.row
    try:
        shape = broadcast(broadcast(loc.shape, log_scale.shape), row)
    except SpecError:
        shape = None
    if shape is None or not ends_with(shape, row):
        raise SpecError(
            f"the means have shape {tuple(loc.shape)} and the log-scales {tuple(log_scale.shape)}, "
            f"but they must broadcast to a shape that ends in {row}"
        )
    flat_shape = (*shape[: len(shape) - len(row)], math.prod(row))
    return torch.cat([x.expand(shape).reshape(flat_shape) for x in (loc, log_scale)], -1)


def _as_floats(item: Any, device: torch.device) -> Tensor:
    if isinstance(item, (int, float)):
        return torch.full((), item, dtype=torch.get_default_dtype(), device=device)
    x: Tensor = item
    if not isinstance(item, Tensor):
        x = as_tensor(item).to(device)
    return x.to(at_least_single(x.dtype))
