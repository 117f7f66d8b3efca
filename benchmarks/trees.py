"""An agent's calls on a tree of unlike leaves, beside the per-key torch that a user would write."""

import statistics
from functools import partial

import torch
from torch.nn.functional import one_hot

import tensorspecs as ts
from benchmarks.timing import BY_HAND, Figure, microseconds, ratio, span, table
from tensorspecs.testing.values import identical, map_tensors

LEAVES, ROWS = (3, 16, 64), (1, 64, 4096)


def leaf(i, device):
    """Five in eight are boxes with a bound for each element, two categories, one unbounded."""
    if i % 4 == 1:
        return ts.Categorical(3 + i % 7, device=device)
    if i % 8 == 6:
        return ts.Unbounded((2 + i % 5,), device)
    width = 1 + (5 * i + 3) % 12
    return ts.Bounded(-1 - torch.rand(width), 1 + torch.rand(width), device=device)


def tree(count, device, data_cls):
    """Two leaves at the top, and the others nested in groups of up to seven."""
    torch.manual_seed(count)
    keys = [f"leaf{i}" if i < 2 else (f"group{(i - 2) // 7}", f"leaf{i}") for i in range(count)]
    return ts.Composite({key: leaf(i, device) for i, key in enumerate(keys)}, data_cls=data_cls)


class ByHand:
    """Loops over dicts with one or two calls of torch for each key, and no check of any kind."""

    def __init__(self, spec, device):
        self.device = device
        self.groups, self.boxes, self.free, self.counts, self.order = [], [], [], [], []
        for key, part in spec.items(include_nested=True, leaves_only=True):
            group, name = key if isinstance(key, tuple) else (None, key)
            if group and group not in self.groups:
                self.groups.append(group)
            self.order.append((group, name, getattr(part, "n", None)))
            if isinstance(part, ts.Bounded):
                low, high = part.clone().low, part.clone().high
                self.boxes.append((group, name, low, high, high - low))
            elif isinstance(part, ts.Unbounded):
                self.free.append((group, name, part.shape[0]))
            else:
                self.counts.append((group, name, part.n))

    def rand(self, rows):
        device, out = self.device, {group: {} for group in self.groups}
        for group, name, low, _, width in self.boxes:
            noise = torch.rand(rows, len(low), device=device)
            (out[group] if group else out)[name] = low + width * noise
        for group, name, size in self.free:
            (out[group] if group else out)[name] = torch.randn(rows, size, device=device)
        for group, name, n in self.counts:
            (out[group] if group else out)[name] = torch.randint(n, (rows,), device=device)
        return out

    def is_in(self, value):
        for group, name, low, high, _ in self.boxes:
            x = (value[group] if group else value)[name]
            if not ((x >= low) & (x <= high)).all():
                return False
        for group, name, n in self.counts:
            x = (value[group] if group else value)[name]
            if not ((x >= 0) & (x < n)).all():
                return False
        return True

    def valid(self, value):
        ok = True
        for group, name, low, high, _ in self.boxes:
            x = (value[group] if group else value)[name]
            ok = ((x >= low) & (x <= high)).all(-1) & ok
        for group, name, n in self.counts:
            x = (value[group] if group else value)[name]
            ok = (x >= 0) & (x < n) & ok
        return ok

    def project(self, value):
        for group, name, low, high, _ in self.boxes:
            holder = value[group] if group else value
            holder[name] = holder[name].clamp(low, high)
        for group, name, n in self.counts:
            holder = value[group] if group else value
            holder[name] = holder[name].clamp(0, n - 1)
        return value

    def encode(self, data):
        """With a copy, as environments reuse their arrays. So has `to_numpy`."""
        return {
            name: self.encode(x)
            if isinstance(x, dict)
            else torch.as_tensor(x.copy(), device=self.device)
            for name, x in data.items()
        }

    def to_numpy(self, value):
        return {
            name: self.to_numpy(x) if isinstance(x, dict) else x.cpu().numpy().copy()
            for name, x in value.items()
        }

    def to_features(self, value):
        parts = []
        for group, name, n in self.order:
            x = (value[group] if group else value)[name]
            parts.append(x if n is None else one_hot(x, n).float())
        return torch.cat(parts, -1)

    def to_unit(self, value):
        out = fresh(value)
        for group, name, low, _, width in self.boxes:
            holder = out[group] if group else out
            holder[name] = 2 * (holder[name] - low) / width - 1
        return out


def fresh(value):
    """New dicts for `project` to rebind, so that every call gets values that are out of range."""
    return {name: dict(x) if isinstance(x, dict) else x for name, x in value.items()}


def calls(spec, rows, copy):
    """Each operation of one of our specs or of TorchRL's, on values of its own."""
    torch.manual_seed(0)
    value = spec.rand((rows,))
    far = map_tensors(value, lambda x: 2 * x)
    return {
        "rand": partial(spec.rand, (rows,)),
        "is_in": partial(spec.is_in, value),
        "project": lambda: spec.project(copy(far)),
        "to_numpy": partial(spec.to_numpy, value),
    }, value


def our_calls(spec, rows, copy):
    found, value = calls(spec, rows, copy)
    return found | {
        "valid": partial(spec.valid, value),
        "encode": partial(spec.encode, spec.to_numpy(value), batch_dims=1),
        "to_features": partial(ts.to_features, spec, value),
        "to_unit": partial(ts.to_unit, spec, value),
    }, value


def measure(count, rows, device):
    spec, wrapped = tree(count, device, dict), tree(count, device, None)
    hand = ByHand(spec, device)
    ours, value = our_calls(spec, rows, fresh)
    on_tensordicts, _ = our_calls(wrapped, rows, lambda td: td.copy())
    theirs, _ = calls(ts.to_torchrl(wrapped), rows, lambda td: td.copy())
    far = map_tensors(value, lambda x: 2 * x)
    by_hand = {name: partial(getattr(hand, name), value) for name in ours} | {
        "rand": partial(hand.rand, rows),
        "project": lambda: hand.project(fresh(far)),
        "encode": partial(hand.encode, spec.to_numpy(value)),
    }
    assert spec.is_in(ours["rand"]())
    assert spec.is_in(by_hand["rand"]())
    torch.testing.assert_close(ours["to_unit"](), by_hand["to_unit"]())
    for name in by_hand:
        assert name in ("rand", "to_unit") or identical(ours[name](), by_hand[name]()), name
        contenders = [ours[name], by_hand[name], on_tensordicts[name]]
        contenders += [theirs[name]] if name in theirs else []
        times = microseconds(*contenders, device=device, seconds=0.1)
        yield name, count, rows, *times[:2], times[1] / times[0], *[*times, None][2:4]


def main(device):
    rows = [row for count in LEAVES for size in ROWS for row in measure(count, size, device)]
    header = ["operation (µs)", "leaves", "rows", "tensorspecs", "by hand", "by hand / ours"]
    table([*header, "on TensorDicts", "TorchRL"], sorted(rows, key=lambda row: row[0]))
    small = [row for row in rows if row[2] <= 64]
    usual = [row[5] for row in small if row[1] >= 16]
    slow = [row[5] for row in small if row[1] >= 16 and row[0] in ("project", "to_numpy")]
    few = [row[5] for row in small if row[1] == 3]
    large = [row[5] for row in rows if row[2] == 4096]
    mean = ratio(statistics.geometric_mean(usual))
    return [
        Figure(BY_HAND, "calls on dicts of 16 and 64 leaves: mean", mean, headline=True),
        Figure(BY_HAND, "`project` and `to_numpy` among those", span(slow), headline=True),
        Figure(BY_HAND, "calls on dicts of 3 leaves", span(few), headline=True),
        Figure(BY_HAND, "calls on dicts with 4,096 rows", span(large)),
    ]
