"""Values and gradients of every distribution, against its definition in mpmath or SciPy."""

import math
import random
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch.distributions import kl_divergence

import tensorspecs as ts
from tensorspecs.distributions.dirichlet import draw_log_gamma

INF = math.inf
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
#: The dtype of the spec, and that of the params.
DTYPES = [(F16, F32), (BF16, F32), (F32, F32), (F32, F64), (F64, F64)]
RANGES = [
    (-1, 1),
    (0, 1),
    (290, 300),
    (-3, 0.001),
    (-6e4, 6e4),
    (0, INF),
    (5, INF),
    (-INF, -2),
    (-INF, INF),
]
EXTREME_RANGES = [(1000, 1000.001), (-1e8, 1e8), (-3e38, 3e38), (0, 1e30), (1e-30, 3e-30)]


def ranges_for(dtype):
    return RANGES if dtype.itemsize == 2 else RANGES + EXTREME_RANGES


FLOAT_CASES = [
    pytest.param(low, high, dtype, work, id=f"{low} to {high}, {dtype}, {work}")
    for dtype, work in DTYPES
    for low, high in ranges_for(dtype)
]

mp = mpmath.mp.clone()
mp.dps = 80


@pytest.fixture
def rng():
    return random.Random(0)


def random_params(rng, count, dtype):
    """Means from tiny to far past saturation, and log-scales over all that is not clamped."""
    rows = [
        [rng.gauss(0, rng.choice([1e-6, 1, 1, 10, 60, 1e4])), rng.uniform(-10, 10)]
        for _ in range(count)
    ]
    return torch.tensor(rows, dtype=dtype, requires_grad=True)


def gradient(results, params):
    return torch.autograd.grad(results.sum(), params, retain_graph=True)[0]


def with_derivatives(f, args):
    """`f(*args)` and then its partial derivatives, as floats."""
    args, step = [mp.mpf(x) for x in args], mp.mpf(10) ** -25
    value = f(*args)
    moved = [f(*args[:i], x + step, *args[i + 1 :]) for i, x in enumerate(args)]
    return [float(value), *[float((x - value) / step) for x in moved]]


def unsquash(below, above, x):
    """`z` and `dx/dz` for a value with the given distances from its bounds."""
    if below < INF and above < INF:
        return mp.log(below / above) / 2, 2 * below * above / (below + above)
    if below == above:
        return x, 1
    distance, sign = min(below, above), 1 if above == INF else -1
    return sign * (distance + mp.log(-mp.expm1(-distance))), -mp.expm1(-distance)


def inner_neighbours(spec):
    return spec.low.nextafter(spec.high), spec.high.nextafter(spec.low)


def step_score(spec, x):
    """That of a 16-bit value inside: the mass of the reals that round to it, over their width."""
    low, high, value = spec.low.item(), spec.high.item(), torch.tensor(float(x), dtype=spec.dtype)
    ends = [(x + value.nextafter(value + far).item()) / 2 for far in (-INF, INF)]
    with mp.workdps(200):
        first, last = (unsquash(end - low, high - end, end)[0] for end in ends)

    def score(loc, log_scale):
        with mp.workdps(200):
            start, end = ((z - loc) / mp.exp(log_scale) for z in (first, last))
            if start + end > 0:
                start, end = -end, -start
            return mp.log((mp.ncdf(end) - mp.ncdf(start)) / (ends[1] - ends[0]))

    return score


def float_score(spec, x):
    """The log-probability of a member as a function of the params, and its `z`."""
    low, high, x = (mp.mpf(float(value)) for value in (spec.low, spec.high, x))
    if x not in (low, high) and spec.dtype.itemsize == 2:
        return step_score(spec, x), unsquash(x - low, high - x, x)[0]
    if x not in (low, high):
        z, slope = unsquash(x - low, high - x, x)
        return lambda loc, log_scale: mp.log(mp.npdf(z, loc, mp.exp(log_scale)) / slope), z
    width = abs(inner_neighbours(spec)[x == high].item() - x) / 2
    if x == low:
        side, (z, _) = -1, unsquash(width, high - low - width, x)
    else:
        side, (z, _) = 1, unsquash(high - low - width, width, x)
    gap = 0.005 * ((high - low) / 2 if high - low < INF else 1)
    near, _ = unsquash(*(gap, high - low - gap)[::-side], x)

    def score(loc, log_scale):
        tail, nearby = (
            mp.ncdf((side * loc - start) / mp.exp(log_scale))
            for start in (side * z, min(side * z, side * near))
        )
        return mp.log((tail + min(mp.exp(-15), width * 0.005 / gap) * nearby) / width)

    return score, z


@pytest.mark.parametrize(("low", "high", "dtype", "work"), FLOAT_CASES)
def test_a_float_inside_next_to_or_on_a_bound_has_its_exact_score(low, high, dtype, work, rng):
    spec, params = ts.Bounded(low, high, (), dtype=dtype), random_params(rng, 48, work)
    policy = ts.distribution(spec, params)
    values = policy.sample()
    edges = torch.stack([spec.low, spec.high, *inner_neighbours(spec)])
    edges = edges[edges.abs() < torch.finfo(dtype).max].repeat(4)
    values[: len(edges)] = edges
    scores = policy.log_prob(values)
    got = torch.cat([scores[:, None], gradient(scores, params)], 1).tolist()
    eps = 8 * torch.finfo(work).eps
    log_radius = abs(math.log(high / 2 - low / 2)) if high - low < INF else 0
    for (loc, log_scale), x, results in zip(params.tolist(), values, got, strict=True):
        score, z = float_score(spec, x)
        want = with_derivatives(score, [loc, log_scale])
        is_on_bound = x in (spec.low, spec.high)
        if is_on_bound and log_scale > 0 and (loc > z) != (x == spec.high):
            want[1:] = with_derivatives(score, [loc, 0])[1], -1  # it leads to a scale of 1
        # A float holds z to its last few digits only, and a small scale magnifies that error.
        scale, z = math.exp(min(log_scale, 0) if is_on_bound else log_scale), float(z)
        outer = abs(z) > 0.5 or high - low == INF
        t = abs(z - loc) / scale
        error = eps * (t + (abs(z) + outer * (1 + log_radius)) / scale)
        error += 32 * eps * is_on_bound
        if dtype.itemsize == 2:
            error += 1e-3  # a step's mass is a difference of two CDFs
        slack = (t + 1 + error) * error + eps * (20 + log_radius + abs(z))
        tolerances = [slack, error / scale + eps * abs(want[1]), 2 * slack]
        for result, right, tolerance in zip(results, want, tolerances, strict=True):
            assert abs(result - right) <= tolerance, (loc, log_scale, x, results, want)


@pytest.mark.parametrize(("low", "high", "dtype", "work"), FLOAT_CASES)
def test_the_mode_keeps_its_digits_at_the_centre_and_near_a_bound(low, high, dtype, work):
    spec = ts.Bounded(low, high, (), dtype=dtype)
    low, high = mp.mpf(spec.low.item()), mp.mpf(spec.high.item())
    sizes = torch.tensor([0, 1e-9, 1e-3, 0.5, 0.6, 3, 9, 19, 25, 45, 60, 300], dtype=work)
    locs = torch.cat([sizes, -sizes])
    modes = ts.distribution(spec, torch.stack([locs, torch.zeros_like(locs)], 1)).mode
    for z, mode in zip(map(mp.mpf, locs.tolist()), modes.tolist(), strict=True):
        if high - low < INF:
            want = (low * mp.exp(-z) + high * mp.exp(z)) / (2 * mp.cosh(z))
        elif low > -INF:
            want = low + mp.log1p(mp.exp(z))
        elif high < INF:
            want = high - mp.log1p(mp.exp(-z))
        else:
            want = z
        info = torch.finfo(dtype)
        assert mode == pytest.approx(float(want), rel=3 * info.eps, abs=info.tiny * info.eps)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 1), (290, 300), (0, INF), (-INF, -2)])
def test_samples_land_on_a_bound_as_often_as_its_score_says(low, high, dtype):
    spec = ts.Bounded(low, high, (), dtype=dtype)
    for bound, neighbour in zip((spec.low, spec.high), inner_neighbours(spec), strict=True):
        if bound.isfinite():
            z = float(float_score(spec, bound)[1])
            policy = ts.distribution(spec, torch.tensor([z + 0.2, -0.5]))
            log_width = math.log(abs(neighbour.item() - bound.item())) - math.log(2)
            mass = math.exp(policy.log_prob(bound).item() + log_width)
            assert 0.3 < mass < 0.7
            assert (policy.sample((10_000,)) == bound).sum() / 10_000 == pytest.approx(
                mass, abs=0.02
            )


def log_slope_and_derivative(low, high, z):
    if high - low < INF:
        log_slope = (
            math.log(2 * (high - low)) + special.log_expit(2 * z) + special.log_expit(-2 * z)
        )
        return log_slope, -2 * np.tanh(z)
    if (low, high) == (-INF, INF):
        return 0 * z, 0 * z
    sign = 1 if high == INF else -1
    return special.log_expit(sign * z), sign * special.expit(-sign * z)


@pytest.mark.parametrize(("low", "high", "dtype", "work"), FLOAT_CASES)
def test_rsamples_score_on_average_as_their_draws_before_squashing_do(low, high, dtype, work):
    spec, draws = ts.Bounded(low, high, (), dtype=dtype), 2000
    locs = torch.tensor([-60, -9, -3.3, 0.4, 3, 6.2, 8.3, 12, 18.2, 40], dtype=work)
    params = torch.cartesian_prod(locs, torch.tensor([-4, -2, -0.5, 2], dtype=work))
    policy = ts.distribution(spec, params.requires_grad_())
    torch.manual_seed(1)
    scores = policy.log_prob(policy.rsample((draws,))).sum(0) / 64  # in the range of float16
    torch.manual_seed(1)
    noise = torch.randn(draws, len(params), dtype=work).double().numpy()
    loc, log_scale = params.detach().double().numpy().T
    step = noise * np.exp(log_scale)
    log_slope, derivative = log_slope_and_derivative(spec.low.item(), spec.high.item(), loc + step)
    want = [stats.norm.logpdf(noise) - log_scale - log_slope, -derivative, -1 - derivative * step]
    got = torch.cat([scores[:, None], gradient(scores, params)], 1).detach().numpy().T * 64 / draws
    errors, chance = np.abs(got - np.mean(want, 1)), 4 * np.std(want, 1) / draws**0.5
    np.testing.assert_array_less(errors, chance + np.array([[0.2], [0.15], [0.3]]))
    if dtype.itemsize > 2 and (low, high) in RANGES:  # where rounding hides next to nothing
        np.testing.assert_array_less(errors[:, (abs(loc) < 4) & (log_scale < 0)], 2e-3)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(("low", "high"), [(-INF, INF), (-1, 1), (0, INF)])
def test_the_score_of_a_16_bit_sample_has_no_gradient_on_average(low, high, dtype):
    params = torch.cartesian_prod(torch.tensor([-2.3, 0.7, 3]), torch.tensor([-8.0, -6, -4, -1]))
    policy = ts.distribution(ts.Bounded(low, high, (), dtype=dtype), params.requires_grad_())
    by_loc, by_log_scale = gradient(policy.log_prob(policy.sample((20_000,))).mean(0), params).T
    assert (by_loc * policy.scale).abs().max() < 0.04
    assert by_log_scale.abs().max() < 0.04


@pytest.mark.parametrize("work", [F32, F64])
@pytest.mark.parametrize(("low", "high"), [(-3, 5), (2, INF), (-INF, -1), (-INF, INF)])
def test_the_entropy_of_a_squashed_normal_and_its_gradient(low, high, work, rng):
    params = random_params(rng, 40, work)
    entropy = ts.distribution(ts.Bounded(low, high, ()), params).entropy()
    got = torch.cat([entropy[:, None], gradient(entropy, params)], 1).tolist()
    for (loc, log_scale), results in zip(params.tolist(), got, strict=True):
        scale = math.exp(log_scale)
        bend = (np.linspace(-40, 40, 801) - loc) / scale
        t = np.unique(np.concatenate([np.linspace(-9, 9, 2001), bend.clip(-9, 9)]))
        log_slope, derivative = log_slope_and_derivative(low, high, loc + scale * t)
        terms = [
            log_slope - stats.norm.logpdf(t) + log_scale,
            derivative,
            1 + derivative * scale * t,
        ]
        want = integrate.simpson(terms * stats.norm.pdf(t), x=t)
        assert results == pytest.approx(want, rel=1e-5, abs=5e-5), (loc, log_scale)


@pytest.mark.parametrize("work", [F32, F64])
def test_the_kl_of_squashed_normals_and_its_gradient(work, rng):
    def divergence(loc_p, log_p, loc_q, log_q):
        return (
            log_q - log_p + (mp.exp(2 * log_p) + (loc_p - loc_q) ** 2) / mp.exp(2 * log_q) / 2 - 0.5
        )

    p, q = random_params(rng, 60, work), random_params(rng, 60, work)
    with torch.no_grad():
        q[:20] = p[:20] * 0.999  # as close as a policy is to its last update
    spec = ts.Bounded(0, 1, ())
    kl = kl_divergence(ts.distribution(spec, p), ts.distribution(spec, q))
    got = torch.cat([kl[:, None], gradient(kl, p), gradient(kl, q)], 1).tolist()
    for args, results in zip(torch.cat([p, q], 1).tolist(), got, strict=True):
        want, eps = with_derivatives(divergence, args), torch.finfo(work).eps
        assert results[0] == pytest.approx(want[0], rel=40 * eps, abs=eps / 20)
        assert results[1:] == pytest.approx(want[1:], rel=40 * eps, abs=4 * eps)


INTEGER_RANGES = [
    (0, 1, torch.bool),
    (-2, 2, torch.int8),
    (0, 255, torch.uint8),
    (-7, 30_000, torch.int16),
    (-(10**9), 10**9, torch.int32),
    (2**62, 2**62 + 9, torch.int64),
    (-(2**62), 2**62, torch.int64),
    (3, INF, torch.int64),
    (-INF, 10**12, torch.int64),
    (-INF, INF, torch.int32),
]


def integer_score(low, high, x):
    """The log-probability of a member as a function of the params."""
    x, ends = mp.mpf(x), [-mp.inf, mp.inf]
    if x > low:
        ends[0], _ = unsquash(x - low, high - x + 1, x - 0.5)
    if x < high:
        ends[1], _ = unsquash(x - low + 1, high - x, x + 0.5)

    def score(loc, log_scale):
        start, end = ((z - loc) / mp.exp(log_scale) for z in ends)
        if start + end > 0:
            start, end = -end, -start
        return mp.log(mp.ncdf(end) - mp.ncdf(start))

    return score


@pytest.mark.parametrize(("low", "high", "dtype"), INTEGER_RANGES)
def test_an_integer_has_the_mass_of_the_reals_that_round_to_it(low, high, dtype, rng):
    spec, params = ts.Bounded(low, high, (), dtype=dtype), random_params(rng, 80, F64)
    policy = ts.distribution(spec, params)
    values = policy.sample()
    edges = [x for x in (low, low + 1, high - 1, high) if abs(x) < INF] * 10
    values[: len(edges)] = torch.tensor(edges, dtype=dtype)
    scores = policy.log_prob(values)
    got = torch.cat([scores[:, None], gradient(scores, params)], 1).tolist()
    for row, x, results in zip(params.tolist(), values.long().tolist(), got, strict=True):
        want = with_derivatives(integer_score(low, high, x), row)
        assert results[0] == pytest.approx(want[0], rel=1e-8, abs=1e-8), (row, x)
        assert results[1] == pytest.approx(want[1], rel=1e-6, abs=1e-7 / math.exp(row[1])), (row, x)
        assert results[2] == pytest.approx(want[2], rel=1e-6, abs=1e-7), (row, x)


def test_the_integers_next_to_either_bound_of_a_huge_range_are_drawn():
    spec = ts.Bounded(-(2**62), 2**62, (), dtype=torch.int64)
    for sign in (-1, 1):
        policy = ts.distribution(spec, torch.tensor([sign * 21.5, -1]))
        values = sign * (2**62 - torch.arange(4))
        seen = (policy.sample((10_000, 1)) == values).double().mean(0)
        assert seen.tolist() == pytest.approx(policy.log_prob(values).exp().tolist(), abs=0.02)
        assert seen.min() > 0.05


@pytest.mark.parametrize("params", [(0, 0), (3, 3), (-21, 0), (0, 10), (1e4, 2)])
def test_the_entropy_of_a_huge_range_agrees_with_its_samples(params):
    spec = ts.Bounded(-(2**62), 2**62, (), dtype=torch.int64)
    policy = ts.distribution(spec, torch.tensor(params, dtype=F64))
    estimate = -policy.log_prob(policy.sample((40_000,))).mean()
    assert policy.entropy().item() == pytest.approx(estimate.item(), rel=0.02, abs=0.02)


def log_masses_of_all(count, loc, log_scale):
    """The log-probabilities of the integers of a closed range."""
    below = np.arange(1, count)
    t = np.concatenate([[-INF], np.log(below / (count - below)) / 2 - loc, [INF]]) / np.exp(
        log_scale
    )
    mirror = t[:-1] + t[1:] > 0
    start = special.log_ndtr(np.where(mirror, -t[1:], t[:-1]))
    end = special.log_ndtr(np.where(mirror, -t[:-1], t[1:]))
    return end + np.log(-np.expm1(start - end))


@pytest.mark.parametrize(("count", "tolerance"), [(2, 1e-5), (256, 1e-5), (5000, 2e-3)])
def test_the_entropy_and_kl_of_integers_and_their_gradients(count, tolerance, rng):
    def entropy_and_kl(row, other):
        p, q = log_masses_of_all(count, *row), log_masses_of_all(count, *other)
        return np.array([-np.exp(p) @ p, np.exp(p) @ (p - q)])

    spec, params = ts.Bounded(1, count, (), dtype=torch.int64), random_params(rng, 40, F64)
    others = params.detach() + params.detach()[:, 1:].exp().clamp(max=1) * torch.tensor([0.5, 0])
    policy = ts.distribution(spec, params)
    results = [policy.entropy(), kl_divergence(policy, ts.distribution(spec, others))]
    gradients = torch.stack([gradient(x, params) for x in results], -1).numpy()
    results = torch.stack(results, -1).detach().numpy()
    for i, (row, other) in enumerate(zip(params.detach().numpy(), others.numpy(), strict=True)):
        assert results[i] == pytest.approx(entropy_and_kl(row, other), abs=tolerance), row
        units = np.array([np.exp(row[1]), 1])  # a mean counts in standard deviations
        for got, unit, step in zip(gradients[i], units, np.diag(units) * 1e-3, strict=True):
            change = entropy_and_kl(row + step, other) - entropy_and_kl(row - step, other)
            assert got * unit == pytest.approx(change / 2e-3, abs=10 * tolerance), row


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("low", "high"), [(0, INF), (-INF, 7), (-INF, INF)])
def test_the_entropy_and_kl_of_an_open_range_of_integers(low, high, dtype, rng):
    spec = ts.Bounded(low, high, (), dtype=dtype)
    rows = [[rng.uniform(-30, 30), rng.uniform(-10, 5)] for _ in range(30)]
    params = torch.tensor(rows, dtype=F64, requires_grad=True)
    p, q = ts.distribution(spec, params), ts.distribution(spec, torch.tensor([1, 4], dtype=F64))
    values = torch.arange(max(low, -1500), min(high, 1500) + 1)[:, None]
    log_p, log_q = p.log_prob(values), q.log_prob(values)  # held to mpmath above
    for got, terms in [(p.entropy(), -log_p), (kl_divergence(p, q), log_p - log_q)]:
        want = (log_p.exp() * terms).sum(0)
        torch.testing.assert_close(got, want, atol=2e-3, rtol=0)
        torch.testing.assert_close(gradient(got, params), gradient(want, params), atol=0.01, rtol=0)


def log_beta(alpha):
    return mp.fsum(map(mp.loggamma, alpha)) - mp.loggamma(mp.fsum(alpha))


def dirichlet_kl(p, q):
    mean_logs = [mp.digamma(a) - mp.digamma(mp.fsum(p)) for a in p]
    return (
        log_beta(q) - log_beta(p) + mp.fdot([a - b for a, b in zip(p, q, strict=True)], mean_logs)
    )


@pytest.mark.parametrize(("dtype", "work"), DTYPES)
def test_a_dirichlet_and_its_gradients(dtype, work, rng):
    rows = [[rng.uniform(-5, rng.choice([-4, 2, 10])) for _ in range(3)] for _ in range(13)]
    params, spec = torch.tensor(rows, dtype=work, requires_grad=True), ts.Simplex(3, dtype=dtype)
    policy, other = ts.distribution(spec, params), ts.distribution(spec, params[0].detach())
    info, values = torch.finfo(dtype), policy.sample()
    least = info.tiny * info.eps
    values[:3] = torch.tensor([[0, 0.5, 0.5], [least, 0, 1], [info.tiny, 0.25, 0.75]], dtype=F64)

    def score(alpha, x):
        factors = [
            (a - 1) * mp.log(weight / mp.fsum(x))
            if weight
            else a * mp.log(mp.mpf(least) / 2) - mp.log(a * least / 2)  # mass over width
            for a, weight in zip(alpha, x, strict=True)
        ]
        return mp.fsum(factors) - log_beta(alpha)

    references = [
        (policy.log_prob(values), score),
        (policy.entropy(), lambda alpha, _: -dirichlet_kl(alpha, [1, 1, 1]) - mp.log(2)),
        (
            kl_divergence(policy, other),
            lambda alpha, _: dirichlet_kl(alpha, [mp.exp(x) for x in params[0].tolist()]),
        ),
    ]
    for results, reference in references:
        got = torch.cat([results[:, None], gradient(results, params)], 1).tolist()
        for row, x, result in zip(params.tolist(), values.tolist(), got, strict=True):
            want = with_derivatives(
                lambda *logs, f=reference, x=x: f([mp.exp(log) for log in logs], x), row
            )
            assert result == pytest.approx(want, rel=1e-6, abs=1e-6), (row, x)


@pytest.mark.parametrize("logs", [(-5, -5), (-5, 3), (-1, 0.5), (0, 0), (4, 10)])
def test_dirichlet_samples_follow_their_beta_marginal(logs):
    policy = ts.distribution(ts.Simplex(2, dtype=F64), torch.tensor(logs, dtype=F64))
    drawn, beta = policy.sample((60_000,))[:, 0].numpy(), stats.beta(*np.exp(logs))
    for x in (0, 1e-200, 1e-30, 1e-3, beta.mean(), 0.5):
        assert (drawn <= x).mean() == pytest.approx(beta.cdf(max(x, 5e-324)), abs=0.012)


@pytest.mark.parametrize("work", [F32, F64])
@pytest.mark.parametrize("alpha", [math.exp(-5), 0.3, 1, 20, math.exp(10)])
def test_gamma_draws_and_their_gradients(alpha, work):
    alphas = torch.full((100_000,), alpha, dtype=work, requires_grad=True)
    logs = draw_log_gamma(alphas)
    assert stats.kstest(logs.detach().numpy(), stats.loggamma(alpha).cdf).pvalue > 1e-4
    slopes = gradient(logs, alphas).double()
    error = 5 * slopes.std().item() / len(slopes) ** 0.5
    assert slopes.mean().item() == pytest.approx(special.polygamma(1, alpha), abs=error)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("logs", [(-5, -5, -5), (-4, 0, 3), (9, 10, 8), (1, 1, 9)])
def test_the_rsamples_of_a_dirichlet_estimate_its_entropy_and_that_gradient(logs, dtype):
    params = torch.tensor(logs, dtype=F32, requires_grad=True)
    policy = ts.distribution(ts.Simplex(3, dtype=dtype), params)
    estimate, entropy = -policy.log_prob(policy.rsample((40_000,))).mean(), policy.entropy()
    assert entropy.item() == pytest.approx(stats.dirichlet(np.exp(logs)).entropy(), rel=1e-5)
    assert estimate.item() == pytest.approx(entropy.item(), rel=0.02)
    torch.testing.assert_close(
        gradient(estimate, params), gradient(entropy, params), rtol=0.03, atol=0.03
    )


@pytest.mark.parametrize("work", [F32, F64])
@pytest.mark.parametrize("size", [1e-9, 1, 30, 1e4])
@pytest.mark.parametrize("n", [1, 2, 7, 150_000])
def test_a_masked_categorical_and_its_gradients(n, size, work):
    params = (torch.randn(3, n, dtype=work) * size).requires_grad_()
    others, mask = torch.randn(3, n, dtype=work), torch.rand(3, n) < 0.7
    mask[:, -1] = True
    policy = ts.distribution(ts.Categorical(n), params, mask)
    values = policy.sample()
    kl = kl_divergence(policy, ts.distribution(ts.Categorical(n), others))
    results = [policy.log_prob(values), policy.entropy(), kl]
    gradients = torch.stack([gradient(x, params) for x in results], 1).numpy()
    tolerance = 100 * torch.finfo(work).eps
    for i, allowed in enumerate(mask.numpy()):
        logits = np.where(allowed, params[i].detach().double().numpy(), -INF)
        p, log_p = special.softmax(logits), np.where(allowed, special.log_softmax(logits), 0)
        log_ratio = log_p - special.log_softmax(others[i].double().numpy())
        want = [log_p[values[i]], -math.fsum(p * log_p), math.fsum(p * log_ratio)]
        assert allowed[values[i]]
        assert policy.mode[i] == logits.argmax()
        assert [x[i].item() for x in results] == pytest.approx(want, rel=tolerance, abs=tolerance)
        one_hot = np.arange(n) == values[i].item()
        want = [one_hot - p, -p * (log_p + want[1]), p * (log_ratio - want[2])]
        np.testing.assert_allclose(gradients[i], want, rtol=tolerance, atol=tolerance)


def test_bits_and_their_gradients():
    logits = np.array([-1e4, -80, -17, -1, -1e-9, 0, 1e-9, 2, 17, 80, 1e4])
    params = torch.tensor(logits[:, None], dtype=F32, requires_grad=True)
    policy, p = ts.distribution(ts.Binary(1), params), special.expit(logits)
    for result, want, derivative in [
        (policy.log_prob([1]), special.log_expit(logits), 1 - p),
        (policy.log_prob([0]), special.log_expit(-logits), -p),
        (policy.entropy(), stats.bernoulli(p).entropy(), -logits * p * (1 - p)),
    ]:
        assert result.tolist() == pytest.approx(want, rel=1e-6, abs=1e-6)
        assert gradient(result, params)[:, 0].tolist() == pytest.approx(derivative, abs=1e-6)
    assert policy.mode[:, 0].tolist() == (logits > 0).tolist()


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (low, high, dtype)
        for dtype in (F16, BF16, F32, F64)
        for low, high in ranges_for(dtype)
        if high - low < INF
    ],
)
def test_unit_scaling_is_exact_but_for_rounding(low, high, dtype):
    spec, info = ts.Bounded(low, high, (), dtype=dtype), torch.finfo(dtype)
    low, high = Fraction(spec.low.item()), Fraction(spec.high.item())
    small = torch.tensor([0, 1e-4, 1, -2.5], dtype=dtype)
    x = torch.cat([spec.rand((50,)), spec.project(small), torch.stack(inner_neighbours(spec))])
    u = ts.to_unit(spec, x)
    want = [float((2 * Fraction(value) - low - high) / (high - low)) for value in x.tolist()]
    assert u.tolist() == pytest.approx(want, rel=2 * info.eps, abs=info.tiny * info.eps)
    want = [float((low + high + Fraction(value) * (high - low)) / 2) for value in u.tolist()]
    near_zero = info.eps * abs(float(high)) * (low != -high)  # measured from that bound
    assert ts.from_unit(spec, u).tolist() == pytest.approx(want, rel=3 * info.eps, abs=near_zero)
