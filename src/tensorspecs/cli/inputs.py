"""From the words on a command line to specs, environments and executors."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

import torch

from _tensorspecs_command import GYM_PREFIX
from tensorspecs.containers import Composite
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.optional import require
from tensorspecs.core.spec import TensorSpec
from tensorspecs.files.errors import LoadError
from tensorspecs.files.foreign_stats import load_stats
from tensorspecs.files.module_state import STATE_KEY, is_module_state, read_module_state
from tensorspecs.interop.gymnasium import from_gymnasium
from tensorspecs.loading import load
from tensorspecs.statistics import Stats

CONNECT_SECONDS = 10


def import_modules(modules: list[str]) -> None:
    """Import what `--import` names, which may lie in the current folder, as for `python -m`."""
    for module in modules:
        folder = os.getcwd()
        sys.path.append(folder)  # only for now, or a stray file could pass for an optional package
        try:
            with redirect_stdout(sys.stderr):
                import_module(module)
        except Exception as error:
            raise SpecError(f"cannot import {module}: {type(error).__name__}: {error}") from error
        finally:
            sys.path.remove(folder)


def read_spec(name: str, device: torch.device | None = None) -> TensorSpec:
    """The spec that a SPEC argument names. A checkpoint's specs make a Composite, if several."""
    if name.startswith(GYM_PREFIX):
        with environment(name) as env:
            spaces = {"observations": env.observation_space, "actions": env.action_space}
        specs = {key: from_gymnasium(space, "cpu") for key, space in spaces.items()}
        return Composite(specs).to(device)
    return _spec_in(load(name, device), name, device)


def read_spec_or_stats(name: str) -> TensorSpec | Stats:
    """`read_spec`, or the statistics in a file of ours or of another tool."""
    if not os.path.isfile(name):
        return read_spec(name)
    try:
        loaded = load(name)
    except LoadError as error:
        try:
            return load_stats(name)
        except (LoadError, ImportError):
            raise error from None
    return loaded if isinstance(loaded, Stats) else _spec_in(loaded, name, None)


def _spec_in(loaded: Any, name: str, device: torch.device | None) -> TensorSpec:
    found = list(_find_specs(loaded, (), device))
    if not found:
        raise SpecError(f"{name}: it holds no spec")
    if len(dict(found)) < len(found):
        raise SpecError(f"{name}: two of its specs have the same key; pick one with ts.load")
    if len(found) == 1:
        return found[0][1]
    return Composite(dict(found))


def _find_specs(
    data: Any, key: Key, device: torch.device | None
) -> Iterator[tuple[Key, TensorSpec]]:
    """Each spec in nested dicts and lists, with its key."""
    if isinstance(data, TensorSpec):
        yield key, data
    elif is_module_state(data):
        module = key[-1].removesuffix(f".{STATE_KEY}") if key else ""
        yield (*key[:-1], module), read_module_state(data, device)[0]
    elif isinstance(data, Mapping):
        for name, value in data.items():
            yield from _find_specs(value, (*key, str(name)), device)
    elif isinstance(data, list | tuple):
        yield from _find_specs(dict(enumerate(data)), key, device)


@contextmanager
def environment(name: str) -> Iterator[Any]:
    """The environment that a `gym:` argument names. What it prints goes to standard error."""
    with redirect_stdout(sys.stderr), closing(_make_environment(name)) as env:
        yield env


def _make_environment(name: str) -> Any:
    module, colon, env_id = name.removeprefix(GYM_PREFIX).rpartition(":")
    if colon:  # Gymnasium would import it, and such a name can come from a pattern of files
        raise SpecError(f"{name}: an id may not name a module; use gym:{env_id} --import {module}")
    gymnasium = require("gymnasium", "gymnasium")
    try:
        return gymnasium.make(env_id, disable_env_checker=True)
    except Exception as error:
        raise SpecError(f"{name}: cannot be made: {error}") from error


@contextmanager
def executor(
    workers: int | None, scheduler: str | None, modules: list[str]
) -> Iterator[Executor | None]:
    """A process pool, a Dask cluster, or `None` for this process."""
    if scheduler is not None:
        distributed = require("distributed", "dask")
        try:
            client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SpecError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from error
        with client:
            try:
                client.wait_for_workers(1, timeout=CONNECT_SECONDS)
            except TimeoutError:
                raise SpecError(f"the scheduler at {scheduler} has no workers") from None
            yield client.get_executor(pure=False)  # a file may have changed since an equal task
    elif workers is not None and workers > 1:
        others, spawn = set(multiprocessing.active_children()), multiprocessing.get_context("spawn")
        with _KillablePool(workers, spawn, _start_worker, (modules,)) as pool:
            try:
                yield pool
            except BaseException:  # as after Ctrl-C; the pool would first finish all its work
                for worker in set(multiprocessing.active_children()) - others:
                    worker.kill()
                raise
    else:
        yield None


class _KillablePool(ProcessPoolExecutor):
    """In Python 3.11, a pool hangs if it finds its workers dead and a future cancelled."""

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        future: Any = super().submit(*args, **kwargs)
        future.cancel = lambda: False
        return future


def _start_worker(modules: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends it
    import_modules(modules)
