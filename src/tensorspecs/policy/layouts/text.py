"""The layout of strings. They are Python objects, so this alone works on the host."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorspecs.core.dtypes import INTEGER_RANGES, dtype_name, saturate
from tensorspecs.core.errors import SpecError
from tensorspecs.core.nested import is_non_tensor
from tensorspecs.core.shapes import ends_with
from tensorspecs.kinds import Text
from tensorspecs.kinds.non_tensor import payloads, wrap_all
from tensorspecs.policy.layouts.layout import Layout, refuse_nan


class TextLayout(Layout[Text]):
    """A feature is a character's place in the charset, or the charset's length past the end."""

    def feature_dim(self) -> int:
        return math.prod(self.row) * self.spec.max_length

    def to_features(self, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        spec, size = self.spec, self.spec._value_shape(value) or ()
        if not ends_with(size, spec.shape):
            raise SpecError(
                f"the strings have shape {size}, which does not end in {tuple(spec.shape)}"
            )
        if len(spec.charset) > INTEGER_RANGES[dtype][1]:
            raise SpecError(
                f"{dtype_name(dtype)} cannot number {len(spec.charset)} characters; use float32"
            )
        codes = self._codes(list(payloads(value)) if is_non_tensor(value) else [value])
        batch = size[: len(size) - len(self.row)]
        return torch.from_numpy(codes).to(device, dtype).reshape(*batch, self.feature_dim())

    def _codes(self, strings: list[Any]) -> np.ndarray[Any, Any]:
        charset, most = self.spec.charset, self.spec.max_length
        places = {character: place for place, character in enumerate(charset)}
        codes = np.full((len(strings), most), len(charset))
        try:
            lengths = np.fromiter(map(len, strings), np.int64)
            found = np.fromiter(map(places.__getitem__, "".join(strings)), np.int64)
        except (TypeError, KeyError):
            raise self._refusal(strings) from None
        if (lengths > most).any():
            raise self._refusal(strings)
        codes[np.arange(most) < lengths[:, None]] = found
        return codes

    def _refusal(self, strings: list[Any]) -> SpecError:
        allowed, most = set(self.spec.charset), self.spec.max_length
        bad = (s for s in strings if not isinstance(s, str) or len(s) > most or set(s) - allowed)
        return SpecError(
            f"expected a string of at most {most} characters from the charset, "
            f"got {next(bad)!r:.60}; project() gives the nearest one"
        )

    def from_features(self, features: Tensor) -> Any:
        spec, shape = self.spec, (*features.shape[:-1], *self.row)
        refuse_nan(features)
        characters = [*spec.charset, ""]
        codes = saturate(features, torch.int64).clamp(0, len(spec.charset))
        rows = codes.reshape(math.prod(shape), spec.max_length).tolist()
        strings = ("".join(characters[code] for code in row) for row in rows)
        return spec.project(wrap_all(strings, shape, spec.device))
