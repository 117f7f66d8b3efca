"""A mutating fuzzer for every reader. The tests run a few seeded cases; for more, from tests/:

python -m files.fuzzing SECONDS [SEED]
"""

import copy
import io
import json
import math
import pickle
import pickletools
import random
import warnings
import zipfile
from functools import cache

import numpy as np
import torch
from files import own_samples, torchrl_samples

import tensorspecs as ts
from tensorspecs._unpickle import restore

ODD = [
    *(None, True, False, 0, 1, -1, -2, 3, 255, 2**31, 2**40, 2**62, 2**63, -(2**63), 10**400),
    *(0.5, -0.0, 1e308, 5e-324, math.inf, -math.inf, math.nan),
    *("", "inf", "nan", "-1", "1e999", "x", "\x1b[2J", "\ud800", "{", "dict", "kind"),
    *("cpu", "meta", "mps", "cuda:999", "bool", "uint32", "float16", "complex64"),
    *([], {}, [[]], [0], [-1], [None], [2**40], [2**62, 2**62], [1] * 70, [[1], [2, 3]]),
    *({"empty": [0, 2**62]}, {"empty": [2**40, 0]}, {"empty": [0]}, {"kind": "Tuple", "specs": []}),
]
ODD_PICKLED = [b"", b"\xff" * 8, (), (2**40,), ("bool", (0, 2**62), None), ts.Bounded, ts.Leaf, int]
SPACES = [
    {"type": "Box", "dtype": "uint8", "shape": [2], "low": [0, 0], "high": [9, 255]},
    {"type": "Box", "dtype": "float32", "shape": [], "low": -math.inf, "high": math.inf},
    {"type": "MultiDiscrete", "dtype": "int64", "nvec": [2, 3], "start": [0, 1]},
    {"type": "MultiBinary", "n": [2, 3]},
    {"type": "Text", "max_length": 4, "min_length": 1, "charset": "ab"},
    {"type": "gymnasium", "space": "Discrete", "n": 3},
    {"type": "python", "space": "Box", "value": [2, 3]},
    {"type": "python", "space": "MultiDiscrete", "value": [2, 3]},
]


@cache
def documents():
    nests = [
        {"type": "Dict", "subspaces": {"a": {"type": "Tuple", "subspaces": SPACES[:3]}}},
        {"type": "gymnasium", "space": "Dict", "spaces": {"a": json.dumps(SPACES[5])}},
        {"type": "python", "space": "Tuple", "value": [json.dumps(SPACES[6])]},
        {"observation_space": json.dumps(SPACES[0]), "action_space": SPACES[2]},
    ]
    return [*map(ts.to_dict, own_samples.every_kind().values()), *SPACES, *nests]


@cache
def calls():
    return [list(spec.__reduce__()[1]) for spec in own_samples.every_kind().values()]


@cache
def checkpoints():
    files = [path.read_bytes() for path in sorted(torchrl_samples.FOLDER.glob("*/[cue]*.pt"))]
    files += [(torchrl_samples.FOLDER / v / "kinds.pt").read_bytes() for v in ("0.4.0", "0.15.0")]
    for i, spec in enumerate(own_samples.every_kind().values()):
        content = {
            "spec": spec,
            "weights": torch.ones(2),
            "best": np.float32(1),
            "seen": np.ones(2),
        }
        torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=bool(i % 4))
        files.append(buffer.getvalue())
    return files


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other, length = rng.randint(0, len(data)), rng.randint(0, len(data)), rng.randint(1, 20)
        end, patch = rng.choice(
            [
                (at + 1, rng.randbytes(1)),
                (at + 4, b"\xff\xff\xff\x7f"),
                (at + length, b""),
                (len(data), b""),
                (at, data[other : other + length] * rng.choice([1, 1, 300])),
                (at, rng.choice([b"[", b"{", b'"', b",", b"\\", b"-", b"e9", b"9" * 30, b"\0"])),
            ]
        )
        data[at:end] = patch
    return bytes(data)


def slots(tree):
    if type(tree) in (list, dict):
        for key in list(tree) if type(tree) is dict else range(len(tree)):
            yield tree, key
            yield from slots(tree[key])


def mutate_tree(rng, trees, odd):
    tree = copy.deepcopy(rng.choice(trees))
    for _ in range(rng.choice([1, 1, 2, 3])):
        holder, key = rng.choice(list(slots(tree)) or [([0], 0)])
        donor, donor_key = rng.choice(list(slots(rng.choice(trees))))
        gift, move = copy.deepcopy(donor[donor_key]), rng.random()
        if move < 0.45:
            holder[key] = copy.deepcopy(rng.choice(odd))
        elif move < 0.6 and not (holder is tree and type(tree) is list):
            del holder[key]
        elif move < 0.8 and type(holder) is type(donor) is dict:
            holder[donor_key] = gift
        elif move < 0.9 and type(holder[key]) is tuple and holder[key]:
            at = rng.randrange(len(holder[key]))
            holder[key] = (*holder[key][:at], rng.choice(odd), *holder[key][at + 1 :])
        else:
            holder[key] = gift
    return tree


@cache
def instructions(data):
    starts = [position for _, _, position in pickletools.genops(data)]
    return [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]


def mutate_pickle(rng, data):
    """Mostly put one value or name for another, which leaves the pickle well formed."""
    steps = list(instructions(data))
    values = [i for i, step in enumerate(steps) if step[:1] in b"KMJGXNchj\x88\x89"]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, move = rng.choice(values), rng.random()
        if move < 0.4:
            steps[at] = pickletools.optimize(pickle.dumps(rng.choice(ODD), 2))[2:-1]
        elif move < 0.85:
            alike = [i for i in values if steps[i][:1] == steps[at][:1]]
            steps[at] = steps[rng.choice(rng.choice([alike, values]))]
        else:
            steps[rng.randrange(len(steps))] = rng.choice([b"", rng.choice(steps)])
    return b"".join(steps)


def mutate_checkpoint(rng):
    data = rng.choice(checkpoints())
    if not data.startswith(b"PK") or rng.random() < 0.15:
        return mutate_bytes(rng, data)
    mutate = rng.choice([mutate_bytes, mutate_pickle, mutate_pickle, mutate_pickle])
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            record = old.read(name)
            new.writestr(name, mutate(rng, record) if name.endswith(".pkl") else record)
    return buffer.getvalue()


def load_bytes(rng, path, data):
    path.write_bytes(data)
    return ts.load(path, device=rng.choice([None, "cpu"]))


def fuzz_text(rng, path):
    text = json.dumps(rng.choice(documents())).encode(rng.choice(["utf-8"] * 5 + ["utf-16"]))
    return load_bytes(rng, path, mutate_bytes(rng, text))


def fuzz_data(rng, path):
    tree = mutate_tree(rng, documents(), ODD)
    return ts.from_dict(tree) if rng.random() < 0.5 else ts.from_json(json.dumps(tree))


def fuzz_checkpoint(rng, path):
    return load_bytes(rng, path, mutate_checkpoint(rng))


def fuzz_restore(rng, path):
    endless = torch.zeros(1).expand(2**40)
    return restore(*mutate_tree(rng, calls(), [*ODD, *ODD_PICKLED, endless]))


#: Each reader, and what it may raise. `restore` is called by pickle, and knows of no file.
TARGETS = {
    fuzz_text: ts.LoadError,
    fuzz_data: ts.LoadError,
    fuzz_checkpoint: ts.LoadError,
    fuzz_restore: ts.SpecError,
}


def run_case(target, seed, path):
    """Whether the input was accepted. Raises for any fault of the reader."""
    with warnings.catch_warnings(action="ignore"):
        try:
            result = target(random.Random(seed), path)
        except TARGETS[target] as error:
            message, cause = str(error), error.__cause__
            if isinstance(cause, MemoryError | RecursionError) or "can't allocate" in message:
                raise
            if isinstance(error, ts.LoadError) and not (message.isprintable() and error.cause):
                raise
            return False
        if isinstance(result, ts.TensorSpec) and target in (fuzz_text, fuzz_data):
            check_usable(result)
    return True


def check_usable(spec):
    assert repr(spec)
    try:
        text = ts.to_json(spec)
    except ts.SpecError as error:  # a payload such as NaN can be read, but not written
        if "would not come back" not in str(error):
            raise
    else:
        assert ts.to_json(ts.from_json(text)) == text


def main(seconds, seed=0):
    import faulthandler
    import resource
    import tempfile
    import time
    import traceback
    from collections import Counter
    from pathlib import Path

    for corpus in (documents, calls, checkpoints):
        corpus()
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + 2**30, held + 2**30))
    faulthandler.enable()
    counts, slowest, end = Counter(), 0.0, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            seed += 1
            for target in [*TARGETS, *[fuzz_text, fuzz_data, fuzz_restore] * 2]:
                faulthandler.dump_traceback_later(30, exit=True)
                case, start = f"{seed}.{counts.total() % 10}", time.process_time()
                try:
                    outcome = "read" if run_case(target, case, Path(folder, "x")) else "refused"
                except Exception:
                    outcome = "FAILED"
                    print(target.__name__, case, traceback.format_exc(limit=-3), flush=True)
                counts[target.__name__, outcome] += 1
                slowest = max(slowest, time.process_time() - start)
    faulthandler.cancel_dump_traceback_later()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(*sorted(counts.items()), f"slowest {slowest:.2f} s, peak {peak} MiB", sep="\n")
    return any(outcome == "FAILED" for _, outcome in counts)


if __name__ == "__main__":
    import sys

    sys.exit(main(*map(int, sys.argv[1:])))
