"""Hosts as a table. Identical hosts are the special case."""

from typing import NamedTuple

import numpy as np

from protorail_jax.core.arrays import Array


class Hosts(NamedTuple):
    """The sizes of H hosts."""

    cores: Array  # [H] the CPUs that the scheduler counts: threads, with hyperthreading on
    memory_gb: Array  # [H]

    @classmethod
    def alike(cls, count: int, cores: float = 48.0, memory_gb: float = 1024.0) -> "Hosts":
        """A table of `count` hosts, each with `cores` CPUs and `memory_gb` GiB."""
        return cls(np.full(count, cores, np.float32), np.full(count, memory_gb, np.float32))
