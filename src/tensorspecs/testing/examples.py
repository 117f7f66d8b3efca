"""One spec of every kind, with parameters that reach the awkward paths."""

import math

import torch

import tensorspecs as ts


def tensor_examples() -> dict[str, ts.TensorSpec]:
    """Specs on the CPU whose samples are one tensor, and which have a distribution."""
    mask = [1, 0, 0, 1, 1]
    return {
        "Bounded": ts.Bounded(-1, 0.1, (3,)),
        "open Bounded": ts.Bounded([0, -math.inf, -2], [math.inf, math.inf, 5]),
        "float16 Bounded": ts.Bounded(-1, 1, (2,), dtype=torch.float16),
        "uint8 Bounded": ts.Bounded(0, 255, (2, 2), dtype=torch.uint8),
        "int64 Bounded": ts.Bounded([0, -5], [10**6, 5], dtype=torch.int64),
        "Unbounded": ts.Unbounded((2,)),
        "Categorical": ts.Categorical(5, start=2),
        "masked Categorical": ts.Categorical(5, mask=mask),
        "MultiCategorical": ts.MultiCategorical([2, 3], start=[1, 0], mask=mask),
        "OneHot": ts.OneHot(5, mask=mask),
        "MultiOneHot": ts.MultiOneHot([2, 3]),
        "Binary": ts.Binary(3),
        "Simplex": ts.Simplex(3),
    }


def examples() -> dict[str, ts.TensorSpec]:
    """Specs on the CPU, of all kinds."""
    box, move = ts.Bounded(-1, [1, 2]), ts.Categorical(3)
    return tensor_examples() | {
        "Composite": ts.Composite(tensor_examples()),
        "Tuple": ts.Tuple([box, box.clone(), move]),
        "Choice": ts.Choice([ts.Composite(x=ts.Bounded(i, i + 1, (2,))) for i in (0, 2)]),
        "Stacked": ts.Stacked(move, ts.Categorical(4)),
        "StackedComposite": ts.StackedComposite(ts.Composite(a=move), ts.Composite(a=move, b=box)),
        "Sequence": ts.Sequence(box, max_len=3),
        "OneOf": ts.OneOf([move, box]),
        "Graph": ts.Graph(box, move, max_nodes=3, max_edges=2),
        "NonTensor": ts.NonTensor((), example_data="a"),
        "Text": ts.Text(3),
    }
