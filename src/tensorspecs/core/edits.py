"""Edits in place that a spec has yet to take in."""

import torch
from torch import Tensor


class Loan:
    """A full-size copy of a parameter that is in a user's hands, and may be written to."""

    def __init__(self, tensor: Tensor, assigned: bool) -> None:
        self.tensor = tensor
        #: Whether the tensor came from a setter, and is not yet the spec's parameter.
        self.assigned = assigned
        #: Whether anyone has read it, and so can write to it.
        self.out = not assigned
        # Writes through NumPy or `.data` leave no trace in torch, so on the host compare bytes.
        self._bytes = tensor.view(-1).view(torch.uint8).numpy().data if tensor.is_cpu else None
        self.mark()

    def mark(self) -> None:
        """Remember the present contents."""
        self._seen = self.tensor._version if self._bytes is None else bytes(self._bytes)

    def changed(self) -> bool:
        """Whether the contents differ from the spec's parameter."""
        if self.assigned:
            return True
        if isinstance(self._seen, int):
            return self._seen != self.tensor._version
        return not self._seen.startswith(self._bytes)  # type: ignore[arg-type]  # a plain memcmp


class Edits:
    """The loans of one spec by parameter name, and whether a setter has run."""

    def __init__(self) -> None:
        self.loans: dict[str, Loan] = {}
        self.assigned = False

    def pending(self) -> bool:
        """Whether there is anything to take in."""
        if self.assigned:
            return True
        for loan in tuple(self.loans.values()):  # noqa: SIM110  (this runs at every step)
            if loan.changed():
                return True
        return False
