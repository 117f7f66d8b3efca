"""What ten times the batch, the leaves or the categories costs."""

import statistics
import tracemalloc

import torch

import tensorspecs as ts
from benchmarks.timing import SCALING, Figure, microseconds, table


def cases(device):
    def box(rows):
        spec = ts.Bounded(-1, 1, (17,), device)
        return lambda: spec.is_in(spec.project(spec.rand((rows,))))

    def masked(rows, n):
        spec, mask = ts.Categorical(n, device=device), torch.rand(rows, n, device=device) < 0.5
        return lambda: spec.is_in(spec.rand(mask=mask), mask)

    def groups(k):
        spec = ts.MultiOneHot([2] * k + [10 * k], device=device)
        return lambda: spec.is_in(spec.project(spec.rand((64,))))

    def leaves(count):
        spec = ts.Composite({str(i): ts.Bounded(-1, 1, (8,), device) for i in range(count)})
        return lambda: spec.clone().is_in(spec.rand())

    def one_hots(n):
        spec = ts.OneHot(n, device=device)
        return lambda: spec.is_in(spec.rand((16,)))

    def register(n):
        spec = ts.OneHot(n, device=device, use_register=True)
        spec.registered = [list(range(n))]
        return lambda: spec.encode(n - 1)[-1]

    def agents(count):
        spec = torch.stack([ts.Bounded(0, i + 1, (2,), device) for i in range(count)])
        return lambda: len(spec.unbind(0)) and spec.is_in(spec.rand())

    def keys(count):
        spec = ts.Composite({str(i): ts.Bounded(0, i, (2,), device) for i in range(count)})
        return lambda: ts.from_json(ts.to_json(spec)) == spec

    def violations(rows):
        spec, wrong = ts.Bounded(0, 1, (64,), device), torch.full((rows, 64), 9.0, device=device)
        return lambda: spec.check(wrong).violations

    return [
        ("Bounded: batch 1,000 to 10,000", box(1000), box(10_000)),
        ("masked: batch 256 to 2,560", masked(256, 362), masked(2560, 362)),
        ("masked: 362 to 3,620 categories", masked(256, 362), masked(256, 3620)),
        ("MultiOneHot: 20 to 200 groups", groups(20), groups(200)),
        ("Composite: 100 to 1,000 leaves", leaves(100), leaves(1000)),
        ("OneHot: 15,000 to 150,000 categories", one_hots(15_000), one_hots(150_000)),
        ("register: 15,000 to 150,000 values", register(15_000), register(150_000)),
        ("stack: 100 to 1,000 agents", agents(100), agents(1000)),
        ("JSON: 300 to 3,000 keys", keys(300), keys(3000)),
        ("check: 64,000 to 640,000 violations", violations(1000), violations(10_000)),
    ]


def allocated(call):
    """The bytes that torch allocates, plus the peak of those from Python and NumPy."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    uses = ((e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events())
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + sum(max(host, 0) + max(device, 0) for host, device in uses)


def main(device):
    def rows():
        for name, small, large in cases(device):
            assert small()
            assert large()
            before, after = microseconds(small, large, device=device)
            yield name, before, after, after / before, allocated(large) / allocated(small)

    header = ["ten times the size", "before (µs)", "after (µs)", "time ratio", "memory ratio"]
    *_, times, memory = zip(*table(header, rows()), strict=True)
    return [
        Figure(SCALING, f"the {name} of {len(times)} cases", pick(times), pick(memory))
        for name, pick in (("median", statistics.median), ("worst", max))
    ]
