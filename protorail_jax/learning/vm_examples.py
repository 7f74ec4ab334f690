"""The vCPU domain: a fleet's history as the model's inputs and training examples."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.history import History, Present, map_history
from protorail_jax.core.memo import Memo
from protorail_jax.core.padding import padded_fleet, round_size, staggered
from protorail_jax.learning.examples import Examples, UsageSequences, make_examples
from protorail_jax.model.features import WINDOW_HOURS, names, summarise
from protorail_jax.model.signature import SIZE, signature
from protorail_jax.policy import WARM_HOURS, is_warm

# Training memory is bounded: it takes a sample of a large fleet, and the newest hours of a long trace.
MOST_TRAINING_VMS = 2000
MOST_TRAINING_HOURS = 6 * HOURS_PER_WEEK


def _summarise(_: None, history: History, present: Present) -> tuple[Array, Array]:
    return summarise(history, present), signature(history.cpu, history.live, present.hour_of_week)


def _is_padded(vms: int) -> bool:
    return vms % 16 == 0  # as a cluster is that comes from a larger fleet


def _memoised(fleet: Fleet, hours: np.ndarray, memo: Memo) -> list[tuple[np.ndarray, ...]]:
    return memo.rows(summaries, fleet, hours, WINDOW_HOURS)


def summaries(fleet: Fleet, hours: np.ndarray, memo: Memo | None = None) -> tuple[np.ndarray, ...]:
    """[T, V, F] features and [T, V, 5] signatures for decisions at `hours`."""
    if memo is not None:
        return tuple(map(np.stack, zip(*_memoised(fleet, hours, memo), strict=True)))
    vms = len(fleet.live)
    # A fit, its refit and their forecasts differ by a few VMs.
    if not _is_padded(vms) and vms <= MOST_TRAINING_VMS:
        fleet = padded_fleet(fleet.before(hours[-1] + 1), np.arange(vms), staggered(round_size(vms)))
    tables = map_history(_summarise, None, fleet, hours, WINDOW_HOURS, "moderate")
    return tuple(table[:, :vms] for table in tables)


def summaries_by_hour(fleet: Fleet, hours: np.ndarray, memo: Memo | None) -> Iterable[Sequence[np.ndarray]]:
    """The rows of `summaries`. They mean nothing for a VM that has yet to run.

    Training leaves such VMs out. Where that changes no padded size, so does this, to share a `memo` with it.
    """
    if memo is None:
        return zip(*summaries(fleet, hours), strict=True)
    has_run, vms = fleet.live.any(axis=1), len(fleet.live)
    seen, position = np.flatnonzero(has_run), np.cumsum(has_run) - 1
    if len(seen) == vms or _is_padded(vms) or round_size(len(seen)) != round_size(vms):
        return _memoised(fleet, hours, memo)
    by_hour = _memoised(fleet.select(seen), hours, memo)
    return ([row[position] for row in rows] for rows in by_hour)


def prepare(past: Fleet, memo: Memo | None) -> None:
    """Puts the features that training on `past` needs into the `memo`, if they fit."""
    vms, hours = training_vms(past), training_hours(past)
    if memo and len(vms) and len(hours) and memo.has_room(4 * len(vms) * len(hours) * (len(names()) + SIZE)):
        _memoised(past.select(vms), hours, memo)


def sequences_of(fleet: Fleet, hours: np.ndarray) -> UsageSequences:
    """The raw usage from which a sequence encoder's windows at the [T] `hours` are cut."""
    fleet, hours = fleet._replace(fine_cpu=None).without_gaps(hours)
    cpu, live = (np.pad(series, ((0, 0), (WINDOW_HOURS, 0))) for series in (fleet.cpu, fleet.live))
    return UsageSequences(cpu, live, hours.astype(np.int32))


def training_vms(fleet: Fleet) -> np.ndarray:
    """Indices of the VMs to train on; entity e of the examples is the e-th of them."""
    seen = np.flatnonzero(fleet.live[:, -MOST_TRAINING_HOURS:].any(axis=1))
    return np.sort(np.random.default_rng(0).permutation(seen)[:MOST_TRAINING_VMS])


def training_hours(fleet: Fleet) -> np.ndarray:
    """The hours to train on; step t of the examples is the t-th of them."""
    return fleet.observed_hours()[WARM_HOURS:][-MOST_TRAINING_HOURS:]


def examples_of(
    past: Fleet,
    *,
    horizon: int = 1,
    sequences: bool = False,
    new_vms: bool = False,
    hours: np.ndarray | None = None,
    vms: np.ndarray | None = None,
    memo: Memo | None = None,
) -> Examples:
    """Builds training examples from up to 2,000 VMs of a fleet. Call it outside `jit`.

    Args:
        past: The fleet, cut to the hours that training may see.
        horizon: The expert's action is the VM's peak use over this many hours, as a share of its vCPUs.
        sequences: Keep raw usage too, for an encoder that reads a sequence.
        new_vms: Include VMs that have less than a day of history.
        hours: [T] the fleet's hours to use. By default the newest six weeks, without the fleet's first day.
        vms: [E] the fleet's VMs to use, in place of a sample.
        memo: A cache of features, to share between calls.
    """
    # VMs that come later are cut off first: even their empty columns would change the rounding.
    fleet = past.select(training_vms(past) if vms is None else vms)
    hours = training_hours(past) if hours is None else hours
    size = fleet.vcpus[:, hours].T * (new_vms | is_warm(fleet, hours, WINDOW_HOURS))
    if not size.any():
        raise InputError(
            f"Too little history to train on: no VM has over {WARM_HOURS} hours before calibration."
        )
    target = np.stack([fleet.cpu[:, hour : hour + horizon].max(axis=1) for hour in hours])
    summary, signatures = summaries(fleet, hours, memo)
    examples = make_examples(summary, target, size, sequences_of(fleet, hours) if sequences else None)
    examples = examples._replace(signature=jax.device_put(signatures))
    if fleet.fine_cpu is None or horizon > 1:
        return examples
    return examples._replace(slots=jax.device_put(fleet.fine_cpu[:, hours].swapaxes(0, 1)))
