"""Does each gate act in the direction that its vote means, and only where it was aimed?

    protorail experiment --config=experiments/gates.py --data=bitbrains_faststorage.parquet --out=runs/gates

`protorail` trains on four fifths of the VMs, before the test week. It then goes through its refit once with
no vote and once with each vote, on the same batches. Rates are compared in the test week, as trained.
Cost: 3 CPU-minutes on that trace.
"""

import dataclasses
import itertools

import numpy as np
import pandas as pd

from protorail_jax.core.votes import gate
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.calibration import task_of
from protorail_jax.experiment import Cell, Experiment, Findings, Run, Tables, vm
from protorail_jax.learning import OURS, PrototypePolicy, examples_of
from protorail_jax.learning.inference import assess, of_seed
from protorail_jax.learning.trainer import TrainState, train_until
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.telemetry.trace import Trace

HELD_OUT = 5  # every fifth VM
ROOM = 0.6  # a higher rate has little room to rise
EVERY_HOURS = 5  # of the test week


@dataclasses.dataclass(frozen=True)
class GatesJob:
    """Gives a row for each seed and vote: the change in the mean rate of a group, or in a pair's distance."""

    policy: PrototypePolicy
    site: SiteOptions
    risk: RiskOptions

    def __call__(self, trace: Trace) -> Tables:
        task, test = task_of(self.site, self.risk), protocol.folds_of(trace, 1)[0].test
        vms = np.arange(len(trace.vm_ids))
        unseen, past = vms % HELD_OUT == 0, trace.fleet.select(vms[vms % HELD_OUT > 0]).before(test[0])
        trained, examples = self.policy.fit(past, task), self.policy.examples(past, task)
        trainer, neutral, names = trained.trainer, trained.gates, trained.names[0]
        start = trained.states._replace(step=np.full_like(trained.states.step, trainer.steps // 2))
        later = examples_of(trace.fleet, hours=test[::EVERY_HOURS], vms=vms)

        def after(field: str = "prototype", index: tuple = (), vote: float = 0) -> list[TrainState]:
            votes = np.zeros(getattr(neutral, field).shape)
            votes[:, *index] = vote
            gates = neutral._replace(**{field: gate(votes)})
            states = train_until(trainer, start, gates, trainer.steps, examples)
            return [of_seed(states, seed) for seed in range(len(task.seeds))]

        def outputs(state: TrainState) -> tuple[np.ndarray, np.ndarray]:
            tables = later.summary, None, later.signature
            found = assess(trainer.encoder, trainer.head, state.params, state.alive, *tables)
            return np.asarray(found.rate), np.asarray(found.prototype)

        def distance(state: TrainState, pair: tuple[int, int]) -> float:
            first, second = trainer.rule.place(state.params.prototypes[list(pair)])
            return float(np.linalg.norm(first - second))

        plain, live, rows = after(), np.asarray(later.size) > 0, []
        for (slot, name), vote in itertools.product(names.items(), (-1, 1)):
            for seed, one, other in zip(task.seeds, plain, after("prototype", (slot,), vote), strict=True):
                (before, kind), (now, _) = outputs(one), outputs(other)
                own = live & (kind == slot) & (before < ROOM)
                groups = {"members": own & ~unseen, "held_out": own & unseen, "others": live & (kind != slot)}
                changes = {
                    key: now[at].mean() / before[at].mean() - 1 for key, at in groups.items() if at.any()
                }
                rows.append({"seed": seed, "target": name, "vote": vote, **changes})
        nearest_first = sorted(itertools.combinations(names, 2), key=lambda pair: distance(plain[0], pair))
        for pair in nearest_first[:3]:
            for seed, one, other in zip(task.seeds, plain, after("pair", pair, -1), strict=True):
                target, change = (
                    " and ".join(map(names.__getitem__, pair)),
                    distance(other, pair) / distance(one, pair) - 1,
                )
                rows.append({"seed": seed, "target": target, "vote": -1, "apart": change})
        return {"results": pd.DataFrame(rows)}


def cells(run: Run, trace: Trace) -> list[Cell]:
    policy = PrototypePolicy(OURS, vm.model_options(run))
    return [Cell("protorail", GatesJob(policy, run.options(SiteOptions), run.options(RiskOptions)))]


def report(found: Findings) -> None:
    measures = found.results.columns.intersection(["members", "held_out", "others", "apart"])
    table = found.results.groupby(["target", "vote"], sort=False)[measures].agg(["mean", "min", "max"])
    table.columns = pd.Index(map("_".join, table.columns))
    caption = f"Change by one vote, over the seeds. Members count where their rate was under {ROOM}."
    found.table("gates", table.reset_index(), caption, dict.fromkeys(table.columns, "+.1%"))


EXPERIMENT = Experiment(load=vm.load_trace, cells=cells, metrics=(), report=report)
