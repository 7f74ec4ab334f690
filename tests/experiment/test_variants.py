"""--traces and --sweep, on the toy config."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest

from protorail_jax.cli import main
from protorail_jax.evaluation.equal_risk import in_hindsight
from protorail_jax.evaluation.significance import significance
from protorail_jax.experiment import comparisons, vm


def run(toy, *flags, table="name;data;seeds\nfirst;data;\n../second;other;3\n"):
    (toy.folder / "other").write_text("20")
    (toy.folder / "traces.csv").write_text(table)
    (toy.folder / "calls").write_text("")
    words = [word for word in toy.words(*flags) if not word.startswith("--data")]
    main.main(
        main.parse(["protorail", *words, f"--traces={toy.folder / 'traces.csv'}", "--policies=low,high"])
    )
    return toy.calls()


@pytest.mark.slow
def test_every_trace_runs_at_every_value_and_a_rerun_computes_nothing(toy):
    assert len(run(toy, "--sweep=risk=0.1,0.2", "--sweep=control=true,false")) == 2 * 4 * 2
    results = pd.read_csv(toy.out / "results.csv")
    assert results.groupby("trace")["seed"].nunique().to_dict() == {"first": 10, "../second": 3}
    assert results["setting"].nunique() == 4 and results["setting"][0] == "risk=0.1, control=True"
    means = pd.read_csv(toy.out / "reports" / "_second" / "risk=0_2,_control=False" / "means.csv")
    assert means["cost"].min() > 18
    assert len(pd.read_csv(toy.out / "significance.csv")) == 2 * 4
    between = pd.read_csv(toy.out / "significance_settings.csv")
    assert len(between) == 2 * 2 * 3 and (between["note"] == "equal on every seed").all()
    change = results.groupby(["trace", "policy"])["cost"].mean().unstack().eval("low / high - 1").mean()
    assert pd.read_csv(toy.out / "aggregate.csv")["change"].to_numpy() == pytest.approx(change)
    assert run(toy, "--sweep=risk=0.1,0.2", "--sweep=control=true,false") == []


def test_a_job_that_the_sweep_does_not_change_is_computed_once(toy):
    assert run(toy, "--sweep=vm_share=0.5,1", table="name,data\nonly,data\n") == ["low", "high"]
    assert len(pd.read_csv(toy.out / "results.csv")) == 2 * 2 * 10


@pytest.mark.parametrize(
    ("flags", "table", "finding"),
    [
        (["--sweep=risky=1,2"], "name,data\na,data\n", "'risky', which is not a flag"),
        (["--sweep=risk=0.1,much"], "name,data\na,data\n", "'much' is no value for --risk"),
        (["--sweep=risk=0.1,7"], "name,data\na,data\n", "--risk=7.0 is out of range"),
        (["--sweep=steps=1,2"], "name,data\na,data\n", "--steps has no effect"),
        ([], "name,data\na,data\na,other\n", "lists 'a' twice"),
        ([], "name,file\na,data\n", "needs a column `data`"),
    ],
)
def test_a_mistake_is_named_before_any_cell_runs(toy, capsys, flags, table, finding):
    with pytest.raises(SystemExit) as stop:
        run(toy, *flags, table=table)
    assert stop.value.code == 2 and finding in capsys.readouterr().err and toy.calls() == []


def test_the_aggregate_interval_widens_with_folds_that_disagree_however_many_the_seeds():
    def interval(by_fold):
        rows = [
            {
                "trace": "t",
                "policy": policy,
                "fold": fold,
                "seed": seed,
                "hosts": 10 + (policy == "a") * change,
            }
            for fold, change in enumerate(by_fold)
            for policy in "ab"
            for seed in range(20)
        ]
        row = comparisons.aggregate(pd.DataFrame(rows), ["hosts"], [("a", "b")]).iloc[0]
        return row[["interval_low", "change", "interval_high"]].tolist()

    np.testing.assert_allclose(interval([-1, -1]), [-0.1, -0.1, -0.1])
    np.testing.assert_allclose(interval([-3, 1]), [-0.3, -0.1, 0.1])


def test_the_aggregate_counts_the_runs_that_it_leaves_out_and_keeps_the_sign_of_a_loss():
    profits = {("t", "a"): [-9, np.nan], ("t", "b"): [-10, -10], ("u", "a"): [1, 1], ("u", "b"): [0, 0]}
    rows = [(*key, seed, value) for key, values in profits.items() for seed, value in enumerate(values)]
    results = pd.DataFrame(rows, columns=["trace", "policy", "seed", "profit"])
    (row,) = comparisons.aggregate(results, ["profit"], [("a", "b")]).itertuples()
    assert (row.traces, row.runs_left_out, row.change) == (1, 3, 0.1)
    (row,) = comparisons.aggregate(results.assign(profit=np.nan), ["profit"], [("a", "b")]).itertuples()
    assert (row.traces, row.runs_left_out) == (0, 4) and np.isnan(row.change)


OWN_SETTINGS = """
def two_settings(data):
    return {"results": pd.DataFrame({"setting": ["x", "y"], "seed": 0, "cost": [1, 5]})}


def cells(run, data):
    return [Cell("a", two_settings), Cell("low", Draw("low", run.options(RiskOptions)), "z")]


EXPERIMENT = Experiment(load=load, cells=cells, metrics=("cost",))
"""


def test_a_sweep_keeps_a_configs_own_settings_apart_and_tests_within_each(toy):
    toy.config.write_text(toy.config.read_text() + OWN_SETTINGS)
    toy.run("--sweep=risk=0.1,0.2")
    between = pd.read_csv(toy.out / "significance_settings.csv")
    assert list(zip(between["setting"], between["versus"], between["difference"], strict=True)) == [
        (f"{own}, risk=0.2", f"{own}, risk=0.1", 0) for own in "xyz"
    ]


def test_any_policies_are_compared_at_equal_risk(tmp_path, request):
    (tmp_path / "traces.csv").write_text("name,data,synthetic_vms,host_cores\nsynthetic,,60,16\n")
    config = request.config.rootpath / "experiments" / "compare.py"
    flags = [
        f"--config={config}",
        f"--traces={tmp_path / 'traces.csv'}",
        f"--out={tmp_path / 'out'}",
        "--quick",
    ]
    main.main(
        main.parse(["protorail", "experiment", *flags, "--policies=static,none", "--sweep=risk=0.01,0.2"])
    )
    tested = pd.read_csv(tmp_path / "out" / "significance.csv").query("metric == 'hosts_at_risk'")
    loose, tight = (tested.set_index("setting")["difference"][f"risk={risk}"] for risk in (0.2, 0.01))
    assert loose < tight <= 0 and list(pd.read_csv(tmp_path / "out" / "compare.csv"))[:3] == [
        "trace",
        "setting",
        "policy",
    ]


OWN_FLAG = """
import jax
from absl import flags

SCALE = flags.DEFINE_float("scale", 1, "A factor on the cost", lower_bound=0)
compiled = jax.jit(lambda value: SCALE.value * value)  # as a policy's `rates` is


def scaled(data):
    return {"results": pd.DataFrame({"seed": [0], "cost": [float(compiled(data.value))]})}


EXPERIMENT = Experiment(load=load, cells=lambda *_: [Cell("a", scaled)], metrics=("cost",))
"""


def test_a_configs_own_flag_reaches_its_jobs_and_their_keys_and_can_be_swept(toy):
    toy.config.write_text(toy.config.read_text() + OWN_FLAG)
    for flags, costs in ((["--scale", "3"], [30]), ([], [10]), (["--sweep=scale=2,4"], [20, 40])):
        toy.run(*flags)
        assert list(pd.read_csv(toy.out / "results.csv")["cost"]) == costs


@pytest.mark.parametrize(
    ("name", "flag", "finding"),
    [
        ("scale", "--scale=-1", "--scale=-1"),
        ("scale", "--sweep=scale=1,much", "'much' is no value for --scale"),
        ("scale", "--sweep=scale=1,-1", "--scale"),
        ("scale", "--scael=2", "unrecognized arguments: --scael. .* A factor on the cost"),
        ("risk", "--risk=0.1", "defines --risk, which is built in"),
    ],
)
def test_a_mistake_in_a_configs_own_flag_is_named(toy, capsys, name, flag, finding):
    toy.config.write_text(toy.config.read_text() + OWN_FLAG.replace('"scale"', repr(name)))
    with pytest.raises(SystemExit) as stop:
        toy.run(flag)
    assert stop.value.code == 2 and re.search(finding, capsys.readouterr().err)


def test_the_table_and_the_test_hold_the_same_hosts_at_risk():
    rng, runs = np.random.default_rng(0), list(itertools.product("ab", range(4), range(3), range(5)))
    swept = pd.DataFrame(runs, columns=["policy", "seed", "fold", "caution"])
    hosts = 20 + 2 * swept["caution"] + rng.uniform(0, 3, len(swept))
    hot = rng.poisson(400 / 3.0 ** swept["caution"])
    unread = dict.fromkeys(("saved_cores", "moved_per_day"), 0)
    swept = swept.assign(hosts_mean=hosts, hosts_peak=hosts, hot_host_hours=hot, host_hours=5000, **unread)
    tables = comparisons.with_equal_risk(
        {"results": swept.query("caution == 3").assign(risk=0.01), "frontier": swept}
    )
    shown = vm.summary(tables).set_index("policy")["hosts_at_risk"]
    (tested,) = significance(tables["results"], ["hosts_at_risk"], [("a", "b")])["difference"]
    assert tested == pytest.approx(shown["a"] - shown["b"])
    by_seed = [in_hindsight(rows, 0.01) for _, rows in swept.query("policy == 'a'").groupby("seed")]
    assert shown["a"] == pytest.approx(np.mean(by_seed))
