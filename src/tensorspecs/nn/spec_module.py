"""A spec as a part of a model."""

from collections.abc import Callable
from textwrap import indent
from typing import Any, Generic, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from typing_extensions import TypeVar

from tensorspecs.compare import diff
from tensorspecs.containers.container import descendants
from tensorspecs.core.devices import HOST, widest_float
from tensorspecs.core.dtypes import FLOATS
from tensorspecs.core.errors import SpecError, printable
from tensorspecs.core.nested import device_of
from tensorspecs.core.registry import VERSION_KEY
from tensorspecs.core.spec import TensorSpec, cast_floats
from tensorspecs.core.tracing import remembered
from tensorspecs.files.errors import LoadError
from tensorspecs.files.module_state import STATE_KEY, read_module_state, write_module_state
from tensorspecs.interop.torchrl.convert import from_torchrl
from tensorspecs.packing import Layout

#: The kind of a module's spec, which no move or cast changes.
Kind = TypeVar("Kind", bound=TensorSpec | Layout, covariant=True, default=Any)
T = TypeVar("T", bound=TensorSpec)
Convert = Callable[[Tensor], Tensor]

#: The form of a pickled module. Those of 0.2.0 have no number, and count as 0.
_PICKLE_VERSION = 1
#: Spare bytes in the stored spec, for the name of each device and for the options.
_ROOM_FOR_DEVICE, _ROOM_FOR_OPTIONS = 16, 128


class SpecModule(torch.nn.Module, Generic[Kind]):
    """Holds a spec that follows the model's moves and casts, and is saved with its weights.

    `load_state_dict` raises a `SpecError`, and leaves this module and its children as they were,
    if the weights were made for a spec that gives them another meaning.

    Args:
        spec: Any spec that can be stored as JSON. The module keeps a copy. If it is given a
            layout, `.spec` is a layout too, and the weights are the same as for its spec.

    Attributes:
        spec: That copy, on the model's device and in its float dtype once it is moved or cast.

    Example:
        >>> import tensorspecs as ts
        >>> model = torch.nn.ModuleDict({"arm": ts.nn.SpecModule(ts.Bounded(-1, 1, (2,)))})
        >>> model.half().arm.spec
        Bounded(low=-1, high=1, shape=(2,), dtype=float16, device=cpu)
    """

    #: The casts that the spec follows. Any other leaves it as it was given, with its exact bounds.
    _spec_dtypes: tuple[torch.dtype, ...] = FLOATS

    def __init__(self, spec: Kind) -> None:
        super().__init__()
        if not isinstance(spec, (TensorSpec, Layout)):
            raise TypeError(
                f"expected a spec, got a {type(spec).__name__}; from_gymnasium converts a space"
            )
        self.spec: Kind = spec if isinstance(spec, Layout) else spec.clone()
        write_module_state(self._plain_spec, {})  # to fail now, rather than at the first checkpoint
        # A cast rounds the bounds, so each cast starts again from the spec as it was given.
        self._unrounded = self._plain_spec.clone()
        #: The dtype to which the spec's floats were cast last, if they were.
        self._float_dtype: torch.dtype | None = None

    @property
    def _plain_spec(self) -> TensorSpec:
        """The spec, also if `.spec` is its layout."""
        spec: Any = self.spec
        return spec._spec if type(spec) is Layout else spec  # noqa: SLF001

    def _keep(self, spec: Any) -> None:
        """Replace the spec, or its layout."""
        self.spec = spec.layout() if isinstance(self.spec, Layout) else spec

    def _settings(self) -> dict[str, str]:
        """The arguments beside the spec that give the weights their meaning."""
        return {}

    def _options(self) -> dict[str, Any]:
        """Further plain values that decide the result. The module takes them from its weights."""
        return {}

    def _take_options(self, stored: dict[str, Any]) -> None:
        """Take over the `_options` of weights, which lack those that their release did not have."""

    def _agreed(self, name: str, own: Any, stored: Any) -> Any:
        """An option on which safety rests: that of the weights, unless the module has another."""
        if own is not None and own != stored:
            raise SpecError(
                printable(
                    f"the weights have {name}={stored!r:.200}, but this module {own!r:.200}; "
                )
                + f"build the {type(self).__name__} without {name} to take theirs, or remove its "
                f"{STATE_KEY!r} from them and pass strict=False"
            )
        return stored

    def _exact_spec(self) -> TensorSpec:
        """The spec before any cast, unless `.spec` has been edited or replaced since."""
        if diff(_cast(self._unrounded, self._float_dtype), self._plain_spec):
            return self._plain_spec
        return self._unrounded

    def _apply(self, fn: Convert, recurse: bool = True) -> Self:
        device, dtype = target_device(fn), _target_dtype(fn)
        unrounded = self._exact_spec().to(device, copy=True)
        if dtype is None:
            spec, dtype = self._plain_spec.to(device), self._float_dtype
        else:
            if dtype not in self._spec_dtypes:
                dtype = None
            spec = _cast(unrounded, dtype)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._keep(spec)
        self._unrounded, self._float_dtype = unrounded, dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Torch's attributes of a module, with ours as specs, tensors and plain values."""
        return {**super().__getstate__(), VERSION_KEY: _PICKLE_VERSION}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop(VERSION_KEY, 0)
        if version > _PICKLE_VERSION:
            raise LoadError(f"this {type(self).__name__} is from a later release of tensorspecs")
        for name in ("spec", "_unrounded"):  # the TorchRL switch pickles specs as TorchRL's
            if not isinstance(state[name], Layout):
                state[name] = from_torchrl(state[name])
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._restore(version)

    def _restore(self, version: int) -> None:
        """Finish unpickling, with attributes in the form of that version."""

    def get_extra_state(self) -> Tensor:
        """The spec as a tensor of bytes, which torch puts in the `state_dict`."""
        spec, settings = self._exact_spec(), self._settings()
        state = write_module_state(spec, settings | self._options())
        # A distributed checkpoint loads only into tensors of the stored size. So spaces fill this
        # up to a size that depends on neither the devices nor the options.
        on_host = write_module_state(spec.to(HOST), settings).numpy().tobytes()
        size = len(on_host) + _ROOM_FOR_DEVICE * on_host.count(b'"device"') + _ROOM_FOR_OPTIONS
        return torch.nn.functional.pad(state, (0, max(size - len(state), 0)), value=ord(" "))

    def set_extra_state(self, state: Any) -> None:
        """Does nothing: the module keeps its spec, with which the stored one has been compared."""

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Torch loads a module before its children, so nothing below here has been written yet.
        for name, module in self.named_modules(remove_duplicate=False):
            module_prefix = f"{prefix}{name}." if name else prefix
            if isinstance(module, SpecModule) and module_prefix + STATE_KEY in state_dict:
                state = state_dict[module_prefix + STATE_KEY]
                module._require_same_meaning(state, module_prefix)  # noqa: SLF001
        if prefix + STATE_KEY in state_dict:
            self._take_options(read_module_state(state_dict[prefix + STATE_KEY], None)[1])
        if local_metadata.get("assign_to_params_buffers"):
            self._leave_meta([x for key, x in state_dict.items() if not key.endswith(STATE_KEY)])
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _leave_meta(self, weights: list[Any]) -> None:
        """Move a spec that was built on meta to the weights that take the place of the module's."""
        parts = [self._plain_spec, *descendants(self._plain_spec)]
        if any(part.device == torch.device("meta") for part in parts):
            device = device_of(weights) or HOST
            self._keep(self._plain_spec.to(device))
            self._unrounded = self._unrounded.to(device)

    def _require_same_meaning(self, state: Any, prefix: str) -> None:
        name = printable(prefix.removesuffix(".")) or f"this {type(self).__name__}"
        try:
            stored, settings = read_module_state(state, None)
        except LoadError as error:
            place = f"{prefix + STATE_KEY!r} of the weights for {name}"
            raise SpecError(f"cannot read the spec in {place}: {error}") from None
        differences = diff(stored, self._exact_spec(), for_policy=True)
        lines = [str(difference) for difference in differences if not difference.compatible]
        for setting, value in self._settings().items():
            if settings.get(setting) != value:
                lines.append(printable(f"{setting} {settings.get(setting)!r} -> {value!r}"))
        if lines:
            listed = indent("\n".join(lines), "  ")
            raise SpecError(
                f"the weights for {name} were made with another meaning (stored -> present):\n"
                f"{listed}\nbuild the module as it was, or to load them anyway, remove "
                f"{prefix + STATE_KEY!r} from them and pass strict=False"
            )

    def extra_repr(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._settings().items()]
        return ", ".join([repr(self.spec), *settings])


class Constant:
    """Numbers that a module computes with, which unlike a buffer no cast of the model rounds."""

    def __init__(self, numbers: Any) -> None:
        self._numbers = torch.from_numpy(np.array(numbers))
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        """The numbers as integers, or as the device's widest floats. They are copied there once."""
        copy = None if is_compiling() else self._copies.get(device)
        return remembered(self._copies, device, self._copy, device) if copy is None else copy

    def _copy(self, device: torch.device) -> Tensor:
        is_float = self._numbers.is_floating_point()
        return self._numbers.to(device, widest_float(device) if is_float else None, copy=True)


def _cast(spec: T, dtype: torch.dtype | None) -> T:
    """A copy with the floating leaves in `dtype`."""
    if dtype is None:
        return spec.clone()
    return cast_floats(spec.clone(), dtype)


# Torch tells a module of `.to()`, `.half()` and the like only by a function on tensors. What that
# does is found from empty tensors, none of which is on the spec's device: the machine may lack it.


def target_device(convert: Convert) -> torch.device | None:
    """Where the function moves tensors, if it does."""
    device = convert(torch.empty(0, dtype=torch.float32, device=HOST)).device
    if device != HOST:
        return device
    try:
        stays = convert(torch.empty(0, dtype=torch.float32, device="meta")).is_meta
    except NotImplementedError:  # it tried to copy the data to the host
        return HOST
    except RuntimeError:  # `share_memory`, which moves nothing
        return None
    if stays:
        return None
    return HOST


def _target_dtype(convert: Convert) -> torch.dtype | None:
    """The dtype to which the function casts floats, if it does."""
    for dtype in (torch.float32, torch.float16):
        cast = convert(torch.empty(0, dtype=dtype, device=HOST)).dtype
        if cast is not dtype and cast in FLOATS:
            return cast
    return None
