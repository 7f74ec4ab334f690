"""From reported denials to show rates and overbooking rates, which nobody reports.

A high denial rate means that the carrier overbooked more, or that more passengers showed up. The reports
cannot tell which, so `passenger_effect` divides the logarithm's variation between the two.
"""

import numpy as np

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.airline_options import AirlineOptions

from .simulator import expected_denied

_TINY = 1e-200


def denial_curve(show_rate: Numeric, options: AirlineOptions) -> np.ndarray:
    """[..., X] the carrier's denials a boarding, by the extra tickets on its sold-out flights."""
    return options.sellout_share / options.seats * expected_denied(show_rate, options)


def action_for(denial_rate: Numeric, show_rate: Numeric, options: AirlineOptions) -> np.ndarray:
    """The action that gives `denial_rate` in expectation, or 1 if none reaches it."""
    curve, wanted = denial_curve(show_rate, options), np.asarray(denial_rate)[..., None]
    tickets = np.clip((wanted - curve[..., :-1]) / np.maximum(np.diff(curve), _TINY), 0, 1).sum(axis=-1)
    return tickets / options.most_extra_tickets


def show_rates(denial_rate: Array, typical: float, options: AirlineOptions) -> np.ndarray:
    """The show rate behind each `denial_rate`; it is `options.show_rate` at the `typical` one."""
    action = action_for(typical, options.show_rate, options)
    if action >= 1:
        raise InputError(
            f"No overbooking up to --max_overbooking={options.max_overbooking:g} gives the data's "
            f"{typical:.2g} denials a boarding; raise it, --show_rate or --sellout_share."
        )
    tickets = action * options.most_extra_tickets
    candidates = 1 - (1 - options.show_rate) * np.geomspace(4, 1 / 4, 201)
    candidates = candidates[candidates > 0.01]
    reached = [np.interp(tickets, np.arange(len(c)), c) for c in denial_curve(candidates, options)]
    wanted = np.log(typical) + options.passenger_effect * np.log(denial_rate / typical)
    return np.interp(wanted, np.log(np.maximum(reached, _TINY)), candidates)
