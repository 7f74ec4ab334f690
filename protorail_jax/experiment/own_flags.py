"""absl flags that a config defines for itself."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from absl import flags

from protorail_jax.core import sources
from protorail_jax.core.errors import InputError
from protorail_jax.core.text import without_value
from protorail_jax.experiment.config import CONFIG_MODULE, Tables


def defined() -> dict[str, flags.Flag]:
    """By the config that was read last, and by the user's modules that it imports."""
    modules = sources.own_modules({CONFIG_MODULE})
    return {flag.name: flag for each in modules for flag in flags.FLAGS.get_flags_for_module(each.__name__)}


def parse(words: Sequence[str]) -> dict[str, Any]:
    """Sets the flags from the words that no built-in flag took, and returns those that were given."""
    try:
        _, *unknown = flags.FLAGS(["protorail", *words], known_only=True)
    except flags.Error as error:
        raise InputError(str(error)) from None
    if unknown:
        own = "".join(f" The config's --{name}: {flag.help.rstrip('.')}." for name, flag in defined().items())
        shown = " ".join(map(without_value, unknown))
        raise InputError(f"unrecognized arguments: {shown}. See `protorail experiment --help`.{own}")
    return {name: flag.value for name, flag in defined().items() if flag.present}


def value_of(name: str, text: str) -> Any:
    try:
        return defined()[name].parser.parse(text)
    except ValueError as error:
        raise InputError(f"{text!r} is no value for --{name}: {error}.") from None


@contextlib.contextmanager
def set_to(values: Mapping[str, Any]) -> Iterator[None]:
    """Among `values`, the config's own flags have theirs for a while. A Ray worker has no such flag."""
    # absl's flagsaver would also delete the flags of libraries that are first imported meanwhile.
    before = {name: flag.value for name, flag in defined().items() if name in values}
    try:
        for name in before:
            setattr(flags.FLAGS, name, values[name])
        yield
    finally:
        for name, value in before.items():
            flags.FLAGS[name].value = value


def forget() -> None:
    """So that a later command in this process can define them anew."""
    flags.FLAGS.remove_flag_values(list(defined()))


_compiled_with: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class _Job:
    job: Callable[[Any], Tables]
    values: Mapping[str, Any]

    def __call__(self, data: Any) -> Tables:
        if any(_compiled_with.get(name, value) != value for name, value in self.values.items()):
            jax.clear_caches()  # compiled code keeps the value that it read when it was traced
        _compiled_with.update(self.values)
        with set_to(self.values):
            return self.job(data)


def bound(job: Callable[[Any], Tables]) -> Callable[[Any], Tables]:
    """A job may read the flags when it runs, so it takes their present values along, also into its key."""
    values = {name: flag.value for name, flag in defined().items()}
    return _Job(job, values) if values else job
