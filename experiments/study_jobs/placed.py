"""Back-tests that score where each VM was, and not only the hourly totals."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.evaluation import playback, protocol
from protorail_jax.evaluation.backtest import backtest_task
from protorail_jax.evaluation.calibration import fit_and_calibrate
from protorail_jax.experiment.config import Tables
from protorail_jax.experiment.vm import BacktestJob
from protorail_jax.simulator import workload
from protorail_jax.simulator.control import GAIN
from protorail_jax.simulator.replaying import Lane
from protorail_jax.telemetry.trace import Trace

AS_TRAINED, CALIBRATED = "as trained", "calibrated"


class Placement(NamedTuple):
    """One seed's test, [T, V] each."""

    host: np.ndarray  # numbered across clusters; negative where the VM is not live
    rate: np.ndarray
    cpu: np.ndarray
    vcpus: np.ndarray

    def host_use(self) -> np.ndarray:
        """[T, H] millicores, rounded as in the simulator; NaN for a host that is not in use."""
        time, vm = np.nonzero(self.host >= 0)
        used = np.rint(self.cpu * workload.millicores(self.vcpus).astype(np.float32))
        shape = (len(self.host), self.host.max() + 1)
        slot = np.ravel_multi_index((time, self.host[time, vm]), shape)
        total, count = (np.bincount(slot, each, shape[0] * shape[1]) for each in (used[time, vm], None))
        return np.where(count > 0, total, np.nan).reshape(shape)


class PlacementJob(BacktestJob):
    """Replays every seed as trained and as calibrated, which become the two values of `setting`."""

    def score(self, placement: Placement) -> Tables:
        raise NotImplementedError

    def _placements(self, trace: Trace, fold: protocol.Fold) -> Iterator[Placement]:
        task, seeds, fleet = (
            backtest_task(self.site, self.risk, self.options),
            self.risk.seeds,
            trace.fleet.before(fold.test[-1] + 1),
        )
        (fitted,) = fit_and_calibrate(
            {"of this cell": self.policy}, fleet, fold.calibration, task, self.risk.level
        ).values()
        fitted = fitted.tested
        caution = np.concatenate([np.ones(seeds), fitted.caution])
        lanes = Lane(np.tile(np.arange(seeds), 2), caution, np.repeat([0, GAIN * self.risk.control], seeds))
        entry = playback.Entry(
            self.policy, fitted.state, lanes, fitted.caution_range, 2 * seeds, fitted.source
        )
        (played,) = playback.play({"of this cell": entry}, fleet, fold.test, task, self.risk.level).values()
        assert played.placements is not None
        for lane in zip(*played.placements, strict=True):
            yield Placement(lane[0], lane[1], fleet.cpu[:, fold.test].T, fleet.vcpus[:, fold.test].T)

    def __call__(self, trace: Trace) -> Tables:
        parts: dict[str, list[pd.DataFrame]] = {}
        for number, fold in enumerate(protocol.folds_of(trace, self.options.folds)):
            for lane, placement in enumerate(self._placements(trace, fold)):
                calibrated, seed = divmod(lane, self.risk.seeds)
                labels = {
                    "setting": CALIBRATED if calibrated else AS_TRAINED,
                    "seed": self.risk.seed + seed,
                    "fold": number,
                }
                for name, table in self.score(placement).items():
                    parts.setdefault(name, []).append(table.assign(**labels)[[*labels, *table]])
        return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}
