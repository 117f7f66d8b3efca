"""Torch modules that carry a spec, so that it travels with a model's weights."""

from tensorspecs.nn.head import Head
from tensorspecs.nn.normalize import Normalize
from tensorspecs.nn.spec_module import SpecModule

__all__ = ["Head", "Normalize", "SpecModule"]
