"""What is known of a carrier before a quarter: the state of §4.2, and the emulator's input."""

from typing import NamedTuple

import numpy as np

from .panel import Panel

WINDOW_QUARTERS = 8
ANCHORS = 3  # the leading features, which say what kind of carrier it is: level, trend and swing
CONTEXT_FEATURES = 2  # the trailing features: the season
_TYPICAL = np.log([1e-3, 5e6])  # denials a boarding, and boardings; they only centre the features


class Past(NamedTuple):
    """Each quarter's view of the Q before it, oldest first. A gap holds the nearest earlier report."""

    log_denials: np.ndarray  # [T, E, Q] log of denials a boarding
    log_boardings: np.ndarray  # [T, E, Q]
    involuntary_share: np.ndarray  # [T, E, Q]
    reported: np.ndarray  # [T, E, Q] bool

    @property
    def known(self) -> np.ndarray:
        """[T, E] the window holds a report."""
        return self.reported.sum(axis=-1) > 0


def windows(series: np.ndarray) -> np.ndarray:
    """[T, E, Q] from [T, E]. Row t ends with quarter t − 1, so nothing built on it can look ahead."""
    padded = np.pad(series, ((WINDOW_QUARTERS, 0), (0, 0)))[:-1]
    return np.lib.stride_tricks.sliding_window_view(padded, WINDOW_QUARTERS, axis=0)


def past_of(panel: Panel) -> Past:
    reported = windows(panel.reported)
    newest = np.maximum.accumulate(np.where(reported, np.arange(WINDOW_QUARTERS), 0), axis=-1)
    source = np.maximum(newest, reported.argmax(axis=-1, keepdims=True))
    log_denials, log_boardings, involuntary_share = (
        np.take_along_axis(windows(series * panel.reported), source, axis=-1)
        for series in (
            np.log(panel.denial_rate),
            np.log(np.maximum(panel.boardings, 1)),
            panel.involuntary / np.maximum(panel.voluntary + panel.involuntary, 1),
        )
    )
    return Past(log_denials, log_boardings, involuntary_share, reported)


def sequences(past: Past) -> np.ndarray:
    """[T, E, Q, 4] for the encoders that read a sequence."""
    denials = (past.log_denials - _TYPICAL[0]) / 2
    boardings = past.log_boardings - past.log_boardings[..., -1:]
    channels = np.stack([denials, boardings, past.involuntary_share, past.reported], axis=-1)
    return (channels * past.known[..., None, None]).astype(np.float32)


def summaries(past: Past, quarters: np.ndarray) -> np.ndarray:
    """[T, E, F], each of order 1."""
    denials, boardings, involuntary_share, reported = np.moveaxis(sequences(past), -1, 0)
    last_year, year_before = denials[..., -4:].mean(axis=-1), denials[..., :-4].mean(axis=-1)

    def industry(values: np.ndarray) -> np.ndarray:
        flying = reported[..., -1]
        return (values * flying).sum(axis=1, keepdims=True) / np.maximum(flying.sum(axis=1, keepdims=True), 1)

    season = np.pi / 2 * quarters[:, None]
    columns = [
        denials.mean(axis=-1) / 2,
        last_year - year_before,
        np.abs(np.diff(denials)).mean(axis=-1),
        *(denials[..., -lag] - last_year for lag in (1, 2, 3, 4, 5, 8)),
        last_year,
        *(boardings[..., -lag] for lag in (2, 4, 5)),
        (past.log_boardings[..., -1] - _TYPICAL[1]) / 3,
        involuntary_share[..., -4:].mean(axis=-1),
        reported.mean(axis=-1),
        industry(denials[..., -1] - last_year),
        industry(boardings[..., -5]),
        np.cos(season),
        np.sin(season),
    ]
    # A collapse like that of 2020 would otherwise put a network far outside all that it was trained on.
    summary = np.stack(np.broadcast_arrays(*columns), axis=-1).clip(-2, 2)
    return (summary * past.known[..., None]).astype(np.float32)
