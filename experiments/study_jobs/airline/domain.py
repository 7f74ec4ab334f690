"""A panel under stated assumptions: the split by time, the training examples, and the world of the test."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from protorail_jax.baselines.learner import Problem
from protorail_jax.core.arrays import Array
from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.airline_options import AirlineOptions
from protorail_jax.learning.examples import make_examples

from . import emulator, features, implied, simulator
from .environment import AirlineEnvironment
from .panel import Panel, quarter_name

CALIBRATION_SHARE = 1 / 6  # of the quarters before the test


class QuarterSequences(NamedTuple):
    """The panel is small enough to hold every window."""

    windows: Array  # [T, E, Q, channels]

    def gather(self, time: Array, entity: Array) -> Array:
        return self.windows[time, entity]


class Split(NamedTuple):
    """[T, E] masks. A report counts if its carrier has an earlier one to decide from."""

    training: np.ndarray
    calibration: np.ndarray
    test: np.ndarray


class World(NamedTuple):
    """The N test reports, as each of S seeds meets them."""

    denial_rate: np.ndarray  # [S, N] under the carriers' own overbooking
    market: simulator.Market  # [S, N]


def split_of(panel: Panel, test_share: float) -> Split:
    active = panel.reported & features.past_of(panel).known
    steps = np.flatnonzero(panel.reported.any(axis=1))
    before_test = len(steps) - max(round(test_share * len(steps)), 1)
    before_calibration = before_test - max(round(CALIBRATION_SHARE * before_test), 1)
    starts = steps[[max(before_calibration, 0), before_test]]
    part = np.searchsorted(starts, np.arange(len(active)), side="right")[:, None]
    split = Split(*(active & (part == index) for index in range(3)))
    if min(mask.sum() for mask in split) < 2:
        raise InputError(
            f"{panel.label}. That is too little to train, calibrate and test on; give at least four "
            f"quarters of two carriers, or change --test_share={test_share:g}."
        )
    return split


def span(panel: Panel, mask: np.ndarray) -> str:
    quarters = panel.quarters[mask.any(axis=1)]
    return " to ".join(dict.fromkeys(map(quarter_name, quarters[[0, -1]])))


def emulator_of(panel: Panel, test_share: float) -> emulator.Emulator:
    if test_share not in panel.derived:
        split = split_of(panel, test_share)
        panel.derived[test_share] = emulator.fit_emulator(panel, split.training, split.calibration)
    return panel.derived[test_share]


@dataclasses.dataclass(eq=False)
class Domain:
    """Row t of `summary` and of `sequences` holds only the reports before quarter t.

    Raises InputError if the panel is too short, or if the assumptions cannot give its denials.
    """

    panel: Panel
    options: AirlineOptions
    risk: float  # the budget: denied boardings a boarding
    seeds: tuple[int, ...]

    def __post_init__(self) -> None:
        panel, past = self.panel, features.past_of(self.panel)
        self.split = split_of(panel, self.options.test_share)
        self.active = np.any(self.split, axis=0)
        self.summary = features.summaries(past, panel.quarters)
        self.sequences: Any = QuarterSequences(features.sequences(past))
        # [T, E] what is imitated. It is known once the quarter is reported, and is 0 without a report.
        self.expert = self.action(panel.denial_rate, self.options.imitate) * panel.reported
        self.problem = self._problem()
        self._world: World | None = None

    def show_rate(self, denial_rate: np.ndarray) -> np.ndarray:
        training = self.split.training
        typical = np.average(self.panel.denial_rate[training], weights=self.panel.boardings[training])
        return implied.show_rates(denial_rate, float(typical), self.options)

    def action(self, denial_rate: np.ndarray, kind: str) -> np.ndarray:
        """In hindsight: the action that meets the `budget`, or the one that the `carrier` must have taken."""
        wanted = self.risk if kind == "budget" else denial_rate
        return implied.action_for(wanted, self.show_rate(denial_rate), self.options)

    def reported_market(self, cells: Any) -> simulator.Market:
        show_rate = self.show_rate(self.panel.denial_rate[cells])
        return simulator.expected_market((self.panel.boardings * self.active)[cells], show_rate, self.options)

    def _problem(self) -> Problem:
        """The training quarters, for the Trainer and for the paper's learners."""
        training, options = self.split.training, self.options
        steps = np.flatnonzero(training.any(axis=1))
        usual_boardings = self.panel.boardings[training].mean()
        size = (self.panel.boardings * training / usual_boardings)[steps]
        sequences: Any = QuarterSequences(self.sequences.windows[steps])
        examples = make_examples(self.summary[steps], self.expert[steps], size, sequences)
        most_tickets = usual_boardings * options.sellout_share / options.seats * options.most_extra_tickets
        environment = AirlineEnvironment(self.reported_market(steps), np.float32(options.fare * most_tickets))
        return Problem(examples, environment, self.risk)

    @property
    def world(self) -> World:
        """Simulated on first use."""
        self._world = self._world or self._simulated()
        return self._world

    def _simulated(self) -> World:
        if self.options.world == "emulated":
            fitted = emulator_of(self.panel, self.options.test_share)
            logs = [fitted.draw(seed)[self.split.test] for seed in self.seeds]
        else:
            logs = [emulator.outcomes(self.panel)[self.split.test]] * len(self.seeds)
        denial_rate, boardings = np.moveaxis(np.exp(logs), -1, 0)
        return World(
            denial_rate, simulator.simulate(self.seeds, boardings, self.show_rate(denial_rate), self.options)
        )


def domain_of(panel: Panel, options: AirlineOptions, risk: float, seeds: tuple[int, ...]) -> Domain:
    """The cells of one study share their examples and worlds."""
    if (key := (options, risk, seeds)) not in panel.derived:
        panel.derived[key] = Domain(panel, *key)
    return panel.derived[key]
