"""Reported boardings and denials on a grid of T quarters by E carriers."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FIRST_PANDEMIC_QUARTER = 2020 * 4
_JUMP = 3  # a factor in boardings from one quarter to the next, beyond the industry's own


def quarter_name(quarter: int) -> str:
    """Quarters count from year 0: year × 4 + 0 to 3."""
    return f"{quarter // 4} Q{quarter % 4 + 1}"


class Report(NamedTuple):
    carrier: str
    quarter: int
    boardings: int
    voluntary: int
    involuntary: int
    place: str = ""

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.boardings, self.voluntary, self.involuntary


class Finding(NamedTuple):
    """Something in the data that its user should know."""

    place: str
    problem: str
    action: str  # "kept" or "left out"


@dataclasses.dataclass(frozen=True, eq=False)
class Panel:
    source: str
    carriers: tuple[str, ...]
    quarters: np.ndarray  # [T] consecutive
    boardings: np.ndarray  # [T, E] 0 where there is no report
    voluntary: np.ndarray  # [T, E]
    involuntary: np.ndarray  # [T, E]
    findings: tuple[Finding, ...] = ()
    synthetic: bool = False
    # Emulators and domains. The caches of functools cannot travel to a Ray worker with their module.
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @property
    def reported(self) -> np.ndarray:
        return self.boardings > 0

    @property
    def denial_rate(self) -> np.ndarray:
        """[T, E] denials a boarding. Half a denial is added, so that a quarter with none has a logarithm."""
        return (self.voluntary + self.involuntary + 0.5) / np.maximum(self.boardings, 1)

    def digest(self) -> str:
        counts = np.stack([self.boardings, self.voluntary, self.involuntary])
        return hashlib.sha256(
            repr((self.carriers, int(self.quarters[0]))).encode() + counts.tobytes()
        ).hexdigest()

    @property
    def label(self) -> str:
        return (
            f"{self.source}: {self.reported.sum():,} reports of {len(self.carriers)} carriers, "
            f"{quarter_name(self.quarters[0])} to {quarter_name(self.quarters[-1])}"
        )


def make_panel(source: str, reports: Sequence[Report], findings: Sequence[Finding] = ()) -> Panel:
    """From reports that differ in carrier or quarter. Suspect ones are listed, and kept as they are."""
    carriers = tuple(sorted({report.carrier for report in reports}))
    quarters = np.arange(min(r.quarter for r in reports), max(r.quarter for r in reports) + 1)
    counts = np.zeros((3, len(quarters), len(carriers)), np.int64)
    places = {}
    for report in reports:
        cell = report.quarter - quarters[0], carriers.index(report.carrier)
        counts[:, *cell] = report.counts
        places[cell] = report.place
    suspects = [
        Finding(
            places[time, carrier], f"{carriers[carrier]}, {quarter_name(quarters[time])}: {problem}", "kept"
        )
        for problem, cells in _suspects(counts[0]).items()
        for time, carrier in np.argwhere(cells)
    ]
    return Panel(source, carriers, quarters, counts[0], counts[1], counts[2], (*findings, *suspects))


def _suspects(boardings: np.ndarray) -> dict[str, np.ndarray]:
    """[T, E] masks, by what looks wrong."""
    repeated, jumped = np.zeros((2, *boardings.shape), bool)
    for time in range(1, len(boardings)):
        now, before = boardings[time], boardings[time - 1]
        repeated[time] = (now > 0) & (boardings[:time] == now).any(axis=0)
        if (both := (now > 0) & (before > 0)).any():
            growth = np.log(now[both] / before[both])
            jumped[time, both] = np.abs(growth - np.median(growth)) > np.log(_JUMP)
    return {
        "boardings repeat an earlier quarter's exactly": repeated,
        f"boardings moved over {_JUMP} times as far as the industry's": jumped,
    }
