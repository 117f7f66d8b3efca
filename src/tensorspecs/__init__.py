"""Specs for the tensors of reinforcement learning: shape, dtype, device and allowed values."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorspecs._unpickle import allow_in_torch_load

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tensorspecs._api import *  # noqa: F403
else:
    # The public names load on first use, so that the command line starts without torch.

    _HOMES = {
        "files": "LoadError from_dict from_json load register_kind save to_dict to_json json_schema",
        "interop.gymnasium": "from_gymnasium to_gymnasium register_gymnasium",
        "interop.dm_env": "from_dm_env to_dm_env",
        "interop.pettingzoo": "from_pettingzoo",
        "interop.torchrl": "from_torchrl to_torchrl",
        "containers.ragged": "pad unpad",
        "audit": "Difference Diff check_dataset diff infer",
        "policy": "distribution feature_dim from_features from_unit param_dim to_features to_unit",
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f".{home}", __name__), name)
        api = (
            None if name.startswith("_") and name != "__all__" else import_module("._api", __name__)
        )
        if api is None or not (name == "__all__" or name in api.__all__):
            raise AttributeError(f"module 'tensorspecs' has no attribute {name!r}")
        globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]


allow_in_torch_load()
del allow_in_torch_load
