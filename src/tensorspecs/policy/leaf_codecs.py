"""What a codec answers, and the codecs of leaves and of strings."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorspecs.containers import Choice
from tensorspecs.containers.container import project_child
from tensorspecs.core.arrays import as_tensor, has_nan, tensor_of
from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.distribution import SpecDistribution
from tensorspecs.core.dtypes import INTEGER_RANGES, at_least_single, dtype_name, saturate
from tensorspecs.core.errors import Key, SpecError, assert_none, dotted, map_entries
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.nested import device_of, is_non_tensor, tensors_of
from tensorspecs.core.overrides import has_new_rules, has_overridden, nearest_member
from tensorspecs.core.printing import kind_of
from tensorspecs.core.shapes import Shape, ends_with
from tensorspecs.core.spec import TensorSpec
from tensorspecs.core.support import Support
from tensorspecs.core.tracing import is_readable
from tensorspecs.kinds import Text
from tensorspecs.kinds.interval import Interval
from tensorspecs.kinds.non_tensor import payloads, wrap_all
from tensorspecs.supports.masked import Masked
from tensorspecs.supports.numbers import Numbers

S = TypeVar("S", bound=TensorSpec)

#: How much of a flat vector each key takes.
Sizes = dict[Key, int]


def read_flat(given: Any, what: str, sizes: Sizes) -> Tensor:
    """A tensor whose last dim has room for exactly the given sizes."""
    flat, total = as_tensor(given), sum(sizes.values())
    if not flat.ndim or flat.shape[-1] != total:
        needed = str(total)
        parts = [f"{dotted(key)}: {size}" for key, size in sizes.items() if key]
        if parts:
            needed += f" ({', '.join(parts)})"
        raise SpecError(
            f"the {what} have shape {tuple(flat.shape)}, but the spec needs a last dim of {needed}"
        )
    return flat


def refuse_nan(x: Tensor) -> None:
    """Raise for a NaN that is about to become an ordinary value."""
    assert_none(x.isnan(), "the input{} is NaN, which gives no value; has the network diverged?")


def nearest_allowed(spec: TensorSpec, x: Any, call: Call) -> Any:
    """The nearest member under a call's mask, which also obeys the rules of a subclass."""
    if call.fallback is not None:
        return project_child(spec, x, call)
    return nearest_member(spec, x) if call.mask is None else spec.project(x, mask=call.mask)


def index_to_unit(index: Tensor, last: int) -> Tensor:
    """A number from 0 to `last` as a feature from -1 to 1."""
    return (2 * index.long() - last) / max(last, 1)


def index_from_unit(feature: Tensor, last: int) -> Tensor:
    """The inverse of `index_to_unit`, before rounding."""
    return (feature.to(at_least_single(feature.dtype)) + 1) * (last / 2)


def scaled_widths(leaf: Leaf) -> Tensor:
    """How wide the range of each element is, or NaN if `to_unit` leaves it beyond -1 and 1."""
    support = leaf._support_on(HOST)
    box = support.envelope()
    if box is None:
        return torch.full(support.sample_shape, math.nan, device=HOST)
    low, high = (
        torch.as_tensor(end, dtype=torch.float64, device=HOST).expand(support.sample_shape)
        for end in (box.low, box.high)
    )
    least, most = (support.to_unit(saturate(end, leaf.dtype)).double() for end in (low, high))
    return torch.where((least >= -1) & (most <= 1), high - low, math.nan)


def has_log_scales(spec: TensorSpec) -> bool:
    """Whether the spec is a leaf whose params are all its means, followed by all log-scales."""
    return isinstance(spec, Interval) and not has_overridden(spec, "_param_dim", "_distribution")


class Codec(Generic[S]):
    """Translates between a spec's values and the flat vectors of a network.

    By default a tensor's elements are its features, nothing is scaled, and there is no
    distribution.

    Args:
        spec: The spec.
        batch_dims: How many of its leading dims are batch dims.
        codec_of: Gives the codec of a child.
    """

    #: Whether it is that of a Composite or a Tuple, whose entries lie side by side.
    is_product = False
    #: Whether params may be given by key.
    takes_keys = False

    def __init__(
        self, spec: S, batch_dims: int, codec_of: Callable[[TensorSpec, int], "Codec[Any]"]
    ) -> None:
        self.spec, self.batch_dims, self.codec_of = spec, batch_dims, codec_of
        #: The spec's batch dims.
        self.batch_shape = tuple(spec.shape[:batch_dims])
        #: The number of categories that this call gives to pointers, by their keys.
        self.pointer_sizes: Sizes = {}

    def sized(self, pointer_sizes: Sizes) -> "Codec[Any]":
        """A codec of the same spec, whose pointers have these sizes."""
        codec = self.codec_of(self.spec, self.batch_dims)
        codec.pointer_sizes = pointer_sizes
        return codec

    def unsized_pointers(self) -> list[Key]:
        """The keys of the Categoricals with `n=-1` that have no size yet."""
        return []

    def _codec_at(self, key: Key, spec: TensorSpec, batch_dims: int) -> "Codec[Any]":
        """The codec of a part of the spec."""
        codec, depth = self.codec_of(spec, batch_dims), len(key)
        for pointer, size in self.pointer_sizes.items():
            if pointer[:depth] == key:
                codec.pointer_sizes[pointer[depth:]] = size
        return codec

    @property
    def children(self) -> "dict[str, Codec[Any]]":
        """The codec of each entry."""
        return {}

    @property
    def row(self) -> Shape:
        """The spec's other dims, which are flattened."""
        row = tuple(self.spec.shape[self.batch_dims :])
        if -1 in row:
            raise SpecError(
                f"the shape {tuple(self.spec.shape)} is dynamic, so it has no fixed size; "
                "give the dim a size, or count it among the batch_dims"
            )
        return row

    def feature_dim(self) -> int:
        first: TensorSpec = self.spec
        while isinstance(first, Choice):
            first = first.choices[0]
        if first.dtype is None or first.domain == "composite":
            raise self._lacks("fixed size")
        return math.prod(self.row)

    def feature_sizes(self) -> Sizes:
        return {(): self.feature_dim()}

    def features_of(self, value: Any, dtype: torch.dtype | None, unit: bool) -> Tensor:
        """`to_features` with the arguments of the public function."""
        if dtype is None:
            dtype = torch.get_default_dtype()
        if not dtype.is_floating_point:
            raise TypeError(f"features are floats, so dtype cannot be {dtype}")
        return self.to_features(value, dtype, self.device_for(value), unit)

    def device_for(self, value: Any) -> torch.device:
        """Where the features of a value belong."""
        return device_of(value) or self.spec.device or HOST

    def to_features(
        self, value: Any, dtype: torch.dtype, device: torch.device, unit: bool
    ) -> Tensor:
        """The features of a value; on `device` if it holds no tensor."""
        width, x = self.feature_dim(), tensor_of(value, self.spec.shape)
        features = x.clone() if x.dtype is dtype else saturate(x, dtype)
        return features.reshape(*x.shape[: x.ndim - len(self.row)], width)

    def from_features(self, features: Tensor, call: Call, unit: bool) -> Any:
        """The member that features describe, among those that the call's mask allows."""
        x = features.reshape((*features.shape[:-1], *self.row))
        return self._showing_nan(self._new_member(x, call), x)

    def _new_member(self, x: Tensor, call: Call) -> Any:
        """The nearest member, in a tensor of its own."""
        member = nearest_allowed(self.spec, x, call)
        return x.clone() if member is x else member

    def to_unit(self, value: Any) -> Any:
        return value

    def from_unit(self, value: Any) -> Any:
        return value

    def param_dim(self) -> int:
        raise self._lacks("distribution")

    def param_sizes(self) -> Sizes:
        return {(): self.param_dim()}

    def param_shares(self, params: Tensor) -> dict[str, Tensor]:
        """The flat params of each entry."""
        return self._divide(params, lambda child: child.param_dim())

    def _divide(self, flat: Tensor, width: "Callable[[Codec[Any]], int]") -> dict[str, Tensor]:
        widths = map_entries(self.children, lambda _, child: width(child))
        if not widths:
            return {}
        return dict(zip(widths, flat.split(list(widths.values()), -1), strict=True))

    def find_log_scales(self) -> list[bool]:
        """For each of the flat params, whether it is a log-scale."""
        width = self.param_dim()
        if has_log_scales(self.spec):
            return [False] * (width // 2) + [True] * (width // 2)
        return [False] * width

    def distribution(self, params: Tensor, call: Call) -> SpecDistribution:
        """The distribution for params that have the full batch shape."""
        raise self._lacks("distribution")

    def finished(self, distribution: SpecDistribution, params: Tensor) -> SpecDistribution:
        """The distribution of the whole spec, as the caller gets it."""
        return distribution

    def _lacks(self, what: str) -> SpecError:
        return SpecError(
            f"a {kind_of(self.spec)} has no {what}; leave it out of the spec, "
            "or describe it with a kind that has one"
        )

    def _showing_nan(self, member: Tensor, source: Tensor) -> Tensor:
        """The member, with NaN in each value that was made from one. Projection has hidden it.

        `source` has the numbers of one value after another. A discrete value cannot hold a NaN, so
        for that it is an error.
        """
        if not source.is_floating_point() or not member.numel():
            return member
        if is_readable(source) and not has_nan(source):
            return member
        if self.spec.domain == "discrete" or not member.is_floating_point():
            refuse_nan(source)
            return member
        event_dims = self.spec._event_dims
        values = member.shape[: member.ndim - event_dims]
        is_nan = source.isnan().reshape(*values, -1).any(-1)
        return member.masked_fill(is_nan.reshape((*values, *[1] * event_dims)), math.nan)

    def _through_override(self, value: Any, call: Call) -> Any:
        """A container's value, made of members, as its subclass would project it."""
        if not has_overridden(self.spec, "project"):
            return value
        for x in tensors_of(value):
            refuse_nan(x)
        return nearest_allowed(self.spec, value, call)

    def require_plain_rules(self) -> None:
        """Refuse to draw the parts of a container whose subclass has rules across them."""
        if has_new_rules(self.spec):
            raise SpecError(
                f"this {kind_of(self.spec)} has rules of its own, which a distribution of its "
                "parts could break; put them in a Leaf with the hook _distribution"
            )


#: The codec of a spec of any kind.
Child = Codec[Any]


class LeafCodec(Codec[Leaf]):
    """Leaves everything to the leaf's support."""

    def feature_dim(self) -> int:
        return self.spec._support_on(HOST).feature_dim(self.row)

    def to_features(
        self, value: Any, dtype: torch.dtype, device: torch.device, unit: bool
    ) -> Tensor:
        x = tensor_of(value, self.spec.shape)
        support = self.spec._support_on(x.device)
        return support.to_features(support.to_unit(x) if unit else x, self.row, dtype)

    def from_features(self, features: Tensor, call: Call, unit: bool) -> Any:
        support = self.spec._support_on(features.device)
        allowed = support if call.mask is None else support.restrict(call.mask)
        x = allowed.from_features(features, self.row)
        if unit:
            x = support.from_unit(x)
        return self._showing_nan(self._new_member(x, call), features)

    def to_unit(self, value: Any) -> Any:
        return self.spec._support_on(device_of(value) or HOST).to_unit(value)

    def from_unit(self, value: Any) -> Any:
        x = self.spec._support_on(device_of(value) or HOST).from_unit(value)
        if x is value:
            return x
        return self._showing_nan(x, as_tensor(value))

    def unsized_pointers(self) -> list[Key]:
        support = self.spec._support_on(HOST)
        is_pointer = type(support) in (Numbers, Masked) and support.categories.summary.fewest < 0
        return [()] if is_pointer and not self.pointer_sizes else []

    def _sized_support(self, device: torch.device) -> Support:
        support = self.spec._support_on(device)
        if not self.pointer_sizes:
            return support
        size = int(self.pointer_sizes[()])  # a traced size is fixed
        support.categories.check_width(size)
        sized = Numbers(self.spec, device, size, support.categories.starts)
        return sized if support.mask is None else sized.restrict(support.mask)

    def param_dim(self) -> int:
        return self._sized_support(HOST).param_dim(self.row)

    def distribution(self, params: Tensor, call: Call) -> SpecDistribution:
        if self.pointer_sizes.get(()) == 0:  # a pointer at an empty list: one forbidden category
            params = params.new_zeros((*params.shape[:-1], math.prod(self.row)))
            nothing = params.new_zeros(1, dtype=torch.bool)
            return self.sized({(): 1}).distribution(params, call._replace(mask=nothing))
        support = self._sized_support(params.device)
        if call.mask is not None:
            support = support.restrict(call.mask)
        return support.distribution(params, self.row, call)


class TextCodec(Codec[Text]):
    """A feature is a character's place in the charset, or the charset's length past the end."""

    def feature_dim(self) -> int:
        return math.prod(self.row) * self.spec.max_length

    def to_features(
        self, value: Any, dtype: torch.dtype, device: torch.device, unit: bool
    ) -> Tensor:
        spec, size = self.spec, self.spec._value_shape(value) or ()
        if not ends_with(size, spec.shape):
            raise SpecError(
                f"the strings have shape {size}, which does not end in {tuple(spec.shape)}"
            )
        if len(spec.charset) > INTEGER_RANGES[dtype][1]:
            raise SpecError(
                f"{dtype_name(dtype)} cannot number {len(spec.charset)} characters; use float32"
            )
        codes = self._codes(list(payloads(value)) if is_non_tensor(value) else [value])
        batch = size[: len(size) - len(self.row)]
        features = torch.from_numpy(codes)
        if unit:
            features = index_to_unit(features, len(spec.charset))
        return features.to(device, dtype).reshape(*batch, self.feature_dim())

    def _codes(self, strings: list[Any]) -> np.ndarray[Any, Any]:
        charset, most = self.spec.charset, self.spec.max_length
        places = {character: place for place, character in enumerate(charset)}
        codes = np.full((len(strings), most), len(charset))
        try:
            lengths = np.fromiter(map(len, strings), np.int64)
            found = np.fromiter(map(places.__getitem__, "".join(strings)), np.int64)
        except (TypeError, KeyError):
            raise self._refusal(strings) from None
        if (lengths > most).any():
            raise self._refusal(strings)
        codes[np.arange(most) < lengths[:, None]] = found
        return codes

    def _refusal(self, strings: list[Any]) -> SpecError:
        allowed, most = set(self.spec.charset), self.spec.max_length
        bad = (s for s in strings if not isinstance(s, str) or len(s) > most or set(s) - allowed)
        return SpecError(
            f"expected a string of at most {most} characters from the charset, "
            f"got {next(bad)!r:.60}; project() gives the nearest one"
        )

    def from_features(self, features: Tensor, call: Call, unit: bool) -> Any:
        spec, shape = self.spec, (*features.shape[:-1], *self.row)
        refuse_nan(features)
        characters = [*spec.charset, ""]
        if unit:
            features = index_from_unit(features, len(spec.charset))
        codes = saturate(features, torch.int64).clamp(0, len(spec.charset))
        rows = codes.reshape(math.prod(shape), spec.max_length).tolist()
        strings = ("".join(characters[code] for code in row) for row in rows)
        return nearest_allowed(spec, wrap_all(strings, shape, spec.device), call)
