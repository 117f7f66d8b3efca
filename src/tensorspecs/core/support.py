"""The meaning of a leaf: the set of values that it allows, as an immutable object."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Generator, Tensor

from tensorspecs.core.call import Call
from tensorspecs.core.dtypes import saturate, widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.printing import kind_of
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import Shape, concrete
from tensorspecs.core.tracing import derived

if TYPE_CHECKING:
    from tensorspecs.core.distribution import LeafDistribution
    from tensorspecs.core.leaf import Leaf


class Envelope(NamedTuple):
    """A box around all members.

    Attributes:
        low: The least value of each element, as a number or a tensor that broadcasts.
        high: The greatest, likewise.
        integers: Whether all members are integers, whatever their dtype.
        exact: Whether every such value in the box is a member.
        has_nan: Whether NaN is a member too.
        certain: False if a subclass has changed the rules since the box was written.
    """

    low: Any
    high: Any
    integers: bool
    exact: bool
    has_nan: bool = False
    certain: bool = True


class Support:
    """The values that a leaf allows, made for one device. All code about values goes through it.

    A leaf caches its supports until it is edited, so whatever is worked out from the leaf's state
    is a `derived` attribute here. A constructor makes no tensor, as a tracer may be running.

    This base class has the answers for a kind that says nothing more than its three required
    hooks. In the methods for policies, `row` is the trailing part of the shape that one row of
    features or params describes.
    """

    #: The flags of the allowed categories, if some may be forbidden.
    mask: Tensor | None = None
    #: For a discrete kind, its `Categories` without any mask.
    categories: Any = None
    #: Whether `to_unit` does anything.
    is_scaled = False
    #: Whether every tensor of the right dtype and shape is a member.
    allows_all = False

    def __init__(self, leaf: "Leaf", device: torch.device) -> None:
        self.kind = kind_of(leaf)
        self.shape: Shape = leaf.shape
        self.sample_shape = concrete(leaf.shape)
        self.batch_ndim = len(leaf.shape) - leaf._event_dims
        self.dtype: torch.dtype = leaf.dtype
        self.device = device

    def __getstate__(self) -> dict[str, Any]:
        """All but what is `derived`, among which are functions that cannot be pickled."""
        cls = type(self)
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(cls, name, None), derived)
        }

    def signature(self) -> tuple[Any, ...]:
        """Plain values that are equal for two supports of the same members, masks aside."""
        return type(self), self.shape, self.dtype

    # Members

    def draw(self, size: Shape, generator: Generator | None, fallback: Any = None) -> Tensor:
        """A random member of shape `size`, to which a mask may add leading dims."""
        raise NotImplementedError

    def faults(self, x: Tensor) -> list[Fault]:
        """The rules for a tensor of the right shape, in the dtype that `widen` gives."""
        raise NotImplementedError

    def holds(self, x: Tensor, batch_dims: int) -> Tensor:
        """Where no fault occurs, for each row of a tensor of the right dtype and shape."""
        rows = torch.ones(x.shape[:batch_dims], dtype=torch.bool, device=x.device)
        for fault in self.faults(widen(x)):
            rows = rows & ~Finding(fault).rows(batch_dims, x.device)
        return rows

    def strict_faults(self, x: Tensor) -> list[Fault]:
        """The further rules of `check(strict=True)`."""
        return []

    @derived
    def quick_test(self) -> Callable[[Tensor], bool] | None:
        """Tells sooner that no fault occurs in a host tensor of the right dtype and shape."""
        return None

    def contains(self, x: Tensor) -> bool:
        """Whether all of a host tensor of the right dtype and shape is made of members."""
        if self.quick_test is None or not x.numel():
            return bool(self.holds(x, 0))
        return self.quick_test(x)

    def nearest(self, x: Tensor, fallback: Any = None) -> Tensor:
        """The nearest member to a tensor of the right shape and any dtype."""
        raise NotImplementedError

    @derived
    def clamp_limits(self) -> tuple[Any, Any] | None:
        """With which `clamp` gives `nearest`, for a tensor of the right dtype that has no NaN."""
        return None

    def envelope(self) -> Envelope | None:
        """A box around the members, if one is known."""
        return None

    def has_like_rows(self, row: Shape) -> bool:
        """Whether there are members, whose features and params have one layout in every `row`."""
        return True

    def is_same_in_all_rows(self, row: Shape) -> bool:
        """Whether `parameters` can describe the trailing dims `row`, whatever lies before them."""
        return False

    def parameters(self, row: Shape) -> list[Tensor]:
        """Vectors that define each element or group of `row`, such as its bounds."""
        raise NotImplementedError

    # Masks

    def restrict(self, mask: Any) -> "Support":
        """The members that the mask of a call allows too."""
        raise SpecError(f"this {self.kind} takes no mask; only kinds with a Param named mask do")

    def with_mask(self, mask: Tensor) -> "Support":
        """`restrict` for a leaf's stored mask, which needs no checking."""
        return self

    def mask_faults(self, x: Tensor) -> list[Fault]:
        """The part of `faults` that is due to the mask."""
        return []

    def fall_back(self, x: Tensor, fallback: Any) -> Tensor:
        """`x` with the fallback where the mask allows nothing. Without one, that is an error."""
        return x

    # Policies

    def feature_dim(self, row: Shape) -> int:
        """How many features a row has."""
        return math.prod(row)

    def to_features(self, x: Tensor, row: Shape, dtype: torch.dtype) -> Tensor:
        """The features of each row along a last dim, in a new tensor."""
        features = x.clone() if x.dtype is dtype else saturate(x, dtype)
        if len(row) == 1:
            return features
        return features.reshape(*x.shape[: x.ndim - len(row)], math.prod(row))

    def from_features(self, features: Tensor, row: Shape) -> Tensor:
        """The inverse of `to_features`. The caller projects the result."""
        return features.reshape((*features.shape[:-1], *row))

    def to_unit(self, value: Any) -> Any:
        """The value, with the elements that have two finite bounds scaled to -1 and 1."""
        return value

    def from_unit(self, value: Any) -> Any:
        """The inverse of `to_unit`."""
        return value

    def param_dim(self, row: Shape) -> int:
        """How many params the distribution of a row takes."""
        raise self.no_distribution()

    def distribution(self, params: Tensor, row: Shape, call: Call) -> "LeafDistribution":
        """The distribution of each row. The call's mask has been applied by `restrict`."""
        raise self.no_distribution()

    def no_distribution(self) -> SpecError:
        """The error for a kind that lacks the hooks of a distribution."""
        return SpecError(
            f"a {self.kind} has no distribution; give it the hooks _param_dim and _distribution, "
            "leave it out of the spec, or describe it with a kind that has one"
        )


class Cache:
    """Supports and copies of parameters, by device. None was made under a tracer."""

    def __init__(self) -> None:
        self.supports: dict[torch.device, Support] = {}
        #: Those with a stored mask on an accelerator.
        self.masked: dict[torch.device, Support] = {}
        #: The supports before the stored mask is applied, which outlive a new mask.
        self.unmasked: dict[torch.device, Support] = {}
        self.params: dict[tuple[str, torch.device], Tensor] = {}
        #: The joined leaves of the bundles that begin with this leaf, by their other members.
        self.joined: dict[Any, Any] = {}

    def renewed(self) -> "Cache":
        """A new object with the same contents, by which a tree's plan sees that edits may wait."""
        cache = Cache()
        if self is not EMPTY:
            vars(cache).update(vars(self))
        return cache

    def without_mask(self) -> "Cache":
        """A cache for the same state with another mask."""
        cache = Cache()
        cache.unmasked = dict(self.unmasked)
        cache.params = {key: x for key, x in self.params.items() if key[0] != "mask"}
        return cache


#: The cache of every leaf that has not been used yet, so that copying a leaf makes none.
EMPTY = Cache()
