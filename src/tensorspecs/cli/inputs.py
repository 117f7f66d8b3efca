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

from tensorspecs.cli.arguments import GYM_PREFIX
from tensorspecs.containers import Composite
from tensorspecs.core.errors import Key, SpecError
from tensorspecs.core.optional import require
from tensorspecs.core.spec import TensorSpec
from tensorspecs.datasets.rollout import spec_of
from tensorspecs.files import load
from tensorspecs.files.module_state import STATE_KEY, is_module_state, read_module_state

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
            return spec_of(env).to(device)
    specs = dict(_find_specs(load(name, device), (), device))
    if not specs:
        raise SpecError(f"{name}: it holds no spec")
    if len(specs) == 1:
        return specs.popitem()[1]
    return Composite(specs)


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
        with _process_pool(workers, modules) as pool:
            yield pool
    else:
        yield None


@contextmanager
def _process_pool(workers: int, modules: list[str]) -> Iterator[Executor]:
    """A pool whose workers are ended at once when the command is, as by Ctrl-C."""
    context = multiprocessing.get_context("spawn")  # torch's threads do not survive a fork
    others = set(multiprocessing.active_children())
    with _QuietPool(workers, context, _start_worker, (modules,)) as pool:
        try:
            yield pool
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


class _QuietPool(ProcessPoolExecutor):
    """A pool that prints no traceback when Ctrl-C is pressed and its workers are killed."""

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        with _interrupts_blocked():  # workers start here, and inherit this before importing torch
            future: Any = super().submit(*args, **kwargs)
        # Python 3.11 fails on a cancelled future when it finds its workers dead.
        future.cancel = lambda: False
        return future


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(modules: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # for Windows, which has no masks
    torch.set_num_threads(1)
    import_modules(modules)
