"""The GBDT emulator (§4.1.2): a carrier's next quarter, from the reports before it."""

from typing import Any, NamedTuple

import numpy as np

from . import features
from .panel import Panel

QUANTITIES = ("denials a boarding", "boardings")


class Emulator(NamedTuple):
    """Logarithms of the two QUANTITIES, on the last axis."""

    forecast: np.ndarray  # [T, E, 2] one quarter ahead
    errors: np.ndarray  # [N, 2] made on held-out quarters before the test

    def draw(self, seed: int) -> np.ndarray:
        """[T, E, 2] a possible outcome of each quarter: the forecast and one of its past errors."""
        picks = np.random.default_rng(seed).integers(len(self.errors), size=self.forecast.shape[:2])
        return self.forecast + self.errors[picks]


def outcomes(panel: Panel) -> np.ndarray:
    """[T, E, 2] as reported."""
    return np.log(np.stack([panel.denial_rate, np.maximum(panel.boardings, 1)], axis=-1))


def naive_forecast(past: features.Past, lag: int) -> np.ndarray:
    """[T, E, 2] the report `lag` quarters earlier: 4 is the seasonal-naive forecast."""
    return np.stack([past.log_denials[..., -lag], past.log_boardings[..., -lag]], axis=-1)


def _trees() -> Any:
    from sklearn.ensemble import GradientBoostingRegressor  # slow to import

    # Huber's loss, because mergers and typing errors leave outliers.
    return GradientBoostingRegressor(loss="huber", max_depth=3, min_samples_leaf=10, random_state=0)


def fit_emulator(panel: Panel, training: np.ndarray, held_out: np.ndarray) -> Emulator:
    """Fits on both [T, E] sets of reports. The errors are on `held_out`, of a fit on `training` alone."""
    past = features.past_of(panel)
    summary, actual, last = features.summaries(past, panel.quarters), outcomes(panel), naive_forecast(past, 1)

    def forecast(rows: np.ndarray) -> np.ndarray:
        # Trees cannot extrapolate a level, so they learn the change from the last report.
        models = (_trees().fit(summary[rows], change) for change in (actual - last)[rows].T)
        changes = [model.predict(summary.reshape(-1, summary.shape[-1])) for model in models]
        return last + np.stack(changes, axis=-1).reshape(last.shape)

    errors = (actual - forecast(training))[held_out]
    return Emulator(forecast(training | held_out), errors - np.median(errors, axis=0))


def forecast_errors(emulator: Emulator, panel: Panel, scored: np.ndarray) -> list[dict[str, Any]]:
    """Absolute errors of the logarithm on the [T, E] `scored` reports, beside two naive forecasts."""
    past = features.past_of(panel)
    forecasts = {
        "gbdt": emulator.forecast,
        "seasonal_naive": naive_forecast(past, 4),
        "last_quarter": naive_forecast(past, 1),
    }
    errors = {name: np.abs(forecast - outcomes(panel))[scored] for name, forecast in forecasts.items()}
    return [
        {"quantity": quantity, "reports": int(scored.sum())}
        | {name: error[:, index].mean() for name, error in errors.items()}
        for index, quantity in enumerate(QUANTITIES)
    ]
