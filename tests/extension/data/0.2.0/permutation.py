"""A kind of your own: an ordering of the `n` numbers from `start` on."""

import torch

import tensorspecs as ts


class PlackettLuce(torch.distributions.Distribution):
    """Draws one item after another, each by a softmax over the scores of those that are left."""

    def __init__(self, scores, start):
        super().__init__(scores.shape[:-1], scores.shape[-1:], validate_args=False)
        self.scores, self.start = scores, start

    def sample(self, sample_shape=()):
        scores = self.scores.detach().expand(*sample_shape, *self.scores.shape)
        gumbel = -torch.empty_like(scores).exponential_().log()
        return (scores + gumbel).argsort(-1, descending=True) + self.start

    @property
    def mode(self):
        return self.scores.argsort(-1, descending=True) + self.start

    def log_prob(self, order):
        scores = self.scores.expand(order.shape).gather(-1, order - self.start)
        return (scores - scores.flip(-1).logcumsumexp(-1).flip(-1)).sum(-1)


@ts.register_kind  # lets it go through JSON and weights-only torch.load
class Permutation(ts.Leaf):
    event_dims = 1
    start = ts.Static(int, default=0)

    def __init__(self, n, start=0, device=None, dtype=torch.int64):
        super().__init__((n,), device, dtype, start=start)

    def _validate(self):
        ends = torch.tensor(self._enclosing_box(), device="cpu")
        if self.dtype.is_floating_point or not ends.to(self.dtype).long().equal(ends):
            raise ts.SpecError(f"{self.dtype} cannot number the positions; use int64")

    def _rand(self, size, generator):
        keys = torch.rand(size, dtype=torch.float64, device=self.device, generator=generator)
        return self._project(keys)

    def _faults(self, x):
        ordered = torch.arange(self.shape[-1], device=x.device) + self.start
        return [ts.Fault((x.sort(-1).values != ordered).any(-1), "is no permutation")]

    def _project(self, x):
        ranks = x.double().nan_to_num().argsort(dim=-1, stable=True).argsort(-1)
        return (ranks + self.start).to(self.dtype)

    def _enclosing_box(self):
        return self.start, self.start + self.shape[-1] - 1

    def _feature_dim(self):
        return self.shape[-1] ** 2

    def _to_features(self, x, dtype):  # the permutation matrix
        items = torch.arange(self.shape[-1], device=x.device) + self.start
        return (x[..., None] == items).flatten(-2).to(dtype)

    def _from_features(self, features):
        return features.unflatten(-1, (self.shape[-1], -1)).argmax(-1)

    def _param_dim(self):
        return self.shape[-1]

    def _distribution(self, params):
        return PlackettLuce(params, self.start)
