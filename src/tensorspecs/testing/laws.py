"""The ten laws, each as a check of one spec."""

import copy
import io
import math
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import RANGES
from tensorspecs.core.errors import SpecError
from tensorspecs.core.nested import is_ragged, length, take
from tensorspecs.core.shapes import concrete
from tensorspecs.core.spec import TensorSpec
from tensorspecs.testing.values import disturbed, identical, leaves, map_tensors

ROWS = 4


def expect(holds: object, failure: str) -> None:
    """An assertion that `python -O` does not remove."""
    if not holds:
        raise AssertionError(failure)


def _expect_member(spec: TensorSpec, value: Any, what: str) -> None:
    if not spec.is_in(value):
        raise AssertionError(f"{what} is no member: {spec.check(value)}")


def samples_are_members(spec: TensorSpec) -> None:
    """Samples are finite members, which a seed reproduces."""
    for sample_shape in (None, (ROWS,), (2, 1)):
        sample = spec.rand(sample_shape)
        _expect_member(spec, sample, f"rand({sample_shape})")
        tensors = [x for x in leaves(sample) if isinstance(x, Tensor) and x.is_floating_point()]
        expect(all(x.isfinite().all() for x in tensors), "a sample is not finite")
        if isinstance(sample, Tensor) and not sample.is_nested:
            shape = (*(sample_shape or ()), *concrete(spec.shape))
            zero = spec.zero(sample_shape)
            expect(sample.shape == shape == zero.shape, "a sample has another shape")
    generators = [Generator(spec.device or HOST).manual_seed(1) for _ in range(2)]
    first, second = (spec.rand((ROWS,), generator=generator) for generator in generators)
    expect(identical(first, second), "equal generators give different samples")


def membership_is_a_yes_or_a_no(spec: TensorSpec) -> None:
    """`is_in`, `valid` and `check` agree, and no bad value makes them raise."""
    batch = disturbed(spec.rand((ROWS,)))
    tensors = torch.zeros(7, 0, 5, device=HOST), torch.zeros(2, dtype=torch.cfloat, device=HOST)
    malformed: tuple[Any, ...] = (None, "text", 1.5, {}, [], *tensors)
    for value in (batch, disturbed(spec.rand()), spec.zero(), *malformed):
        answer = spec.is_in(value)
        expect(type(answer) is bool, "is_in does not give a bool")
        expect(answer == spec.check(value).ok, f"is_in and check disagree on {value}")
        valid = spec.valid(value)
        agree = not valid.numel() or answer == bool(valid.all())
        expect(agree, f"is_in and valid disagree on {value}")
    if not isinstance(batch, tuple):
        rows = [spec.is_in(take(batch, row)) for row in range(ROWS)]
        expect(spec.valid(batch).tolist() == rows, "valid differs from is_in row by row")
    sample = spec.rand()
    if isinstance(sample, Tensor) and not sample.is_nested:
        other = torch.float32 if spec.dtype is torch.int32 else torch.int32
        expect(not spec.is_in(sample.to(other)), "another dtype is accepted")
        if spec.ndim and spec.shape[-1] > 0:
            expect(not spec.is_in(torch.cat([sample] * 2, -1)), "another shape is accepted")


def projection_gives_the_nearest_member(spec: TensorSpec) -> None:
    """It is deterministic, keeps members, and writes into no tensor."""
    members = spec.rand((ROWS,))
    expect(identical(spec.project(map_tensors(members, torch.clone)), members), "a member moved")
    value = disturbed(members)
    before = map_tensors(value, torch.clone)
    projected = spec.project(map_tensors(value, lambda x: x))
    _expect_member(spec, projected, "a projection")
    expect(identical(value, before), "project wrote into its argument")
    expect(identical(spec.project(before), projected), "project is not deterministic")
    if isinstance(members, Tensor) and not members.is_nested:
        target = members.cpu().double().clamp(-1e3, 1e3)
        target = target + torch.randn_like(target)
        nearest = spec.project(target)
        _expect_member(spec, nearest, "the projection of a float64 value")
        distance = (nearest.cpu().double() - target).reshape(ROWS, -1).norm(dim=1)
        sample_distance = (members.cpu().double() - target).reshape(ROWS, -1).norm(dim=1)
        slack = 1e-6
        if spec.dtype.is_floating_point:
            slack += torch.finfo(spec.dtype).eps
        is_nearest = distance <= sample_distance * (1 + slack) + 4 * slack
        expect(is_nearest.all(), "a sample is nearer than the projection")


def _reloaded(spec: TensorSpec) -> Any:
    file = io.BytesIO()
    torch.save(spec, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def nothing_is_lost(spec: TensorSpec) -> None:
    """Copying, saving, moving and reshaping can be undone, and do not change the original."""
    before = spec.clone()
    copies = {
        "clone": spec.clone(),
        "deepcopy": copy.deepcopy(spec),
        "pickle": pickle.loads(pickle.dumps(spec)),
        "torch.save": _reloaded(spec),
    }
    for name, returned in copies.items():
        expect(returned == spec and repr(returned) == repr(spec), f"{name} gives {returned}")
    placed = spec.to(spec.device or "cpu")
    expect(placed.to("meta").to(placed.device) == placed, "a move loses something")
    expect(spec.expand(3, *spec.shape)[1] == spec[None][0], "expand or indexing loses something")
    expect(spec.unsqueeze(0).squeeze(0) == spec[None][0], "squeezing loses something")
    expect(spec == before, "the original has changed")


def _operations(spec: TensorSpec) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    batch = spec.shape[: spec.ndim - spec._event_dims]
    event = spec.shape[len(batch) :]
    yield "unsqueeze(0)", lambda x: x.unsqueeze(0)
    yield "expand", lambda x: x.expand(2, *spec.shape)
    yield "unsqueeze", lambda x: x.unsqueeze(len(batch))
    if batch:
        yield "reshape", lambda x: x.reshape(*batch[::-1], *event)
        yield "unflatten", lambda x: x.unflatten(0, (1, batch[0]))
        yield "[-1]", lambda x: x[-1]
        yield "[::2]", lambda x: x[::2]
        yield "[tensor]", lambda x: x[torch.tensor([batch[0] - 1, 0, 0], device="cpu")]
        yield "unbind", lambda x: x.unbind(len(batch) - 1)[0]
    if len(batch) > 1:
        yield "flatten", lambda x: x.flatten(0, 1)
        yield "[:, 0]", lambda x: x[:, 0]


def shaped_like_its_samples(spec: TensorSpec) -> None:
    """`op(spec)` contains `op(sample)` and has its shape."""
    sample = spec.rand()
    if not hasattr(sample, "unflatten") or min(spec.shape, default=1) < 1:
        return  # dicts, ragged values and empty ones have no such operations to compare with
    for name, operation in _operations(spec):
        if name == "reshape" and is_ragged(sample):
            continue  # tensordict's own reshape drops the keys that only some members have
        try:
            value = operation(sample)
        except (RuntimeError, NotImplementedError):
            continue
        changed = operation(spec)
        expect(changed.shape == value.shape, f"{name} gives the shape {tuple(changed.shape)}")
        _expect_member(changed, value, f"{name} of a sample")


def a_cast_never_corrupts(spec: TensorSpec) -> None:
    """A cast is refused, or gives a spec that contains its samples."""
    for dtype in RANGES:
        try:
            cast = spec.to(dtype)
        except ValueError:
            continue
        expect(type(cast)._fields.keys() == type(spec)._fields.keys(), "a cast changes the kind")
        expect(cast.shape == spec.shape, f"the cast to {dtype} changes the shape")
        _expect_member(cast, cast.rand((2,)), f"a sample of the cast to {dtype}")


def a_device_is_a_label(spec: TensorSpec) -> None:
    """Moving, comparing, reshaping and saving a spec work without its device."""
    absent = torch.device("cuda", 99)
    moved, on_cpu = spec.to(absent), spec.to("cpu")
    expect(moved.device == absent and "cuda:99" in repr(moved), "the device is not shown")
    expect(moved == moved.clone() and moved != on_cpu, "equality ignores the device")
    expect(moved.double().expand(2, *spec.shape)[0].device == absent, "the device is lost")
    expect(_reloaded(moved).to("cpu") == on_cpu, "saving for an absent device loses something")


def outside_data_is_read_faithfully(spec: TensorSpec) -> None:
    """What `to_numpy` gives, `encode` reads back; a fraction is no integer."""
    sample = spec.rand()
    encoded = spec.encode(spec.to_numpy(sample))
    if isinstance(sample, Tensor):
        expect(identical(encoded, sample), "a sample changes on its way through NumPy")
        if not (spec.dtype.is_floating_point or sample.is_nested) and sample.numel():
            try:
                spec.encode(spec.to_numpy(sample) * 0 + 0.5)
            except SpecError:
                return
            raise AssertionError("encode truncates a fraction")
    expect(identical(spec.to_numpy(encoded), spec.to_numpy(sample)), "encode changes a sample")


def equality_and_counts_are_exact(spec: TensorSpec) -> None:
    """Equality gives bools both ways, and `enumerate` lists `cardinality` members."""
    for other in (None, 0, "text", torch.zeros(2, device=HOST), spec.unsqueeze(0)):
        expect((spec == other) is False and (other != spec) is True, f"it equals {other!r}")
    try:
        count = spec.cardinality()
        expect(type(count) is int or count == math.inf, f"the cardinality is {count!r}")
        if 0 < count <= 200:
            expect(length(spec.enumerate()) == count, "enumerate and cardinality disagree")
            _expect_member(spec, spec.enumerate(use_mask=True), "an enumerated value")
    except (NotImplementedError, SpecError):  # not every spec can list its values
        pass


def size_is_free(spec: TensorSpec) -> None:
    """The cost of a spec does not grow with its batch shape."""
    huge = spec.expand(10**12, *spec.shape)
    derived = huge.unflatten(0, (10**6, 10**6))[5:, None].double().clone()
    expect(derived.shape[:3] == (10**6 - 5, 1, 10**6), "a huge spec has the wrong shape")
    expect(huge == huge.clone() and repr(huge), "a huge spec cannot be compared")
    sizes = len(pickle.dumps(huge)), len(pickle.dumps(spec))
    expect(sizes[0] < 2 * sizes[1], "the pickle grows with the batch")


LAWS = (
    samples_are_members,
    membership_is_a_yes_or_a_no,
    projection_gives_the_nearest_member,
    nothing_is_lost,
    shaped_like_its_samples,
    a_cast_never_corrupts,
    a_device_is_a_label,
    outside_data_is_read_faithfully,
    equality_and_counts_are_exact,
    size_is_free,
)


def check_laws(spec: TensorSpec, seed: int = 0) -> None:
    """Test that a spec keeps the ten laws, as one of your own kind should.

    Args:
        spec: A spec of any kind. It must have members.
        seed: Seeds the samples. Torch's global random state on the CPU is left as it was.

    Raises:
        AssertionError: If the spec breaks a law. The message names it.

    Example:
        >>> import tensorspecs as ts
        >>> from tensorspecs.testing import check_laws
        >>> check_laws(ts.Categorical(3))
        >>> class Careless(ts.Categorical):
        ...     def rand(self, shape=None, **options):
        ...         return super().rand(shape, **options) * 0 - 1
        >>> try:
        ...     check_laws(Careless(3))
        ... except AssertionError as error:
        ...     print(str(error).splitlines()[1].split(":")[0])
        breaks law 1 (samples are members)
    """
    for number, law in enumerate(LAWS, 1):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                law(spec)
            except Exception as error:
                name = law.__name__.replace("_", " ")
                raise AssertionError(f"{spec}\nbreaks law {number} ({name}): {error}") from error
