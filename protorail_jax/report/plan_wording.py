"""A plan in the user's terms, for the terminal and the page. Each function reads a part of plan.json."""

from collections.abc import Iterator, Sequence

from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.core.text import counted, hours_of_week, listed, percent
from protorail_jax.report import decision_wording as decisions
from protorail_jax.report.decision_wording import Facts, risk

_CAUTIOUS = "at least {} of the vCPUs"
_COUNTS_AS = {  # the VMs that do not simply count by their history
    "silent": ("Silent", _CAUTIOUS),
    "short_history": ("Under a day of history", _CAUTIOUS),
    "new": ("Yet to start", _CAUTIOUS),
    "stopped": ("Off throughout", "no CPU and no memory"),
    "template": ("Templates", "no CPU and no memory"),
    "placeholder": ("Placeholders", "no CPU and no memory"),
    "agent": ("Agents", "load that goes away with its host"),
}


def headline(plan: Facts) -> str:
    text = _answer(plan)
    if plan["resize"] and plan["resize"]["vms"]:
        return f"With {counted(plan['resize']['vms'], 'VM')} resized, {text[0].lower()}{text[1:]}"
    return text


def _answer(plan: Facts) -> str:
    moves, hosts, settings = counted(plan["moves"], "move"), counted(plan["hosts"], "host"), plan["settings"]
    expect = f"expect {risk(plan['risk_after'])} hot hours"
    if settings["growth"]:
        expect += f", and {risk(plan['risk_grown'])} after {percent(settings['growth'])} growth"
    if not plan["goal_met"]:
        freed = f" and {counted(plan['hosts_freed'], 'host')} freed" * bool(plan["hosts_freed"])
        return f"The plan falls short of the goal; with {moves}{freed}, {expect}"
    if waves := max(len(cluster["waves"]) for cluster in plan["clusters"]):
        worst = max(wave["risk"] for cluster in plan["clusters"] for wave in cluster["waves"])
        count = sum(len(wave["hosts"]) for cluster in plan["clusters"] for wave in cluster["waves"])
        return (
            f"Patch {counted(count, 'host')} in {counted(waves, 'wave')} with {moves}; "
            f"expect {risk(worst)} hot hours in the worst"
        )
    if plan["new_cluster"]:
        return f"Buy {hosts} for {counted(plan['vms'], 'VM')}; {expect}"
    if plan["risk_before"] is None:
        return f"Place {counted(plan['vms'], 'VM')} on {plan['hosts_kept']:,} of {hosts}; {expect}"
    if plan["hosts_freed"]:
        return f"Free {plan['hosts_freed']:,} of {hosts} with {moves}; {expect}"
    if plan["moves"]:
        return f"Make {moves} and keep {counted(plan['hosts_kept'], 'host')}; {expect}"
    return f"Nothing to move on {hosts}; {expect}"


def other_hosts(plan: Facts) -> str:
    """What becomes of the hosts that are not kept."""
    words = {"maintenance": "in maintenance", "quarantine": "in quarantine", "down": "down"}
    out = [f"{count:,} {words[state]}" for state, count in plan["out_of_service"].items()]
    return f"of {plan['hosts']:,}; {', '.join([format(plan['hosts_freed'], ',') + ' freed', *out])}"


def today(plan: Facts) -> str:
    return (
        f"The placement has a risk of {risk(plan['risk_before'])}. Over the last {plan['data']['days']:g} "
        f"days it would have been hot in {percent(plan['hot_rate_seen'] or 0, 2)} of host-hours."
    )


def _load_after_loss(facts: Facts) -> str:
    if not facts["fits"]:
        outcome = "no host could take" if facts.get("proved") else "no host was found for"
        return f"After the loss of {listed(facts['lost'])}, {outcome} {listed(facts['stranded'])}."
    return (
        f"Losing {listed(facts['lost'])} is worst: the others peak at {facts['peak']:.0%}, are overloaded in "
        f"{percent(facts['overload'], 2)} of their hours, and hot in {risk(facts['risk'])}."
    )


def failover(facts: Facts, spare: int) -> str:
    if not facts["fits"]:
        return _load_after_loss(facts)
    which = "any host" if spare == 1 else f"any {spare} hosts"
    if facts["losses_tried"] < facts["losses"]:
        which = f"any {spare} of the largest and fullest hosts ({facts['losses_tried']:,} sets tried)"
    return f"After the loss of {which}, every VM can restart. {_load_after_loss(facts)}"


def falls_short(facts: Facts, settings: Facts) -> bool:
    """Whether a loss of hosts breaks the failure rule."""
    return not facts["fits"] or facts["overload"] > settings["failover_risk"]


def by_free_memory(facts: Facts) -> str:
    return (
        f"HA restarts each VM on the host with most free memory. {_load_after_loss(facts['by_free_memory'])}"
    )


def safe_hours(hours: Sequence[int]) -> str:
    """From hours of the week, where 0 is Monday 00:00 UTC."""
    if len(hours) in (0, HOURS_PER_WEEK):
        when = "at any hour of the week" if hours else "at no hour of the week; choose a quiet one"
        return f"Every step keeps the hosts under the hot line {when}."
    return f"Every step keeps the hosts under the hot line in these hours (UTC): {hours_of_week(hours)}."


def without_history(plan: Facts) -> Iterator[tuple[str, str, list[str]]]:
    """For each kind of VM that does not count by its history: a label, what it counts as, and the VMs."""
    for kind, names in plan["vms_without_history"].items():
        if names:
            label, use = _COUNTS_AS[kind]
            if plan.get("new_vms_borrow") and kind in ("short_history", "new"):
                use = f"the use of VMs of their service and likely kind, or failing that {use}"
            yield label, use.format(percent(plan["unknown_share"])), names


def limit(cluster: Facts) -> str:
    if more := cluster["with_more_memory"]:
        hosts = counted(more["hosts"], "host")
        return f"Memory, not CPU. {hosts} would do, if each had at least {more['memory_gb']:,.0f} GiB."
    if cluster["limit"] == "memory":
        return "Memory, not CPU."
    if cluster["limit"] == "goal":
        return "This plan is not to free hosts."
    if cluster["limit"] == "unknown":
        return "What is not known of the VMs; see the warnings."
    if cluster["limit"] == "moves":
        return "--max_moves. More moves would do more."
    if cluster["limit"] == "cpu":
        return "CPU. More memory would free no further host."
    return "Neither CPU nor memory, but the spare hosts, the groups or the VMs that cannot move."


def evidence(facts: Facts, budget: float) -> str:
    if "missing" in facts:
        return f"The plan could not be tried on the past week. {facts['missing']}"
    text = (
        f"Made a week earlier, the plan kept {counted(facts['hosts_kept'], 'host')} and expected "
        f"{risk(facts['expected'])} hot hours. In the week that followed, {facts['hot_host_hours']:,} of "
        f"{facts['host_hours']:,} host-hours were hot ({percent(facts['hot_rate'], 2)})."
    )
    if facts["hot_rate_unmoved"] is not None:
        text += f" With no move, {percent(facts['hot_rate_unmoved'], 2)} were."
    if facts["vms_left_out"]:
        text += f" That leaves out {counted(facts['vms_left_out'], 'VM')} that came later."
    if len(weeks := facts["weeks"]) > 1:
        mean, worst = facts["total"]["hot_rate"], max(week["hot_rate"] for week in weeks)
        text += (
            f" Planned anew for each of the last {len(weeks)} weeks, {percent(mean, 2)} were hot, and "
            f"{percent(worst, 2)} in the worst week."
        )
    if counts := [week["hours_out_of_memory"] for week in weeks if "hours_out_of_memory" in week]:
        ran_out = (
            f"hosts ran out in {counted(sum(counts), 'host-hour')}" if any(counts) else "no host ran out"
        )
        text += f" With memory held for a day after its use, {ran_out}."
    if facts["least_risk"] > budget:
        text += (
            f" So few host-hours cannot confirm a budget of {percent(budget)}; they support about "
            f"{percent(facts['least_risk'], 2)} or more."
        )
    return text


def cluster_findings(plan: Facts, cluster: Facts) -> Iterator[tuple[str, str]]:
    if cluster["objective"]:
        yield "Lower bound", decisions.lower_bound(plan, cluster["objective"])
    if cluster["limit"] != "goal":
        yield "The limit", limit(cluster)
    if text := decisions.memory(cluster):
        yield "Memory", text


def _overloaded_under_ha(plan: Facts) -> Iterator[str]:
    for cluster in plan["clusters"]:
        facts = cluster["failover"] and cluster["failover"]["by_free_memory"]
        if facts and falls_short(facts, plan["settings"]):
            yield cluster["name"]


def findings(plan: Facts, most_names: int = 8) -> Iterator[tuple[str, str]]:
    """Topics and sentences. Those of each cluster are left to the page if there are several."""
    if plan["risk_before"] is not None:
        yield "Today", today(plan)
    if plan["started"] and plan["risk_before"] is not None:
        hosts = [f"{vm!r} on {host!r}" for vm, host in plan["started"].items()]
        yield "To start", ", ".join(hosts[:4]) + f" and {len(hosts) - 4:,} more" * (len(hosts) > 4) + "."
    yield from decisions.previous(plan["previous"]) if plan["previous"] else ()
    if plan["freed"]:
        yield "Freed", f"{listed(plan['freed'], most_names)}."
    if saved := decisions.savings(plan):
        yield "Savings", saved
    if plan["resize"]:
        yield "New sizes", decisions.resize(plan)
    if plan["starved"]:
        yield "Starved", f"{listed(plan['starved'])} may be short of CPU or memory; see sizes.csv."
    for cluster in plan["clusters"] if len(plan["clusters"]) == 1 else ():
        if cluster["failover"]:
            yield "Failover", failover(cluster["failover"], plan["settings"]["spare_hosts"])
            if cluster["failover"]["fits"]:
                yield "Under HA", by_free_memory(cluster["failover"])
        if cluster["safe_hours"] is not None and plan["moves"]:
            yield "When", safe_hours(cluster["safe_hours"])
        yield from cluster_findings(plan, cluster)
    if len(plan["clusters"]) > 1 and (names := listed(_overloaded_under_ha(plan))):
        yield "Under HA", f"Restarts by free memory would strand a VM or overload hosts in {names}."
    for cluster in plan["clusters"]:
        where = f" in {cluster['name']}" * (len(plan["clusters"]) > 1)
        if plan["settings"]["new_vm"]:
            yield f"New VMs{where}", decisions.new_vms(plan, cluster["new_vms"])
        if cluster["cheapest_type"]:
            yield f"Refresh{where}", decisions.refresh(plan, cluster)
    if counts := [f"{label}: {len(names):,}." for label, _, names in without_history(plan)]:
        yield "Special VMs", f"{' '.join(counts)} The end of report.html names them."
    yield "Evidence", evidence(plan["evidence"], plan["settings"]["risk"])


def lines(plan: Facts) -> list[str]:
    if not plan["data"]["days"]:
        spare_hosts = plan["settings"]["spare_hosts"]
        return [f"{plan['headline']}."] + [
            f"{topic}{' in ' * bool(cluster['name'])}{cluster['name']}: {text}"
            for cluster in plan["clusters"]
            for topic, text, _ in allocation_findings(cluster, spare_hosts)
        ]
    label = "Synthetic data. " * plan["data"]["synthetic"]
    return [f"{label}{plan['headline']}.", *(f"{topic}: {text}" for topic, text in findings(plan))]


def allocation_headline(plan: Facts) -> str:
    return f"{percent(plan['memory'], 2)} of the memory is allocated; freeing hosts needs CPU history"


def allocation_findings(cluster: Facts, spare_hosts: int) -> list[tuple[str, str, bool]]:
    """For a cluster without usage: topics, their texts, and whether each is as it should be."""
    found = [("Rules", text, False) for text in cluster["broken_rules"]] or [("Rules", "All hold.", True)]
    topic, loss = f"N+{spare_hosts} by memory", cluster["failover_before"]
    if loss is None:
        return [
            *found,
            (topic, "Not checked: a host on its own, or VMs with no host or apart from their group.", True),
        ]
    if loss["fits"]:
        return [
            *found,
            (topic, f"Every VM can restart after the loss of any {counted(spare_hosts, 'host')}.", True),
        ]
    outcome = "there is" if loss["proved"] else "the search found"
    return [
        *found,
        (
            topic,
            f"After the loss of {listed(loss['lost'])}, {outcome} no room for {listed(loss['stranded'])}.",
            False,
        ),
    ]
