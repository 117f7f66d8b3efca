"""The kinds of spec that describe one tensor, or one piece of other data."""

from tensorspecs.kinds.binary import Binary
from tensorspecs.kinds.bounded import Bounded, BoundedContinuous, BoundedDiscrete
from tensorspecs.kinds.categorical import Categorical
from tensorspecs.kinds.multi_categorical import MultiCategorical
from tensorspecs.kinds.multi_one_hot import MultiOneHot
from tensorspecs.kinds.non_tensor import NonTensor
from tensorspecs.kinds.one_hot import OneHot
from tensorspecs.kinds.permutation import Permutation
from tensorspecs.kinds.simplex import Simplex
from tensorspecs.kinds.spaces import BinaryBox, Box, BoxList, CategoricalBox, ContinuousBox
from tensorspecs.kinds.text import Text
from tensorspecs.kinds.unbounded import Unbounded, UnboundedContinuous, UnboundedDiscrete

__all__ = [
    "Binary",
    "BinaryBox",
    "Bounded",
    "BoundedContinuous",
    "BoundedDiscrete",
    "Box",
    "BoxList",
    "Categorical",
    "CategoricalBox",
    "ContinuousBox",
    "MultiCategorical",
    "MultiOneHot",
    "NonTensor",
    "OneHot",
    "Permutation",
    "Simplex",
    "Text",
    "Unbounded",
    "UnboundedContinuous",
    "UnboundedDiscrete",
]
