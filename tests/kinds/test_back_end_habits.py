"""Samplers and checks under the habits of CUDA and MPS, which are acted out on the host."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tensorspecs as ts
from tensorspecs.supports import masking, uniform
from tensorspecs.testing.values import tensor_examples

aten = torch.ops.aten


class Always(TorchDispatchMode):
    """Every uniform draw is `u`, and `uniform_` scales it as CUDA's kernel does."""

    def __init__(self, u):
        super().__init__()
        self.u = u

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is aten.uniform_.default:
            low, high = torch.tensor([*args[1:], *(0, 1)[len(args) - 1 :]], dtype=result.dtype)
            return result.copy_(self.u * (high - low) + low)
        return result.fill_(self.u) if func.overloadpacket is aten.rand else result


@pytest.mark.parametrize("u", [0, 2**-24, 1 - 2**-24, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_sample_is_a_member_for_any_uniform_draw(u, dtype):
    ends = (torch.randn(200, 2, dtype=torch.float64) * 10 ** torch.randn(200, 1)).sort().values
    most = torch.finfo(dtype).max
    specs = [ts.Bounded(*pair, (1,), dtype=dtype) for pair in [(-1, 0.1), *ends.tolist()]]
    specs += [ts.Bounded(*ends.T, dtype=dtype), ts.Bounded(-most, [most, math.inf], dtype=dtype)]
    specs += [ts.Simplex(3, dtype=dtype), ts.MultiCategorical([3, 4, 5]).expand(400, 3)]
    with Always(u):
        samples = [spec.rand() for spec in specs]
    for spec, sample in zip(specs, samples, strict=True):
        assert spec.check(sample, strict=True).ok, spec


def test_words_have_low_bits_where_randint_scales_a_float(monkeypatch):
    def scaled(count, size, device):
        return (torch.rand(size) * float(count)).long()

    monkeypatch.setattr(torch, "randint", scaled)
    words = uniform.words((60_000,), torch.device("meta"), None)
    for count in (4, 5, 6):
        shares = (words % count).bincount() / len(words)
        assert shares.tolist() == pytest.approx([1 / count] * count, abs=0.01)


def test_a_draw_from_rows_is_uniform_over_what_they_allow():
    mask = torch.tensor([[0, 1, 1, 0, 1], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]]).bool()
    indices, empty = masking.draw_from_rows(mask.expand(30_000, 3, 5), None)
    shares = indices[:, 0].bincount() / 30_000
    assert shares.tolist() == pytest.approx([0, 1 / 3, 1 / 3, 0, 1 / 3], abs=0.015)
    assert (indices[:, 1] == 0).all()
    assert (indices[:, 2] < 5).all()
    assert empty[0].tolist() == [False, False, True]


class AsMps(TorchDispatchMode):
    """Refuses the operations on the meta device that MPS lacks, or lacked."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if isinstance(result, torch.Tensor) and result.is_meta:
            assert name not in ("special_log_ndtr", "_sample_dirichlet", "_standard_gamma"), name
            is_long = result.dtype is torch.int64
            assert not (is_long and name.startswith(("scatter_reduce", "random_"))), name
        return result


@pytest.mark.parametrize("spec", tensor_examples().values(), ids=tensor_examples())
def test_nothing_needs_an_operation_that_mps_lacks(spec):
    spec = spec.to("meta")
    with AsMps():
        x = spec.project(spec.rand((2,), fallback=0), fallback=0)
        assert spec.valid(x).shape == (2,)
        ts.from_features(spec, ts.to_features(spec, x))
        ts.Unbounded((2,), "meta", torch.int64).rand()


@pytest.mark.parametrize("leans_up", [0, torch.arange(500) % 2 == 0])
def test_the_nearest_in_rows_is_that_of_the_ranks(leans_up):
    mask, index = torch.rand(500, 7) < 0.3, torch.randint(7, (500,))
    got = masking.nearest_in_rows(mask, index, leans_up)
    expected = masking.Ranks(mask, None).nearest(index, leans_up)
    assert torch.equal(got.empty, expected.empty)
    assert torch.equal(got.indices[~got.empty], expected.indices[~got.empty])
