"""How an experiment is run. None of this but `quick` changes its figures."""

import dataclasses
import re

from protorail_jax.core.errors import InputError
from protorail_jax.core.options import Options, option, shared
from protorail_jax.settings import TrainOptions

SEEDS, QUICK_SEEDS = 10, 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunnerOptions(Options):
    """Running."""

    quick: bool = option(False, "A smoke run: every policy, on little data, with few steps and seeds")
    shard: str | None = option(None, "Compute only part i/n of the cells, with i from 0 to n-1")
    ray_address: str | None = option(None, "Compute the cells on this Ray cluster: HOST:PORT or auto")
    ignore_code_changes: bool = option(False, "Reuse saved cells although the code or a library has changed")
    tensorboard: bool = shared(TrainOptions, "tensorboard")

    def __post_init__(self) -> None:
        super().__post_init__()
        index, count = self.shard_numbers
        if index >= count:
            raise InputError(f"--shard={self.shard} must be i/n with i from 0 to n-1, such as 0/4.")

    @property
    def shard_numbers(self) -> tuple[int, int]:
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "0/1" if self.shard is None else self.shard)
        return (int(found[1]), int(found[2])) if found else (0, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelKeeping(Options):
    """Checkpoints."""

    keep_checkpoints: bool = option(False, "Keep each seed's model as its last test began, in checkpoints/")
