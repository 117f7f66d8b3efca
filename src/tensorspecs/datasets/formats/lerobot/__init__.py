"""LeRobot datasets of the versions 2.1 and 3.0, read without LeRobot."""

from tensorspecs.datasets.formats.lerobot.dataset import LeRobot

__all__ = ["LeRobot"]
