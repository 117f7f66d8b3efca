"""The features that count along with the frames: indices, timestamps and tasks."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.report import Fault
from tensorspecs.datasets.formats.lerobot.metadata import BOOKKEEPING, Episode, Metadata
from tensorspecs.statistics.quantiles import Array

#: By how many seconds a timestamp may be off, as in LeRobot, beside its own rounding.
TIME_TOLERANCE = 1e-4


class Counters:
    """Compares the counters of consecutive chunks with the values that they should have."""

    def __init__(self, metadata: Metadata, tasks: Sequence[int] | None) -> None:
        self.metadata, self.tasks = metadata, tasks
        #: For each counter, its error in the row before the chunk, and whether that was too large.
        self._last: dict[str, tuple[float, bool]] = {}

    def faults(
        self,
        runs: list[tuple[int | None, range]],
        values: Mapping[str, Tensor],
        listed: Mapping[int, Episode],
    ) -> dict[str, Fault]:
        """What is wrong in the next rows, for which the metadata lists these episodes."""
        faults = {}
        values = {name: x for name, x in values.items() if name in BOOKKEEPING and x.ndim == 1}
        steps = np.concatenate([np.arange(run.start, run.stop) for _, run in runs])

        def compare(name: str, expected: Array, reason: str, tolerance: float = 0) -> None:
            x = values[name]
            bad = self._new_errors(name, x, expected, steps, tolerance)
            if bad is not None:
                limit = torch.from_numpy(expected).to(x.dtype)
                faults[name] = Fault(torch.from_numpy(bad), reason, limit)

        frames = steps
        if "frame_index" in values:
            frames = values["frame_index"].numpy()
            compare("frame_index", steps, "is not its step {}")
        if "index" in values and all(number in listed for number, _ in runs):
            firsts = [listed[number].indices.start for number, _ in runs if number is not None]
            indices = steps + np.repeat(firsts, [len(run) for _, run in runs])
            compare("index", indices, "is not {}, as the metadata has it")
        if "timestamp" in values:
            fps = self.metadata.fps
            reason = f"is not {{}}, the time of its frame at {fps:g} fps"
            compare("timestamp", frames / fps, reason, TIME_TOLERANCE)
        if "task_index" in values and self.tasks is not None:
            unknown = ~np.isin(values["task_index"].numpy(), self.tasks)
            if unknown.any():
                reason = f"is not among the {len(self.tasks)} listed tasks"
                faults["task_index"] = Fault(torch.from_numpy(unknown), reason)
        return faults

    @np.errstate(invalid="ignore")
    def _new_errors(
        self, name: str, x: Tensor, expected: Array, steps: Array, tolerance: float
    ) -> Array | None:
        """Where a counter goes wrong or jumps, but not each later row that is as far off."""
        errors = x.numpy() - expected
        last_error, last_is_off = self._last.pop(name, (0, False))
        if -tolerance <= errors.min() and errors.max() <= tolerance:
            return None
        allowed: Array | float = tolerance
        if x.is_floating_point():
            allowed = tolerance + abs(expected) * torch.finfo(x.dtype).eps
        is_off = np.isfinite(errors) & (abs(errors) > allowed)
        self._last[name] = errors[-1], is_off[-1]
        was_off = np.concatenate([[last_is_off], is_off[:-1]]) & (steps > 0)
        jumps = abs(np.diff(errors, prepend=last_error)) > allowed
        bad: Array = is_off & (jumps | ~was_off)  # a slow drift never jumps
        return bad
