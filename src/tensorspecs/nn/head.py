"""The last layer of a policy."""

import itertools
import math
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from tensorspecs.containers.container import Container, S
from tensorspecs.core.action_distribution import ActionDistribution
from tensorspecs.core.leaf import Leaf
from tensorspecs.nn.spec_module import Kind, SpecModule
from tensorspecs.packing import Layout, Packed
from tensorspecs.policy import distribution
from tensorspecs.policy.codecs import codec_of

#: Small first weights make the first policy nearly the same in every state.
_INITIAL_GAIN = 0.01


class Head(SpecModule[Kind]):
    """A linear layer whose output is a distribution over the actions of a spec.

    In a 16-bit model the actions keep the spec's own dtype, which holds their limits exactly.

    Args:
        action_spec: Any spec that has a distribution.
        in_features: The size of the input's last dim.
        std: With `"state"` the layer gives the log-scales too. With `"param"` each continuous
            element has one learned log-scale, whatever the input.

    Attributes:
        linear: The layer. Its weights start small, and its biases at zero.
        log_scale: The learned log-scales, which start at zero; `None` if there are none.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(3), aim=ts.Bounded(-90, 90, (1,)))
        >>> head = ts.nn.Head(spec, 16)
        >>> policy = head(torch.randn(8, 16), mask={"move": [False, True, False]})
        >>> policy.sample()["move"]
        tensor([1, 1, 1, 1, 1, 1, 1, 1])
    """

    def __init__(
        self, action_spec: Kind, in_features: int, std: Literal["state", "param"] = "state"
    ) -> None:
        super().__init__(action_spec)
        if std not in ("state", "param"):
            raise ValueError(f"std is 'state' or 'param', got {std!r}")
        self.std = std
        codec = codec_of(action_spec, None)
        width = codec.param_dim()
        is_learned = [False] * width
        if std == "param":
            is_learned = codec.find_log_scales()
        #: The flat params as runs: whether each comes from `log_scale`, and its length.
        self._runs = [(flag, len(list(run))) for flag, run in itertools.groupby(is_learned)]
        self.linear = torch.nn.Linear(in_features, width - sum(is_learned))
        self.log_scale: torch.nn.Parameter | None = None
        if any(is_learned):
            self.log_scale = torch.nn.Parameter(torch.empty(sum(is_learned)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give the parameters their starting values again: small random weights, and zeros.

        Example:
            >>> import tensorspecs as ts
            >>> head = ts.nn.Head(ts.Unbounded(2), 16, std="param")
            >>> _ = torch.nn.init.ones_(head.log_scale)
            >>> head.reset_parameters()
            >>> head.log_scale.tolist()
            [0.0, 0.0]
        """
        bound = _INITIAL_GAIN / math.sqrt(max(self.linear.in_features, 1))
        torch.nn.init.uniform_(self.linear.weight, -bound, bound)
        torch.nn.init.zeros_(self.linear.bias)
        if self.log_scale is not None:
            torch.nn.init.zeros_(self.log_scale)

    def forward(self, hidden: Tensor, mask: Any = None, fallback: Any = None) -> ActionDistribution:
        """The distribution for each row of `hidden`.

        Args:
            hidden: Floats of shape `(*batch, in_features)`.
            mask: What is allowed, as for `distribution`.
            fallback: The action that is certain where a mask row allows nothing.

        Returns:
            A distribution with the batch shape `batch`.

        Example:
            >>> import tensorspecs as ts
            >>> head = ts.nn.Head(ts.Categorical(3), 16)
            >>> head(torch.zeros(16), mask=[True, False, True]).probs.tolist()
            [0.5, 0.0, 0.5]
        """
        params, log_scale = self.linear(hidden), self.log_scale
        if log_scale is not None:
            params = self._with_log_scales(params, log_scale)
        return distribution(self.spec, params, mask, fallback)

    if TYPE_CHECKING:  # torch's annotations let a call of any module return anything

        @overload
        def __call__(
            self: "Head[Layout]", hidden: Tensor, mask: Any = None, fallback: Any = None
        ) -> ActionDistribution[Packed]: ...
        @overload
        def __call__(
            self: "Head[Leaf]", hidden: Tensor, mask: Any = None, fallback: Any = None
        ) -> ActionDistribution[Tensor]: ...
        @overload
        def __call__(
            self: "Head[Container[S]]", hidden: Tensor, mask: Any = None, fallback: Any = None
        ) -> ActionDistribution[S]: ...
        @overload
        def __call__(
            self, hidden: Tensor, mask: Any = None, fallback: Any = None
        ) -> ActionDistribution: ...
        def __call__(
            self, hidden: Tensor, mask: Any = None, fallback: Any = None
        ) -> ActionDistribution: ...

    def _with_log_scales(self, outputs: Tensor, log_scale: Tensor) -> Tensor:
        """The flat params: the layer's outputs, with the learned log-scales in their places."""
        log_scale = log_scale.expand(*outputs.shape[:-1], -1)
        if len(self._runs) == 2:  # all log-scales come last
            return torch.cat([outputs, log_scale], -1)
        sources = {False: outputs, True: log_scale}
        used = {False: 0, True: 0}
        parts = []
        for is_learned, length in self._runs:
            parts.append(sources[is_learned].narrow(-1, used[is_learned], length))
            used[is_learned] += length
        return torch.cat(parts, -1)

    def _dtype_after_cast(self, dtype: torch.dtype) -> torch.dtype | None:
        if dtype.itemsize < 4:
            return None
        return dtype

    def _restore(self, version: int) -> None:
        if self._float_dtype is not None and self._float_dtype.itemsize < 4:  # as in 0.2.0
            self._keep(self._exact_spec().clone())
            self._float_dtype = None

    def _settings(self) -> dict[str, str]:
        return {"std": self.std}
