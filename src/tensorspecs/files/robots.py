"""The joint limits and the controls in the descriptions of robots: URDF and MJCF."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import torch

from tensorspecs.core.devices import DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.optional import require
from tensorspecs.files.errors import LoadError, brief, reading, unknown
from tensorspecs.files.text import check_size
from tensorspecs.kinds import Bounded

SUFFIXES = (".urdf", ".xacro", ".xml", ".mjcf")

#: The unit of each type of joint in URDF that one number describes.
_URDF_UNITS = {"revolute": "rad", "continuous": "rad", "prismatic": "m"}
_OTHER_URDF_TYPES = ("fixed", "floating", "planar")
_XACRO = "it is a xacro template; expand it first, as in: xacro robot.urdf.xacro -o robot.urdf"


class _Axis(NamedTuple):
    """A joint or a control."""

    label: str
    unit: str
    low: float = -math.inf
    high: float = math.inf


def from_urdf(
    path: str | os.PathLike[str],
    *,
    device: DeviceLike | None = None,
    dtype: torch.dtype | None = None,
) -> Bounded:
    """Read the positions that a robot's joints can take. No mesh or other file is needed.

    Args:
        path: A URDF file.
        device: That of the spec.
        dtype: That of the spec; by default torch's default float dtype.

    Returns:
        An element for each revolute, continuous and prismatic joint that mimics no other, in the
        file's order, with its name as its label and `"rad"` or `"m"` as its unit. A continuous
        joint has infinite bounds.

    Raises:
        LoadError: If the file cannot be read, is a xacro template, or has no such joint.

    Example:
        >>> import pathlib, tempfile
        >>> import tensorspecs as ts
        >>> joint = '<joint name="lift" type="prismatic"><limit lower="0" upper="0.5"/></joint>'
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "arm.urdf")
        ...     _ = path.write_text(f"<robot>{joint}</robot>")
        ...     arm = ts.from_urdf(path)
        >>> arm.high, arm.labels, arm.units
        (tensor([0.5000]), ('lift',), ('m',))
    """
    with reading(path) as source:
        robot = _parse(source)
        if robot.tag != "robot":
            raise LoadError(f"its root is <{robot.tag}>, where URDF has <robot>; see from_mjcf")
        joints = [_urdf_joint(joint) for joint in robot.findall("joint")]
        return _spec([joint for joint in joints if joint], "joint that moves", device, dtype)


def from_mjcf(
    path: str | os.PathLike[str],
    joints: bool = False,
    *,
    device: DeviceLike | None = None,
    dtype: torch.dtype | None = None,
) -> Bounded:
    """Read the controls of a MuJoCo model, with the extra `mujoco`. No mesh or texture is needed.

    Args:
        path: An MJCF file, beside those that it includes.
        joints: Give the positions of the hinges and slides that follow no other joint instead.
        device: That of the spec.
        dtype: That of the spec; by default torch's default float dtype.

    Returns:
        An element for each control or joint, in the model's order and with its name as its label.
        One without limits has infinite bounds. A control has a unit if it is plainly the position,
        the speed or the force of one joint, and else `""`.

    Raises:
        LoadError: If MuJoCo cannot read the file, or it has no control or no such joint.

    Example:
        >>> import pathlib, tempfile
        >>> import tensorspecs as ts
        >>> body = '<body><joint name="pan" range="-90 90"/><geom size="1"/></body>'
        >>> motors = '<actuator><position joint="pan" inheritrange="1"/></actuator>'
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "arm.xml")
        ...     _ = path.write_text(f"<mujoco><worldbody>{body}</worldbody>{motors}</mujoco>")
        ...     arm = ts.from_mjcf(path)
        >>> arm.high, arm.labels, arm.units
        (tensor([1.5708]), ('pan',), ('rad',))
    """
    with reading(path) as source:
        root = _parse(source).tag
        if root != "mujoco":
            raise LoadError(f"its root is <{root}>, where MJCF has <mujoco>; see from_urdf")
        mujoco = require("mujoco", "mujoco")
        try:
            model = _compile_without_assets(mujoco, source)
        except ValueError as error:
            raise LoadError(f"MuJoCo refuses it: {' '.join(str(error).split())}") from None
        if joints:
            return _spec(list(_mjcf_joints(mujoco, model)), "hinge or slide", device, dtype)
        missing = "actuator; from_mjcf(path, joints=True) gives its joints"
        return _spec(list(_mjcf_controls(mujoco, model)), missing, device, dtype)


def read_description(path: str, device: torch.device | None) -> Bounded:
    """What `load` gives for a file with one of the `SUFFIXES`."""
    if _parse(path).tag == "mujoco":
        return from_mjcf(path, device=device)
    return from_urdf(path, device=device)


def _parse(path: str) -> Element:
    """The root. Makers' files use prefixes that they never declare, so those stay in the names."""
    check_size(os.path.getsize(path))
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    with open(path, "rb") as file:
        try:
            parser.Parse(file.read().lstrip(), True)
        except (expat.ExpatError, ValueError, LookupError) as error:  # the last two: its encoding
            raise LoadError(f"it is no valid XML: {error}") from None
    root = builder.close()
    if any(element.tag.startswith("xacro:") for element in root.iter()):
        raise LoadError(_XACRO)
    return root


def _spec(axes: list[_Axis], what: str, device: Any, dtype: Any) -> Bounded:
    if not axes:
        raise LoadError(f"it has no {what}")
    labels, units, low, high = zip(*axes, strict=True)
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise LoadError(f"the name {brief(label)} occurs {count} times")
    for axis in axes:
        if not axis.low <= axis.high:
            raise LoadError(f"{brief(axis.label)} has the limits {axis.low} and {axis.high}")
    try:
        return Bounded(low, high, None, device, dtype, labels=labels, units=units)
    except SpecError as error:
        raise LoadError(str(error)) from None


def _urdf_joint(joint: Element) -> _Axis | None:
    name, kind, limit = joint.get("name"), joint.get("type"), joint.find("limit")
    if not name:
        raise LoadError("a joint has no name")
    if any(mark in f"{name} {kind}" for mark in ("${", "$(")):
        raise LoadError(_XACRO)
    if kind in _OTHER_URDF_TYPES or joint.find("mimic") is not None:
        return None
    if kind not in _URDF_UNITS:
        types = [*_URDF_UNITS, *_OTHER_URDF_TYPES]
        raise LoadError(f"the joint {brief(name)} has the {unknown('type', kind, types)}")
    if kind == "continuous":  # whose <limit> is for effort and speed
        return _Axis(name, "rad")
    if limit is None:
        raise LoadError(f"the {kind} joint {brief(name)} has no <limit>")
    texts = limit.get("lower", "0"), limit.get("upper", "0")
    try:
        return _Axis(name, _URDF_UNITS[kind], *map(float, texts))
    except ValueError:
        if "$" in "".join(texts):
            raise LoadError(_XACRO) from None
        raise LoadError(f"the limits of {brief(name)} are no numbers: {brief(texts)}") from None


def _compile_without_assets(mujoco: Any, path: str) -> Any:
    """The model with a small sphere in the place of each shape that lies in another file."""
    spec, shapes = mujoco.MjSpec.from_file(path), mujoco.mjtGeom
    for geom in spec.geoms:
        if geom.meshname or geom.hfieldname or geom.type == shapes.mjGEOM_SDF:
            geom.type, geom.size, geom.fromto = shapes.mjGEOM_SPHERE, [0.01] * 3, [math.nan] * 6
            geom.meshname = geom.hfieldname = ""
    for user in (*spec.geoms, *spec.sites, *spec.tendons, *spec.flexes):
        user.material = ""
    unused = (spec.sensors, spec.skins, spec.meshes, spec.hfields, spec.materials, spec.textures)
    for part in [part for parts in unused for part in parts]:
        spec.delete(part)
    spec.compiler.boundmass = spec.compiler.boundinertia = 1e-6
    return spec.compile()


def _joint_unit(mujoco: Any, model: Any, joint: int) -> str:
    """The unit of a hinge or a slide; nothing for a joint that takes several numbers."""
    units = {int(mujoco.mjtJoint.mjJNT_HINGE): "rad", int(mujoco.mjtJoint.mjJNT_SLIDE): "m"}
    return units.get(int(model.jnt_type[joint]), "")


def _mjcf_joints(mujoco: Any, model: Any) -> Iterator[_Axis]:
    is_mimic = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & (model.eq_obj2id >= 0)
    followers = set(model.eq_obj1id[is_mimic & (model.eq_active0 != 0)].tolist())
    for joint in range(model.njnt):
        unit = _joint_unit(mujoco, model, joint)
        if unit and joint not in followers:
            limits = model.jnt_range[joint].tolist() if model.jnt_limited[joint] else []
            yield _Axis(model.joint(joint).name or f"joint{joint}", unit, *limits)


def _mjcf_controls(mujoco: Any, model: Any) -> Iterator[_Axis]:
    actuators = range(len(model.actuator_trntype))
    names = [mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, i) for i in actuators]
    drives_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    joints = [int(model.actuator_trnid[i, 0]) if drives_joint[i] else None for i in actuators]
    counts = getattr(model, "actuator_ctrlnum", [1] * len(names))  # MuJoCo 3 has one control each
    control = 0
    for i, (name, joint, count) in enumerate(zip(names, joints, counts, strict=True)):
        if not name and joint is not None and joints.count(joint) == 1:
            name = model.joint(joint).name
        label, unit = name or f"actuator{i}", ""
        if joint is not None and count == 1:
            unit = _control_unit(mujoco, model, i, _joint_unit(mujoco, model, joint))
        for part in range(count):
            is_limited = model.actuator_ctrllimited[control]
            limits = model.actuator_ctrlrange[control].tolist() if is_limited else []
            yield _Axis(f"{label}[{part}]" if count > 1 else label, unit, *limits)
            control += 1


def _control_unit(mujoco: Any, model: Any, actuator: int, position: str) -> str:
    """The unit of the control of one joint, whose force is `gain * control + bias @ (1, q, v)`."""
    output = model.actuator_outadr[actuator] if hasattr(model, "actuator_outadr") else actuator
    dynamics = mujoco.mjtDyn(model.actuator_dyntype[actuator]).name
    is_plain = (
        model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED
        and dynamics in ("mjDYN_NONE", "mjDYN_FILTER", "mjDYN_FILTEREXACT")
        and model.actuator_gear[output, 0] == 1
    )
    gain, bias = model.actuator_gainprm[actuator, 0], model.actuator_biasprm[actuator, :3].tolist()
    if not (position and is_plain and gain):
        return ""
    if model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_NONE:
        return {"rad": "N m", "m": "N"}[position] if gain == 1 else ""
    if model.actuator_biastype[actuator] != mujoco.mjtBias.mjBIAS_AFFINE:
        return ""
    if bias[:2] == [0, -gain]:
        return position
    return f"{position}/s" if bias == [0, 0, -gain] else ""
