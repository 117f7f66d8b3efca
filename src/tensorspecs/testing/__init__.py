"""The laws that every kind obeys, your own included, and Hypothesis strategies for specs."""

from tensorspecs.core.optional import require

require("hypothesis", "testing")

from tensorspecs.testing.laws import check_laws  # noqa: E402
from tensorspecs.testing.strategies import KINDS, TENSOR_KINDS, dtypes, masks, shapes, specs  # noqa: E402

__all__ = ["KINDS", "TENSOR_KINDS", "check_laws", "dtypes", "masks", "shapes", "specs"]
