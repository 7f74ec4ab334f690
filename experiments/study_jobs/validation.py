"""Back-tests for tuning, which never read the test weeks."""

import dataclasses

from protorail_jax.core.progress import Tracker, untracked
from protorail_jax.evaluation import protocol
from protorail_jax.evaluation.backtest import Backtest
from protorail_jax.experiment.vm import BacktestJob
from protorail_jax.telemetry.trace import Trace


def validation_time(trace: Trace) -> Trace:
    """The trace without the test and the period before it (its last two weeks): all that tuning may see."""
    first_held_out = protocol.folds_of(trace, 1)[0].calibration[0]
    return dataclasses.replace(trace, fleet=trace.fleet.before(first_held_out))


class ValidationJob(BacktestJob):
    """The back-test within validation time."""

    def check(self, trace: Trace) -> None:
        super().check(validation_time(trace))

    def backtest(self, trace: Trace, track: Tracker = untracked) -> Backtest:
        return super().backtest(validation_time(trace), track)
