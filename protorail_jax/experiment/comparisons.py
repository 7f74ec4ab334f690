"""The tests and aggregates that every study gets, from its cells' joined tables."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import scipy.stats

from protorail_jax.evaluation.equal_risk import AT_RISK, by_seed
from protorail_jax.evaluation.significance import Pair, rank_biserial, significance, wilcoxon, with_holm
from protorail_jax.experiment.config import Tables

_RESAMPLES = 2000
_RUN = ["trace", "fold", "seed"]
_COMPARED = ["metric", "policy", "versus", "setting"]
# The table that holds each unit of workload, and the columns that tell two of them apart.
UNITS = {
    "trace": ("results", ["trace"]),
    "week": ("results", ["trace", "fold"]),
    "cluster": ("clusters", ["trace", "cluster"]),
}


def with_equal_risk(tables: Tables) -> Tables:
    """Back-tests' results gain the hosts at the budget, since as calibrated their hot rates differ."""
    gained = {}
    for name, swept in (("results", "frontier"), ("clusters", "clusters_frontier")):
        if swept in tables and {"risk", "fold", *AT_RISK.values()} <= set(runs := tables[name]):
            needs = {new: by_seed(runs, tables[swept], AT_RISK[new]) for new in AT_RISK if new not in runs}
            gained[name] = runs.assign(**needs)
    return {**tables, **gained}


def all_tests(
    tables: Tables, metrics: Sequence[str], pairs: Sequence[Pair] | None, swept: Sequence[str] = ()
) -> dict[str, pd.DataFrame]:
    """The tables of tests that the study's results allow, by name.

    Args:
        pairs: By default the first policy against each other one.
        swept: The settings of --sweep.
    """
    results = tables["results"]
    metrics = list(dict.fromkeys([*metrics, *(name for name in AT_RISK if name in results)]))
    first, *others = results["policy"].unique()
    pairs = pairs or [(first, other) for other in others]
    tested = {"significance": by_trace(results, metrics, pairs)}
    if swept:
        tested["significance_settings"] = between_settings(results, metrics, swept)
    if len(over_workloads := over_units(tables, metrics, pairs)):
        tested["significance_workloads"] = over_workloads
    if "trace" in results or ("fold" in results and results["fold"].nunique() > 1):
        tested["aggregate"] = aggregate(results, metrics, pairs)
    return tested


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


def _paired(
    table: pd.DataFrame, metrics: Sequence[str], pairs: Sequence[Pair], run: Sequence[str] = _RUN
) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """Each comparison's labels, and its two policies' values by run; NaN where one has none."""
    table = table.assign(**{name: table.get(name, 0) for name in ("setting", "trace", "fold")})
    for setting, part in table.groupby("setting", sort=False, dropna=False):
        for metric in filter(part.__contains__, metrics):
            by_run = part.astype({metric: float}).groupby([*run, "policy"])[metric].mean()
            for pair in filter(set(part["policy"]).issuperset, pairs):
                runs = by_run[by_run.index.isin(pair, "policy")].unstack()
                yield dict(zip(_COMPARED, (metric, *pair, setting or ""), strict=True)), runs[list(pair)]


def over_units(tables: Tables, metrics: Sequence[str], pairs: Sequence[Pair]) -> pd.DataFrame:
    """Paired tests of the relative change, with each trace, week or cluster as one observation.

    Seeds are averaged first. The interval is Student's, since a bootstrap of so few units is too narrow.
    """
    rows = []
    for unit, (name, keys) in UNITS.items():
        if name not in tables or not set(tables[name]) >= {*keys, "policy", "seed"} - {"trace"}:
            continue
        for labels, runs in _paired(tables[name], metrics, pairs, list(dict.fromkeys(_RUN + keys))):
            # A unit in which `versus` has 0, as its hot rate may, has no relative change.
            kept = runs.dropna().groupby(keys).filter(lambda own: own.iloc[:, 1].mean() != 0)
            ours, theirs = kept.groupby(keys).mean().to_numpy().T
            changes = (ours - theirs) / np.abs(theirs)
            if len(changes) > 1:
                mean = changes.mean()
                reach = scipy.stats.t.ppf(0.975, len(changes) - 1) * scipy.stats.sem(changes)
                rows.append(
                    {"unit": unit, **labels, "units": len(changes)}
                    | {"change": mean, "interval_low": mean - reach, "interval_high": mean + reach}
                    | {"effect_size": rank_biserial(changes), "p_value": wilcoxon(changes)}
                    | {"runs_left_out": len(runs) - len(kept)}
                )
    return with_holm(pd.DataFrame(rows), ["unit", "metric"]) if rows else pd.DataFrame()


def aggregate(results: pd.DataFrame, metrics: Sequence[str], pairs: Sequence[Pair]) -> pd.DataFrame:
    """rliable's aggregates (Agarwal et al., 2021) of each pair's relative change across traces.

    As there, the intervals resample runs within each trace. Here a trace's folds are resampled as well as
    its seeds, since seeds do not measure the workload.
    """
    rows, rng = [], np.random.default_rng(0)
    for labels, runs in _paired(results, metrics, pairs):
        traces = [own for _, own in runs.dropna().groupby("trace") if own.iloc[:, 1].mean()]
        row = labels | {"traces": len(traces), "runs_left_out": len(runs) - sum(map(len, traces))}
        row["unit"] = "fold and seed, within each trace"
        changes = [
            ((own.iloc[:, 0] - own.iloc[:, 1]) / abs(own.iloc[:, 1].mean())).unstack() for own in traces
        ]
        if changes:
            found = _aggregates([each.to_numpy().reshape(1, -1) for each in changes])
            resampled = _aggregates([_resampled(each.to_numpy(), rng) for each in changes])
            for name, (value,) in found.items():
                low, high = np.quantile(resampled[name], [0.025, 0.975])
                stem = "interval" if name == "change" else name
                row |= {name: value, f"{stem}_low": low, f"{stem}_high": high}
        rows.append(row)
    first = [*_COMPARED, "traces", "change", "interval_low", "interval_high", "runs_left_out"]
    return pd.DataFrame(rows, columns=list(dict.fromkeys(first + [name for row in rows for name in row])))


def _aggregates(traces: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """From each trace's [resamples, runs] changes, with NaN for a missing run."""
    whole = np.all([np.isfinite(each).any(axis=1) for each in traces], axis=0)
    traces = [each[whole] for each in traces]
    means = [np.nanmean(each, axis=1) for each in traces]
    return {
        "change": np.mean(means, axis=0),
        "median": np.median(means, axis=0),
        "iqm": scipy.stats.trim_mean(np.hstack(traces), 0.25, axis=1, nan_policy="omit"),
        "share_lower": np.mean([np.nanmean(1 - np.sign(each), axis=1) / 2 for each in traces], axis=0),
    }


def _resampled(runs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[resamples, folds × seeds] from a [folds, seeds] table."""
    folds, seeds = (rng.integers(0, count, (_RESAMPLES, count)) for count in runs.shape)
    return runs[folds[:, :, None], seeds[:, None]].reshape(_RESAMPLES, -1)
