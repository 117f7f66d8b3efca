"""Acting and learning with `distribution`, against `torch.distributions` and TorchRL.

Acting is building, `sample` and `log_prob` without gradients. Learning is building, `log_prob`,
`entropy` and the backward pass. The others do not validate, and give NaN or nonsense for what ours
refuses or scores specially. They have no formula for the entropy of a squashed Normal, so they
estimate it from one sample, as agents do.
"""

import math
import statistics

import torch
from torch import distributions as td
from torch.nn.functional import softplus
from torch.testing import assert_close
from torchrl import modules as rl

import tensorspecs as ts
from benchmarks.timing import BY_HAND, Figure, microseconds, ratio, span, table

ROWS, MOVES, NVEC, JOINTS, LIMIT = (8, 512), 18, [6, 4, 4, 4, 4, 7, 49], 6, 2.0


def categorical(logits, mask):
    return td.Categorical(logits=logits.masked_fill(~mask, -math.inf), validate_args=False)


def rl_categorical(logits, mask):
    return rl.MaskedCategorical(logits=logits, mask=mask)


class MultiCategorical:
    def __init__(self, logits, mask):
        groups = logits.masked_fill(~mask, -math.inf).split(NVEC, -1)
        self.parts = [td.Categorical(logits=group, validate_args=False) for group in groups]

    def sample(self):
        return torch.stack([part.sample() for part in self.parts], -1)

    def log_prob(self, action):
        return sum(part.log_prob(x) for part, x in zip(self.parts, action.unbind(-1), strict=True))

    def entropy(self):
        return sum(part.entropy() for part in self.parts)


def loc_and_scale(params):
    loc, log_scale = params.chunk(2, -1)
    return loc, log_scale.clamp(-10, 10).exp()


class Normal:
    def __init__(self, params, mask):
        self.normal = td.Normal(*loc_and_scale(params), validate_args=False)

    def sample(self):
        return self.normal.sample()

    def log_prob(self, action):
        return self.normal.log_prob(action).sum(-1)

    def entropy(self):
        return self.normal.entropy().sum(-1)


def rl_normal(params, mask):
    return rl.IndependentNormal(*loc_and_scale(params))


def log_slope(z):
    return math.log(4 * LIMIT) - 2 * (z + softplus(-2 * z))


class SquashedNormal(Normal):
    def sample(self):
        return LIMIT * self.normal.sample().tanh()

    def log_prob(self, action):
        z = (action / LIMIT).clamp(-1 + 1e-7, 1 - 1e-7).atanh()
        return (self.normal.log_prob(z) - log_slope(z)).sum(-1)

    def entropy(self):
        return (self.normal.entropy() + log_slope(self.normal.rsample())).sum(-1)


class RlSquashedNormal(rl.TanhNormal):
    def __init__(self, params, mask):
        super().__init__(*loc_and_scale(params), low=-LIMIT, high=LIMIT)

    def entropy(self):
        return -self.log_prob(self.rsample())


#: The spec, and its distribution by hand and in TorchRL.
LEAVES = {
    "masked Categorical": (ts.Categorical(MOVES), categorical, rl_categorical),
    "masked MultiCategorical": (ts.MultiCategorical(NVEC), MultiCategorical, None),
    "Normal": (ts.Unbounded(JOINTS), Normal, rl_normal),
    "squashed Normal": (ts.Bounded(-LIMIT, LIMIT, (JOINTS,)), SquashedNormal, RlSquashedNormal),
}
WIDTHS = [ts.param_dim(spec) for spec, _, _ in LEAVES.values()]


class Composite:
    def __init__(self, params, mask):
        shares = zip(LEAVES.items(), params.split(WIDTHS, -1), strict=True)
        self.parts = {key: make(x, mask.get(key)) for (key, (_, make, _)), x in shares}

    def sample(self):
        return {key: part.sample() for key, part in self.parts.items()}

    def log_prob(self, action):
        return sum(part.log_prob(action[key]) for key, part in self.parts.items())

    def entropy(self):
        return sum(part.entropy() for part in self.parts.values())


TREE = ts.Composite({key: spec for key, (spec, _, _) in LEAVES.items()})
CASES = {**LEAVES, "Composite of the four": (TREE, Composite, None)}


def random_mask(spec, rows, device):
    """About 70% of the categories, and the first of each group."""
    if isinstance(spec, ts.Composite):
        masks = {key: random_mask(leaf, rows, device) for key, leaf in spec.items()}
        return {key: mask for key, mask in masks.items() if mask is not None}
    if spec.dtype.is_floating_point:
        return None
    sizes = NVEC if spec.shape else [MOVES]
    firsts = torch.cat([torch.arange(size) == 0 for size in sizes])
    return (firsts | (torch.rand(rows, sum(sizes)) < 0.7)).to(device)


def check(ours, theirs, params, mask):
    """Both give the same scores and gradients, each other's samples included."""
    params = (params.detach() / 3).requires_grad_()  # the others lose their digits near a bound

    def results(make, method, repeats):
        values = sum(method(make(params, mask)) for _ in range(repeats)) / repeats
        return values, torch.autograd.grad(values.sum(), params)[0]

    for x in (ours(params, mask).sample(), theirs(params, mask).sample()):
        scores = [results(make, lambda p, x=x: p.log_prob(x), 1) for make in (ours, theirs)]
        assert_close(*scores, rtol=2e-3, atol=2e-3)
    exact = results(ours, lambda p: p.entropy(), 1)
    found = results(theirs, lambda p: p.entropy(), 1)
    if not torch.allclose(exact[0], found[0], atol=1e-4):  # an estimate is right on average
        found = results(theirs, lambda p: p.entropy(), 3000 // len(params))
        assert_close([x.mean(0) for x in exact], [x.mean(0) for x in found], rtol=0, atol=0.15)
    else:
        assert_close(exact, found, rtol=1e-4, atol=1e-4)


def workloads(spec, by_hand, in_torchrl, rows, device):
    """The calls for acting and for learning: ours, by hand, and TorchRL's if it has one."""
    spec = spec.to(device)
    params = (torch.randn(rows, ts.param_dim(spec), device=device) / 3).requires_grad_()
    mask = random_mask(spec, rows, device)

    def ours(params, mask):
        return ts.distribution(spec, params, mask, fallback=0)

    action = ours(params, mask).sample()
    entries = dict(action.items()) if isinstance(spec, ts.Composite) else action
    contenders = [(ours, action), (by_hand, entries)]
    if in_torchrl is not None:
        contenders.append((in_torchrl, action))
    for theirs, _ in contenders[1:]:
        check(ours, theirs, params, mask)

    def act(make):
        with torch.no_grad():
            policy = make(params, mask)
            return policy.log_prob(policy.sample())

    def learn(make, action):
        policy, params.grad = make(params, mask), None
        (policy.log_prob(action) + policy.entropy()).sum().backward()

    return {
        "acting": [lambda make=make: act(make) for make, _ in contenders],
        "learning": [lambda pair=pair: learn(*pair) for pair in contenders],
    }


def main(device):
    td.Distribution.set_default_validate_args(False)
    rows = []
    for count in ROWS:
        calls = {name: workloads(*case, count, device) for name, case in CASES.items()}
        for name in CASES:
            for task, contenders in calls[name].items():
                ours, by_hand, *torchrl = microseconds(*contenders, device=device)
                times = ours, by_hand, torchrl[0] if torchrl else None
                rows.append((f"{name}, {task}", count, *times, f"{by_hand / ours:.2f}"))
    td.Distribution.set_default_validate_args(True)
    table(["µs", "rows", "tensorspecs", "by hand", "TorchRL", "times faster than by hand"], rows)
    ratios = [by_hand / ours for _, _, ours, by_hand, *_ in rows]
    mean = ratio(statistics.geometric_mean(ratios))
    return [
        Figure(BY_HAND, "distributions, acting and learning: mean", mean, headline=True),
        Figure(BY_HAND, f"each of those {len(ratios)} workloads", span(ratios)),
    ]
