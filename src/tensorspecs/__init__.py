"""Specs for the tensors of reinforcement learning: shape, dtype, device and allowed values.

Each name loads on first use, so the command line starts without torch and nobody pays for a
layer that they do not need. Every name listed here is kept in all later releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorspecs import _unpickle

__version__ = "0.1.0"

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
    "Choice",
    "Composite",
    "ContinuousBox",
    "Diff",
    "Difference",
    "Fault",
    "Graph",
    "Leaf",
    "LoadError",
    "MultiCategorical",
    "MultiOneHot",
    "NonTensor",
    "OneHot",
    "OneOf",
    "Param",
    "Report",
    "Sequence",
    "Simplex",
    "SpecError",
    "Stacked",
    "StackedComposite",
    "Static",
    "TensorSpec",
    "Text",
    "Tuple",
    "Unbounded",
    "UnboundedContinuous",
    "UnboundedDiscrete",
    "Unread",
    "Violation",
    "check_dataset",
    "check_no_exclusive_keys",
    "consolidate_spec",
    "contains_lazy_spec",
    "diff",
    "distribution",
    "feature_dim",
    "from_dict",
    "from_dm_env",
    "from_features",
    "from_gymnasium",
    "from_json",
    "from_pettingzoo",
    "from_torchrl",
    "from_unit",
    "infer",
    "json_schema",
    "load",
    "pad",
    "param_dim",
    "register_gymnasium",
    "register_kind",
    "reorder",
    "save",
    "to_dict",
    "to_dm_env",
    "to_features",
    "to_gymnasium",
    "to_json",
    "to_torchrl",
    "to_unit",
    "unpad",
]

if TYPE_CHECKING:
    from tensorspecs.audit import Diff, Difference, check_dataset, diff, infer
    from tensorspecs.containers import (
        Choice,
        Composite,
        Graph,
        OneOf,
        Sequence,
        Stacked,
        StackedComposite,
        Tuple,
        check_no_exclusive_keys,
        consolidate_spec,
        contains_lazy_spec,
    )
    from tensorspecs.containers.ragged import pad, unpad
    from tensorspecs.core.errors import SpecError
    from tensorspecs.core.fields import Static
    from tensorspecs.core.leaf import Leaf
    from tensorspecs.core.params import Param
    from tensorspecs.core.report import Fault, Report, Unread, Violation
    from tensorspecs.core.spec import TensorSpec
    from tensorspecs.files import (
        LoadError,
        from_dict,
        from_json,
        json_schema,
        load,
        register_kind,
        save,
        to_dict,
        to_json,
    )
    from tensorspecs.interop.dm_env import from_dm_env, to_dm_env
    from tensorspecs.interop.gymnasium import from_gymnasium, register_gymnasium, to_gymnasium
    from tensorspecs.interop.pettingzoo import from_pettingzoo
    from tensorspecs.interop.torchrl import from_torchrl, to_torchrl
    from tensorspecs.kinds import (
        Binary,
        BinaryBox,
        Bounded,
        BoundedContinuous,
        BoundedDiscrete,
        Box,
        BoxList,
        Categorical,
        CategoricalBox,
        ContinuousBox,
        MultiCategorical,
        MultiOneHot,
        NonTensor,
        OneHot,
        Simplex,
        Text,
        Unbounded,
        UnboundedContinuous,
        UnboundedDiscrete,
    )
    from tensorspecs.policy import (
        distribution,
        feature_dim,
        from_features,
        from_unit,
        param_dim,
        reorder,
        to_features,
        to_unit,
    )
else:
    _MODULE_OF = {
        "Binary": "kinds",
        "BinaryBox": "kinds",
        "Bounded": "kinds",
        "BoundedContinuous": "kinds",
        "BoundedDiscrete": "kinds",
        "Box": "kinds",
        "BoxList": "kinds",
        "Categorical": "kinds",
        "CategoricalBox": "kinds",
        "Choice": "containers",
        "Composite": "containers",
        "ContinuousBox": "kinds",
        "Diff": "audit",
        "Difference": "audit",
        "Fault": "core.report",
        "Graph": "containers",
        "Leaf": "core.leaf",
        "LoadError": "files",
        "MultiCategorical": "kinds",
        "MultiOneHot": "kinds",
        "NonTensor": "kinds",
        "OneHot": "kinds",
        "OneOf": "containers",
        "Param": "core.params",
        "Report": "core.report",
        "Sequence": "containers",
        "Simplex": "kinds",
        "SpecError": "core.errors",
        "Stacked": "containers",
        "StackedComposite": "containers",
        "Static": "core.fields",
        "TensorSpec": "core.spec",
        "Text": "kinds",
        "Tuple": "containers",
        "Unbounded": "kinds",
        "UnboundedContinuous": "kinds",
        "UnboundedDiscrete": "kinds",
        "Unread": "core.report",
        "Violation": "core.report",
        "check_dataset": "audit",
        "check_no_exclusive_keys": "containers",
        "consolidate_spec": "containers",
        "contains_lazy_spec": "containers",
        "diff": "audit",
        "distribution": "policy",
        "feature_dim": "policy",
        "from_dict": "files",
        "from_dm_env": "interop.dm_env",
        "from_features": "policy",
        "from_gymnasium": "interop.gymnasium",
        "from_json": "files",
        "from_pettingzoo": "interop.pettingzoo",
        "from_torchrl": "interop.torchrl",
        "from_unit": "policy",
        "infer": "audit",
        "json_schema": "files",
        "load": "files",
        "pad": "containers.ragged",
        "param_dim": "policy",
        "register_gymnasium": "interop.gymnasium",
        "register_kind": "files",
        "reorder": "policy",
        "save": "files",
        "to_dict": "files",
        "to_dm_env": "interop.dm_env",
        "to_features": "policy",
        "to_gymnasium": "interop.gymnasium",
        "to_json": "files",
        "to_torchrl": "interop.torchrl",
        "to_unit": "policy",
        "unpad": "containers.ragged",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tensorspecs' has no attribute {name!r}")
        import_module("tensorspecs.containers")  # registers every kind, and torch.stack
        value = getattr(import_module(f"tensorspecs.{_MODULE_OF[name]}"), name)
        globals()[name] = value  # so that the next use does not come here
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


_unpickle.allow_in_torch_load()
