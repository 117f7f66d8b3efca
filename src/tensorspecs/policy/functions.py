"""The public functions. Each checks its arguments and leaves the rest to the spec's codec."""

from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers.container import Batch, Container, S
from tensorspecs.containers.dependent import has_functions
from tensorspecs.core.action_distribution import ActionDistribution
from tensorspecs.core.arrays import as_tensor
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.masks import as_mask
from tensorspecs.core.nested import device_of
from tensorspecs.core.shapes import Shape, broadcast, concrete, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.policy.codecs import codec_of
from tensorspecs.policy.dependent import Dependent
from tensorspecs.policy.exposed import Exposed, is_in_process_group
from tensorspecs.policy.keyed_params import flat_params, read_params, template_of
from tensorspecs.policy.leaf_codecs import Codec, read_flat
from tensorspecs.policy.pointers import with_sized_pointers

if TYPE_CHECKING:
    from tensorspecs.packing import Layout, Packed

#: A spec, or the layout of one, which makes the results packed.
Described: TypeAlias = "TensorSpec | Layout"


def feature_dim(spec: Described, batch_dims: int | None = None) -> int:
    """The size of the last dim of `to_features`, which is that of a network's input.

    Args:
        spec: A spec of fixed size.
        batch_dims: How many of the spec's leading dims are batch dims, and so are not flattened:
            by default all of a container's, and none of a leaf's.

    Returns:
        The number of features: one for each number or bit, and one for each category.

    Raises:
        SpecError: If the spec has no fixed size.

    Example:
        >>> import tensorspecs as ts
        >>> ts.feature_dim(ts.Composite(move=ts.Categorical(3), position=ts.Unbounded(2)))
        5
        >>> ts.feature_dim(ts.Unbounded((8, 2)), batch_dims=1)
        2
    """
    return codec_of(spec, batch_dims).feature_dim()


def to_features(
    spec: Described,
    x: Any,
    batch_dims: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    unit: bool = False,
) -> Tensor:
    """A value as one float vector for each row, laid out as by `gymnasium.spaces.flatten`.

    Args:
        spec: A spec of fixed size.
        x: A value, behind any leading dims. The one-hot of a number that is no category is NaN.
        batch_dims: As for `feature_dim`.
        dtype: The dtype of the features, by default torch's default one.
        unit: Scale the numbers as `to_unit` does. The index of a OneOf and the characters of a Text
            then go from -1 to 1 too.

    Returns:
        A new tensor of shape `(*batch, feature_dim(spec))`, in which categories are one-hots.

    Raises:
        SpecError: If the value lacks an entry or has the wrong shape.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(3), speed=ts.Bounded(0, 9, (1,)))
        >>> value = {"move": torch.tensor(2), "speed": torch.tensor([9.0])}
        >>> ts.to_features(spec, value), ts.to_features(spec, value, unit=True)
        (tensor([0., 0., 1., 9.]), tensor([0., 0., 1., 1.]))
    """
    return codec_of(spec, batch_dims).features_of(x, dtype, unit)


@overload
def from_features(
    spec: "Layout",
    v: Any,
    batch_dims: int | None = None,
    *,
    unit: bool = False,
    mask: Any = None,
    fallback: Any = None,
) -> "Packed": ...
@overload
def from_features(
    spec: Leaf,
    v: Any,
    batch_dims: int | None = None,
    *,
    unit: bool = False,
    mask: Any = None,
    fallback: Any = None,
) -> Tensor: ...
@overload
def from_features(
    spec: Container[S],
    v: Any,
    batch_dims: int | None = None,
    *,
    unit: bool = False,
    mask: Any = None,
    fallback: Any = None,
) -> S: ...
@overload
def from_features(
    spec: Described,
    v: Any,
    batch_dims: int | None = None,
    *,
    unit: bool = False,
    mask: Any = None,
    fallback: Any = None,
) -> Any: ...
def from_features(
    spec: Described,
    v: Any,
    batch_dims: int | None = None,
    *,
    unit: bool = False,
    mask: Any = None,
    fallback: Any = None,
) -> Any:
    """The inverse of `to_features`.

    Args:
        spec: A spec of fixed size.
        v: Features of shape `(*batch, feature_dim(spec))`.
        batch_dims: As for `feature_dim`.
        unit: Whether the features are scaled, as by `to_features(..., unit=True)`.
        mask: What is allowed, as for `spec.project`.
        fallback: The value where a mask row allows nothing. Without it such a row is an error.

    Returns:
        The member that `spec.project` would give, except that a NaN stays. Among categories, the
        allowed one with the largest feature wins.

    Raises:
        SpecError: If the features have the wrong shape, or those of a discrete value have a NaN.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(3), speed=ts.Bounded(0, 9, (1,)))
        >>> value = ts.from_features(spec, torch.tensor([0.1, 0.7, 0.2, 12.0]))
        >>> value["move"], value["speed"]
        (tensor(1), tensor([9.]))
    """
    codec = codec_of(spec, batch_dims)
    v = read_flat(v, "features", codec.feature_sizes())
    _require_batch(codec, v.shape[:-1], "features", v)
    if mask is not None:
        v = _with_full_batch(v, codec, mask, "features")
    return codec.from_features(v, Call(mask, fallback), unit)


@overload
def to_unit(spec: "Layout", x: Any) -> "Packed": ...
@overload
def to_unit(spec: TensorSpec, x: Tensor) -> Tensor: ...
@overload
def to_unit(spec: TensorSpec, x: Batch) -> Batch: ...
@overload
def to_unit(spec: TensorSpec, x: dict[str, Any]) -> dict[str, Any]: ...
@overload
def to_unit(spec: TensorSpec, x: Any) -> Any: ...
def to_unit(spec: Described, x: Any) -> Any:
    """The value with every element that has two finite bounds scaled from them to -1 and 1.

    An element whose bounds are equal becomes 0. All other elements and entries stay as they are.
    A bound at the end of the range of a float dtype, int32, uint32 or int64 counts as infinite.

    Args:
        spec: The spec whose bounds to use.
        x: A value, behind any leading dims. It is not clamped.

    Returns:
        The scaled value, in which the entries of an integer Bounded are floats. A container comes
        back as a shallow copy.

    Raises:
        SpecError: If floats are given for bytes or bytes for floats, or a fraction for an integer.

    Example:
        >>> import tensorspecs as ts
        >>> ts.to_unit(ts.Bounded(0, 10, (3,)), torch.tensor([0.0, 7.5, 10.0]))
        tensor([-1.0000,  0.5000,  1.0000])
    """
    return codec_of(spec, None).to_unit(x)


@overload
def from_unit(spec: "Layout", u: Any) -> "Packed": ...
@overload
def from_unit(spec: TensorSpec, u: Tensor) -> Tensor: ...
@overload
def from_unit(spec: TensorSpec, u: Batch) -> Batch: ...
@overload
def from_unit(spec: TensorSpec, u: dict[str, Any]) -> dict[str, Any]: ...
@overload
def from_unit(spec: TensorSpec, u: Any) -> Any: ...
def from_unit(spec: Described, u: Any) -> Any:
    """The inverse of `to_unit`.

    Args:
        spec: The spec whose bounds to use.
        u: A scaled value, behind any leading dims.

    Returns:
        The value in the spec's range and dtype. What lies beyond a bound goes to that bound, and a
        NaN stays. A container comes back as a shallow copy.

    Raises:
        SpecError: If a NaN would have to become an integer.

    Example:
        >>> import tensorspecs as ts
        >>> ts.from_unit(ts.Bounded(0, 10, (3,)), torch.tensor([-1.0, 0.5, 3.0]))
        tensor([ 0.0000,  7.5000, 10.0000])
    """
    return codec_of(spec, None).from_unit(u)


def param_dim(spec: Described, batch_dims: int | None = None) -> int:
    """The size of the last dim of `distribution`'s params, which is that of a network's output.

    Args:
        spec: The spec of the actions, or its layout if they are to be packed.
        batch_dims: As for `feature_dim`.

    Returns:
        The number of params: a logit for each category or bit, and a mean and a log-scale for each
        element of a Bounded or an Unbounded.

    Raises:
        SpecError: If the spec has no distribution.

    Example:
        >>> import tensorspecs as ts
        >>> ts.param_dim(ts.Composite(move=ts.Categorical(3), aim=ts.Bounded(-1, 1, (2,))))
        7
    """
    return codec_of(spec, batch_dims).param_dim()


@overload
def distribution(
    spec: "Layout",
    params: Any,
    mask: Any = None,
    fallback: Any = None,
    batch_dims: int | None = None,
) -> "ActionDistribution[Packed]": ...
@overload
def distribution(
    spec: Leaf, params: Any, mask: Any = None, fallback: Any = None, batch_dims: int | None = None
) -> ActionDistribution[Tensor]: ...
@overload
def distribution(
    spec: Container[S],
    params: Any,
    mask: Any = None,
    fallback: Any = None,
    batch_dims: int | None = None,
) -> ActionDistribution[S]: ...
@overload
def distribution(
    spec: Described,
    params: Any,
    mask: Any = None,
    fallback: Any = None,
    batch_dims: int | None = None,
) -> ActionDistribution: ...
def distribution(
    spec: Described,
    params: Any,
    mask: Any = None,
    fallback: Any = None,
    batch_dims: int | None = None,
) -> ActionDistribution:
    """The distribution over a spec's members that a network's output describes.

    Args:
        spec: The spec of the actions, or its layout if they are to be packed.
        params: Floats of shape `(*batch, param_dim(spec))`. A Composite, a Tuple or a OneOf also
            takes a mapping with the params of each entry, in which those of a Bounded or an
            Unbounded may be a tuple `(loc, log_scale)`. A logit of `-inf` forbids its category.
            Any other param that is not finite makes a continuous action NaN. A discrete action
            then raises, on an accelerator by an assertion. A pointer, `Categorical(-1)`, has as
            many categories as its mask or its params show.
        mask: What is allowed, as for `spec.rand`. An entry's mask or params may be a function of
            the entries before it. The entropy and KL are then those of `given(action)`.
        fallback: The value that is certain where a mask row allows nothing. Without it such a row
            is an error, and finding out waits for the device.
        batch_dims: As for `feature_dim`.

    Returns:
        A torch distribution, with the further methods of `ActionDistribution`.

    Raises:
        SpecError: If the spec has no distribution, the params or the mask have the wrong shape, or
            a mask row allows nothing and there is no fallback.

    Example:
        >>> import tensorspecs as ts
        >>> policy = ts.distribution(ts.Categorical(3), torch.zeros(3), mask=[True, False, True])
        >>> policy.log_prob(torch.arange(3)).exp()
        tensor([0.5000, 0.0000, 0.5000])
    """
    if torch.is_grad_enabled() and is_in_process_group():
        return Exposed(params, partial(_distribution, spec, mask, fallback, batch_dims))
    return _distribution(spec, mask, fallback, batch_dims, params)


def _distribution(
    spec: Described, mask: Any, fallback: Any, batch_dims: int | None, params: Any
) -> ActionDistribution:
    is_flat = isinstance(params, Tensor) and params.is_floating_point() and params.ndim > 0
    if is_flat and params.element_size() < 4:
        params = as_tensor(params).float()
    whole = codec_of(spec, batch_dims)
    if isinstance(mask, np.ndarray) and mask.dtype != object:  # read once, for all that follows
        mask = as_mask(whole.spec._read_mask(mask))
    codec = with_sized_pointers(whole, params, mask)
    are_tensors = is_flat and (mask is None or isinstance(mask, Tensor))
    if not are_tensors and (has_functions(mask) or has_functions(params)):
        device = device_of(params) or HOST
        params = read_params(codec, params, device)
        template = _with_full_batch(template_of(params, device), codec, mask)
        return whole.finished(Dependent(codec, params, template, Call(mask, fallback)), template)
    if not (is_flat and params.shape[-1] == codec.param_dim()):
        params = flat_params(codec, params, device_of(params) or HOST)
    has_same_rows = isinstance(mask, Tensor) and mask.shape == params.shape
    if codec.batch_shape or not (mask is None or has_same_rows):
        params = _with_full_batch(params, codec, mask)
    return whole.finished(codec.distribution(params, Call(mask, fallback)), params)


def _with_full_batch(params: Tensor, codec: Codec[Any], mask: Any, what: str = "params") -> Tensor:
    """The params or features, expanded to the batch dims of the mask and of the spec."""
    mask_batch: Shape = ()
    if mask is not None:
        mask_batch = codec.spec._mask_batch(mask)
    given, wanted = params.shape[:-1], (*mask_batch, *concrete(codec.batch_shape))
    if given == wanted:
        return params
    try:
        batch = broadcast(given, wanted)
    except SpecError:
        source = "the mask and the spec have" if mask_batch else "the spec has"
        raise SpecError(
            f"the {what} have the batch dims {tuple(given)}, but {source} {wanted}"
        ) from None
    _require_batch(codec, batch, what, params)
    return params.expand(*batch, params.shape[-1])


def _require_batch(codec: Codec[Any], batch: Shape, what: str, flat: Tensor) -> None:
    if not ends_with(batch, codec.batch_shape):
        raise SpecError(
            f"the {what} have shape {tuple(flat.shape)}, but the dims before the last must end in "
            f"the spec's batch dims {codec.batch_shape}; batch_dims= says which those are"
        )
