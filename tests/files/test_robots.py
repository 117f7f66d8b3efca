"""Limits from URDF and MJCF, with MuJoCo itself as the reference."""

import math

import mujoco
import pytest
import torch

import tensorspecs as ts
from tensorspecs.cli import main

INF = math.inf
URDF = """
<?xml version="1.0"?>
<robot name="arm" xmlns:xacro="http://www.ros.org/wiki/xacro">
  <link name="base"><visual><geometry><mesh filename="package://a.stl"/></geometry></visual></link>
  <joint name="mount" type="fixed"/>
  <joint name="pan" type="revolute"><limit lower="-1.5" upper=" 2e0" effort="1"/></joint>
  <joint name="wheel" type="continuous"><limit lower="-1" upper="1" effort="1"/></joint>
  <joint name="left" type="prismatic"><limit upper="0.25" effort="1" velocity="1"/></joint>
  <joint name="right" type="prismatic"><limit lower="9" upper="0"/><mimic joint="left"/></joint>
  <transmission><joint name="pan"/></transmission>
  <gazebo><sensor:camera/></gazebo>
</robot>
"""
BODIES = """
<mujoco>
  <default><default class="wide"><joint range="-170 170"/></default></default>
  <asset><mesh name="shell" file="shell.stl"/><texture name="t" type="2d" file="t.png"/>
    <material name="paint" texture="t"/></asset>
  <worldbody><body childclass="wide"><freejoint/><geom type="mesh" mesh="shell" material="paint"/>
    <body><joint name="pan"/><geom type="capsule" mesh="shell"/>
      <body><joint name="spin" limited="false"/><geom size="1"/></body>
      <body><joint name="left" type="slide" range="0 0.25"/><geom size="1"/></body>
      <body><joint name="right" type="slide" range="0 0.25"/><geom size="1"/></body>
    </body></body></worldbody>
  <equality><joint joint1="right" joint2="left"/></equality>
</mujoco>
"""
MJCF = """
<mujoco><include file="bodies.xml"/><actuator>
  <general name="grip" joint="left" ctrlrange="0 255" biastype="affine" biasprm="0 -100"/>
  <position joint="pan" kp="30" kv="2" inheritrange="0.5"/>
  <velocity name="speed" joint="spin" ctrlrange="-90 90"/>
  <motor name="torque" joint="spin"/>
  <motor name="geared" joint="spin" gear="50" ctrlrange="-1 1"/>
</actuator></mujoco>
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_urdf_gives_the_joints_that_are_driven(tmp_path, encoding, capsys):
    path = tmp_path / "arm.URDF"
    path.write_text(URDF if encoding == "utf-8" else URDF.lstrip(), encoding, newline="\r\n")
    expected = ts.Bounded(
        [-1.5, -INF, 0], [2, INF, 0.25], labels=["pan", "wheel", "left"], units=["rad", "rad", "m"]
    )
    assert ts.from_urdf(path) == ts.load(path) == expected
    assert ts.load(path, "meta").device.type == "meta"
    assert main(["show", str(path)]) == 0
    assert "wheel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<gazebo>", '<xacro:include filename="a"/><gazebo>', "xacro robot.urdf.xacro -o"),
        ('"-1.5"', '"${-pi/2}"', "xacro template"),
        ('"-1.5"', '"-1,5"', "limits of 'pan' are no numbers"),
        ('"-1.5"', '"3"', "'pan' has the limits 3.0 and 2.0"),
        ('"-1.5"', '"nan"', "'pan' has the limits nan"),
        ('"wheel"', '"pan"', "'pan' occurs 2 times"),
        ('"fixed"', '"revolute"', "'mount' has no <limit>"),
        ('"continuous"', '"continous"', "did you mean 'continuous'"),
        ("</robot>", "", "no valid XML"),
        ("robot", "sdf", "its root is <sdf>"),
    ],
)
def test_a_faulty_urdf_is_refused_with_its_cause(tmp_path, old, new, message):
    (tmp_path / "arm.urdf").write_text(URDF.replace(old, new))
    with pytest.raises(ts.LoadError, match=f"arm.urdf: .*{message}"):
        ts.load(tmp_path / "arm.urdf")


@pytest.fixture
def model(tmp_path):
    (tmp_path / "bodies.xml").write_text(BODIES)
    (tmp_path / "arm.xml").write_text(MJCF)
    return tmp_path / "arm.xml"


def test_controls_come_in_the_order_of_the_actuators_without_any_mesh(model):
    spec, half = ts.from_mjcf(model, dtype=torch.float64), math.radians(85)
    assert spec.labels == ("grip", "pan", "speed", "torque", "geared")
    assert spec.units == ("", "rad", "rad/s", "N m", "")
    assert spec.low.tolist() == pytest.approx([0, -half, -90, -INF, -1])
    assert spec.high.tolist() == pytest.approx([255, half, 90, INF, 1])
    assert ts.load(model) == ts.from_mjcf(model)


def test_joints_are_in_radians_and_leave_out_followers(model):
    turn, labels = math.radians(170), ["pan", "spin", "left"]
    expected = ts.Bounded(
        [-turn, -INF, 0], [turn, INF, 0.25], labels=labels, units=["rad", "rad", "m"]
    )
    assert ts.from_mjcf(model, joints=True) == expected


def test_a_control_in_radians_drives_its_joint_there(tmp_path):
    body = '<body><joint name="pan" range="-90 90" damping="1"/><geom size="0.1"/></body>'
    motor = '<position joint="pan" kp="20" inheritrange="0.5"/>'
    path = tmp_path / "arm.xml"
    path.write_text(f"<mujoco><worldbody>{body}</worldbody><actuator>{motor}</actuator></mujoco>")
    simulated = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(simulated)
    data.ctrl[0] = 99  # which MuJoCo clamps
    mujoco.mj_step(simulated, data, 2000)
    assert data.qpos[0] == pytest.approx(ts.from_mjcf(path).high.item(), abs=1e-4)


def test_a_model_that_gives_no_spec_says_why(model):
    with pytest.raises(ts.LoadError, match="no actuator; from_mjcf\\(path, joints=True\\)"):
        ts.load(model.with_name("bodies.xml"))
    with pytest.raises(ts.LoadError, match="see from_mjcf"):
        ts.from_urdf(model)
    model.with_name("bodies.xml").unlink()
    with pytest.raises(ts.LoadError, match="MuJoCo refuses it: .*bodies.xml"):
        ts.from_mjcf(model)
    with pytest.raises(ts.LoadError, match="cannot read it"):
        ts.from_mjcf(model.with_name("bodies.xml"))
