"""A month-end run planted in a trace's test week, and advice that knows more or less of it."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.core.votes import Vote
from protorail_jax.evaluation import frontier, playback
from protorail_jax.evaluation.calibration import grid_lanes, task_of
from protorail_jax.experiment.config import Tables
from protorail_jax.experiment.vm import BacktestJob
from protorail_jax.simulator.control import GAIN
from protorail_jax.simulator.replaying import Lane
from protorail_jax.telemetry.trace import Trace

PINNED = -20.0  # a vote that leaves nothing of the gap to the full request
CAUTIONS = np.geomspace(1, 100, frontier.CAUTIONS)  # far past a policy's range, so that caution can succeed


class Surge(NamedTuple):
    vms: np.ndarray
    others: np.ndarray  # as many again, which do not surge
    hours: np.ndarray


@dataclasses.dataclass(frozen=True)
class SurgeJob(BacktestJob):
    """A back-test with no surge. Its model then replays the last test with one, for each kind of advice."""

    vcpu_share: float = 0.15
    use: float = 0.9
    span: tuple[float, float] = (3 / 7, 5 / 7)  # of the test
    vote: float = -2.0
    notice_hours: int = 2 * HOURS_PER_DAY  # a sticky placement needs time to make room

    def surge(self, fleet: Fleet, test: np.ndarray) -> Surge:
        """VMs that run all through the test, drawn in proportion to their size."""
        running = np.flatnonzero(fleet.live[:, test].all(axis=1))
        size = fleet.vcpus[running, test[0]].astype(float)
        drawn = np.random.default_rng(0).choice(
            len(running), len(running), replace=False, p=size / size.sum()
        )
        count = max(int((size[drawn].cumsum() <= self.vcpu_share * size.sum()).sum()), 2)
        first, stop = np.rint(np.multiply(self.span, len(test))).astype(int)
        return Surge(running[drawn[:count]], running[drawn[count : 2 * count]], test[first:stop])

    def planted(self, fleet: Fleet, surge: Surge) -> Fleet:
        def raised(series: np.ndarray | None) -> np.ndarray | None:
            if series is None:
                return None
            series, cells = np.array(series), np.ix_(surge.vms, surge.hours)
            series[cells] = np.maximum(series[cells], self.use)
            return series

        return fleet._replace(cpu=raised(fleet.cpu), fine_cpu=raised(fleet.fine_cpu))  # type: ignore[arg-type]

    def advice(self, surge: Surge) -> dict[str, tuple[Vote, ...]]:
        def on(*vms: np.ndarray) -> tuple[Vote, ...]:
            start, stop = surge.hours[0] - self.notice_hours, surge.hours[-1] + 1
            return (Vote(self.vote, tuple(np.concatenate(vms).tolist()), "", start, stop),)

        half = len(surge.vms) // 2
        return {
            "none": (),
            "informed": on(surge.vms),
            "half wrong": on(surge.vms[:half], surge.others[half:]),
            "random": on(surge.others),
            "pinned": (Vote(PINNED, tuple(surge.vms.tolist())),),
        }

    def __call__(self, trace: Trace) -> Tables:
        done, task = self.backtest(trace), task_of(self.site, self.risk)
        fold, ((name, fitted),) = done.folds[-1], done.calibrated.items()
        surge, seeds = self.surge(trace.fleet, fold.test), self.risk.seeds
        surging, during = self.planted(trace.fleet, surge), np.isin(fold.test, surge.hours)

        def replay(fleet: Fleet, lanes: Lane, most: float, advice: tuple[Vote, ...] = ()) -> pd.DataFrame:
            entry = playback.Entry(self.policy, fitted.state, lanes, (fitted.cautions[0], most))
            advised = dataclasses.replace(task, advice=advice)
            outcome = playback.play({name: entry}, fleet, fold.test, advised, self.risk.level)[name].outcome
            return pd.DataFrame(
                {
                    "seed": np.take(task.seeds, lanes.seed),
                    "caution": lanes.caution,
                    "hosts_mean": outcome.hosts.mean(axis=1),
                    "hosts_peak": outcome.hosts.max(axis=1),
                    "hot_in_surge": outcome.hot[:, during].sum(axis=1),
                }
            )

        own = Lane(np.arange(seeds), fitted.caution, np.full(seeds, GAIN * self.risk.control))
        arms = {"no surge": replay(trace.fleet, own, fitted.cautions[-1])}
        arms |= {
            arm: replay(surging, own, fitted.cautions[-1], votes) for arm, votes in self.advice(surge).items()
        }
        swept = replay(surging, grid_lanes(CAUTIONS, seeds), CAUTIONS[-1])
        arms["caution alone"] = _as_safe_as(arms["informed"], swept)
        table = pd.concat(arms, names=["advice", None]).reset_index(level="advice")
        return {**self.tables(done), "surge": table}


def _as_safe_as(goal: pd.DataFrame, swept: pd.DataFrame) -> pd.DataFrame:
    """For each seed, the leanest caution with no more hot host-hours in the surge, found in hindsight."""
    enough = swept[swept["hot_in_surge"] <= swept["seed"].map(goal.set_index("seed")["hot_in_surge"])]
    return enough.sort_values("hosts_mean").drop_duplicates("seed").sort_values("seed")
