"""A probability vector. It is written with the public hooks alone, as a user's kind is."""

import math
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.distribution import draw_noise
from tensorspecs.core.dtypes import at_least_single, dtype_name, saturate
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault
from tensorspecs.core.shapes import Shape, ShapeLike, ending_in
from tensorspecs.distributions.dirichlet import LogDirichlet


@built_in
class Simplex(Leaf):
    """`n` floats that are not negative and sum to one. Samples are uniform on that set.

    The sum may be off by 1e-5, or by the rounding error of a 16-bit dtype, or by that of a float32
    softmax, which is 7.5e-9 for each weight and counts up to 0.01.

    Args:
        n: The number of weights.
        shape: By default `(n,)`. Its last dim is `n`.
        device: Where samples are made.
        dtype: A floating dtype.

    Example:
        >>> import tensorspecs as ts
        >>> ts.Simplex(3).project(torch.tensor([1.0, 0.5, -3.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """

    event_dims = 1

    def __init__(
        self,
        n: int,
        shape: ShapeLike | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(ending_in(n, shape), device, dtype)

    def _validate(self) -> None:
        if self.n < 1:
            raise SpecError(f"a Simplex needs at least one weight, got n={self.n}")
        if not self.dtype.is_floating_point:
            raise SpecError(
                f"a Simplex needs a floating dtype, not {dtype_name(self.dtype)}; "
                "its integer members are those of a OneHot"
            )

    @property
    def n(self) -> int:
        """The number of weights."""
        return self.shape[-1]

    def _rand(self, size: Shape, generator: Generator | None) -> Tensor:
        work = at_least_single(self.dtype)
        u = draw_noise(torch.rand, size, work, self.device, generator)
        info = torch.finfo(work)
        gaps = -u.clamp(info.tiny, 1 - info.eps / 2).log()  # exponential, finite and never zero
        return (gaps / gaps.sum(-1, keepdim=True)).to(self.dtype)

    def _total(self, x: Tensor) -> Tensor:
        return x.sum(-1, dtype=at_least_single(self.dtype))

    def _sums_to_one(self, total: Tensor) -> Tensor:
        info = torch.finfo(self.dtype)
        # A float32 softmax keeps eight running sums, and each addition may lose half an epsilon.
        softmax_error = min(self.n * torch.finfo(torch.float32).eps / 16, 0.01)
        underflow = self.n * info.tiny * info.eps
        return (total - 1).abs() <= max(1e-5, info.eps + softmax_error) + underflow

    def _faults(self, x: Tensor) -> list[Fault]:
        total = self._total(x)
        return [
            Fault(x < 0, "is below {}", 0.0),
            Fault(~self._sums_to_one(total), "sums to {} rather than 1", total),
        ]

    def _project(self, x: Tensor) -> Tensor:
        cast = saturate(x, self.dtype)
        member = (cast >= 0).all(-1) & self._sums_to_one(self._total(cast))
        v = saturate(x, at_least_single(torch.promote_types(self.dtype, _floating(x)))).nan_to_num()
        # Whatever lies 1 or more below the largest weight becomes zero, so sums cannot overflow.
        v = (v - v.amax(-1, keepdim=True)).clamp(min=-1)
        ranks = torch.arange(1, self.n + 1, device=x.device)
        shift = ((v.sort(-1, descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
        weights = (v - shift).clamp(min=0)
        weights = (weights / weights.sum(-1, keepdim=True)).to(self.dtype)
        return torch.where(member[..., None], cast, weights)

    def _enclosing_box(self) -> tuple[float, float]:
        return 0.0, 1.0

    def _param_dim(self) -> int:
        return self.n

    def _distribution(self, params: Tensor) -> LogDirichlet:
        return LogDirichlet(params, self.dtype)

    if TYPE_CHECKING:  # the inherited method, whose result is always an array for this kind

        def to_numpy(
            self, val: Any, safe: bool | None = None, *, copy: bool = True
        ) -> NDArray[Any]: ...

    def cardinality(self) -> float:
        return math.inf


def _floating(x: Tensor) -> torch.dtype:
    if x.is_floating_point():
        return x.dtype
    return torch.float32
