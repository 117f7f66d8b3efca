"""Models with specs in ONNX Runtime, at another batch size than they were exported with."""

import math

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import tensorspecs as ts

INF = math.inf


def export(model, inputs):
    shapes = tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
    # Torch takes a last dict for the keyword arguments, so an empty one follows the inputs.
    # The optimiser takes most of an export's time. The manual's example runs with it.
    return torch.onnx.export(
        model.eval(),
        (*inputs, {}),
        dynamo=True,
        dynamic_shapes=shapes,
        optimize=False,
        verbose=False,
    )


def assert_runs_alike(onnx_model, model, inputs):
    session = onnxruntime.InferenceSession(onnx_model)
    pairs = zip(session.get_inputs(), tree_leaves(inputs), strict=True)
    outputs = session.run(None, {port.name: x.numpy() for port, x in pairs})
    assert_close(list(map(torch.from_numpy, outputs)), tree_leaves(model(*inputs)))


class Conversions(nn.Module):
    def __init__(self, spec, mode):
        super().__init__()
        self.norm = ts.nn.Normalize(spec, mode=mode, clip=1.5)
        self.norm.update(spec.rand((50,)))

    def forward(self, x, features):
        spec, y = self.norm.spec, self.norm(x)
        unit = ts.to_unit(spec, x)
        trees = (
            y,
            self.norm.inverse(y),
            unit,
            ts.from_unit(spec, unit),
            ts.from_features(spec, features),
        )
        return ts.to_features(spec, x), *map(as_dicts, trees)


def as_dicts(x):
    return x if isinstance(x, torch.Tensor) else {name: as_dicts(part) for name, part in x.items()}


GROUPS = {
    "mean_std": {
        "mixed": ts.Bounded([0, 1, 2, -INF], [1, INF, 2, INF], dtype=torch.float64),
        "free": ts.Unbounded((2, 2), labels=["x", "y"]),
        "simplex": ts.Simplex(3),
    },
    "min_max": {
        "image": ts.Bounded(0, 255, (2, 2, 3), dtype=torch.uint8),
        "short": ts.Bounded([0, -5], [3, 999], dtype=torch.int16),
    },
    "quantile": {
        "number": ts.Categorical(3, start=2),
        "numbers": ts.MultiCategorical([2, 3], dtype=torch.int16),
        "one_hot": ts.OneHot(3),
        "one_hots": ts.MultiOneHot([2, 1, 3]),
        "bits": ts.Binary(2),
        "either": ts.OneOf([ts.Categorical(2, dtype=torch.int16), ts.Unbounded(2)]),
    },
}


@pytest.mark.parametrize("mode", GROUPS)
def test_features_scaling_and_normalize(mode):
    def inputs(rows):
        return as_dicts(spec.rand((rows,))), 3 * torch.randn(rows, ts.feature_dim(spec))

    spec = ts.Composite(GROUPS[mode])
    model = Conversions(spec, mode)
    assert_runs_alike(export(model, inputs(5)).model_proto.SerializeToString(), model, inputs(19))


class Policy(nn.Module):
    def __init__(self, obs_spec, action_spec):
        super().__init__()
        self.norm = ts.nn.Normalize(obs_spec)
        self.head = ts.nn.Head(action_spec, ts.feature_dim(obs_spec), std="param")
        nn.init.normal_(self.head.linear.weight)

    def forward(self, obs):
        return as_dicts(self.head(ts.to_features(self.norm.spec, self.norm(obs))).mode)


def test_a_policy_goes_from_another_gpu_by_safetensors_to_onnx_runtime(tmp_path):
    arm = ts.Bounded(-3.14, [3.14, 1.5], labels=["pan", "lift"], units="rad")
    obs_spec = ts.Composite(joints=arm, tool=ts.Categorical(3))
    action_spec = ts.Composite(arm=arm, grip=ts.Categorical(4))
    trained = Policy(obs_spec.to("cuda:7"), action_spec.to("cuda:7"))
    trained.norm.update(obs_spec.rand((99,)))
    save_file(trained.state_dict(), tmp_path / "policy.safetensors")
    assert ts.load(tmp_path / "policy.safetensors")["head"].device == torch.device("cuda:7")

    stored = ts.load(tmp_path / "policy.safetensors", device="cpu")
    loaded = Policy(stored["norm"], stored["head"])
    loaded.load_state_dict(load_file(tmp_path / "policy.safetensors"))
    program = export(loaded, (as_dicts(obs_spec.rand((4,))),))
    program.model.metadata_props["spec"] = ts.to_json(loaded.head.spec)
    program.save(tmp_path / "policy.onnx")
    assert_runs_alike(tmp_path / "policy.onnx", trained, (as_dicts(obs_spec.rand((33,))),))
    assert ts.load(tmp_path / "policy.onnx") == action_spec.cpu()


def test_a_model_without_a_spec_or_cut_short_says_so(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), path)
    with pytest.raises(ts.LoadError, match="no spec in its metadata"):
        ts.load(path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ts.LoadError, match="damaged ONNX model"):
        ts.load(path)


class Driver(nn.Module):
    def __init__(self):
        super().__init__()
        sim = ts.Unbounded(2, labels=["pan", "lift"], units="rad")
        real = ts.Bounded([-90, -INF], [90.1, 45], labels=["lift", "pan"], units="deg")
        self.adapt = ts.nn.Adapter(sim, real, sign={"pan": -1}, offset={"lift": 3})
        self.guard = ts.nn.Guard(real, [10.1, INF])

    def forward(self, action, state):
        return self.guard(self.adapt(action), state), self.adapt.inverse(state)


def in_onnx_runtime(model, inputs):
    session = onnxruntime.InferenceSession(export(model, inputs).model_proto.SerializeToString())

    def run(*tensors):
        feeds = {
            port.name: x.numpy() for port, x in zip(session.get_inputs(), tensors, strict=True)
        }
        return tuple(map(torch.from_numpy, session.run(None, feeds)))

    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        in_onnx_runtime,
        torch.jit.trace,
        lambda model, _: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["ONNX", "trace", "compile"],
)
def test_an_adapter_and_a_guard_keep_their_promises(convert):
    model = Driver()
    converted = convert(model, (torch.zeros(3, 2), torch.zeros(3, 2)))
    action, state = 2 * torch.randn(200, 2), 60 * torch.randn(200, 2)
    action[0, 0], action[1, 1] = math.nan, INF
    assert_close(converted(action, state), model(action, state), rtol=0, atol=0)
    state[5, 0] = math.nan
    with pytest.raises(Exception, match="not finite|out of (data bounds|range)"):
        converted(action, state)


class Pointing(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.encoder = ts.nn.Encoder(spec, 8)
        action = ts.Composite(target=ts.Categorical(-1), aim=ts.Bounded(0, 9, (1,)))
        self.head = ts.nn.Head(action, 8, given=["target"])

    def forward(self, obs):
        hidden, items = self.encoder(obs, items=True)
        scores = (items["units"] @ hidden[..., None])[..., 0]
        mask = {"target": self.encoder.spec["units"].live(obs["units"])}
        return hidden, as_dicts(self.head(hidden, mask, -1, {"target": scores}).mode)


UNIT = ts.Composite(place=ts.Bounded(0, 9, (2,)), speed=ts.Unbounded(1), kind=ts.Categorical(99))
WORLD = ts.Composite(
    camera=ts.Bounded(0, 255, (3, 12, 40), dtype=torch.uint8),
    codes=ts.Bounded(0, 255, (5, 5, 2), dtype=torch.uint8),
    glyphs=ts.Categorical(300, (4, 6), dtype=torch.int16),
    units=ts.Sequence(UNIT, 4),
    roads=ts.Graph(ts.Categorical(3), ts.Unbounded(1), 4, 5),
    held=ts.OneOf([ts.Binary(2), ts.Categorical(3, start=1)]),
)


def test_an_encoder_and_a_pointer():
    model = Pointing(WORLD)
    program = export(model, (as_dicts(WORLD.rand((3,))),))
    assert_runs_alike(
        program.model_proto.SerializeToString(), model, (as_dicts(WORLD.rand((33,))),)
    )


@pytest.mark.parametrize("packed", [False, True])
def test_an_encoder_and_a_pointer_compile_as_one_graph(packed):
    spec = WORLD.layout() if packed else WORLD
    model, obs = Pointing(spec), spec.rand((5,))
    if packed:  # a layout has no entries to ask
        model.forward = lambda obs: model.encoder(obs, items=True)
    expected = model(obs)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(obs), expected)
