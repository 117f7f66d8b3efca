"""Single operations in tensorspecs, TorchRL, Gymnasium and hand-written torch, side by side."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torchrl.data as rl
from gymnasium import spaces

import tensorspecs as ts
from benchmarks.timing import GYMNASIUM, TORCHRL, Figure, microseconds, ratio, span, table

NVEC = [3, 4, 5, 6, 7, 8, 9, 10]
KEYS = [f"leaf{i}" for i in range(16)]


class Row(NamedTuple):
    name: str
    build: Callable  # gives the spec from a library's module
    call: Callable  # gives the operation to time from a spec
    bare: Callable
    gymnasium: Callable | None = None
    right: Callable | None = None  # judges a result; by default it must be a member


def rand(*shape):
    return lambda spec: partial(spec.rand, shape or None)


def method(name, *arguments):
    return lambda spec: partial(getattr(spec, name), *arguments)


def random_mask(rows, n, share, device):
    mask = torch.rand(rows, n) < share
    mask[torch.arange(rows), torch.randint(n, (rows,))] = True
    return mask.to(device)


def bare_masked(mask):
    totals = mask.cumsum(-1, dtype=torch.int16)
    ranks = (torch.rand(len(mask), 1, device=mask.device) * totals[:, -1:]).to(torch.int16)
    return torch.searchsorted(totals, ranks, right=True).squeeze(-1)


def bare_within(x, low=-1, high=1):
    least, most = x.aminmax()
    return low <= least.item() and most.item() <= high


def bare_project(x, low=-1, high=1):
    return x.nan_to_num().clamp_(low, high)


def boxes(device):
    def box(m):
        return m.Bounded(-1, 1, (17,), device)

    def image(m):
        return m.Bounded(0, 255, (4, 84, 84), device, torch.uint8)

    def uniform(*shape):
        return torch.empty(shape, device=device).uniform_(-1, 1)

    def random_bytes():
        words = torch.empty(4 * 84 * 84 // 8, dtype=torch.int64, device=device)
        return words.random_(-(2**63), None).view(torch.uint8).view(4, 84, 84)

    gym_box, gym_image = spaces.Box(-1, 1, (17,)), spaces.Box(0, 255, (4, 84, 84), np.uint8)
    one, many, array = uniform(17), uniform(4096, 17), gym_box.sample()
    far, far_many, frames = one * 3, many * 3, image(ts).rand((32,))
    return [
        Row("Bounded(17) rand", box, rand(), partial(uniform, 17), gym_box.sample),
        Row("... rand, batch 4096", box, rand(4096), partial(uniform, 4096, 17)),
        Row(
            "... is_in",
            box,
            method("is_in", one),
            partial(bare_within, one),
            partial(gym_box.contains, array),
            bool,
        ),
        Row(
            "... is_in, batch 4096",
            box,
            method("is_in", many),
            partial(bare_within, many),
            None,
            bool,
        ),
        Row(
            "... project",
            box,
            method("project", far),
            partial(bare_project, far),
            None,
            far.clamp(-1, 1).equal,
        ),
        Row(
            "... project, batch 4096",
            box,
            method("project", far_many),
            partial(bare_project, far_many),
            None,
            far_many.clamp(-1, 1).equal,
        ),
        Row(
            "... encode from NumPy",
            box,
            method("encode", array),
            partial(from_numpy, array, device),
        ),
        Row("uint8 image 4x84x84 rand", image, rand(), random_bytes, gym_image.sample),
        Row(
            "... is_in, batch 32",
            image,
            method("is_in", frames),
            lambda: frames.dtype is torch.uint8 and frames.shape[1:] == (4, 84, 84),
            None,
            bool,
        ),
    ]


def from_numpy(array, device):
    return torch.from_numpy(array) if device == "cpu" else torch.from_numpy(array).to(device)


def categoricals(device):
    def plain(m):
        return m.Categorical(18, device=device)

    def masked(name, rows, n, share):
        mask, space = random_mask(rows, n, share, device), spaces.Discrete(n)
        flags = mask.cpu().numpy().astype(np.int8)
        return Row(
            f"masked rand {name}",
            lambda m: m.Categorical(n, (rows,), device, mask=mask),
            rand(),
            partial(bare_masked, mask),
            lambda: [space.sample(row) for row in flags],
            lambda x: mask.gather(1, x[:, None]).all(),
        )

    space, x = spaces.Discrete(18), torch.tensor(7, device=device)
    return [
        Row(
            "Categorical(18) rand",
            plain,
            rand(),
            lambda: torch.randint(18, (), device=device),
            space.sample,
        ),
        Row(
            "... is_in",
            plain,
            method("is_in", x),
            lambda: 0 <= x.item() < 18,
            partial(space.contains, np.int64(7)),
            bool,
        ),
        masked("1 x 9", 1, 9, 0.5),
        masked("1024 x 362", 1024, 362, 0.5),
        masked("256 x 4672, 1% legal", 256, 4672, 0.01),
    ]


def groups(device):
    def multi(m):
        return m.MultiCategorical(NVEC, device=device)

    def draw(*batch):
        return (torch.rand(*batch, 8, device=device) * nvec).long()

    def bare_groups():
        totals = mask.cumsum(-1, dtype=torch.int16)
        after = totals[:, ends - 1]
        before = torch.nn.functional.pad(after[:, :-1], (1, 0))
        ranks = before + (torch.rand(1024, 8, device=device) * (after - before)).to(torch.int16)
        return torch.searchsorted(totals, ranks, right=True) - offsets

    def one_hots(width, columns):
        return torch.zeros(width, dtype=torch.bool, device=device).scatter_(0, columns, True)

    nvec, space = torch.tensor(NVEC, device=device), spaces.MultiDiscrete(NVEC)
    ends, x = nvec.cumsum(0), draw()
    offsets = ends - nvec
    mask = torch.cat([random_mask(1024, n, 0.5, device) for n in NVEC], 1)
    return [
        Row("MultiCategorical rand", multi, rand(), draw, space.sample),
        Row("... rand, batch 4096", multi, rand(4096), partial(draw, 4096)),
        Row(
            "... is_in",
            multi,
            method("is_in", x),
            lambda: bool(((x >= 0) & (x < nvec)).all()),
            partial(space.contains, space.sample()),
            bool,
        ),
        Row(
            "... expanded to 1024, rand",
            lambda m: multi(m).expand(1024, 8),
            rand(),
            partial(draw, 1024),
        ),
        Row(
            "... masked, 1024 rows, rand",
            lambda m: m.MultiCategorical(NVEC, (1024, 8), device, mask=mask),
            rand(),
            bare_groups,
            None,
            lambda x: mask.gather(1, x + offsets).all(),
        ),
        Row(
            "OneHot(18) rand",
            lambda m: m.OneHot(18, device=device),
            rand(),
            lambda: one_hots(18, torch.randint(18, (1,), device=device)),
        ),
        Row(
            "MultiOneHot rand",
            lambda m: m.MultiOneHot(NVEC, device=device),
            rand(),
            lambda: one_hots(52, draw() + offsets),
        ),
    ]


def composite(device):
    return lambda m: m.Composite({key: m.Bounded(-1, 1, (8,), device) for key in KEYS})


def composites(device):
    build, space = composite(device), spaces.Dict({key: spaces.Box(-1, 1, (8,)) for key in KEYS})
    value, arrays = build(ts).rand(), space.sample()
    tensors = dict(value.items())
    return [
        Row(
            "Composite rand",
            build,
            rand(),
            lambda: {k: torch.empty(8, device=device).uniform_(-1, 1) for k in KEYS},
            space.sample,
        ),
        Row(
            "... zero",
            build,
            method("zero"),
            lambda: {k: torch.zeros(8, device=device) for k in KEYS},
        ),
        Row(
            "... is_in",
            build,
            method("is_in", value),
            lambda: all(map(bare_within, tensors.values())),
            partial(space.contains, arrays),
            bool,
        ),
        Row(
            "... encode",
            build,
            method("encode", arrays),
            lambda: {k: from_numpy(a, device) for k, a in arrays.items()},
        ),
    ]


def further(device):
    def ragged(m):
        return m.Bounded(low, high, device=device)

    def read(m):
        spec = m.Bounded(-1, 1, (17,), device)
        assert spec.low.shape == (17,)
        return spec

    def remasked(rows, n, share):
        fresh = random_mask(rows, n, share, device)

        def step(spec):
            spec.update_mask(fresh)
            return spec.rand()

        return Row(
            f"`update_mask` and rand {rows} x {n}",
            lambda m: m.Categorical(n, (rows,), device),
            lambda spec: partial(step, spec),
            partial(bare_masked, fresh),
            None,
            lambda x: fresh.gather(1, x[:, None]).all(),
        )

    def masked(m):
        return m.Categorical(362, (1024,), device, mask=mask)

    def bare_nearest():
        gaps = (columns - moves[:, None].short()).abs()
        return gaps.masked_fill_(~mask, 362).argmin(1)

    high = torch.linspace(1, 2, 17, device=device)
    low, x = -high, torch.zeros(17, device=device)
    far, width = 3 * high, 2 * high
    mask, columns = random_mask(1024, 362, 0.5, device), torch.arange(362, device=device).short()
    moves, legal = torch.randint(362, (1024,), device=device), bare_masked(mask)
    return [
        Row(
            "per-element bounds rand",
            ragged,
            rand(),
            lambda: torch.addcmul(low, torch.rand(17, device=device), width),
        ),
        Row(
            "... is_in",
            ragged,
            method("is_in", x),
            lambda: torch.equal(x.clamp(low, high), x),
            None,
            bool,
        ),
        Row(
            "... project",
            ragged,
            method("project", far),
            partial(bare_project, far, low, high),
            None,
            high.equal,
        ),
        Row(
            "after reading `.low`, rand",
            read,
            rand(),
            lambda: torch.empty(17, device=device).uniform_(-1, 1),
        ),
        Row("... is_in", read, method("is_in", x), partial(bare_within, x), None, bool),
        remasked(1024, 362, 0.5),
        remasked(256, 4672, 0.01),
        Row("masked project 1024 x 362", masked, method("project", moves), bare_nearest),
        Row(
            "masked is_in 1024 x 362",
            masked,
            method("is_in", legal),
            lambda: bool(mask.gather(1, legal[:, None]).all()),
            None,
            bool,
        ),
    ]


def structural(device):
    def has_shape(*shape):
        return lambda spec: spec.shape == shape

    bound, nvec = torch.zeros(()), torch.tensor(NVEC)
    state = {key: {"low": bound, "high": bound, "shape": (8,)} for key in KEYS}
    build = composite(device)
    return [
        Row(
            "image expand to 256",
            lambda m: m.Bounded(0, 255, (4, 84, 84), device, torch.uint8),
            method("expand", 256, 4, 84, 84),
            lambda: bound.expand(256, 4, 84, 84),
            None,
            has_shape(256, 4, 84, 84),
        ),
        Row(
            "MultiCategorical expand to 1024",
            lambda m: m.MultiCategorical(NVEC, device=device),
            method("expand", 1024, 8),
            lambda: nvec.expand(1024, 8),
            None,
            has_shape(1024, 8),
        ),
        Row(
            "Composite clone",
            build,
            method("clone"),
            lambda: {k: dict(leaf) for k, leaf in state.items()},
            None,
            lambda spec: list(spec.keys()) == KEYS,
        ),
        Row(
            "Composite to(float64)",
            build,
            method("to", torch.float64),
            lambda: {
                k: leaf | {"low": bound.double(), "high": bound.double()}
                for k, leaf in state.items()
            },
            None,
            lambda spec: spec[KEYS[-1]].dtype is torch.float64,
        ),
        Row(
            "Composite expand to 64",
            build,
            method("expand", 64),
            lambda: {k: leaf | {"shape": torch.Size((64, 8))} for k, leaf in state.items()},
            None,
            has_shape(64),
        ),
    ]


def measure(row, device):
    """Microseconds for tensorspecs, TorchRL, bare torch and Gymnasium, after a check of results."""
    spec = row.build(ts)
    ours, theirs = row.call(spec), row.call(row.build(rl))
    assert all((row.right or spec.is_in)(call()) for call in (ours, theirs)), row.name
    peers = [row.gymnasium] if row.gymnasium and device == "cpu" else []
    return [*microseconds(ours, theirs, row.bare, *peers, device=device), None][:4]


def report(title, rows, device):
    """Print the times of the rows, and give how many times faster than TorchRL and Gymnasium."""
    times = [(row.name, *measure(row, device)) for row in rows]
    table([f"{title} (µs)", "tensorspecs", "TorchRL", "bare torch", "Gymnasium"], times)
    torchrl = [theirs / ours for _, ours, theirs, _, _ in times]
    return torchrl, [theirs / ours for _, ours, _, _, theirs in times if theirs]


def main(device):
    rows = [row for part in (boxes, categoricals, groups, composites) for row in part(device)]
    values, gymnasium = report("value operation", rows, device)
    rows = further(device)
    gains, _ = report("further operation", rows, device)
    new_mask = gains[[row.name for row in rows].index("`update_mask` and rand 1024 x 362")]
    shapes, _ = report("structural operation", structural(device), device)
    headline = {
        f"sampling, checking, projecting and encoding: mean of {len(values)} workloads": ratio(
            statistics.geometric_mean(values)
        ),
        "the median of those, and the least": (
            f"{ratio(statistics.median(values))}, {ratio(min(values))}"
        ),
    }
    others = {
        "sampling under a new mask of 1024 x 362": ratio(new_mask),
        f"expanding, cloning and casting: mean of {len(shapes)} workloads": ratio(
            statistics.geometric_mean(shapes)
        ),
    }
    figures = [Figure(TORCHRL, *row, headline=True) for row in headline.items()]
    figures += [Figure(TORCHRL, *row) for row in others.items()]
    if gymnasium:
        label = f"the {len(gymnasium)} workloads above that Gymnasium has too, most on one value"
        figures.append(Figure(GYMNASIUM, label, span(gymnasium)))
    return figures
