"""What the airline study assumes. The reports hold no seats, bookings, no-shows or fares."""

import dataclasses
import math

from protorail_jax.core.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class AirlineOptions(Options):
    """Airline study: assumptions, not data."""

    seats: int = option(150, "Seats of a flight", at_least=10, at_most=900)
    show_rate: float = option(0.92, "Share of ticket holders who show up, typically", at_least=0.5, below=1)
    sellout_share: float = option(0.3, "Share of boardings on flights that sell out", above=0, at_most=1)
    max_overbooking: float = option(0.2, "Extra tickets a seat at action 1", at_least=0.01, at_most=1)
    fare: float = option(200.0, "Dollars earned for each extra passenger flown", above=0, at_most=1e6)
    involuntary_payment: float = option(544.0, "Dollars an involuntary denial costs", above=0, at_most=1e6)
    volunteer_payment: float = option(400.0, "Dollars a volunteer costs", at_least=0, at_most=1e6)
    volunteer_share: float = option(0.93, "Share of denied passengers who volunteer", at_least=0, below=1)
    passenger_effect: float = option(
        0.5,
        "How much of the variation in reported denials is put down to show-ups, and not to carriers' choices",
        at_least=0,
        at_most=1,
    )
    imitate: str = option(
        "budget",
        "The expert's action: the rate that meets --risk in hindsight, or the carrier's implied rate",
        choices=("budget", "carrier"),
    )
    world: str = option(
        "emulated",
        "What drives the test quarters: the emulator, or the reports",
        choices=("emulated", "reported"),
    )
    flights: int = option(
        400, "Sold-out flights simulated for a carrier's quarter", at_least=1, at_most=20_000
    )
    test_share: float = option(
        0.25, "The share of the quarters, at the end, that is the test", above=0, below=1
    )

    @property
    def most_extra_tickets(self) -> int:
        return math.ceil(round(self.max_overbooking * self.seats, 6))

    @property
    def payment(self) -> float:
        """Dollars for the average denied passenger."""
        share = self.volunteer_share
        return share * self.volunteer_payment + (1 - share) * self.involuntary_payment
