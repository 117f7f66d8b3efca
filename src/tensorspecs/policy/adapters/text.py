"""The adapter of strings. They are Python objects, so this alone goes row by row."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorspecs.core.dtypes import WHOLE_RANGES, dtype_name, saturate
from tensorspecs.core.errors import SpecError
from tensorspecs.core.shapes import ends_with
from tensorspecs.core.trees import is_non_tensor
from tensorspecs.kinds import Text
from tensorspecs.kinds.non_tensor import payloads
from tensorspecs.policy.adapters.adapter import Adapter


class TextAdapter(Adapter[Text]):
    """A feature is a character's place in the charset, or the charset's length past the end."""

    def feature_dim(self) -> int:
        return math.prod(self.event) * self.spec.max_length

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        spec, size = self.spec, self.spec._extent(value) or ()
        if not ends_with(size, spec.shape):
            raise SpecError(
                f"the strings have shape {size}, which does not end in {tuple(spec.shape)}"
            )
        if len(spec.charset) > WHOLE_RANGES[dtype][1]:
            raise SpecError(
                f"{dtype_name(dtype)} cannot number {len(spec.charset)} characters; use float32"
            )
        places = {character: place for place, character in enumerate(spec.charset)}
        strings = payloads(value) if is_non_tensor(value) else [value]
        codes = torch.tensor([self._code(s, places) for s in strings], dtype=dtype, device=device)
        return codes.reshape(*size[: len(size) - len(self.event)], self.feature_dim())

    def _code(self, string: Any, places: dict[str, int]) -> list[int]:
        most = self.spec.max_length
        if not isinstance(string, str) or len(string) > most or not places.keys() >= set(string):
            raise SpecError(
                f"expected a string of at most {most} characters from the charset, "
                f"got {string!r:.60}; project() gives the nearest one"
            )
        return [places[character] for character in string] + [len(places)] * (most - len(string))

    def from_features(self, v: Tensor) -> Any:
        spec, size = self.spec, (*v.shape[:-1], *self.event)
        characters = [*spec.charset, ""]
        codes = saturate(v, torch.int64).clamp(0, len(spec.charset))
        rows = codes.reshape(math.prod(size), spec.max_length).tolist()
        strings = ("".join(characters[code] for code in row) for row in rows)
        return spec._batch(map(spec._nearest, strings), size)
