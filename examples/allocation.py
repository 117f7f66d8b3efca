"""A kind of your own: `total` units, such as troops or shares, divided among `n` places."""

import torch

import tensorspecs as ts


@ts.register_kind  # lets it go through JSON and weights-only torch.load
class Allocation(ts.Leaf):
    event_dims = 1
    total = ts.Static(int)

    def __init__(self, n, total, device=None, dtype=torch.int64):
        super().__init__((n,), device, dtype, total=total)

    def _validate(self):
        if self.total < 1 or self.dtype not in (torch.int32, torch.int64):
            raise ts.SpecError("an Allocation counts at least one unit, in int32 or int64")

    def _rand(self, size, generator):
        weights = torch.empty(size, device=self.device).exponential_(generator=generator)
        return self._project(self.total * weights / weights.sum(-1, keepdim=True))

    def _faults(self, x):
        units = x.clamp(max=self.total + 1).sum(-1)
        return [ts.Fault(x < 0, "is negative"), ts.Fault(units != self.total, "has another total")]

    def _project(self, x):  # each unit in turn goes where most is missing
        missing = x.double().nan_to_num()[..., None] - torch.arange(self.total, device=x.device)
        places = missing.flatten(-2).topk(self.total).indices // self.total
        return torch.nn.functional.one_hot(places, self.shape[-1]).sum(-2).to(self.dtype)

    def _enclosing_box(self):
        return 0, self.total

    def _to_features(self, x, dtype):  # the shares
        return x.to(dtype) / self.total

    def _from_features(self, features):
        return features * self.total

    def _param_dim(self):
        return self.shape[-1]

    def _distribution(self, params):
        return torch.distributions.Multinomial(self.total, logits=params)
