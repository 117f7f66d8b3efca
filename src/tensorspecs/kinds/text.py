"""A string of bounded length."""

import itertools
import string
from collections.abc import Iterable
from typing import Any

import torch
from torch import Generator

from tensorspecs.core.devices import HOST, DeviceLike
from tensorspecs.core.errors import SpecError
from tensorspecs.core.fields import Static
from tensorspecs.core.nested import is_non_tensor, is_ordered
from tensorspecs.core.registry import built_in
from tensorspecs.core.report import Fault, Finding
from tensorspecs.core.shapes import ShapeLike, ends_with
from tensorspecs.kinds.non_tensor import PythonData, as_tuples, payloads, wrap_all
from tensorspecs.supports import uniform
from tensorspecs.supports.counting import geometric_sum

ALPHANUMERIC = string.digits + string.ascii_uppercase + string.ascii_lowercase


def _as_charset(characters: Any) -> str:
    listed = isinstance(characters, (str, list, tuple, set, frozenset))
    if not (listed and all(isinstance(c, str) and len(c) == 1 for c in characters)):
        raise TypeError(f"charset must be a string or a set of characters, got {characters!r:.60}")
    if isinstance(characters, (set, frozenset)):
        characters = sorted(characters)
    return "".join(dict.fromkeys(characters))


@built_in
class Text(PythonData):
    """Strings of `min_length` to `max_length` characters from a charset.

    Samples are NonTensorData, or a NonTensorStack for a batch, so that they fit in a TensorDict;
    `to_numpy` gives plain strings. A plain string is accepted wherever one value is.

    Args:
        max_length: The most characters.
        min_length: The fewest characters.
        charset: The allowed characters, by default ASCII digits and letters.
        shape: The batch dims, by default none.
        device: The device that samples are labelled with, if any.

    Example:
        >>> import tensorspecs as ts
        >>> ts.Text(3, charset="ab").project("baxa")
        'baa'
    """

    max_length = Static(int)
    min_length = Static(int, default=1)
    charset = Static(_as_charset, default=ALPHANUMERIC)

    def __init__(
        self,
        max_length: int,
        min_length: int = 1,
        charset: Iterable[str] | None = None,
        shape: ShapeLike = (),
        device: DeviceLike | None = None,
    ) -> None:
        lengths = {"max_length": max_length, "min_length": min_length}
        if charset is None:
            charset = ALPHANUMERIC
        self._declare({"shape": shape, "device": device, "charset": charset, **lengths})

    def _validate(self) -> None:
        if not 0 <= self.min_length <= self.max_length:
            raise SpecError(f"no length lies from {self.min_length} to {self.max_length}")
        if self.max_length and not self.charset:
            raise SpecError("the charset is empty; give at least one character")

    def _random_data(self, shape: ShapeLike | None, generator: Generator | None) -> Any:
        size = self._batch_shape(shape)
        device = generator.device if generator else HOST

        def draw(low: int, high: int, count: int) -> list[int]:
            return uniform.integers(low, high, (count,), torch.int64, device, generator).tolist()

        lengths = draw(self.min_length, self.max_length, torch.Size(size).numel())
        codes = iter(draw(0, max(len(self.charset) - 1, 0), sum(lengths)))
        characters = map(self.charset.__getitem__, codes)
        strings = ("".join(itertools.islice(characters, n)) for n in lengths)
        return wrap_all(strings, size, self.device)

    def zero(self, shape: ShapeLike | None = None) -> Any:
        return wrap_all(itertools.repeat(""), self._batch_shape(shape), self.device)

    def one(self, shape: ShapeLike | None = None) -> Any:
        return wrap_all(itertools.repeat(self.charset[:1]), self._batch_shape(shape), self.device)

    def _inspect_elements(self, val: Any) -> list[Finding]:
        if self.shape and not is_non_tensor(val):
            return [Finding(Fault(None, f"is one {type(val).__name__}, not a batch of strings"))]
        fewest, most, chars = self.min_length, self.max_length, set(self.charset)
        rules = {
            "is not a string": lambda x: not isinstance(x, str),
            f"is shorter than {fewest}": lambda x: isinstance(x, str) and len(x) < fewest,
            f"is longer than {most}": lambda x: isinstance(x, str) and len(x) > most,
            "has a character outside the charset": lambda x: isinstance(x, str) and set(x) - chars,
        }
        return self._apply_rules(val, rules)

    def _nearest(self, text: Any) -> str:
        filler = self.charset[:1]
        text = _as_string(text)[: self.max_length]
        cleaned = "".join(c if c in self.charset else filler for c in text)
        return cleaned + filler * (self.min_length - len(cleaned))

    def project(self, val: Any, mask: Any = None, fallback: Any = None) -> Any:
        """Cut or pad strings to an allowed length, and replace characters outside the charset.

        The first character of the charset serves as the padding and as the replacement.

        Args:
            val: A string, or a batch as `rand` or `encode` gives it.
            mask: Must be `None`.
            fallback: Has no effect.

        Returns:
            A member, in the form in which the value came.

        Example:
            >>> import tensorspecs as ts
            >>> ts.Text(5, min_length=4, charset="_ab").project("bxa")
            'b_a_'
        """
        self._refuse_mask(mask)
        size = self._value_shape(val)
        if not ends_with(size or (), self.shape):
            shapes = f"{size or ()} onto {tuple(self.shape)}"
            raise SpecError(f"cannot project a batch of shape {shapes}")
        if size is None:
            return self._nearest(val)
        return wrap_all(map(self._nearest, payloads(val)), size, self.device)

    def encode(
        self, val: Any, *, ignore_device: bool = False, batch_dims: int = 0, copy: bool = True
    ) -> Any:
        if is_non_tensor(val):
            return val
        rows, size = [val], list[int]()
        for _ in range(batch_dims + self.ndim):
            if not all(map(is_ordered, rows)) or len(set(map(len, rows))) > 1:
                raise SpecError(f"expected strings in {batch_dims + self.ndim} regular dims")
            size.append(len(rows[0]) if rows else 0)
            rows = [item for row in rows for item in row]
        if not ends_with(tuple(size), self.shape):
            raise SpecError(f"strings of shape {tuple(size)} do not fit {tuple(self.shape)}")
        return wrap_all(map(_as_string, rows), tuple(size), self.device)

    def to_numpy(self, val: Any, safe: bool | None = None, *, copy: bool = True) -> Any:
        """Unwrap the strings of a sample. This is the inverse of `encode`.

        Args:
            val: A sample, a batch or a plain string.
            safe: Check first that it is a member.
            copy: Has no effect, as the result is always new.

        Returns:
            A string, or nested tuples of strings for a batch.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Text(5)
            >>> spec.to_numpy(spec.encode(["up", "down"], batch_dims=1))
            ('up', 'down')
        """
        if safe:
            self.assert_is_in(val)
        if is_non_tensor(val):
            return as_tuples(payloads(val), val.shape)
        return val

    def cardinality(self) -> int:
        return geometric_sum(len(self.charset), self.min_length, self.max_length)

    def enumerate(self, use_mask: bool = False) -> Any:
        count, size = self._check_enumerable(self.cardinality()), self._batch_shape(None)
        lengths = range(self.min_length, self.max_length + 1)
        strings = ("".join(c) for n in lengths for c in itertools.product(self.charset, repeat=n))
        repeats = torch.Size(size).numel()
        repeated = (text for text in strings for _ in range(repeats))
        return wrap_all(repeated, (count, *size), self.device)

    def _elements(self) -> int:
        return super()._elements() * 1024  # a wrapped string costs as much as that many numbers


def _as_string(text: Any) -> str:
    if not isinstance(text, str):
        raise SpecError(f"expected a string, got {text!r:.60}")
    return str(text)
