"""The recipes of the operator's guide, run as they are written."""

import json
import re
import shlex

import pandas as pd
import pytest
from estates import cluster, first

from protorail_jax.cli.main import main, parse


@pytest.mark.slow
def test_each_recipe_answers_its_question(request, tmp_path, monkeypatch, capsys):
    guide = (request.config.rootpath / "docs" / "operators.md").read_text()
    recipes = re.findall("^(protorail plan --flagfile=cluster.flags [^#]*)", guide, re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    given = cluster(36, 7, 0.05, 336, {"maintenance": first("yes", of=7), "cores": [20] * 5 + [32] * 2})
    data = given["data"].assign(mem_peak=0.2)
    data[data["timestamp"] < data["timestamp"].unique()[168]].to_parquet("last_week.parquet")
    data.to_parquet("usage.parquet")
    given["inventory"].to_csv("vms.csv", index=False)
    given["hosts"].to_csv("hosts.csv", index=False)
    models = {"host": ["small", "large"], "cores": 32, "memory_gb": [128, 512], "price": [5000, 8000]}
    pd.DataFrame(models).assign(watts_idle=200, watts_full=400).to_csv("models.csv", index=False)
    (tmp_path / "cluster.flags").write_text("--data=usage.parquet\n--inventory=vms.csv\n--hosts=hosts.csv\n")
    main(parse(["protorail", "plan", "--flagfile=cluster.flags", "--data=last_week.parquet", "--allow=all"]))

    plans = {}
    for words in map(shlex.split, recipes):
        main(parse(words))
        out = tmp_path / words[-1].removeprefix("--out=")
        plans[out.name] = json.loads((out / "plan.json").read_text())
    assert len(plans) == 8 and all(plan["goal_met"] for plan in plans.values())
    assert [plans[name]["hosts_kept"] for name in ("plan", "memory", "sizes")] == [5, 4, 3]
    assert (plans["cores"]["cores_kept"], plans["cores"]["savings"]["cost_per_year"]) == (112, 350 * 32)
    assert plans["refresh"]["clusters"][0]["cheapest_type"] == "large"
    assert (plans["mend"]["moves"], plans["mend"]["hosts_freed"]) == (6, 0)
    assert sorted(pd.read_csv("runs/patch/waves.csv")["host"]) == list(given["hosts"]["host"][1:])
    assert (
        f"Start the first on {plans['new']['clusters'][0]['new_vms']['hosts'][0]!r}"
        in capsys.readouterr().out
    )
    assert plans["plan"]["previous"]["hours"] == 168 and plans["plan"]["previous"]["moves"]["not_made"]
