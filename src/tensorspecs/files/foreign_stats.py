"""The statistics files of LeRobot, openpi and GR00T."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from tensorspecs.core.errors import Key, SpecError, dotted
from tensorspecs.core.optional import require
from tensorspecs.files.errors import LoadError, located, reading
from tensorspecs.files.paths import START_BYTES, is_safetensors, other_format
from tensorspecs.files.stats_files import is_stats, read_stats
from tensorspecs.files.text import check_size, loads
from tensorspecs.statistics.array_stats import LEVELS, ArrayStats
from tensorspecs.statistics.moments import Moments
from tensorspecs.statistics.stated import FIELD, Stated
from tensorspecs.statistics.stats import Stats, arrays_of, flat_name, make_stats

_PROCESSORS = ("policy_preprocessor.json", "policy_postprocessor.json")
_EPISODES = "episodes_stats.jsonl"
#: Where else the statistics lie in a folder, by precedence.
_PLACES = (
    "meta/stats.json",
    _PROCESSORS[0],
    f"pretrained_model/{_PROCESSORS[0]}",
    "norm_stats.json",
    "assets/**/norm_stats.json",
    "experiment_cfg/metadata.json",
    "statistics.json",
    "stats.json",
    "model.safetensors",
    "pretrained_model/model.safetensors",
)
#: The levels of openpi's and GR00T's files that are no part of a key.
_WRAPPERS = ("norm_stats", "statistics")
#: The modules that held the statistics among the weights of older LeRobot checkpoints.
_BUFFERS = ("normalize_inputs.buffer_", "normalize_targets.buffer_", "unnormalize_outputs.buffer_")
#: The arrays that openpi knows, and their usual names.
_OPENPI_KEYS = {
    "state": ("state", "observation.state", "observations.qpos"),
    "actions": ("actions", "action"),
}


def load_stats(path: str | os.PathLike[str]) -> Stats:
    """Read statistics that this library, LeRobot, openpi or GR00T has stored. No code is run.

    Args:
        path: Their file, or the folder of a dataset or a checkpoint.

    Returns:
        The numbers as they are stated, under the file's keys. What the file lacks, such as the
        `min` in openpi's, raises when it is asked for. Only our own can be merged.

    Raises:
        LoadError: If the path cannot be read, or holds no statistics.

    Example:
        >>> import pathlib, tempfile
        >>> import tensorspecs as ts
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     text = '{"norm_stats": {"state": {"mean": [1.0], "std": [2.0]}}}'
        ...     _ = pathlib.Path(folder, "norm_stats.json").write_text(text)
        ...     stats = ts.load_stats(folder)
        >>> ts.nn.Normalize(ts.Unbounded(1), stats["state"])(torch.tensor([5.0]))
        tensor([2.])
    """
    with reading(path) as source:
        file = _find_in(Path(source)) if os.path.isdir(source) else Path(source)
    with reading(file):
        return _read(file)


def has_episode_stats(meta: Path) -> bool:
    """Whether a dataset is read by the statistics of its episodes, as GR00T's is not."""
    is_groot = (meta / "modality.json").exists() and (meta / "stats.json").exists()
    return (meta / _EPISODES).exists() and not is_groot


def _find_in(folder: Path) -> Path:
    if has_episode_stats(folder / "meta"):
        return folder / "meta" / _EPISODES
    for place in _PLACES:
        found = sorted(folder.glob(place))
        if len(found) > 1:
            names = [file.relative_to(folder).as_posix() for file in found]
            raise LoadError(f"it holds several statistics; give the path of one of {names}")
        if found:
            return found[0]
    raise LoadError("it holds no stored statistics; to compute those of its data, use stats")


def _content(file: Path) -> bytes:
    with file.open("rb") as stream:
        if name := other_format(stream.read(START_BYTES)):
            raise LoadError(f"it is {name}", source=str(file))
    check_size(file.stat().st_size)
    return file.read_bytes()


def _read(file: Path) -> Stats:
    with file.open("rb") as stream:
        start = stream.read(START_BYTES)
    if is_safetensors(start):
        data = _in_safetensors(file)
    elif file.suffix == ".jsonl":
        data = _of_episodes(_content(file))
    else:
        data = loads(_content(file))
    if is_stats(data):
        return read_stats(data)
    if file.name in _PROCESSORS:
        data = _of_processors(file)
    arrays = {array.key: array for array in _arrays(data, ())}
    if not arrays:
        raise LoadError("it holds no statistics, such as a mean and a std, in a form that is known")
    if file.parent.name == "meta" and (file.parent / "info.json").is_file():
        _add_labels(arrays, loads(_content(file.parent / "info.json")))
    counts = [array.fields["count"] for array in arrays.values() if "count" in array.fields]
    rows = max((int(x.nan_to_num(0, 0, 0).max()) for x in counts if x.numel()), default=0)
    return make_stats(dict(arrays), rows, ())


def _arrays(data: Any, key: Key) -> Iterator[Stated]:
    """Each mapping of statistics in nested mappings."""
    if not isinstance(data, dict):
        return
    if any(FIELD.fullmatch(n) and not isinstance(x, dict) for n, x in data.items() if n != "count"):
        try:
            stated = Stated.of(key, data)
        except SpecError as error:
            raise located(error, *key) from None
        yield stated
        return
    for name, inner in data.items():
        yield from _arrays(inner, key if name in _WRAPPERS else (*key, name))


def _add_labels(arrays: dict[Key, Stated], info: Any) -> None:
    """Name the elements as a LeRobot dataset's features do."""
    features = info.get("features") if isinstance(info, dict) else None
    for name, feature in features.items() if isinstance(features, dict) else ():
        array = arrays.get((name,))
        if array is None or len(array.shape) != 1 or not isinstance(feature, dict):
            continue
        if feature.get("dtype") not in ("image", "video"):  # whose names are those of its dims
            array.labels = labels_of(feature.get("names"), array.shape[0])


def labels_of(names: Any, size: int) -> tuple[str, ...] | None:
    """A feature's names, if each element has one. They may be grouped, or map to positions."""
    if isinstance(names, Mapping):
        if all(isinstance(group, list) for group in names.values()):
            names = [name for group in names.values() for name in group]
        elif all(isinstance(position, int) for position in names.values()):
            names = sorted(names, key=names.__getitem__)
    if isinstance(names, list) and all(isinstance(group, list) for group in names):
        names = [name for group in names for name in group]
    if isinstance(names, list) and len(names) == size and all(isinstance(n, str) for n in names):
        return tuple(names)
    return None


def _of_episodes(lines: bytes) -> dict[str, Any]:
    """The statistics of a dataset of version 2.1, pooled from those of its episodes."""
    by_name: dict[Key, list[Moments]] = {}
    for line in filter(bytes.strip, lines.splitlines()):
        episode = loads(line)
        for array in _arrays(episode.get("stats") if isinstance(episode, dict) else None, ()):
            try:
                count, mean, std, low, high = map(
                    array.field, ("count", "mean", "std", "min", "max")
                )
            except SpecError as error:
                raise located(error, *array.key) from None
            moments = by_name.setdefault(array.key, [])
            if moments and moments[0].mean.shape != mean.shape:
                raise LoadError("its episodes differ in their shapes", array.key)
            moments.append(Moments(count.double(), mean, count * std.square(), low, high))
    pooled = {flat_name(key): reduce(Moments.merged, parts) for key, parts in by_name.items()}
    return {
        name: {"count": m.count, "mean": m.mean, "std": m.std, "min": m.low, "max": m.high}
        for name, m in pooled.items()
    }


def _of_processors(config: Path) -> dict[str, Any]:
    """The statistics of a LeRobot checkpoint's normaliser, and any more of its other processor."""
    found: dict[str, Any] = {}
    for name in sorted(_PROCESSORS, key=lambda name: name != config.name):
        for step, file in state_files(config.with_name(name)):
            if "normalizer" in step:
                found = _in_safetensors(file) | found
    return found


def state_files(config: Path) -> Iterator[tuple[str, Path]]:
    """The name and the file of each step with weights, if a checkpoint has this processor."""
    stored = {file.name: file for file in config.parent.iterdir()}  # so no name leads elsewhere
    data = loads(_content(config)) if config.name in stored else {}
    steps = data.get("steps", []) if isinstance(data, dict) else None
    if not (isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
        raise LoadError(f"it has a damaged {config.name}")
    for step in steps:
        if "state_file" in step:
            if str(step["state_file"]) not in stored:
                raise LoadError(f"it has lost its file {step['state_file']!s:.80}")
            yield str(step.get("registry_name")), stored[step["state_file"]]


def _in_safetensors(file: Path) -> dict[str, Any]:
    """The tensors named `feature.statistic`, or else the buffers of an older policy."""
    safetensors = require("safetensors", "safetensors")
    found: dict[str, Any] = {}
    try:
        with safetensors.safe_open(file, "pt") as tensors:
            names = [name for name in tensors.keys() if FIELD.fullmatch(name.rpartition(".")[2])]  # noqa: SIM118
            buffers = [name for name in names if name.startswith(_BUFFERS)]
            features = _features_by_buffer(file.with_name("config.json")) if buffers else {}
            for name in buffers or names:
                feature, _, field = name.rpartition(".")
                if buffers:
                    feature = feature.partition(".buffer_")[2]
                fields = found.setdefault(features.get(feature, feature), {})
                fields.setdefault(field, tensors.get_tensor(name))
    except safetensors.SafetensorError as error:
        cause = f"it is a damaged safetensors file; is it cut short? ({error})"
        raise LoadError(cause, source=str(file)) from None
    return found


def _features_by_buffer(config: Path) -> dict[str, str]:
    """The names of a policy's features, by those of its buffers, which have lost their dots."""
    data = loads(_content(config)) if config.is_file() else {}
    groups = (
        [data.get(f"{way}put_features") for way in ("in", "out")] if isinstance(data, dict) else []
    )
    names = [name for group in groups if isinstance(group, dict) for name in group]
    return {name.replace(".", "_"): name for name in names}


# Writing


def for_lerobot(stats: Stats) -> str:
    """The text of LeRobot's `meta/stats.json`."""
    features = {}
    for key, array in arrays_of(stats).items():
        assert isinstance(array, ArrayStats)
        fields = _fields(array)
        if array.is_image:  # by channel, and those first
            scale = 255 if array.pooled_dims else 1
            fields = {name: x.reshape(-1, 1, 1) / scale for name, x in fields.items()}
        lists = {name: torch.atleast_1d(x).tolist() for name, x in fields.items()}
        features[flat_name(key)] = lists | {"count": [stats.rows]}
    return json.dumps(features, indent=4)


def for_openpi(stats: Stats) -> str:
    """The text of openpi's `norm_stats.json`, whose transforms refuse any further key."""
    arrays = {flat_name(key): array for key, array in arrays_of(stats).items()}
    found = {}
    for wanted, names in _OPENPI_KEYS.items():
        array = next((arrays[name] for name in names if name in arrays), None)
        if not isinstance(array, ArrayStats) or len(array.shape) > 1 or array.sketch is None:
            raise SpecError(
                f"openpi needs a vector named {' or '.join(names)}; "
                f"the data has {list(arrays)!r:.200}"
            )
        fields = _fields(array)
        found[wanted] = {
            n: torch.atleast_1d(fields[n]).tolist() for n in ("mean", "std", "q01", "q99")
        }
    return json.dumps({"norm_stats": found}, indent=2)


def _fields(array: ArrayStats) -> dict[str, torch.Tensor]:
    pooled = array.pooled() if array.is_image else array
    fields = {name: pooled.field(name) for name in ("min", "max", "mean", "std")}
    if array.sketch is not None:
        fields |= {name: array.quantile(q) for name, q in LEVELS.items()}
    if not all(x.isfinite().all() for x in fields.values()):
        raise SpecError(f"an element of {dotted(array.key)} has no finite value; ignore that key")
    return fields
