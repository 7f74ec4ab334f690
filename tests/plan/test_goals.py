"""Cost, cores, mending, patching and new VMs; and every what-if, planned."""

import numpy as np
import pandas as pd
import pytest
from estates import check, cluster, first, hosts_of, random_estate, telemetry

import protorail_jax as pr
from experiments.benchmarks.plan_checker import Checker
from experiments.benchmarks.plan_optimum import compared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.slow
def test_prices_and_cores_never_keep_more_than_no_prices():
    given = cluster(96, 10, share=0.45, vcpus=2, memory_gb=8)
    given["hosts"] = given["hosts"].assign(cores=[16] * 6 + [24] * 4, memory_gb=512)
    plain, by_cores = (pr.plan(**given, goal=goal).summary for goal in (None, "cores"))
    priced = pr.plan(**given, licence_per_core=350)
    assert priced.summary["cores_kept"] == by_cores["cores_kept"] <= plain["cores_kept"] <= 144
    objective = priced.summary["clusters"][0]["objective"]
    assert objective == {"measure": "cost", "kept": 350 * by_cores["cores_kept"], "lower_bound": 350 * 112}
    assert priced.summary["savings"]["cost_per_year"] == 350 * (192 - by_cores["cores_kept"])
    limited = [pr.plan(**given, goal=goal, max_moves=20).summary["cores_kept"] for goal in ("cores", None)]
    assert limited[0] <= limited[1]
    given["inventory"]["host"] = priced.placement["host"]
    assert pr.plan(**given, licence_per_core=350).moves.empty


def test_a_socket_is_licensed_for_a_least_number_of_cores():
    given = cluster(of_hosts={"cores": [8, 8, 8, 20, 20, 20], "sockets": [2, 2, 2, 1, 1, 1]})
    assert list(pr.plan(**given, goal="cores").hosts["keep"]) == ["no"] * 3 + ["yes"] * 3
    plan = pr.plan(**given, goal="cores", socket_minimum=0)
    assert list(plan.hosts["keep"]) == ["yes"] * 3 + ["no"] * 3 and plan.summary["cores_freed"] == 60


def test_power_counts_toward_the_cost_in_the_hosts_currency():
    hosts = {"cost_per_year": "€1,000.00", "watts_idle": [400, 100] * 3, "watts_full": [500, 200] * 3}
    plan = pr.plan(**cluster(of_hosts=hosts), kwh_price=0.5)
    assert list(plan.hosts["keep"]) == ["no", "yes"] * 3 and plan.summary["currency"] == "€"
    assert plan.summary["savings"]["cost_per_year"] == pytest.approx(3 * (1000 + 0.5 * 400 * 8.76))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_cost_is_the_exact_optimum_and_the_bound_is_below_it(seed):
    result = compared(seed)
    assert result["lower_bound"] <= result["optimum"] * (1 + 1e-6) and result["kept"] == result["optimum"]


def test_mend_makes_only_the_moves_that_are_needed():
    given = cluster(of_hosts={"maintenance": first("yes", of=6)})
    plan = pr.plan(**given, goal="mend")
    check(plan, **given)
    assert list(plan.moves["from_host"]) == ["h0"] * 2 and plan.summary["hosts_freed"] == 0


def with_new_vms(inventory, count, vcpus, memory_gb):
    new = pd.DataFrame({"vm_id": [f"new{index:03d}" for index in range(count)], "host": ""})
    return pd.concat([inventory, new.assign(vcpus=vcpus, memory_gb=memory_gb)], ignore_index=True)


def test_a_new_vm_gets_the_host_that_the_what_if_names():
    given = cluster(hosts=3, share=np.array([[0.6], [0.1], [0.6]] * 4))
    fit = pr.plan(**given, goal="mend", new_vm="12x8").summary["clusters"][0]["new_vms"]
    plan = pr.plan(**given | {"inventory": with_new_vms(given["inventory"], 1, 12, 8)}, goal="mend")
    assert plan.summary["started"] == {"new000": fit["hosts"][0]} == {"new000": "h1"}
    assert plan.summary["goal_met"] and plan.summary["moves"] == 0


def test_a_new_vm_leaves_the_room_for_a_restart():
    given = cluster(3, 3, np.array([[0.5], [0.1], [0.9]]), memory_gb=[70, 10, 40])
    plan = pr.plan(**given | {"inventory": with_new_vms(given["inventory"], 1, 1, 35)}, goal="mend")
    assert plan.summary["started"] == {"new000": "h2"} and plan.summary["moves"] == 0


def waves_checked(plan, given, risk=0.001):
    """Replays the moves, and yields each wave's hosts with the VMs that are still on them."""
    checker = Checker(given["inventory"], given["hosts"])
    where, use = dict(given["inventory"][["vm_id", "host"]].to_numpy()), checker.use(given["data"])
    after = dict(zip(plan.moves["wave"], map(dict, checker.steps(plan.moves)), strict=True))
    for wave, own in plan.waves.groupby("wave"):
        where = after.get(wave, after.get(0, where) if wave == 1 else where)
        assert checker.keeps_the_rules(where) and checker.hot_rate(where, use) <= risk
        yield list(own["host"]), sorted(vm for vm, host in where.items() if host in set(own["host"]))
    assert where == hosts_of(plan)


def test_a_round_of_patching_moves_most_vms_once(tmp_path):
    given = cluster(30, anti_affinity=first("db", "db", of=30), movable=first("", "", "no", of=30))
    plan = pr.plan(**given, goal="patch", out=tmp_path, format="proxmox")
    waves = list(waves_checked(plan, given))
    assert sorted(host for hosts, _ in waves for host in hosts) == list(given["hosts"]["host"])
    assert [left for _, left in waves if left] == [["vm02"]] and "vm02" in set(plan.waves["must_stop"])
    assert plan.summary["goal_met"] and len(plan.moves) <= 29 + 5
    assert set(plan.waves["safe_hours"]) == {"Mon–Sun 00–24"} and set(plan.waves["failover"]) == {"yes"}
    assert pd.read_csv(tmp_path / "waves.csv")["host"].tolist() == plan.waves["host"].tolist()
    for wave, moves in plan.moves.groupby("wave"):
        steps = [
            [str(each) for each in row] for row in moves[["step", "vm_id", "from_host", "to_host"]].to_numpy()
        ]
        for action, expected in (
            ("apply", steps),
            ("rollback", [[*row[:2], row[3], row[2]] for row in steps[::-1]]),
        ):
            lines = (tmp_path / f"proxmox.wave-{wave:02d}.{action}.sh").read_text().splitlines()
            assert [
                [*words[1:3], *words[4:6]] for words in map(str.split, lines) if words[:1] == ["step"]
            ] == expected
    pr.plan(**given, out=tmp_path, format="proxmox")
    assert not list(tmp_path.glob("*wave*")) and list(tmp_path.glob("earlier/*/proxmox.wave-02.rollback.sh"))


def test_empty_hosts_make_larger_waves():
    given = cluster(hosts=9, host=["h0", "h1", "h2"] * 4)
    plan = pr.plan(**given, goal="patch")
    assert [len(hosts) for hosts, left in waves_checked(plan, given) if not left] == [6, 3]
    assert len(plan.moves) == 12


def test_a_wave_may_use_the_spare_but_not_pass_the_risk():
    tight = pr.plan(**cluster(hosts=3), goal="patch")
    assert tight.summary["goal_met"] and set(tight.waves["failover"]) == {"no"}
    hot = pr.plan(**cluster(hosts=3, share=0.68), goal="patch").summary
    assert hot["unsafe"] == ["blown_budget"] and "the risk reaches" in hot["clusters"][0]["shortfall"]


@pytest.mark.parametrize("seed", [2, 4])
@pytest.mark.slow
def test_the_waves_of_a_random_estate_keep_the_rules(seed):
    given = dict(zip(("data", "inventory", "hosts"), random_estate(seed), strict=True))
    plan = pr.plan(**given, goal="patch", risk=0.01)
    assert plan.summary["goal_met"]
    for hosts, left in waves_checked(plan, given, 0.01):
        must_stop = plan.waves["must_stop"][plan.waves["host"].isin(hosts)].iloc[0].split(";")
        assert set(left) - set(given["inventory"]["vm_id"][-2:]) == set(must_stop) - {""}


def uneven_estate(seed):
    """VMs of many sizes, on hosts that memory fills."""
    rng = np.random.default_rng(seed)
    memory = rng.choice([4, 8, 16, 48], 40, p=[0.3, 0.3, 0.25, 0.15])
    hosts = pd.DataFrame({"host": [f"h{index}" for index in range(8)], "cores": 24, "memory_gb": 128})
    vms = pd.DataFrame(
        {"vm_id": [f"vm{index}" for index in range(40)], "vcpus": 4, "memory_gb": np.sort(memory)}
    )
    vms["host"] = np.resize(hosts["host"], 40)
    data = telemetry(vms, rng.uniform(0.1, 0.6, (40, 1)) * rng.uniform(0.7, 1, (40, 168)))
    return {"data": data.assign(mem_peak=0.3), "inventory": vms, "hosts": hosts}


@pytest.mark.parametrize(("seed", "max_moves"), [(0, None), (1, 3)])
@pytest.mark.slow
def test_every_what_if_holds_when_it_is_planned(seed, max_moves):
    given = uneven_estate(seed)
    kinds = pd.DataFrame({"host": ["small", "large"], "cores": [16, 48], "memory_gb": [192, 384]})
    plan = pr.plan(**given, max_moves=max_moves, host_types=kinds, years=1, yearly_growth=0.5, new_vm="2x8")
    facts, hosts, vms = plan.summary["clusters"][0], given["hosts"], given["inventory"]

    def kept(**changes):
        summary = pr.plan(**given | changes).summary
        return summary["hosts_kept"] if summary["goal_met"] else None

    def like(kind, count):
        return kind.loc[kind.index.repeat(count)].assign(host=[f"new{index}" for index in range(count)])

    assert kept(memory="used") == facts["hosts_by_use"] and len(facts["growth"]) == 3
    if not max_moves:
        more = facts["with_more_memory"]
        assert kept(hosts=hosts.assign(memory_gb=more["memory_gb"])) == more["hosts"] < facts["hosts_kept"]
    for row in facts["growth"]:
        assert (
            kept(growth=row["growth"], hosts=pd.concat([hosts, like(hosts[:1], row["to_buy"])]))
            == row["hosts"]
        )
    for kind in facts["host_types"]:
        for growth, count in ((0, kind["hosts"]), (0.5, kind["years"][0]["hosts"])):
            bought = like(kinds[kinds["host"] == kind["name"]], count)
            assert kept(hosts=bought, inventory=vms.assign(host=""), growth=growth) <= count
    for count, own in (("on_kept_hosts", hosts[plan.hosts["keep"] == "yes"]), ("on_all_hosts", hosts)):
        fuller = with_new_vms(
            vms.assign(host=vms["vm_id"].map(hosts_of(plan))), facts["new_vms"][count], 2, 8
        )
        summary = pr.plan(given["data"], inventory=fuller, hosts=own, goal="mend").summary
        assert summary["goal_met"] and summary["moves"] == 0


@pytest.mark.slow
def test_a_refresh_is_priced_year_by_year():
    kinds = pd.DataFrame({"host": ["small", "large"], "cores": [8, 32], "memory_gb": [50, 200]})
    kinds = kinds.assign(price=[2000, 9000], cost_per_year=100, watts_idle=100, watts_full=100)
    flags = {"host_types": kinds, "years": 2, "yearly_growth": 0.5, "kwh_price": 1}
    facts = pr.plan(**cluster(), **flags).summary["clusters"][0]
    small, large = facts["host_types"]  # 120 GiB grow to 180 and 270, and one host is spare
    assert [[year["to_buy"] for year in kind["years"]] for kind in (small, large)] == [[5, 2], [2, 1]]
    assert (small["total_cost"], large["total_cost"]) == (7 * 2000 + 12 * 976, 3 * 9000 + 5 * 976)
    licensed = pr.plan(**cluster(), **flags, licence_per_core=200).summary["clusters"][0]
    assert licensed["host_types"][0]["total_cost"] == small["total_cost"] + 12 * 16 * 200
    assert (facts["cheapest_type"], licensed["cheapest_type"]) == ("small", "large")


def test_the_growth_in_the_data_comes_with_its_doubt():
    from scipy import stats

    weekly = np.array([0.100, 0.103, 0.102, 0.106])
    seen = pr.plan(**cluster(share=np.repeat(weekly, 168), hours=672), goal="mend").summary["growth_seen"]
    line = stats.linregress(np.arange(4) / 52.18, weekly / weekly[-1])
    low, high = stats.t.interval(0.9, 2, line.slope, line.stderr)
    assert seen["cpu"] == pytest.approx({"yearly": line.slope, "low": low, "high": high}, abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"goal": "cost"}, "needs what 'h0'.* cost"),
        ({"goal": "patch", "max_moves": 3}, "leave out --max_moves"),
        ({"goal": "mend", "hosts": None}, "give --hosts"),
        ({"host_types": "kinds.csv", "yearly_growth": 1}, "5 times today's load"),
    ],
)
def test_a_goal_that_cannot_be_had_names_its_cause(flags, message):
    with pytest.raises(pr.InputError, match=message):
        pr.plan(**cluster() | flags)


def test_a_round_that_is_hot_by_day_ends_cool_and_says_when_it_is_safe():
    by_day = np.where(np.isin(np.arange(168) % 24, range(9, 17)), 0.6, 0.1)
    given = cluster(24, 5, of_hosts={"maintenance": first("yes", of=5)})
    given["data"] = telemetry(given["inventory"], by_day * np.ones((24, 1)), start="2026-03-02")
    plan = pr.plan(**given, goal="patch")
    assert not plan.summary["goal_met"] and list(plan.hosts["vms_after"]) == [0, 6, 6, 6, 6]
    assert plan.moves["wave"].max() == plan.waves["wave"].max() + 1
    assert plan.summary["clusters"][0]["safe_hours"] == np.flatnonzero(by_day < 0.6).tolist()


def test_a_wave_with_no_room_and_a_host_in_no_wave_are_named():
    given = cluster(28, 5, host=["h0", "h1", "h2", "h3"] * 7, of_hosts={"cluster": list("aaaab")})
    summary = pr.plan(**given, goal="patch").summary
    assert "no host was found for" in summary["clusters"][0]["shortfall"]
    assert "has no known VM: 'h4'" in " ".join(summary["warnings"])


def test_no_kind_is_the_cheapest_while_one_lacks_a_figure():
    kinds = pd.DataFrame({"host": ["a", "b"], "cores": 32, "memory_gb": 200, "price": [5000, 50_000]})
    kinds = kinds.assign(watts_idle=[None, 100], watts_full=[None, 200])
    summary = pr.plan(**cluster(), host_types=kinds, years=1, kwh_price=0.2).summary
    assert summary["clusters"][0]["cheapest_type"] is None and "watts for 'a'" in " ".join(
        summary["warnings"]
    )
