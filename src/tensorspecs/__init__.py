"""Specs for the tensors of reinforcement learning: shape, dtype, device and allowed values."""

from importlib import import_module
from typing import TYPE_CHECKING

# `as` tells a type checker that the name is exported.
from tensorspecs import _moved
from tensorspecs.compare import Diff as Diff
from tensorspecs.compare import Difference as Difference
from tensorspecs.compare import diff as diff
from tensorspecs.containers import Choice as Choice
from tensorspecs.containers import Composite as Composite
from tensorspecs.containers import Graph as Graph
from tensorspecs.containers import OneOf as OneOf
from tensorspecs.containers import Sequence as Sequence
from tensorspecs.containers import Stacked as Stacked
from tensorspecs.containers import StackedComposite as StackedComposite
from tensorspecs.containers import Tuple as Tuple
from tensorspecs.containers import check_no_exclusive_keys as check_no_exclusive_keys
from tensorspecs.containers import consolidate_spec as consolidate_spec
from tensorspecs.containers import contains_lazy_spec as contains_lazy_spec
from tensorspecs.containers.ragged import pad as pad
from tensorspecs.containers.ragged import unpad as unpad
from tensorspecs.core.action_distribution import ActionDistribution as ActionDistribution
from tensorspecs.core.errors import SpecError as SpecError
from tensorspecs.core.fields import Static as Static
from tensorspecs.core.leaf import Leaf as Leaf
from tensorspecs.core.masks import Within as Within
from tensorspecs.core.params import Param as Param
from tensorspecs.core.registry import register_kind as register_kind
from tensorspecs.core.report import Fault as Fault
from tensorspecs.core.report import Report as Report
from tensorspecs.core.report import Unread as Unread
from tensorspecs.core.report import Violation as Violation
from tensorspecs.core.spec import TensorSpec as TensorSpec
from tensorspecs.files.errors import LoadError as LoadError
from tensorspecs.files.foreign_stats import load_stats as load_stats
from tensorspecs.files.robots import from_mjcf as from_mjcf
from tensorspecs.files.robots import from_urdf as from_urdf
from tensorspecs.files.schema import json_schema as json_schema
from tensorspecs.files.storing import from_dict as from_dict
from tensorspecs.files.storing import from_json as from_json
from tensorspecs.files.storing import save as save
from tensorspecs.files.storing import to_dict as to_dict
from tensorspecs.files.storing import to_json as to_json
from tensorspecs.interop.dm_env import from_dm_env as from_dm_env
from tensorspecs.interop.dm_env import to_dm_env as to_dm_env
from tensorspecs.interop.gymnasium import from_gymnasium as from_gymnasium
from tensorspecs.interop.gymnasium import register_gymnasium as register_gymnasium
from tensorspecs.interop.gymnasium import to_gymnasium as to_gymnasium
from tensorspecs.interop.pettingzoo import from_pettingzoo as from_pettingzoo
from tensorspecs.interop.team import Team as Team
from tensorspecs.interop.torchrl import from_torchrl as from_torchrl
from tensorspecs.interop.torchrl import to_torchrl as to_torchrl
from tensorspecs.kinds import Binary as Binary
from tensorspecs.kinds import BinaryBox as BinaryBox
from tensorspecs.kinds import Bounded as Bounded
from tensorspecs.kinds import BoundedContinuous as BoundedContinuous
from tensorspecs.kinds import BoundedDiscrete as BoundedDiscrete
from tensorspecs.kinds import Box as Box
from tensorspecs.kinds import BoxList as BoxList
from tensorspecs.kinds import Categorical as Categorical
from tensorspecs.kinds import CategoricalBox as CategoricalBox
from tensorspecs.kinds import ContinuousBox as ContinuousBox
from tensorspecs.kinds import MultiCategorical as MultiCategorical
from tensorspecs.kinds import MultiOneHot as MultiOneHot
from tensorspecs.kinds import NonTensor as NonTensor
from tensorspecs.kinds import OneHot as OneHot
from tensorspecs.kinds import Permutation as Permutation
from tensorspecs.kinds import Simplex as Simplex
from tensorspecs.kinds import Text as Text
from tensorspecs.kinds import Unbounded as Unbounded
from tensorspecs.kinds import UnboundedContinuous as UnboundedContinuous
from tensorspecs.kinds import UnboundedDiscrete as UnboundedDiscrete
from tensorspecs.loading import load as load
from tensorspecs.packing import Layout as Layout
from tensorspecs.packing import Packed as Packed
from tensorspecs.policy import distribution as distribution
from tensorspecs.policy import feature_dim as feature_dim
from tensorspecs.policy import from_features as from_features
from tensorspecs.policy import from_unit as from_unit
from tensorspecs.policy import param_dim as param_dim
from tensorspecs.policy import reorder as reorder
from tensorspecs.policy import to_features as to_features
from tensorspecs.policy import to_unit as to_unit
from tensorspecs.statistics import Stats as Stats

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tensorspecs import nn as nn
    from tensorspecs import wrappers as wrappers
    from tensorspecs.datasets import check_dataset as check_dataset
    from tensorspecs.datasets import check_env as check_env
    from tensorspecs.datasets import infer as infer
    from tensorspecs.datasets import stats as stats
else:
    # Not listed: `nn`, since a star import would hide torch's; `wrappers`, which needs Gymnasium.
    __all__ = ["check_dataset", "check_env", "infer", "stats"] + [
        name
        for name, value in globals().items()
        if getattr(value, "__module__", "").startswith("tensorspecs.")
    ]

    def __getattr__(name: str) -> object:
        """The modules and the readers of datasets are imported when they are first used."""
        if name in ("nn", "wrappers"):
            return import_module(f"tensorspecs.{name}")
        if name in __all__:
            return getattr(import_module("tensorspecs.datasets"), name)
        raise AttributeError(f"module 'tensorspecs' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "nn", "__version__"]


_moved.install()
