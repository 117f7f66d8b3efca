"""Torch modules that carry a spec, so that it travels with a model's weights."""

from tensorspecs.nn.adapter import Adapter
from tensorspecs.nn.encoder import Encoder
from tensorspecs.nn.guard import Guard
from tensorspecs.nn.head import Head
from tensorspecs.nn.normalize import Normalize
from tensorspecs.nn.spec_module import SpecModule

__all__ = ["Adapter", "Encoder", "Guard", "Head", "Normalize", "SpecModule"]
