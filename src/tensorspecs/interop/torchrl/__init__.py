"""TorchRL: converting specs at the boundary, and a switch that makes it use these specs."""

from tensorspecs.interop.torchrl.convert import by_entry, from_torchrl, to_torchrl
from tensorspecs.interop.torchrl.switch import install

__all__ = ["by_entry", "from_torchrl", "install", "to_torchrl"]
