"""A round of maintenance as tables and facts."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from protorail_jax.core.notices import Notice
from protorail_jax.core.text import hours_of_week, listed, percent
from protorail_jax.planner.consolidation import ordering, rules, search, waves
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planning.steps import Steps
from protorail_jax.planning.verdict import Facts

COLUMNS = ["wave", "host", "cluster", "moves", "risk", "failover", "must_stop", "safe_hours"]


class Round(NamedTuple):
    """Of one cluster."""

    end: Layout  # with every host back in service
    steps: list[Steps]  # of wave 0, which mends what is wrong today, of each further one, and of a last mend
    waves: list[Facts]


def round_of(mended: Layout, steps_of: Callable[[Layout], Steps]) -> Round:
    """A cluster that still breaks a rule gets no waves."""
    cluster, found = mended.cluster, [] if rules.broken(mended) else waves.waves_of(mended)
    layouts = [mended, *(wave.layout for wave in found)]
    if found:  # the last wave may have left a load that only its own hosts can relieve
        layouts += [outcome.layout for outcome in search.plans([cluster.starting_at(layouts[-1].host)])]
    steps = [
        each._replace(table=each.table.assign(good_stop="no", wave=number))
        for number, each in enumerate(map(steps_of, layouts))
    ]
    facts = [
        {
            "wave": number,
            "hosts": list(cluster.hosts.name[wave.hosts]),
            "moves": ordering.migrations(wave.layout),
            "risk": wave.layout.risk(),
            "failover": bool(wave.failover_holds and cluster.goal.spare_hosts),
            "must_stop": list(cluster.vms.name[wave.stopped]),
            "within_goal": bool(wave.within_goal),
            "safe_hours": steps[number].safe_hours,
        }
        for number, wave in enumerate(found, 1)
    ]
    return Round(Layout(cluster, layouts[-1].host), steps, facts)


def shortfall(facts: Sequence[Facts], budget: float) -> str | None:
    """Of a cluster's waves."""
    if not (missed := [wave for wave in facts if not wave["within_goal"]]):
        return None
    stopped, risk = [vm for wave in missed for vm in wave["must_stop"]], max(wave["risk"] for wave in missed)
    if risk > budget:
        cause = f"the risk reaches {percent(risk, 2)}. Add a host, or accept it with --risk"
    elif stopped:
        cause = f"no host was found for {listed(stopped)}. Add a host, or lower --memory_headroom"
    else:
        cause = "the other spare hosts could not fail too. Add a host, or lower --spare_hosts"
    return f"Without {listed(host for wave in missed for host in wave['hosts'])}, {cause}."


def notices_of(clusters: Sequence[Facts], hosts: pd.DataFrame, spare_hosts: int) -> Iterator[Notice]:
    """`hosts` has the rows of hosts.csv."""
    left_out = (hosts["state"] == "up") & ~hosts["host"].isin(waves_table(clusters)["host"])
    if names := listed(hosts["host"][left_out]):
        yield Notice(f"In no wave, since their cluster breaks a rule or has no known VM: {names}.")
    fine = [wave for cluster in clusters for wave in cluster["waves"] if wave["within_goal"]]
    if names := listed(vm for wave in fine for vm in wave["must_stop"]):
        yield Notice(f"No other host may run {names}. Shut each down for its host's wave; no script does.")
    if spare_hosts and (
        names := listed(host for wave in fine if not wave["failover"] for host in wave["hosts"])
    ):
        yield Notice(f"The wave of {names} uses up a spare host, so one host fewer may fail meanwhile.")


def waves_table(clusters: Sequence[Facts]) -> pd.DataFrame:
    """The rows of waves.csv. Clusters take their waves side by side."""
    rows = [
        wave
        | {"host": host, "cluster": cluster["name"], "failover": "yes" if wave["failover"] else "no"}
        | {"must_stop": ";".join(wave["must_stop"]), "safe_hours": hours_of_week(wave["safe_hours"])}
        for cluster in clusters
        for wave in cluster.get("waves", ())
        for host in wave["hosts"]
    ]
    return pd.DataFrame(rows, columns=COLUMNS).sort_values("wave", kind="stable", ignore_index=True).round(6)
