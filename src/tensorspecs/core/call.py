"""The options of one call, as a value that containers split among their parts."""

from typing import Any, NamedTuple

from torch import Generator, Tensor

EMPTY_ROW = "mask row{} allows nothing; pass fallback= for such rows"


class Call(NamedTuple):
    """One spec's share of the options of `rand`, `project` or `distribution`.

    Attributes:
        mask: What is allowed in this call.
        fallback: The value for a row of the mask that allows nothing.
        generator: The source of randomness.
        reachable: For a distribution, the rows that can be drawn at all. In the others, such as
            a forbidden branch of a OneOf, the mask may allow nothing.
    """

    mask: Any = None
    fallback: Any = None
    generator: Generator | None = None
    reachable: Tensor | None = None

    def options(self) -> dict[str, Any]:
        """The options that were given, as keyword arguments."""
        options = {"mask": self.mask, "fallback": self.fallback, "generator": self.generator}
        return {name: value for name, value in options.items() if value is not None}


NO_OPTIONS = Call()
