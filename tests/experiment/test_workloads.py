"""Tests over traces, weeks and clusters, and what a rerun leaves behind."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from protorail_jax.cli import main
from protorail_jax.experiment import comparisons

PAIR = [("a", "b")]
CHANGES = np.array([[-0.3, -0.1], [0.05, -0.25], [0.6, 0.2]])  # by trace and fold


def results_of(changes=CHANGES, seeds=4):
    runs = itertools.product(*map(range, changes.shape), range(seeds), "ab")
    table = pd.DataFrame(runs, columns=["trace", "fold", "seed", "policy"])
    change = changes[table["trace"], table["fold"]] * (table["policy"] == "a")
    return table.assign(hosts=10.0 ** table["trace"] * (1 + change))


@pytest.mark.parametrize(("unit", "changes"), [("trace", CHANGES.mean(axis=1)), ("week", CHANGES.ravel())])
def test_each_unit_is_one_observation_however_many_the_seeds(unit, changes):
    row = comparisons.over_units({"results": results_of()}, ["hosts"], PAIR).set_index("unit").loc[unit]
    assert (row["units"], row["change"]) == pytest.approx((len(changes), changes.mean()))
    interval = scipy.stats.ttest_1samp(changes, 0).confidence_interval()
    assert (row["interval_low"], row["interval_high"]) == pytest.approx(interval)
    assert row["p_value"] == pytest.approx(scipy.stats.wilcoxon(changes).pvalue)


def test_the_aggregates_by_hand():
    (row,) = comparisons.aggregate(results_of(), ["hosts"], PAIR).itertuples()
    middle = (-0.25 + 2 * -0.1 + 2 * 0.05 + 0.2) / 6  # each of the six changes stands four times
    assert (row.median, row.iqm, row.share_lower) == pytest.approx((-0.1, middle, 0.5))
    assert row.median_low < row.median < row.median_high


def test_folds_aggregate_without_traces():
    tested = comparisons.all_tests(
        {"results": results_of(CHANGES[:1]).drop(columns="trace")}, ["hosts"], PAIR
    )
    assert list(tested["aggregate"]["change"]) == pytest.approx([-0.2])
    assert list(tested["significance_workloads"]["unit"]) == ["week"]
    assert all("unit" in table for table in tested.values())


def test_a_rerun_drops_its_stale_tables_and_no_file_of_the_users(toy):
    toy.run("--sweep=risk=0.1,0.2")
    (toy.out / "notes.md").write_text("mine")
    assert len(list(toy.out.rglob("means.csv"))) == 2 and (toy.out / "significance_settings.csv").exists()
    toy.run()
    left = {path.relative_to(toy.out).as_posix() for path in toy.out.rglob("*.*") if path.suffix in ".csv.md"}
    assert left == {"results.csv", "significance.csv", "means.csv", "means.md", "notes.md"}


def test_a_table_that_the_user_saves_during_a_run_outlives_the_next(toy, monkeypatch):
    all_tests = comparisons.all_tests

    def while_the_user_saves(*arguments):
        (toy.out / "mine.csv").write_text("mine")
        return all_tests(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(comparisons, "all_tests", while_the_user_saves)
        toy.run()
    toy.run()
    assert (toy.out / "mine.csv").read_text() == "mine"


def test_a_first_run_deletes_no_table_of_the_users(toy):
    toy.out.mkdir(exist_ok=True)
    (toy.out / "aggregate.csv").write_text("mine")
    for _ in range(2):
        toy.run()
        assert (toy.out / "aggregate.csv").read_text() == "mine"


def test_a_unit_with_no_relative_change_counts_as_left_out():
    results = results_of()
    results.loc[(results["trace"] == 0) & (results["policy"] == "b"), "hosts"] = 0
    tested = comparisons.over_units({"results": results}, ["hosts"], PAIR)
    assert tested[["units", "runs_left_out"]].to_numpy().tolist() == [[2, 8], [4, 8]]


def test_a_study_by_rates_says_that_it_leaves_the_scenarios_out(request, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "from protorail_jax.baselines.simple_rules import Static\n"
        "class Both(Static):\n"
        "    def scenarios(self, parameters, history, recent): return history\n"
    )
    config, own = request.config.rootpath / "experiments" / "compare.py", f"{tmp_path / 'own.py'}:Both"
    flags = [f"--config={config}", f"--out={tmp_path / 'out'}", f"--policies={own},none", "--seeds=1"]
    main.main(main.parse(["protorail", "experiment", *flags, "--synthetic_vms=12", "--synthetic_days=8"]))
    assert capsys.readouterr().out.count("is tested by its rates") == 1


def study(request, config, out, *flags):
    words = [
        f"--config={request.config.rootpath / 'experiments' / config}",
        f"--out={out}",
        "--quick",
        *flags,
    ]
    main.main(main.parse(["protorail", "experiment", *words]))


@pytest.mark.parametrize("flag", ["--loss=host", "--sweep=loss=host,quantile", "--nocontrol"])
def test_a_flag_that_the_study_varies_is_refused(flag, request, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        study(request, "ingredients.py", tmp_path / "out", flag)
    assert "itself; leave it out" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_clusters_add_up_to_the_results_and_are_a_unit(request, tmp_path):
    flags = ["--policies=static,none", "--max_cluster_vms=40", "--synthetic_days=6", "--risk=0.05"]
    study(request, "compare.py", tmp_path, *flags)
    results, clusters, tested = (
        pd.read_csv(tmp_path / f"{name}.csv") for name in ("results", "clusters", "significance_workloads")
    )
    columns = ["host_hours", "hot_host_hours", "hosts_at_risk"]
    summed = clusters.groupby(["policy", "seed"], sort=False)[columns].sum()
    np.testing.assert_allclose(summed, results[columns])
    row = tested.set_index(["unit", "metric"]).loc["cluster", "hosts_mean"]
    hosts = clusters.pivot_table("hosts_mean", "cluster", "policy")
    assert row["units"] == len(hosts) > 1
    assert row["change"] == pytest.approx((hosts["static"] / hosts["none"] - 1).mean())


@pytest.mark.parametrize(
    ("config", "flag"), [("forecast.py", "--scenarios=history"), ("ablations.py", "--head=quadratic")]
)
def test_a_flag_that_would_make_two_variants_one_is_refused(config, flag, request, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        study(request, config, tmp_path / "out", flag)
    assert "itself; leave it out" in capsys.readouterr().err
