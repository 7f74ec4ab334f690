"""What the model adds to history for the planner: each VM's odds of a surprise, and a new VM's peers."""

import numpy as np

from protorail_jax.core.arrays import Tree
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK, Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.learning.inference import explain
from protorail_jax.model import Encoder, Head
from protorail_jax.model.prototypes import Outputs
from protorail_jax.policy import WARM_HOURS, Beliefs

FIT_HOURS = 48  # of the past, on which the odds are fitted
MOST_FACTOR = 8.0  # either way: a few weeks hold too few surprises to say more
_RIDGE = 10.0  # keeps the odds even where there are few surprises to learn from


def _surprised(fleet: Fleet, hour: int) -> np.ndarray:
    """[V] whether the next day's peak lay well above the last week's."""
    week, day = fleet.cpu[:, max(hour - HOURS_PER_WEEK, 0) : hour], fleet.cpu[:, hour : hour + HOURS_PER_DAY]
    return day.max(axis=1) > 1.25 * week.max(axis=1) + 0.05


def _inputs(explained: Outputs) -> np.ndarray:
    return np.concatenate([explained.distances, explained.logit[..., None]], axis=-1, dtype=float)


def _surprise_factors(fit_inputs: np.ndarray, outcome: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """[...] each VM's odds of a surprise over the fleet's, by a regression fitted on [N, F] `fit_inputs`."""
    if outcome.all() or not outcome.any():
        return np.ones(inputs.shape[:-1])
    from sklearn import linear_model, pipeline, preprocessing  # slow to import, and few commands need it

    model = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression(C=1 / _RIDGE)
    )
    odds = model.fit(fit_inputs, outcome).predict_proba(inputs.reshape(-1, inputs.shape[-1]))[:, 1]
    odds = odds.reshape(inputs.shape[:-1])
    return np.clip(odds / outcome.mean(), 1 / MOST_FACTOR, MOST_FACTOR)


def beliefs_of(
    encoder: Encoder, head: Head, parameters: Tree, fleet: Fleet, hours: np.ndarray, memo: Memo | None = None
) -> Beliefs:
    """[S, T, V]. The odds are fitted on earlier hours, from each VM's distances to the prototypes."""
    now, past = explain(encoder, head, parameters, fleet, hours, memo), fleet.before(hours[0])
    surprise, usable = np.ones(now.logit.shape, np.float32), past.observed_hours()[WARM_HOURS:-HOURS_PER_DAY]
    if len(usable):
        then = usable[-HOURS_PER_WEEK * 3 :]
        then = np.unique(then[np.linspace(0, len(then) - 1, FIT_HOURS).astype(int)])
        known = past.live[:, then].T & (past.hours_seen(then) >= WARM_HOURS)
        outcome = np.stack([_surprised(past, hour) for hour in then])[known].astype(float)
        fit_inputs = _inputs(explain(encoder, head, parameters, past, then, memo))
        for seed, inputs in enumerate(_inputs(now)):
            surprise[seed] = _surprise_factors(fit_inputs[seed][known], outcome, inputs)

    # A new VM's peers are its service; without one, its kind once it has shown an hour. Labels stay below V.
    vms, kinds = len(fleet.live), now.distances.shape[-1]
    service = np.unique(fleet.service, return_inverse=True)[1]
    kind = np.where(fleet.hours_seen(hours) > 0, now.prototype, kinds)
    peers = np.where(fleet.service >= 0, kinds + 1 + service, kind)
    return Beliefs(surprise, np.minimum(peers, vms - 1).astype(np.int32))
