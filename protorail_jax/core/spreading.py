"""Spreading independent work over a Ray cluster. All travels through Ray, so no disk is shared."""

import collections
import contextlib
import copy
import functools
import logging
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from protorail_jax.core import sources
from protorail_jax.core.errors import InputError

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # as `map`, which is the local one


@contextlib.contextmanager
def joined(address: str, own_modules: Iterable[types.ModuleType]) -> Iterator[Any]:
    """The `ray` module, connected. Workers get the user's modules from here, and need no copy."""
    try:
        import ray
        import ray.cloudpickle
    except ImportError:
        raise InputError('--ray_address needs Ray; install the extra with pip install ".[ray]".') from None
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"--ray_address={address}: cannot join that cluster ({reason}); check it.") from None
    try:
        for module in own_modules:
            ray.cloudpickle.register_pickle_by_value(module)
        yield ray
    finally:
        ray.shutdown()


def check_worker(package_digest: str) -> None:
    """Refuses to work unless this machine has the code that the driver's `package_digest` is of."""
    if sources.package_digest() != package_digest:
        raise InputError(
            f"The worker's code or libraries differ from the driver's; it has {sources.versions()}."
        )


def _on_a_worker(package_digest: str, function: Callable[[Any], Any], item: Any) -> Any:
    check_worker(package_digest)
    return function(copy.deepcopy(item))  # Ray's arrays are read-only


def _map_on(ray: Any, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    shared, remote = ray.put(function), ray.remote(num_cpus=1)(_on_a_worker)
    running: collections.deque[Any] = collections.deque()

    def oldest() -> Any:
        try:
            return copy.deepcopy(ray.get(running.popleft()))
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), Exception):
                raise cause from error
            raise InputError(f"The Ray cluster failed: {' '.join(str(error).split())}") from None

    for item in items:
        running.append(remote.remote(sources.package_digest(), shared, item))
        # Items are large, so only enough are sent to keep every CPU busy.
        if len(running) > 2 * ray.cluster_resources().get("CPU", 1):
            yield oldest()
    while running:
        yield oldest()


@contextlib.contextmanager
def spread_over(address: str | None, modules: Iterable[str] = ()) -> Iterator[Spread]:
    """A `map` on the Ray cluster at `address`, or on this machine. The work may use the named `modules`."""
    if address is None:
        yield map
        return
    with joined(address, sources.own_modules(set(modules))) as ray:
        yield functools.partial(_map_on, ray)
