"""The terms of the loss at every step of a training, with a validation loss."""

import collections
from collections.abc import Callable

import numpy as np
import pandas as pd

from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import Fleet
from protorail_jax.evaluation.policy_wrappers import unwrapped
from protorail_jax.learning.examples import Batch
from protorail_jax.learning.losses import Terms
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.learning.trainer import Stretch, TrainState, held_out_batch, held_out_loss, next_milestone
from protorail_jax.model.features import WINDOW_HOURS
from protorail_jax.policy import Policy, Task, is_warm

COLUMNS = (*Terms._fields, "validation")


class Curves:
    """The Recorder of one policy's fit and refit. It validates on the calibration `hours`, which the fit
    has not seen; the refit has, and so gets no validation loss."""

    def __init__(
        self,
        policy: Policy,
        fleet: Fleet,
        hours: np.ndarray,
        task: Task,
        run: Callable[[Stretch], tuple[TrainState, np.ndarray]] = Stretch.run,
    ) -> None:
        self._policy, self._past = unwrapped(policy, None)[0], fleet.before(hours[-1] + 1)
        self._hours, self._task, self._run = hours, task, run
        # For each seed, by whether it is of the refit and by its first step.
        self._rows: dict[int, dict[tuple[bool, int], np.ndarray]] = collections.defaultdict(dict)
        self._fitted_on: Array | None = None
        self._batch: Batch | None = None

    def _held_out(self, stretch: Stretch) -> Batch | None:
        rated = is_warm(self._past, self._hours, WINDOW_HOURS) & self._past.live[:, self._hours].T
        if not (isinstance(self._policy, PrototypePolicy) and rated.any()):
            return None
        return held_out_batch(stretch.trainer, self._policy.examples_at(self._past, self._task, self._hours))

    def __call__(self, stretch: Stretch) -> TrainState:
        if self._fitted_on is None:
            self._fitted_on, self._batch = stretch.examples.target, self._held_out(stretch)
        states, terms = self._run(stretch)
        validation, refitting = np.full(len(terms), np.nan), stretch.examples.target is not self._fitted_on
        if self._batch is not None and not refitting:
            due = stretch.until == next_milestone(stretch.trainer, stretch.until - 1)  # not at every query
            validation = np.where(due, held_out_loss(stretch.trainer, states, self._batch), np.nan)
        for index, first in enumerate(np.asarray(stretch.states.step).tolist()):
            if (steps := stretch.until[index] - first) > 0:
                seed, start = self._task.seeds[index], (refitting, first)
                at_the_end = np.append(np.full(steps - 1, np.nan), validation[index])
                rows = np.column_stack([terms[index, :steps], at_the_end])
                # An answer that is undone takes its steps back.
                earlier = {at: each for at, each in self._rows[seed].items() if at < start}
                self._rows[seed] = earlier | {start: rows.astype(np.float32)}
        return states

    def table(self) -> pd.DataFrame | None:
        """Steps count on through feedback and the refit. None if nothing was trained by steps."""
        parts = {
            seed: pd.DataFrame(np.concatenate([*own.values()]), columns=COLUMNS)
            for seed, own in self._rows.items()
        }
        return pd.concat(parts, names=["seed", "step"]).reset_index() if parts else None
