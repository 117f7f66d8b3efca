"""`project` and `mode` in ONNX Runtime, at another batch size than they were exported with."""

import math

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import tensorspecs as ts

#: The specs, each with the shape of a row of its flags, or `None` if it takes limits.
CASES = {
    "Categorical": (ts.Categorical(4, start=2), (4,)),
    "MultiCategorical": (ts.MultiCategorical([2, 3], dtype=torch.int16), (5,)),
    "OneHot": (ts.OneHot(3), (3,)),
    "MultiOneHot": (ts.MultiOneHot([2, 1, 3]), (6,)),
    "Binary": (ts.Binary(2), (2, 2)),
    "Permutation": (ts.Permutation(5, 3), (5,)),
    "floats": (ts.Bounded([0, 1, 2, -math.inf], [1, math.inf, 2, math.inf]), None),
    "integers": (ts.Bounded([0, -5], [3, 999], dtype=torch.int16), None),
}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, params, mask):
        return self.function(x, params, mask)


def export(function, inputs):
    rows = [{0: torch.export.Dim.DYNAMIC}] * 3
    model = Call(function).eval()
    return torch.onnx.export(
        model, inputs, dynamo=True, dynamic_shapes=rows, optimize=False, verbose=False
    )


def assert_runs_alike(function, make_inputs):
    model = export(function, make_inputs(5)).model_proto.SerializeToString()
    session, inputs = onnxruntime.InferenceSession(model), make_inputs(300)
    pairs = zip(session.get_inputs(), inputs, strict=True)
    outputs = session.run(None, {port.name: x.numpy() for port, x in pairs})
    assert_close(list(map(torch.from_numpy, outputs)), list(function(*inputs)))


@pytest.mark.parametrize(("spec", "flags"), CASES.values(), ids=CASES)
def test_project_and_mode_under_a_mask(spec, flags):
    def act(x, params, mask):
        mask = mask if flags else ts.Within(high=mask)
        mode = ts.distribution(spec, params, mask, fallback=0).mode
        return spec.project(x), spec.project(x, mask, fallback=0), mode

    def make_inputs(rows):
        x, limits = 3 * torch.randn(2, rows, *spec.shape)
        mask = torch.rand(rows, *flags) < 0.5 if flags else limits
        return x, torch.randn(rows, ts.param_dim(spec)), mask

    assert_runs_alike(act, make_inputs)


def test_a_dependent_action_with_a_simplex():
    spec = ts.Composite(unit=ts.Categorical(2), target=ts.Categorical(3), shares=ts.Simplex(3))

    def act(x, params, reach):
        def targets(earlier):
            return reach.gather(1, earlier["unit"][:, None, None].expand(-1, 1, 3))[:, 0]

        mode = ts.distribution(spec, params, {"target": targets}, {"target": -1}).mode
        return *mode.values(), spec["shares"].project(x)

    def make_inputs(rows):
        return torch.randn(rows, 3), torch.randn(rows, 8), torch.rand(rows, 2, 3) < 0.5

    assert_runs_alike(act, make_inputs)


@pytest.mark.parametrize(
    "act",
    [
        lambda x, params, mask: ts.distribution(CASES["OneHot"][0], params, mask).mode,
        lambda x, params, mask: CASES["integers"][0].project(x, ts.Within(high=x)),
    ],
    ids=["flags", "limits"],
)
def test_a_mask_without_a_fallback_is_refused(act):
    with pytest.raises(torch.onnx.OnnxExporterError, match="pass fallback= with the mask"):
        export(act, (torch.zeros(5, 2), torch.zeros(5, 3), torch.ones(5, 3, dtype=torch.bool)))
