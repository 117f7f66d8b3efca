"""The distribution of a Permutation."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from tensorspecs.core.devices import widest_float
from tensorspecs.core.distribution import LeafDistribution, draw_noise, refuse_nan
from tensorspecs.core.dtypes import widen
from tensorspecs.core.errors import SpecError
from tensorspecs.core.gradients import chance_factor
from tensorspecs.core.shapes import Shape
from tensorspecs.core.tracing import is_onnx_export
from tensorspecs.distributions.categorical import kl_terms, log_softmax

if TYPE_CHECKING:
    from tensorspecs.supports.orders import Orders

#: The exact entropy and KL divergence go through all sets of items, so only up to this many.
MOST_SUMMED_ITEMS = 8


class PlackettLuce(LeafDistribution):
    """Draws one item after another, each by a softmax over the logits of those that are left.

    Args:
        orders: The support.
        params: The network's output.
        row: The dims of a sample behind the batch dims.
        logits: Those of each value along the last dim, with `-inf` for a forbidden item.
        empty: The values for which too few items are allowed. Their logits are finite.
        fallback: What is certain for those.
        order: The indices of an action, at which the entropy and KL divergences are estimated.
    """

    def __init__(
        self,
        orders: "Orders",
        params: Tensor,
        row: Shape,
        logits: Tensor,
        empty: Tensor,
        fallback: Tensor,
        order: Tensor | None = None,
    ) -> None:
        super().__init__(orders, params, row)
        self._items, self._n, self._k = orders.items, orders.n, orders.k
        self._logits, self._empty, self._fallback = logits, empty, widen(fallback)
        self._order, self._value_dims = order, len(row) - 1
        self._arguments = orders, params, row, logits, empty, fallback

    # Actions

    def _logits_to_act_on(self) -> Tensor:
        """The logits, which give an allowed action even where a NaN is refused only later."""
        logits = self._logits.detach()
        refuse_nan(logits.amax(-1) * 0, "hold NaN or +inf, or forbid too many items")
        return logits.nan_to_num(0.0, neginf=-math.inf)

    def _values(self, order: Tensor) -> Tensor:
        x = widen(self._items.values(order[..., : self._k]))
        return torch.where(self._empty[..., None], self._fallback, x).to(self._items.dtype)

    def draw(self, sample_shape: Shape, generator: Generator | None) -> Tensor:
        logits, dtype = self._logits_to_act_on(), widest_float(self._device)
        u = draw_noise(torch.rand, (*sample_shape, *logits.shape), dtype, self._device, generator)
        info = torch.finfo(dtype)
        # Sorting by the noise first breaks the ties of logits so large that they swallow it.
        u, shuffle = u.clamp(info.tiny, 1 - info.eps / 2).sort(-1, descending=True)
        keys = logits.expand(u.shape).gather(-1, shuffle) - (-u.log()).log()
        return self._values(shuffle.gather(-1, ranking(keys)))

    @property
    def mode(self) -> Tensor:
        return self._values(ranking(self._logits_to_act_on()))

    # Scores

    def _log_masses(self, taken: Tensor) -> Tensor:
        """The log-probabilities of the next item, for each line of flags of the items taken."""
        return log_softmax(torch.where(taken, -math.inf, self._logits[..., None, :]))

    def _steps(self, order: Tensor) -> tuple[Tensor, Tensor]:
        """For each place of an order, the items before it, and the log-probability of its own."""
        chosen = order[..., None] == torch.arange(self._n, device=order.device)
        taken = pad(chosen[..., :-1, :], (0, 0, 1, 0)).cumsum(-2, dtype=torch.int32) > 0
        return taken, torch.where(chosen, self._log_masses(taken), 0).sum(-1)

    def log_prob(self, value: Any) -> Tensor:
        return self._total(self._scores(widen(self.read(value))), self._value_dims)

    def _scores(self, x: Tensor) -> Tensor:
        """The log-probability of each value."""
        order = self._items.nearest_indices(x)
        scores = self._steps(order)[1].sum(-1).masked_fill(self._empty, 0)
        expected = torch.where(self._empty[..., None], self._fallback, order)
        return self._rule_out(scores, x != expected, 1)

    def given(self, value: Any) -> "PlackettLuce":
        return PlackettLuce(*self._arguments, self._items.nearest_indices(self.read(value)))

    def entropy(self, unit: bool = False) -> Tensor:
        def of_step(taken: Tensor) -> Tensor:
            log_masses = self._log_masses(taken)
            return -kl_terms(log_masses, torch.zeros_like(log_masses)).sum(-1)

        return self._total(self._expected_sum(of_step, "the entropy"), self._value_dims)

    def _kl(self, other: Self) -> Tensor:
        def of_step(taken: Tensor) -> Tensor:
            return kl_terms(self._log_masses(taken), other._log_masses(taken)).sum(-1)

        divergence = self._expected_sum(of_step, "a KL divergence").where(~other._empty, math.inf)
        divergence = divergence.where(~self._empty, -other._scores(self._fallback))
        return self._total(divergence, self._value_dims)

    def _expected_sum(self, of_step: Callable[[Tensor], Tensor], what: str) -> Tensor:
        """The mean sum of a term over the steps of an order, or its estimate at the given one."""
        if self._order is not None:
            taken, log_probs = self._steps(self._order)
            chances = chance_factor(pad(log_probs[..., :-1], (1, 0)).cumsum(-1))
            return (of_step(taken) * chances).sum(-1).masked_fill(self._empty, 0)
        if self._n > MOST_SUMMED_ITEMS:
            raise SpecError(
                f"{what} of a Permutation of more than {MOST_SUMMED_ITEMS} items is too costly "
                "to sum; ask policy.given(action) for an unbiased estimate"
            )
        # Each set of items is the bits of a number. Those of k items or more are never reached.
        sets = torch.arange(2**self._n, device=self._device)[:, None]
        bits = 2 ** torch.arange(self._n, device=self._device)
        taken = (sets & bits) > 0
        taken = taken & (taken.sum(-1, keepdim=True) < self._k)
        masses, following = self._log_masses(taken).exp(), (sets | bits).flatten()
        reached = chances = (sets[:, 0] == 0).to(self._dtype).expand(masses.shape[:-1])
        for _ in range(self._k - 1):
            flows = (chances[..., None] * masses).flatten(-2)
            chances = torch.zeros_like(chances).index_add(-1, following, flows)
            reached = reached + chances
        terms = of_step(taken).masked_fill(reached == 0, 0)
        return (reached * terms).sum(-1).masked_fill(self._empty, 0)


def ranking(x: Tensor) -> Tensor:
    """The indices of the last dim from the greatest number down, with equal ones in their order."""
    if is_onnx_export():  # whose only sort is stable, but is not found under that name
        return x.argsort(dim=-1, descending=True)
    return x.argsort(dim=-1, descending=True, stable=True)
