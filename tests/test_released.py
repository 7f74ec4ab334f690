"""What earlier releases wrote still opens. Never regenerate `released/`: it stands for users' files.

It was made from `ingest --synthetic_vms=12 --synthetic_days=5`, with the flags that these tests use, by
commit 5112734 or by the commit that a folder is named after.
"""

import dataclasses
import json
import pathlib
import shutil

import pandas as pd
import pytest

import protorail_jax as pr
from experiments.study_jobs.feedback import FeedbackJob, WithBadLabels, random_answers
from protorail_jax.cli import main
from protorail_jax.experiment import identity
from protorail_jax.kitl.scripted import scripted
from protorail_jax.settings import BacktestOptions, RiskOptions, SiteOptions

RELEASED = pathlib.Path(__file__).parent / "released"
FLEET = RELEASED / "fleet.parquet"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_same_rates(now, file, columns=("rate", "advised_rate", "logit", "prototype", "exemplar_vm")):
    then = pd.read_csv(RELEASED / file)
    assert list(now)[: len(list(then))] == list(then)
    # The release gave one VM less than it used in three of four hours.
    raised = now["guardrail"] == "sustained_use"
    assert raised.sum() <= 1 and (now["rate"] > then["rate"])[raised].all()
    now = now.assign(rate=now["rate"].mask(raised, then["rate"]))
    pd.testing.assert_frame_equal(now[list(columns)], then[list(columns)], atol=1e-5, check_dtype=False)


def test_a_checkpoint_and_a_rates_file_give_the_same_rates():
    rates = pr.recommend(FLEET, RELEASED / "train")
    assert_same_rates(rates, "rates.csv", ("rate", "advised_rate", "logit", "model"))
    reasons = zip(rates["reason"], pd.read_csv(RELEASED / "rates.csv")["reason"], strict=True)
    assert sum(not now.startswith(then) for now, then in reasons) <= 1
    later = pr.recommend(FLEET, RELEASED / "train", previous=RELEASED / "rates.csv")
    assert_same_rates(later, "rates_with_previous.csv")


def test_an_adversarial_checkpoint_has_its_own_caution_range():
    assert pr.load_checkpoint(RELEASED / "ail").policy.caution_range == (0.8, 64.0)


@pytest.mark.slow
def test_a_feedback_log_replays_to_the_same_model():
    flags = {"steps": 100, "query_budget": 3, "risk": 0.01, "host_cores": 32}
    model = pr.train(FLEET, policy="protorail_kitl", feedback=RELEASED / "train" / "feedback.jsonl", **flags)
    then = pd.read_csv(RELEASED / "rates.csv")
    # The release calibrated otherwise. Another processor rounds otherwise, and training amplifies that.
    model = dataclasses.replace(model, caution=pr.load_checkpoint(RELEASED / "train").caution)
    assert pr.recommend(FLEET, model)["advised_rate"].to_numpy() == pytest.approx(
        then["advised_rate"], abs=0.02
    )
    assert not model.policy.rule.tells_kinds and not model.advice
    assert [each.slot for each in model.prototypes] == [
        each.slot for each in pr.load_checkpoint(RELEASED / "train").prototypes
    ]


def test_a_checkpoint_with_fixed_kinds_and_votes_on_them_gives_the_same_rates():
    """`kinds/` is of commit e596bed: checkpoint format 4 and log format 2."""
    rates, then = pr.recommend(FLEET, RELEASED / "kinds"), pd.read_csv(RELEASED / "kinds" / "rates.csv")
    columns = ["rate", "logit", "prototype", "vote", "model", "contribution_0"]
    pd.testing.assert_frame_equal(rates[columns], then[columns], atol=1e-5, check_dtype=False)


@pytest.mark.slow
def test_a_feedback_log_on_fixed_kinds_replays_to_the_same_model():
    flags = {"steps": 100, "prototypes": 4, "action_threshold": 0, "risk": 0.01, "host_cores": 32}
    model = pr.train(FLEET, feedback=RELEASED / "kinds" / "feedback.jsonl", **flags)
    rates, then = pr.recommend(FLEET, model), pd.read_csv(RELEASED / "kinds" / "rates.csv")
    assert list(rates["prototype"]) == list(then["prototype"])
    assert rates["rate"].to_numpy() == pytest.approx(then["rate"], abs=0.01)


@pytest.mark.parametrize(("policy", "gone"), [("protorail_kitl", "synthetic-10"), ("protorail", "")])
@pytest.mark.slow
def test_a_feedback_log_that_cannot_replay_becomes_advice(policy, gone, tmp_path, capsys):
    flags = {"policy": policy, "steps": 100, "risk": 0.01, "host_cores": 32}
    table = pd.read_parquet(FLEET).query("vm_id != @gone")
    model = pr.train(table, feedback=RELEASED / "train" / "feedback.jsonl", out=tmp_path, **flags)
    said, votes = capsys.readouterr().err, {row.target[-2:]: row.vote for row in model.advice}
    down = {"01": -1} | ({} if gone else {"10": -1})
    assert votes == down | {"07": 1, "08": 1, "05": 1, "04": 1}
    assert "line 1: merge 0 3; merge 1 5" in said and "line 3: 1,2 = -1; 0,1 = -1; 1 = 1\n" in said
    assert ("synthetic-10 = -1 (no such VM)" in said) == bool(gone)
    assert model.policy.rule.tells_kinds and len(pd.read_csv(tmp_path / "advice.csv")) == len(votes)


@pytest.mark.parametrize("release", ["", "3b42e88", "e596bed"])
def test_a_tidy_table_reads_back_as_it_was_written(release):
    path = RELEASED / release / "fleet.parquet"
    pd.testing.assert_frame_equal(pr.ingest(path), pd.read_parquet(path))
    assert pr.load_trace(path).synthetic


def test_a_checkpoint_of_format_3_gives_the_same_rates():
    folder, columns = RELEASED / "3b42e88", ["rate", "advised_rate", "logit", "prototype", "exemplar_vm"]
    rates, then = pr.recommend(FLEET, folder), pd.read_csv(folder / "rates.csv")
    pd.testing.assert_frame_equal(rates[columns], then[columns], atol=1e-5, check_dtype=False)


@pytest.mark.slow
def test_the_feedback_log_of_that_checkpoint_replays_to_the_same_model():
    folder = RELEASED / "3b42e88"
    flags = {"steps": 100, "prototypes": 4, "action_threshold": 0, "risk": 0.01, "host_cores": 32}
    model = pr.train(FLEET, feedback=folder / "feedback.jsonl", query_budget=3, **flags)
    model = dataclasses.replace(model, caution=pr.load_checkpoint(folder).caution)
    rates, then = pr.recommend(FLEET, model), pd.read_csv(folder / "rates.csv")
    assert list(rates["prototype"]) == list(then["prototype"])
    assert rates["advised_rate"].to_numpy() == pytest.approx(then["advised_rate"], abs=0.02)


@pytest.mark.parametrize("release", ["", "3b42e88", "e596bed"])
def test_a_study_folder_opens_with_every_cell(release, tmp_path, capsys):
    out, config = shutil.copytree(RELEASED / release / "study", tmp_path / "study"), tmp_path / "study.py"
    shutil.copy(RELEASED / "study_config.py", config)
    then = pd.read_csv(out / "results.csv")
    policies = then["policy"].unique()
    flags = [f"--config={config}", f"--data={FLEET}", f"--out={out}", f"--policies={','.join(policies)}"]
    flags += ["--steps=20", "--seeds=2", "--host_cores=32", "--ignore_code_changes"]
    main.main(main.parse(["protorail", "experiment", *flags]))
    assert f"of which {len(policies)} are saved already" in capsys.readouterr().out
    pd.testing.assert_frame_equal(pd.read_csv(out / "results.csv")[list(then)], then)


def test_a_saved_job_is_the_same_after_its_functions_and_classes_have_moved():
    job = FeedbackJob(
        WithBadLabels(noise=0.5), SiteOptions(), RiskOptions(), BacktestOptions(), random_answers
    )
    now = identity.describe(job, set())
    saved = json.loads(json.dumps(now).replace("experiments.study_jobs", "protorail_jax.experiment"))
    assert saved["source"]["call"] == "protorail_jax.experiment.feedback.random_answers"
    assert identity.is_same_job(saved, now)
    assert not identity.is_same_job(
        saved, identity.describe(dataclasses.replace(job, source=scripted), set())
    )
