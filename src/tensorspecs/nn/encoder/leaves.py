"""The networks for values of a fixed size: vectors, images, categories and strings."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tensorspecs.core.arrays import tensor_of
from tensorspecs.core.devices import HOST
from tensorspecs.core.dtypes import at_least_single
from tensorspecs.core.errors import SpecError
from tensorspecs.core.leaf import Leaf
from tensorspecs.core.shapes import Shape, drop_last
from tensorspecs.kinds import Binary, Permutation
from tensorspecs.nn.encoder.part import Context, Part, pooled
from tensorspecs.policy.leaf_codecs import Child, scaled_widths
from tensorspecs.statistics.moments import pixel_dims
from tensorspecs.supports.numbers import Numbers

#: An array with a shorter side is no image.
_LEAST_SIDE = 4
#: Convolutions shrink an image until no side is longer.
_MOST_SIDE = 10
#: Bounds this far apart may be loose, or stand for infinity, so that scaling by them would hide
#: ordinary values: those of integers, and those of floats, whose unit is a matter of choice.
_LOOSE_INTEGERS, _LOOSE_FLOATS = 255, 2**24
#: An image of bytes with no longer side may be a map of small codes, as MiniGrid's is.
_MOST_SIDE_OF_MAP = 32
#: A group of more categories is embedded, which takes less than its one-hot.
_MOST_ONE_HOT = 64
_MOST_EMBEDDINGS = 2**24
_EMBEDDING = 16
_TEXT_CHANNELS = 32
#: Above the logarithm of the largest float32, so it only keeps infinity from becoming NaN.
_MOST_COMPRESSED = 90


def part_for_leaf(codec: Child, width: int) -> Part | None:
    """The network that suits a leaf; `None` if it has no elements."""
    spec, row, features = codec.spec, codec.row, codec.feature_dim()
    if not features:
        return None
    categories = spec._support_on(HOST).categories
    if type(categories) is Numbers and features == categories.grid(row).width:
        most, channel_dim = categories.summary.most, _channel_dim(row)
        if _is_image(row, channel_dim):
            return CategoryMap(most, row, channel_dim, width)
        if most > _MOST_ONE_HOT:
            return Embedded(most, math.prod(row))
    elif type(spec) is Permutation and spec.n > _MOST_ONE_HOT:
        return Embedded(spec.n, math.prod(row))
    elif features == math.prod(row):
        # The last dim of a one-hot or a Simplex is no side of an image.
        has_vectors = spec._event_dims and not isinstance(spec, Binary)
        channel_dim = -1 if has_vectors else _channel_dim(row)
        if _is_image(row, channel_dim):
            is_open, is_loose = _judge_bounds(spec)
            if spec.dtype is torch.uint8 and max(_sides(row, channel_dim)) > _MOST_SIDE_OF_MAP:
                is_loose = False
            return Image(Vector(features, is_open, is_loose), row, channel_dim, width)
    return Vector(features, *_judge_bounds(spec))


def _judge_bounds(leaf: Leaf) -> tuple[bool, bool]:
    """Whether some element is not scaled to the range from -1 to 1, and whether one is loose."""
    if leaf._support_on(HOST).categories is not None or type(leaf) is Permutation:
        return False, False
    widths = scaled_widths(leaf)
    loose = _LOOSE_FLOATS if leaf.dtype.is_floating_point else _LOOSE_INTEGERS
    return bool(widths.isnan().any()), bool((widths >= loose).any())


def _compressed(x: Tensor) -> Tensor:
    """`sign(x) * log(1 + |x|)`, which keeps small numbers and brings all within ±90."""
    signs = x.detach().sign() + (x == 0)  # with `abs`, the gradient at 0 would be 0
    return (signs * x).log1p().clamp(max=_MOST_COMPRESSED) * signs


class Vector(Part):
    """The scaled features of a leaf, or of a whole tree.

    Args:
        features: How many there are.
        is_open: Whether they need compressing.
        is_loose: Whether the unscaled ones follow, compressed.
    """

    def __init__(self, features: int, is_open: bool, is_loose: bool = False) -> None:
        super().__init__()
        self.width, self.is_open, self.is_loose = features * (1 + is_loose), is_open, is_loose

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        work = at_least_single(context.dtype)
        x = context.cleared(codec.to_features(value, work, context.device, True))
        if self.is_open:
            x = _compressed(x)
        if self.is_loose:
            unscaled = context.cleared(codec.to_features(value, work, context.device, False))
            x = torch.cat([x, _compressed(unscaled)], -1)
        return x if work is context.dtype else x.to(context.dtype)

    def extra_repr(self) -> str:
        return f"width={self.width}"


def _channel_dim(row: Shape) -> int | None:
    """Where among the last three dims of an image its channels lie, if it has any."""
    others = [dim for dim in range(len(row)) if dim not in pixel_dims(row)]
    return others[0] - len(row) if others else None


def _sides(row: Shape, channel_dim: int | None) -> Shape:
    return tuple(row[-3:-1] if channel_dim == -1 else row[-2:])


def _is_image(row: Shape, channel_dim: int | None) -> bool:
    sides = _sides(row, channel_dim)
    return len(sides) == 2 and min(sides) >= _LEAST_SIDE


class _Convolutions(nn.Module):
    """Shrinks frames to a vector. Every pixel counts, whatever their size.

    Args:
        row: The shape of one value. All its dims but the height and the width are channels.
        channel_dim: What `_channel_dim` gives.
        depth: How many inputs each of its elements has.
        out_features: The size of the vector.
    """

    def __init__(self, row: Shape, channel_dim: int | None, depth: int, out_features: int) -> None:
        super().__init__()
        self.ndim, self.sides = len(row), _sides(row, channel_dim)
        self.dims = (-3, -2) if channel_dim == -1 else (-2, -1)
        self.channels = math.prod(row) // math.prod(self.sides)
        sides, inputs = self.sides, depth * self.channels
        layers: list[nn.Module] = []
        while not layers or max(sides) > _MOST_SIDE:
            strides: Any = [_stride(side, is_first=not layers) for side in sides]
            padding: Any = [max(stride - 1, 1) for stride in strides]
            kernel: Any = [2 * size + 1 for size in padding]
            outputs = min(2 * inputs, 64) if layers else 16
            layers += [nn.Conv2d(inputs, outputs, kernel, strides, padding), nn.ReLU(inplace=True)]
            sides = tuple(math.ceil(n / stride) for n, stride in zip(sides, strides, strict=True))
            inputs = outputs
        self.layers = nn.Sequential(*layers[:-1])  # the last ReLU is quicker on the flat maps
        self.linear = nn.Linear(math.prod(sides) * inputs, out_features)

    def channels_last(self, x: Tensor) -> Tensor:
        """Values as `(*batch, height, width, channels)`."""
        x = x.movedim(self.dims, (-self.ndim, 1 - self.ndim))
        return x.reshape(*drop_last(x.shape, self.ndim), *self.sides, self.channels)

    def forward(self, x: Tensor) -> Tensor:
        """The vectors for inputs of shape `(*batch, height, width, depth * channels)`."""
        # Convolutions are quickest with the channels last in memory.
        frames = x.reshape(-1, *x.shape[-3:]).contiguous().permute(0, 3, 1, 2)
        maps = self.layers(frames).permute(0, 2, 3, 1)
        flat = maps.reshape(*x.shape[:-3], self.linear.in_features).relu()
        return torch.relu(self.linear(flat))


def _stride(side: int, is_first: bool) -> int:
    if side <= _MOST_SIDE:
        return 1
    return 4 if is_first and side >= 64 else 2


class Image(Part):
    """Convolutions on scaled pixels, bits or one-hots."""

    def __init__(self, pixels: Vector, row: Shape, channel_dim: int | None, width: int) -> None:
        super().__init__()
        self.pixels, self.width, self.row = pixels, width, (1 + pixels.is_loose, *row)
        self.network = _Convolutions(self.row, channel_dim, 1, width)

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        x = self.pixels(codec, value, context).unflatten(-1, self.row)
        return self.network(self.network.channels_last(x))  # type: ignore[no-any-return]


def _embedding(rows: int, size: int) -> nn.Embedding:
    if rows > _MOST_EMBEDDINGS:
        raise SpecError(
            f"{rows} categories are too many to embed each; give this entry a module in overrides="
        )
    return nn.Embedding(rows, size)


def _indices(codec: Child, value: Any, context: Context) -> tuple[Tensor, Tensor]:
    """The index of each element's category, and the rows with a number that is no category."""
    spec, row = codec.spec, codec.row
    x = tensor_of(value, spec.shape)
    if type(spec) is Permutation:
        indices = torch.where(x.long() < spec.n, x.long(), -1).flatten(-len(row))
    else:
        indices = spec._support_on(x.device).categories.grid(row).indices(x)
    indices = context.cleared(indices)
    return indices.clamp(min=0), (indices < 0).any(-1, keepdim=True)


class Embedded(Part):
    """An embedding of each element's category. As in features, what is none gives NaN."""

    def __init__(self, categories: int, count: int) -> None:
        super().__init__()
        size = max(_EMBEDDING, _MOST_ONE_HOT // count)  # a lone category may be the whole state
        self.embedding, self.width = _embedding(categories, size), count * size

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        indices, is_wrong = _indices(codec, value, context)
        return torch.where(is_wrong, math.nan, self.embedding(indices).flatten(-2))


class CategoryMap(Part):
    """Convolutions on the embeddings of a grid of categories. Each channel has its own."""

    def __init__(self, categories: int, row: Shape, channel_dim: int | None, width: int) -> None:
        super().__init__()
        self.categories, self.width, size = categories, width, min(categories, _EMBEDDING)
        self.network = _Convolutions(row, channel_dim, size, width)
        self.embedding = _embedding(categories * self.network.channels, size)

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        indices, is_wrong = _indices(codec, value, context)
        cells = self.network.channels_last(indices.unflatten(-1, codec.row))
        cells = cells + self.categories * torch.arange(self.network.channels, device=cells.device)
        return torch.where(is_wrong, math.nan, self.network(self.embedding(cells).flatten(-2)))


class Characters(Part):
    """Convolutions along each string, on the embeddings and the places of its characters."""

    def __init__(self, charset: int, count: int) -> None:
        super().__init__()
        self.end, self.width = charset, count * (2 * _TEXT_CHANNELS + 1)
        self.embedding = _embedding(charset + 1, _EMBEDDING)
        self.layers = nn.Sequential(
            nn.Conv1d(_EMBEDDING + 1, _TEXT_CHANNELS, 5, padding=2),
            nn.ReLU(),
            nn.Conv1d(_TEXT_CHANNELS, _TEXT_CHANNELS, 5, padding=2),
            nn.ReLU(),
        )

    def forward(self, codec: Child, value: Any, context: Context) -> Tensor:
        flat = context.cleared(codec.to_features(value, torch.float32, context.device, False))
        codes = flat.long().reshape(-1, codec.spec.max_length)
        places = torch.arange(codes.shape[1], device=codes.device).log1p().to(context.dtype)
        x = torch.cat([self.embedding(codes), places[:, None].expand(*codes.shape, 1)], -1)
        is_character = codes != self.end
        maps = self.layers(x.mT).mT * is_character[..., None]
        return pooled(maps, is_character).reshape(*flat.shape[:-1], self.width)
