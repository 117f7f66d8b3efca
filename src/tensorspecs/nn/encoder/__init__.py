"""The first layers of an agent, built from the spec of its observations."""

from tensorspecs.nn.encoder.module import Encoder

__all__ = ["Encoder"]
