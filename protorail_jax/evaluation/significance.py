"""Paired tests over seeds: exact Wilcoxon, Holm's correction, effect size and a bootstrap interval."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import scipy.stats

ALPHA = 0.05
COLUMNS = (
    "metric",
    "policy",
    "versus",
    "seeds",
    "difference",
    "interval_low",
    "interval_high",
    "effect_size",
    "p_value",
    "p_holm",
    "note",
    "unit",
)

Pair = tuple[str, str]  # policy, versus


def wilcoxon(differences: np.ndarray) -> float:
    """The exact two-sided p-value. Zero differences are dropped, and with none left it is 1."""
    differences = differences[differences != 0]
    # The law of the sum of doubled midranks under random signs. With ties, SciPy would try all 2ⁿ signs.
    ranks = np.rint(2 * scipy.stats.rankdata(np.abs(differences))).astype(int)
    law = np.ones(1)
    for rank in ranks:
        law = (np.pad(law, (0, rank)) + np.pad(law, (rank, 0))) / 2
    smaller = min(ranks[differences > 0].sum(), ranks[differences < 0].sum())
    return min(1.0, 2 * float(law[: smaller + 1].sum()))


def holm(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values, kind="stable")
    stepped = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)]


def rank_biserial(differences: np.ndarray) -> float:
    """From -1 (lower on every seed) to 1 (higher on every seed)."""
    differences = differences[differences != 0]
    ranks = scipy.stats.rankdata(np.abs(differences))
    return float((np.sign(differences) * ranks).sum() / ranks.sum()) if len(differences) else 0.0


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """A 95% percentile bootstrap interval for the mean."""
    if np.ptp(values) == 0:
        return float(values[0]), float(values[0])
    interval = scipy.stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    return float(interval.low), float(interval.high)


def _test(ours: np.ndarray, theirs: np.ndarray) -> dict[str, object]:
    differences = ours - theirs
    low, high = mean_interval(differences)
    note = ""
    if not differences.any():
        note = "equal on every seed"
    elif len(differences) > 1 and np.ptp(ours) == 0 and np.ptp(theirs) == 0:
        note = "neither varies with the seed: one observation, repeated"
    return {
        "seeds": len(differences),
        "difference": differences.mean(),
        "interval_low": low,
        "interval_high": high,
        "effect_size": rank_biserial(differences),
        "p_value": wilcoxon(differences),
        "note": note,
        "unit": "seed",
    }


def significance(results: pd.DataFrame, metrics: Sequence[str], pairs: Iterable[Pair]) -> pd.DataFrame:
    """A row for each metric, `setting` (if `results` has that column) and pair that `results` holds.

    Rows of one policy and seed, such as folds, are averaged first. Differences are policy minus versus.
    A seed that lacks a value in any fold is left out. Holm's family is all the rows of one metric.
    """
    has_settings, pairs = "setting" in results, list(pairs)
    settings = list(results.groupby("setting", sort=False, dropna=False)) if has_settings else [("", results)]
    rows = []
    for metric in metrics:
        for setting, part in settings:
            # Folds differ in load, so a mean over some of them does not compare with one over all.
            known = part.assign(known=part[metric].notna()).groupby(["seed", "policy"], dropna=False)["known"]
            by_seed = (
                part[known.transform("all")].astype({metric: float}).pivot_table(metric, "seed", "policy")
            )
            for policy, versus in pairs:
                both = by_seed.reindex(columns=[policy, versus]).dropna().to_numpy()
                if len(both):
                    names = {"metric": metric, "policy": policy, "versus": versus, "setting": setting}
                    rows.append(names | _test(*both.T))
    table = pd.DataFrame(rows, columns=[*COLUMNS, "setting"] if has_settings else COLUMNS)
    return with_holm(table, ["metric"])


def with_holm(table: pd.DataFrame, family: list[str]) -> pd.DataFrame:
    """Adds `p_holm`. The rows that agree in the `family` columns are corrected together."""
    return table.assign(p_holm=table.groupby(family)["p_value"].transform(lambda p: holm(p.to_numpy())))


def too_few_seeds(table: pd.DataFrame) -> str | None:
    """A warning if no result could have been significant, however large the effect."""
    if table.empty:
        return None
    seeds, family = int(table["seeds"].max()), int(table.groupby("metric").size().max())
    least = min(2.0 ** (1 - seeds), 1)
    if least * family < ALPHA:
        return None
    needed = int(np.log2(2 * family / ALPHA)) + 1
    if least >= ALPHA:
        return (
            f"Too few seeds: with {seeds}, the exact test cannot go below p = {least:.3g}. It takes 6 "
            f"to reach {ALPHA}, and --seeds={needed} after Holm's correction."
        )
    return f"Too few seeds: Holm's correction over {family} pairs needs --seeds={needed} to reach {ALPHA}."
