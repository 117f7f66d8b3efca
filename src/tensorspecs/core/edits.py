"""Edits in place that a spec has yet to take in."""

import torch
from torch import Tensor


class Loan:
    """A copy of a parameter that is in a user's hands, and may be written to."""

    def __init__(self, tensor: Tensor, assigned: bool) -> None:
        self.tensor = tensor
        #: Whether the tensor came from a setter, and is not yet the spec's parameter.
        self.assigned = assigned
        #: Whether anyone has read it, and so can write to it.
        self.out = not assigned
        self.mark()

    def mark(self) -> None:
        """Remember the present contents.

        Writes through NumPy or `.data` leave no trace in torch, so on the host that means the
        bytes. On an accelerator, comparing them would wait for the device.
        """
        x = self.tensor
        if x.is_cpu:
            view = x.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data
            self._seen: tuple[int, bytes, memoryview] | int = x.data_ptr(), bytes(view), view
        else:
            self._seen = x._version

    def written(self) -> bool:
        """Whether the contents have changed since `mark`."""
        if isinstance(self._seen, int):
            return self._seen != self.tensor._version
        address, contents, view = self._seen
        return address != self.tensor.data_ptr() or not contents.startswith(view)  # a memcmp

    def changed(self) -> bool:
        """Whether the contents differ from the spec's parameter."""
        return self.assigned or self.written()


class Edits:
    """The loans of one spec by parameter name, and what setters have recorded."""

    def __init__(self) -> None:
        self.loans: dict[str, Loan] = {}
        self.assigned = False
        #: The parameters that hold a number just as it was assigned.
        self.numbers: set[str] = set()

    def pending(self) -> bool:
        """Whether there is anything to take in."""
        if self.assigned:
            return True
        for loan in tuple(self.loans.values()):  # noqa: SIM110  (this runs at every step)
            if loan.written():
                return True
        return False
