"""Your own encoder, head, loss and packer, in a study against the built-in ones.

    protorail experiment --config=examples/own_parts.py --quick --out=runs/own_parts

Each is a flag of the other commands too:

    protorail backtest --encoder=examples/own_parts.py:WideEncoder --out=runs/wide
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from protorail_jax import learning, model, simulator
from protorail_jax.experiment import Cell, Experiment, Findings, Run, vm
from protorail_jax.settings import SiteOptions


class WideEncoder(model.Encoder):
    def read(self, observation: model.Observation) -> Any:
        return nn.gelu(nn.Dense(2 * self.width)(observation.summary))


class NearestHead(model.Head):
    """A logit for each prototype, weighted by how near it is, and a linear term for the hour's state."""

    def init(self, key: Any, embedding_size: int, alive: Any) -> Any:
        return {"kinds": jnp.zeros(len(alive)), "state": jnp.zeros(embedding_size)}

    def logits(self, weights: Any, embeddings: Any, distances: Any, alive: Any) -> Any:
        of_kind = jax.nn.softmax(-20 * distances, where=alive) @ weights["kinds"]
        return 4 * (of_kind + embeddings @ weights["state"])


@dataclasses.dataclass(frozen=True)
class Huber(learning.Objective):
    """Too low a rate costs `price` times as much as too high a one."""

    price: float = 8.0

    def per_example(self, state: Any, logits: Any, batch: learning.Batch) -> Any:
        shortfall = self.shortfall(logits, batch)
        return 10 * jnp.where(shortfall > 0, self.price, 1) * optax.huber_loss(shortfall, delta=0.1)


def emptiest_in_memory(hosts: simulator.Load, vm: simulator.Load, limits: simulator.Limits) -> Any:
    """A cost for each host. The simulator takes the cheapest that fits."""
    return hosts.memory / limits.memory


def cells(run: Run, trace: Any) -> list[Cell]:
    mine = vm.named_policy(
        run, "protorail_paper", encoder=WideEncoder, head=NearestHead, loss=Huber(price=12)
    )
    return [
        vm.backtest_cell(run, name, policy, setting=setting, site=run.options(SiteOptions, packer=packer))
        for setting, packer in (("best_fit", "best_fit"), ("emptiest_in_memory", emptiest_in_memory))
        for name, policy in (("mine", mine), ("vpa", None))
    ]


def report(findings: Findings) -> None:
    findings.table("own_parts", vm.summary(findings.tables), "Own parts against VPA's rule.", vm.FORMATS)


EXPERIMENT = Experiment(
    load=vm.load_trace, cells=cells, metrics=vm.METRICS, report=report, varies=("packer",)
)
