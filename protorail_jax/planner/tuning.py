"""The planner's constants. docs/planner.md says how they were chosen."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """The planner's constants. The defaults are meant for every fleet."""

    half_life_hours: float = 168.0  # of a scenario's weight, in the cost that guides moves
    recent_weight: float = 0.05  # extra weight on the last few hours, since a burst tends to last
    sharpness: float = 14.0  # θ × the hot line: how much more a fuller host costs
    shuffled: float = 0.2  # odds that a VM behaves as at some other time
    surprise: float = 0.001  # odds that a VM uses more than it ever has
    new_share: float = 0.4  # of its vCPUs, that a VM without history is taken to use
    load_factor: float = 0.97  # on the scenarios, in the estimate of the hot rate
    softness: float = 0.04  # width of that estimate's step, as a share of the line
    estimate_half_life_hours: float = 1008.0  # in the estimate; long, since moves overfit the recent hours
    least_gain: float = 0.03  # that a move must bring, as a share of a typical host's cost
    open_above: float = 3.0  # a host opens when the estimate stays above this many times the risk budget
    patience_hours: float = 12.0  # for which moves may try to mend the risk before a host opens
    free_below: float = 0.5  # a host drains when the estimate without it stays below this share of the budget
