"""The tests and aggregates that every study gets, from its cells' joined tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from protorail_jax.evaluation.equal_risk import AT_RISK, by_seed
from protorail_jax.evaluation.significance import Pair, significance
from protorail_jax.experiment.config import Tables

_RESAMPLES = 2000
_RUN = ["trace", "fold", "seed"]


def with_equal_risk(tables: Tables) -> Tables:
    """Back-tests' results gain the hosts at the budget, since as calibrated their hot rates differ."""
    results = tables["results"]
    if "frontier" not in tables or not {"risk", "fold", *AT_RISK.values()} <= set(results):
        return tables
    needs = {
        name: by_seed(results, tables["frontier"], AT_RISK[name]) for name in AT_RISK if name not in results
    }
    return {**tables, "results": results.assign(**needs)}


def by_trace(results: pd.DataFrame, metrics: Sequence[str], pairs: Sequence[Pair]) -> pd.DataFrame:
    """`significance`, with each trace as a family of its own."""
    if "trace" not in results:
        return significance(results, metrics, pairs)
    parts = results.groupby("trace", sort=False)
    return pd.concat(
        [significance(rows, metrics, pairs).assign(trace=name) for name, rows in parts], ignore_index=True
    )


def between_settings(results: pd.DataFrame, metrics: Sequence[str], swept: Sequence[str]) -> pd.DataFrame:
    """For each policy and each of the config's own settings, every `swept` point against the first."""
    first, *others = dict.fromkeys(swept)
    owns = [name.removesuffix(first) for name in results["setting"].unique() if name.endswith(first)]
    pairs = [(own + other, own + first) for own in owns for other in others]
    swapped = {"policy": "setting", "setting": "policy"}
    return by_trace(results.rename(columns=swapped), metrics, pairs).rename(columns=swapped)


def aggregate(results: pd.DataFrame, metrics: Sequence[str], pairs: Sequence[Pair]) -> pd.DataFrame:
    """Each pair's relative difference, averaged over traces, with a stratified bootstrap interval.

    As in rliable (Agarwal et al., 2021), runs are resampled within each trace. Here a trace's folds are
    resampled as well as its seeds, since seeds do not measure the workload.
    """
    results = results.assign(**{name: results.get(name, 0) for name in ("setting", "fold")})
    rows, rng = [], np.random.default_rng(0)
    for setting, part in results.groupby("setting", sort=False, dropna=False):
        for metric in metrics:
            by_run = part.astype({metric: float}).pivot_table(metric, _RUN, "policy")
            for policy, versus in filter(set(part["policy"]).issuperset, pairs):
                both = by_run.reindex(columns=[policy, versus]).dropna()
                traces = [own for _, own in both.groupby("trace") if own[versus].mean()]
                runs = part.loc[part["policy"].isin([policy, versus]), _RUN].drop_duplicates()
                names = {"metric": metric, "policy": policy, "versus": versus, "setting": setting or ""}
                counts = {"traces": len(traces), "runs_left_out": len(runs) - sum(map(len, traces))}
                rows.append(names | counts | (_change(traces, rng) if traces else {}))
    columns = ["metric", "policy", "versus", "setting", "traces", "change", "interval_low", "interval_high"]
    return pd.DataFrame(rows, columns=[*columns, "runs_left_out"])


def _change(traces: Sequence[pd.DataFrame], rng: np.random.Generator) -> dict[str, float]:
    """Of the first column against the second."""
    pairs = [(runs.iloc[:, 0], runs.iloc[:, 1]) for runs in traces]
    changes = [((ours - theirs) / abs(theirs.mean())).unstack().to_numpy() for ours, theirs in pairs]
    low, high = np.nanquantile(np.mean([_resampled(each, rng) for each in changes], axis=0), [0.025, 0.975])
    change = np.mean([np.nanmean(each) for each in changes])
    return {"change": float(change), "interval_low": low, "interval_high": high}


def _resampled(runs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[resamples] means of a [folds, seeds] table, in which a run that is missing is NaN."""
    folds, seeds = (rng.integers(0, count, (_RESAMPLES, count)) for count in runs.shape)
    return np.ma.masked_invalid(runs[folds[:, :, None], seeds[:, None]]).mean(axis=(1, 2)).filled(np.nan)
