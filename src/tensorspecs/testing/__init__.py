"""Hypothesis strategies for specs, and the laws that every kind obeys, your own included."""

from tensorspecs.core.extras import require

require("hypothesis", "testing")

from tensorspecs.testing.strategies import KINDS, TENSOR_KINDS, dtypes, masks, shapes, specs  # noqa: E402

__all__ = ["KINDS", "TENSOR_KINDS", "dtypes", "masks", "shapes", "specs"]
