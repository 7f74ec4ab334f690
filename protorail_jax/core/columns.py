"""Many passes over a [W, V] window, in which each VM's column is independent of the others.

XLA would write the whole window to memory and read it back in every pass. So a CPU takes a few columns
at a time, in one kernel, and keeps them in its cache. Other devices and exports take plain reductions.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from protorail_jax.core.arrays import Array
from protorail_jax.core.devices import as_one_kernel, one_cpu_device

BLOCK_COLUMNS = 32


def _in_blocks(columns: Any) -> bool:
    return one_cpu_device() and isinstance(columns, int) and columns > 0


def by_columns(function: Callable[..., Array], *series: Array) -> Array:
    """`function(*series)`, from [..., V] arrays to one. It should reduce with `over_rows`, and not sort."""
    columns = series[0].shape[-1]
    if not _in_blocks(columns):
        return function(*series)
    width = min(columns, BLOCK_COLUMNS)

    def in_turn(*series: Array) -> Array:
        def block(start: Array) -> Array:
            return function(*(lax.dynamic_slice_in_dim(each, start, width, -1) for each in series))

        return lax.map(block, width * jnp.arange(-(-columns // width)))

    blocks = jnp.moveaxis(as_one_kernel(in_turn, *series), 0, -2)
    whole = blocks[..., :-1, :].reshape(*blocks.shape[:-2], -1)
    # A slice is clamped to its array, so the last block overlaps the one before.
    return jnp.concatenate([whole, blocks[..., -1, -columns % width :]], axis=-1)


def over_rows(combine: Any, term: Callable[..., Array], *series: Array) -> Array:
    """[V] the terms of each row of [W, V] `series`, combined by a ufunc. No term is negative."""
    if not _in_blocks(series[0].shape[-1]):
        return combine.reduce(term(*series), axis=0)
    first = jnp.zeros_like(term(*(each[0] for each in series)))
    return lax.scan(lambda held, row: (combine(held, term(*row)), None), first, series, unroll=4)[0]
