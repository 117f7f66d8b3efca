"""What a user's subclass overrides, so that no fast path or upper layer skips it."""

import itertools
import threading
from typing import TYPE_CHECKING, Any

import torch

from tensorspecs.core.call import Call
from tensorspecs.core.devices import HOST
from tensorspecs.core.errors import assert_none
from tensorspecs.core.fields import Field
from tensorspecs.core.nested import take
from tensorspecs.core.registry import BUILT_IN, base_kind
from tensorspecs.core.report import Fault, Finding

if TYPE_CHECKING:
    from tensorspecs.core.spec import TensorSpec

#: The public methods that judge a value, and all that decides which values are members.
VERDICTS = ("is_in", "valid", "check")
RULES = (*VERDICTS, "_faults")
FEATURE_HOOKS = ("_feature_dim", "_to_features", "_from_features")
OPTIONAL_HOOKS = (
    *FEATURE_HOOKS,
    *("_to_unit", "_from_unit", "_param_dim", "_distribution", "_enclosing_box"),
)
_OTHER_METHODS = ("_rand", "_project", "rand", "zero", "one", "project", "encode", "to_numpy")


def is_ours(cls: type) -> bool:
    """Whether the class is one of the library's, even if the TorchRL switch has renamed it."""
    return cls.__module__.startswith("tensorspecs.") or base_kind(cls) in BUILT_IN


def find_overrides(cls: type) -> dict[str, int]:
    """The hooks and methods that `cls` has from users' classes, with their places in its MRO."""
    places = {}
    for name in (*RULES, *OPTIONAL_HOOKS, *_OTHER_METHODS):
        for place, base in enumerate(cls.__mro__):
            if name in vars(base):
                if not is_ours(base) and not isinstance(vars(base)[name], Field):
                    places[name] = place
                break
    return places


def has_overridden(spec: "TensorSpec", *names: str) -> bool:
    """Whether a user's class has written any of these hooks or methods."""
    return any(name in spec._overrides for name in names)


def has_new_rules(spec: "TensorSpec", since: str = "") -> bool:
    """Whether a user's class decides which values are members.

    With the name of a hook as `since`, only a class below the one that wrote the hook counts:
    the hook cannot know of those rules.
    """
    places = spec._overrides
    written_at = places.get(since, len(type(spec).__mro__))
    return any(places[name] < written_at for name in RULES if name in places)


def nearest_member(spec: "TensorSpec", val: Any) -> Any:
    """`project` by the laws, which under the TorchRL switch takes a call that names its mask."""
    if has_overridden(spec, "project"):
        return spec.project(val)
    return spec.project(val, None)


def has_unprojected_rules(spec: "TensorSpec") -> bool:
    """Whether a user's class has rules that were written later than any way to project."""
    if not spec._overrides:
        return False
    return has_new_rules(spec, since="_project") and has_new_rules(spec, since="project")


def require_member(spec: "TensorSpec", projected: Any, mask: Any) -> None:
    """Refuse a projection that breaks the rules of a subclass."""
    assert_none(
        ~spec.valid(projected, **Call(mask).options()),
        "the nearest value{} breaks a rule of a subclass, of which the inherited projection knows "
        "nothing; give that class the hook _project, or a container the method project",
    )


class _Judging(threading.local):
    """The ids of the specs whose overrides are being asked, and which may now call back."""

    def __init__(self) -> None:
        self.specs: set[int] = set()


_JUDGING = _Judging()


def apply_verdicts(
    spec: "TensorSpec", val: Any, findings: list[Finding], caller: str, final: bool
) -> list[Finding]:
    """The findings, amended by the spec's overrides of `is_in`, `valid` and `check`.

    Args:
        spec: The spec.
        val: The value.
        findings: What the spec's other rules say of it.
        caller: The method that asks. If that is overridden, the override is running already.
        final: Whether a row that the overrides accept is a member, whatever `findings` say.
    """
    names = [name for name in VERDICTS if name in spec._overrides and name != caller]
    if not names or id(spec) in _JUDGING.specs:
        return findings
    shape = spec._value_shape(val) or ()
    batch = shape[: max(len(shape) - spec.ndim, 0)]
    _JUDGING.specs.add(id(spec))
    try:
        if _accepts(spec, names, val):
            if final:
                return []
            return findings
        if any(finding.is_structural() for finding in findings):
            return findings
        refused = torch.ones(batch, dtype=torch.bool, device=HOST)
        if batch:
            for index in itertools.product(*map(range, batch)):
                refused[index] = not _accepts(spec, names, take(val, index))
    finally:
        _JUDGING.specs.remove(id(spec))
    reason = f"is refused by {type(spec).__name__}.{names[0]}"
    if not refused.any():  # it objects to the batch, but to no row by itself
        return [Finding(Fault(None, reason))]
    if final:
        findings = [finding.only_where(refused) for finding in findings]
    return [*findings, Finding(Fault(refused, reason), val)]


def _accepts(spec: "TensorSpec", names: list[str], val: Any) -> bool:
    answers = (getattr(spec, name)(val) for name in names)
    return all(answer.all() if hasattr(answer, "all") else answer for answer in answers)
