"""A mutating fuzzer for every reader. The tests run a few seeded cases; for more, from tests/:

python -m files.fuzzing SECONDS [SEED]
"""

import contextlib
import copy
import io
import json
import math
import pickle
import pickletools
import random
import warnings
import zipfile
from functools import cache, partial

import numpy as np
import onnx
import torch
import yaml
from files import own_samples, release_0_2, torchrl_samples

import tensorspecs as ts
from tensorspecs.core.pickling import restore
from tensorspecs.files.storing import require_saved

ODD = [
    *(None, True, False, 0, 1, -1, -2, 3, 255, 2**31, 2**40, 2**62, 2**63, -(2**63), 10**400),
    *(0.5, -0.0, 1e308, 5e-324, math.inf, -math.inf, math.nan),
    *("", "inf", "nan", "-1", "1e999", "x", "\x1b[2J", "\ud800", "{", "dict", "kind"),
    *("cpu", "meta", "mps", "cuda:999", "bool", "uint32", "float16", "complex64"),
    *([], {}, [[]], [0], [-1], [None], [2**40], [2**62, 2**62], [1] * 70, [[1], [2, 3]]),
    *({"empty": [0, 2**62]}, {"empty": [2**40, 0]}, {"empty": [0]}, {"kind": "Tuple", "specs": []}),
]
ODD_PICKLED = [b"", b"\xff" * 8, (), (2**40,), ("bool", (0, 2**62), None), ts.Bounded, ts.Leaf, int]
JSON_MARKS = [b"[", b"{", b'"', b",", b"\\", b"-", b"e9", b"9" * 30, b"\0", b"\xff"]
CONFIG_MARKS = [
    *JSON_MARKS,
    *(
        b"\n",
        b"\n  ",
        b"\t",
        b"#",
        b": ",
        b"- ",
        b"? ",
        b"|\n",
        b"---\n",
        b"'",
        b'"""',
        b"\xc2\xa0",
    ),
    *(b"&a ", b"*a ", b"<<: *a\n", b"<<: ", b"!!set ", b"!!int ", b"!!binary ", b"!!python/tuple "),
    *(b"=", b".", b"[a]\n", b"[[a]]\n", b"2020-02-30", b"2020-01-01", b"1:30", b"0x", b"0", b"_"),
]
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


def specs():
    return [*own_samples.every_kind().values(), *release_0_2.labelled().values()]


@cache
def documents():
    nests = [
        {"type": "Dict", "subspaces": {"a": {"type": "Tuple", "subspaces": SPACES[:3]}}},
        {"type": "gymnasium", "space": "Dict", "spaces": {"a": json.dumps(SPACES[5])}},
        {"type": "python", "space": "Tuple", "value": [json.dumps(SPACES[6])]},
        {"observation_space": json.dumps(SPACES[0]), "action_space": SPACES[2]},
    ]
    return [*map(ts.to_dict, specs()), *SPACES, *nests]


@cache
def calls():
    return [list(spec.__reduce__()[1]) for spec in specs()]


@cache
def modules():
    return [ts.nn.SpecModule(spec) for spec in specs()]


@cache
def checkpoints():
    files = [path.read_bytes() for path in sorted(torchrl_samples.FOLDER.glob("*/[cue]*.pt"))]
    files += [(torchrl_samples.FOLDER / v / "kinds.pt").read_bytes() for v in ("0.4.0", "0.15.0")]
    files += [(release_0_2.FOLDER / name).read_bytes() for name in ("portable.pt", "state_dict.pt")]
    for i, spec in enumerate(specs()):
        content = {
            "spec": spec,
            "weights": torch.ones(2),
            "best": np.float32(1),
            "seen": np.ones(2),
        }
        torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=bool(i % 4))
        files.append(buffer.getvalue())
    return files


def mutate_bytes(rng, data, marks=JSON_MARKS):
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
                (at, rng.choice(marks)),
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


def mutate_document(rng, write, marks=JSON_MARKS, corpus=None):
    """The bytes of a document in which the data, the text or, seldom, nothing is changed."""
    corpus, move = corpus or documents(), rng.random()
    if move < 0.45:
        return write(mutate_tree(rng, corpus, ODD)).encode(errors="replace")
    text = write(rng.choice(corpus)).encode()
    return mutate_bytes(rng, text, marks) if move < 0.9 else text


def toml_text(data):
    def inline(value):
        if isinstance(value, dict):
            return "{" + ", ".join(pairs(value)) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(inline, value)) + "]"
        return repr(value) if isinstance(value, float) else json.dumps(value)

    def pairs(table):
        return [f"{json.dumps(k)} = {inline(v)}" for k, v in table.items() if v is not None]

    return "\n".join(pairs(data))


def module_state(rng, corpus=None):
    """The bytes in which a module stores its spec."""
    settings = rng.choice([{}, {}, {}, {"std": "state"}, rng.choice(ODD)])
    return mutate_document(
        rng, lambda spec: json.dumps({"spec": spec, "settings": settings}), corpus=corpus
    )


def metadata(rng):
    keys = rng.sample(["spec", "action", "notes", "\x1b[2J"], rng.choice([0, 1, 1, 2]))
    return {key: mutate_document(rng, json.dumps).decode(errors="replace") for key in keys}


def load_bytes(rng, path, data):
    path.write_bytes(data)
    if rng.random() < 0.2:
        with contextlib.suppress(FileExistsError):  # and no other error, whatever the content
            require_saved(str(path))
    return ts.load(path, device=rng.choice([None, "cpu"]))


def fuzz_text(rng, path):
    text = json.dumps(rng.choice(documents())).encode(rng.choice(["utf-8"] * 5 + ["utf-16"]))
    return load_bytes(rng, path, mutate_bytes(rng, text))


def fuzz_data(rng, path):
    tree = mutate_tree(rng, documents(), ODD)
    return ts.from_dict(tree) if rng.random() < 0.5 else ts.from_json(json.dumps(tree))


def fuzz_yaml(rng, path):
    style = rng.choice([False, True, None])
    text = mutate_document(rng, partial(yaml.safe_dump, default_flow_style=style), CONFIG_MARKS)
    return load_bytes(rng, path.with_suffix(".yaml"), text)


def fuzz_toml(rng, path):
    return load_bytes(rng, path.with_suffix(".toml"), mutate_document(rng, toml_text, CONFIG_MARKS))


def fuzz_safetensors(rng, path):
    state = module_state(rng)
    dtype, size = rng.choice(
        [("U8", 1)] * 8 + [("BOOL", 1), ("F8_E4M3", 1), ("U16", 2), ("C64", 8)]
    )
    state = b"".join(bytes([byte]).ljust(size, b"\0") for byte in state)
    tensor = {"dtype": dtype, "shape": [len(state) // size], "data_offsets": [0, len(state)]}
    header = {"__metadata__": metadata(rng), "head._extra_state": tensor}
    if rng.random() < 0.15:
        header = mutate_tree(rng, [header], ODD)
    text = json.dumps(header).encode()
    content = len(text).to_bytes(8, "little") + text + state
    return load_bytes(rng, path, mutate_bytes(rng, content) if rng.random() < 0.15 else content)


def fuzz_onnx(rng, path):
    model = onnx.ModelProto(ir_version=10)
    onnx.helper.set_model_props(model, metadata(rng))
    content = model.SerializeToString()
    if rng.random() < 0.5:
        content = mutate_bytes(rng, content)
    return load_bytes(rng, path.with_suffix(".onnx"), content)


def fuzz_module_state(rng, path):
    module = rng.choice(modules())
    corpus = rng.choice([documents(), [ts.to_dict(module.spec)]])
    state = torch.tensor(list(module_state(rng, corpus)), dtype=torch.uint8)
    odd = [state.half(), state[None], state.to("meta"), state.to_sparse(), rng.choice(ODD)]
    module.load_state_dict({"_extra_state": state if rng.random() < 0.8 else rng.choice(odd)})


def fuzz_checkpoint(rng, path):
    return load_bytes(rng, path, mutate_checkpoint(rng))


def fuzz_restore(rng, path):
    endless = torch.zeros(1).expand(2**40)
    return restore(*mutate_tree(rng, calls(), [*ODD, *ODD_PICKLED, endless]))


#: Each reader, and what it may raise. Torch and pickle call the last two, which know of no file.
TARGETS = {
    fuzz_text: ts.LoadError,
    fuzz_data: ts.LoadError,
    fuzz_yaml: ts.LoadError,
    fuzz_toml: ts.LoadError,
    fuzz_safetensors: ts.LoadError,
    fuzz_onnx: ts.LoadError,
    fuzz_checkpoint: ts.LoadError,
    fuzz_module_state: ts.SpecError,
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
        if isinstance(result, ts.TensorSpec) and target not in (fuzz_checkpoint, fuzz_restore):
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

    for corpus in (documents, calls, modules, checkpoints):
        corpus()
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + 2**30, held + 2**30))
    faulthandler.enable()
    counts, slowest, end = Counter(), 0.0, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            seed += 1
            for turn, target in enumerate([*TARGETS, fuzz_text, fuzz_data, fuzz_restore]):
                faulthandler.dump_traceback_later(30, exit=True)
                case, start = f"{seed}.{turn}", time.process_time()
                try:
                    outcome = "read" if run_case(target, case, Path(folder, "x")) else "refused"
                except Exception:
                    outcome = "FAILED"
                    print(target.__name__, case, traceback.format_exc(limit=-3), flush=True)
                counts[target.__name__, outcome] += 1
                slowest = max(slowest, time.process_time() - start)
    faulthandler.cancel_dump_traceback_later()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(*sorted(counts.items()), sep="\n")
    print(f"{counts.total():,} cases, slowest {slowest:.2f} s, peak {peak} MiB")
    return any(outcome == "FAILED" for _, outcome in counts)


if __name__ == "__main__":
    import sys

    sys.exit(main(*map(int, sys.argv[1:])))
