"""The domain through the shared trainer, learners and runner, on a small synthetic panel."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from experiments.study_jobs.airline import emulator, policies, scoring
from experiments.study_jobs.airline.domain import Domain, emulator_of, split_of
from experiments.study_jobs.airline.simulator import settle
from experiments.study_jobs.airline.synthetic import synthetic_panel
from protorail_jax.cli import main
from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.airline_options import AirlineOptions
from protorail_jax.learning.examples import Batch
from protorail_jax.settings import ModelOptions, QueryOptions

pytestmark = pytest.mark.slow

CONFIG = Path(__file__).resolve().parents[2] / "experiments" / "airline.py"
PANEL = synthetic_panel(carriers=8, years=10)
DOMAIN = Domain(PANEL, AirlineOptions(flights=50), 0.001, (0, 1))
POLICIES = policies.airline_policies(ModelOptions(steps=60, loss="expectile"), QueryOptions())
FIRST_TEST = 30


def changed_from(step):
    """The domain with other reports from `step` on."""
    later = np.arange(len(PANEL.quarters))[:, None] >= step
    counts = {"boardings": 2, "voluntary": 9, "involuntary": 30}
    changed = {name: getattr(PANEL, name) * np.where(later, factor, 1) for name, factor in counts.items()}
    return dataclasses.replace(DOMAIN, panel=dataclasses.replace(PANEL, **changed))


def test_the_split_is_by_time():
    steps = [np.flatnonzero(mask.any(axis=1))[[0, -1]].tolist() for mask in DOMAIN.split]
    assert steps == [[1, 24], [25, 29], [FIRST_TEST, 39]]
    with pytest.raises(InputError, match="too little"):
        split_of(synthetic_panel(years=1), test_share=0.5)


@pytest.mark.parametrize("step", [FIRST_TEST, FIRST_TEST + 4])
def test_no_later_quarter_reaches_a_decision(step):
    changed = changed_from(step)
    # These are all that any learner is given.
    jax.tree.map(np.testing.assert_array_equal, DOMAIN.problem, changed.problem)
    np.testing.assert_array_equal(DOMAIN.summary[: step + 1], changed.summary[: step + 1])
    np.testing.assert_array_equal(DOMAIN.sequences.windows[: step + 1], changed.sequences.windows[: step + 1])
    for name in ("moving_average", "protorail_paper_kitl"):
        before, after = (POLICIES[name](domain).action for domain in (DOMAIN, changed))
        np.testing.assert_array_equal(before[..., : step + 1, :], after[..., : step + 1, :])
        assert (before[..., step + 1, :] != after[..., step + 1, :]).all()
        cautions = [
            scoring.score(d, a)["results"]["caution"] for d, a in ((DOMAIN, before), (changed, after))
        ]
        np.testing.assert_array_equal(*cautions)
    before, after = (emulator_of(domain.panel, 0.25) for domain in (DOMAIN, changed))
    np.testing.assert_array_equal(before.draw(0)[: step + 1], after.draw(0)[: step + 1])


def test_the_emulator_learns_a_season_that_the_last_quarter_misses():
    panel = synthetic_panel()
    seasonal = np.array(["seasonal" in carrier for carrier in panel.carriers])
    scored = split_of(panel, 0.25).test & seasonal & (panel.quarters[:, None] < 2020 * 4)
    denials, _ = emulator.forecast_errors(emulator_of(panel, 0.25), panel, scored)
    assert denials["gbdt"] < 0.6 * denials["last_quarter"]
    assert denials["seasonal_naive"] < 0.6 * denials["last_quarter"]


def test_overbooking_more_than_the_expert_is_the_risky_side():
    trainers = [POLICIES[name].keywords["trainer"] for name in ("protorail_paper", "protorail_paper_kitl")]
    trainers += [POLICIES[name].keywords["learner"].trainer for name in ("bc", "gail", "lstm")]
    for trainer in trainers:
        assert trainer.objective.shortfall(0.0, Batch(None, 0.3, 1, 0, 0)) == pytest.approx(0.2)
    action, training = POLICIES["protorail_paper"](DOMAIN).action, DOMAIN.split.training
    gap = (action - DOMAIN.expert)[:, training]
    assert (gap < 0).mean() > 0.65  # the expectile's margin lies below
    assert np.abs(gap).mean() < DOMAIN.expert[training].std()


def test_the_environment_pays_what_the_simulator_does():
    examples, environment, _ = DOMAIN.problem
    state, scene = environment.reset(jax.random.key(0))
    _, following, feedback = jax.device_get(environment.step(state, examples.target[scene.time]))
    assert following.time == (scene.time + 1) % 24
    assert feedback.events / feedback.exposure == pytest.approx(0.001, rel=1e-3)
    assert feedback.harm.sum() * environment.dollars == pytest.approx(feedback.events * 410.08, rel=1e-4)
    np.testing.assert_array_equal(feedback.benefit > 0, examples.size[scene.time] > 0)


def test_calibration_meets_the_budget_on_its_own_quarters():
    market = DOMAIN.reported_market(DOMAIN.split.calibration)
    action = np.outer([0.05, 0.9], np.ones(len(market.boardings))).astype(np.float32)
    calibrated = action / scoring.caution_for(market, action, 0.001)[:, None]
    np.testing.assert_allclose(
        settle(market, calibrated).denied.sum(axis=1) / market.boardings.sum(), 0.001, rtol=1e-3
    )


def test_the_experiment_writes_its_tables_and_assumptions(tmp_path):
    rows = [
        (
            carrier,
            *np.add(divmod(PANEL.quarters[t], 4), (0, 1)),
            PANEL.boardings[t, e],
            PANEL.voluntary[t, e],
            PANEL.involuntary[t, e],
        )
        for e, carrier in enumerate(PANEL.carriers)
        for t in np.flatnonzero(PANEL.reported[:, e])
    ]
    pd.DataFrame(
        rows, columns=["carrier", "year", "quarter", "boardings", "voluntary", "involuntary"]
    ).to_csv(tmp_path / "panel.csv")
    out, chosen = tmp_path / "out", "grid_search,moving_average,protorail_paper,none,oracle"
    flags = [f"--config={CONFIG}", f"--data={tmp_path / 'panel.csv'}", f"--out={out}", f"--policies={chosen}"]
    main.main(
        main.parse(
            [
                "protorail",
                "experiment",
                *flags,
                "--quick",
                "--flights=50",
                "--fare=150",
                "--steps=60",
                "--loss=expectile",
            ]
        )
    )

    results = pd.read_csv(out / "results.csv").set_index(["policy", "seed"])
    assert len(results) == 10
    assert not results.loc["none", ["cost", "profit"]].to_numpy().any()
    at_risk = results["profit_at_risk"].groupby("policy").mean()
    assert at_risk["oracle"] > at_risk["moving_average"] > at_risk["grid_search"] > 0
    assert pd.read_csv(out / "assumptions.csv").set_index("flag")["value"]["fare"] == "150.0"
    assert json.loads((out / "config.json").read_text())["cells"][0]["job"]["options"]["fare"] == 150
    assert set(pd.read_csv(out / "significance.csv")["metric"]) == {"cost", "profit", "profit_at_risk"}

    profit = (
        pd.read_csv(out / "periods.csv")
        .query("basis == 'calibrated' and policy == 'oracle'")
        .groupby("period")["profit"]
        .mean()
    )
    parts = 2 * profit["2019 Q3 to 2019 Q4"] + 8 * profit["2020 Q1 to 2021 Q4"]
    assert 10 * profit["2019 Q3 to 2021 Q4"] == pytest.approx(parts)
    varied = pd.read_csv(out / "sensitivity_summary.csv").set_index("policy").loc["oracle"]
    assert varied["show_rate=0.96"] < varied["as given"] < varied["show_rate=0.88"]
    assert (out / "prototypes_protorail_paper.png").stat().st_size > 10_000
