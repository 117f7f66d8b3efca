"""The public functions. Each checks its arguments and leaves the rest to the spec's layout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from tensorspecs.containers.dependent import has_functions
from tensorspecs.core.arrays import as_tensor, tensor_of
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import device_of
from tensorspecs.core.shapes import Shape, broadcast, concrete, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.policy import joined_features
from tensorspecs.policy.dependent import Dependent, read_params, template_of
from tensorspecs.policy.joined import joined_distribution
from tensorspecs.policy.keyed_params import flat_params
from tensorspecs.policy.layouts import layout_of
from tensorspecs.policy.layouts.layout import Layout, read_flat


def feature_dim(spec: TensorSpec, batch_dims: int | None = None) -> int:
    """How many features `to_features` gives for each row.

    Args:
        spec: A spec of fixed size.
        batch_dims: How many of the spec's own leading dims are batch dims: by default all of a
            container's, and none of a leaf's.
    """
    return layout_of(spec, batch_dims).feature_dim()


def to_features(
    spec: TensorSpec, x: Any, batch_dims: int | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A value as one float vector for each row, laid out as by `gymnasium.spaces.flatten`.

    Args:
        spec: A spec of fixed size.
        x: A value, behind any leading dims. A number that is no category gets no one in its
            one-hot.
        batch_dims: As for `feature_dim`.
        dtype: The dtype of the features, by default torch's default one.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(3), speed=ts.Bounded(0, 9, (1,)))
        >>> ts.to_features(spec, {"move": torch.tensor(2), "speed": torch.tensor([7.0])})
        tensor([0., 0., 1., 7.])
    """
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not dtype.is_floating_point:
        raise TypeError(f"features are floats, so dtype cannot be {dtype}")
    if batch_dims is None and isinstance(spec, Leaf) and -1 not in spec.shape:
        x = tensor_of(x, spec.shape)
        return spec._support_on(x.device).to_features(x, tuple(spec.shape), dtype)
    if batch_dims is None and isinstance(spec, TensorSpec):
        features: Tensor | None = spec._shortcut(joined_features.to_features, x, dtype)
        if features is not None:
            return features
    layout = layout_of(spec, batch_dims)
    return layout.to_features(x, dtype, device_of(x) or spec.device or HOST)


def from_features(spec: TensorSpec, v: Any, batch_dims: int | None = None) -> Any:
    """The inverse of `to_features`. Any vector gives a member, as `spec.project` would.

    Args:
        spec: A spec of fixed size.
        v: Features of shape `(*batch, feature_dim(spec))`.
        batch_dims: As for `feature_dim`.
    """
    layout = layout_of(spec, batch_dims)
    v = read_flat(v, "features", layout.feature_sizes())
    _require_batch(layout, v.shape[:-1], "features", v)
    return layout.from_features(v)


def to_unit(spec: TensorSpec, x: Any) -> Any:
    """The value with every element that has two finite bounds scaled from them to -1 and 1.

    An element whose bounds are equal becomes 0. All other elements and entries stay as they are.
    A bound at the end of the range of a float dtype, int32, uint32 or int64 counts as infinite.

    Example:
        >>> import tensorspecs as ts
        >>> ts.to_unit(ts.Bounded(0, 10, (3,)), torch.tensor([0.0, 7.5, 10.0]))
        tensor([-1.0000,  0.5000,  1.0000])
    """
    scaled = spec._shortcut(joined_features.to_unit, x) if isinstance(spec, TensorSpec) else None
    return layout_of(spec, 0).to_unit(x) if scaled is None else scaled


def from_unit(spec: TensorSpec, u: Any) -> Any:
    """The inverse of `to_unit`. What lies beyond a bound goes to that bound."""
    return layout_of(spec, 0).from_unit(u)


def param_dim(spec: TensorSpec, batch_dims: int | None = None) -> int:
    """How many params `distribution` takes for each row. `batch_dims` is as for `feature_dim`."""
    return layout_of(spec, batch_dims).param_dim()


def distribution(
    spec: TensorSpec,
    params: Any,
    mask: Any = None,
    fallback: Any = None,
    batch_dims: int | None = None,
) -> Distribution:
    """The distribution over a spec's members that a network's output describes.

    It has `sample`, `mode`, `log_prob` and `entropy`, has `rsample` if the spec is continuous, and
    works with `torch.distributions.kl_divergence`. Each row of the batch is one event. That of a
    tree has `log_probs`, and gives its parts by key, which have `probs` and `logits`, or `loc` and
    `scale`.

    Args:
        spec: The spec of the samples.
        params: Floats of shape `(*batch, param_dim(spec))`, or for a tree a mapping with the params
            of each entry, which for a Bounded or an Unbounded may be a tuple `(loc, log_scale)`.
            A logit of `-inf` forbids its category.
            Any other param that is not finite makes a continuous action NaN. A discrete action
            then raises or, where looking would wait for the device, has a NaN log-probability.
        mask: What is allowed, as for `spec.rand`. An entry's mask or params may be a function of
            the entries before it; the entropy and KL are then those of `given(action)`.
        fallback: The value that is certain where a mask row allows nothing. Without it such a row
            is an error, and finding out waits for the device.
        batch_dims: As for `feature_dim`.

    Example:
        >>> import tensorspecs as ts
        >>> policy = ts.distribution(ts.Categorical(3), torch.zeros(3), mask=[True, False, True])
        >>> policy.log_prob(torch.arange(3)).exp()
        tensor([0.5000, 0.0000, 0.5000])
    """
    is_usual = isinstance(params, Tensor) and params.is_floating_point() and params.ndim > 0
    if is_usual and params.element_size() < 4:
        params = as_tensor(params).float()
    if isinstance(mask, np.ndarray) and mask.dtype != object:  # read once, for all that follows
        mask = as_tensor(mask)
    if is_usual and batch_dims is None:
        quick = _quick_distribution(spec, params, mask, fallback)
        if quick is not None:
            return quick
    if isinstance(params, tuple):  # rows of flat params; only in a mapping is it a pair
        params = list(params)
    layout = layout_of(spec, batch_dims)
    is_plain = is_usual and (mask is None or isinstance(mask, Tensor))
    if not is_plain and (has_functions(mask) or has_functions(params)):
        device = device_of(params) or HOST
        params = read_params(layout, params, device)
        template = _with_full_batch(template_of(params, device), layout, mask)
        return Dependent(layout, params, template, Call(mask, fallback))
    if not (is_usual and params.shape[-1] == layout.param_dim()):
        params = flat_params(layout, params, device_of(params) or HOST)
    if mask is not None or layout.batch_shape:
        params = _with_full_batch(params, layout, mask)
    return layout.distribution(params, Call(mask, fallback))


def _quick_distribution(spec: Any, params: Tensor, mask: Any, fallback: Any) -> Distribution | None:
    """`distribution` without a layout, if flat params and the mask fit as they are."""
    if not isinstance(spec, Leaf):
        if not isinstance(spec, TensorSpec):
            return None
        return spec._shortcut(joined_distribution, spec, params, mask, fallback)  # type: ignore[no-any-return]
    support, row = spec._support_on(params.device), tuple(spec.shape)
    if -1 in row or params.shape[-1] != support.param_dim(row):
        return None
    if mask is not None:
        categories = support.categories
        is_flat = isinstance(mask, Tensor) and mask.shape == params.shape
        if not (is_flat and categories is not None and len(categories.mask_shape) == 1):
            return None
        support = support.restrict(mask)
    return support.distribution(params, row, Call(mask, fallback))


def _with_full_batch(params: Tensor, layout: Layout[Any], mask: Any) -> Tensor:
    """The params, expanded to the batch dims of the mask and of the spec."""
    mask_batch = () if mask is None else layout.spec._mask_batch(mask)
    given, wanted = params.shape[:-1], (*mask_batch, *concrete(layout.batch_shape))
    if given == wanted:
        return params
    try:
        batch = broadcast(given, wanted)
    except SpecError:
        source = "the mask and the spec have" if mask_batch else "the spec has"
        raise SpecError(
            f"the params have the batch dims {tuple(given)}, but {source} {wanted}"
        ) from None
    _require_batch(layout, batch, "params", params)
    return params.expand(*batch, params.shape[-1])


def _require_batch(layout: Layout[Any], batch: Shape, what: str, flat: Tensor) -> None:
    if not ends_with(batch, layout.batch_shape):
        raise SpecError(
            f"the {what} have shape {tuple(flat.shape)}, but the dims before the last must end in "
            f"the spec's batch dims {layout.batch_shape}; batch_dims= says which those are"
        )
