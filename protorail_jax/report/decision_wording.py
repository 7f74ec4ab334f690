"""A plan's answers on money, memory, sizes, waves and the last plan. Each reads a part of plan.json."""

from collections.abc import Iterator, Mapping
from typing import Any

from protorail_jax.core.text import counted, listed, percent

Facts = Mapping[str, Any]
LEAST_RISK = 1e-4  # three weeks of history cannot tell smaller ones apart


def risk(share: float) -> str:
    return percent(share, 2) if share >= LEAST_RISK else f"under {percent(LEAST_RISK)}"


def money(amount: float, currency: str) -> str:
    if not currency:
        return f"{amount:,.0f} (your currency)"
    return f"{amount:,.0f} {currency}" if currency.isalpha() else f"{currency}{amount:,.0f}"


def savings(plan: Facts) -> str:
    cost, kwh = (plan["savings"][name] for name in ("cost_per_year", "kwh_per_year"))
    saved = [f"{plan['cores_freed']:,.0f} licensed cores"] * bool(plan["cores_freed"])
    saved += [f"{money(cost, plan['currency'])} a year"] if cost else []
    saved += [f"{kwh:,.0f} kWh a year"] if kwh is not None else []
    return f"{'; '.join(saved)}, once the freed hosts are off." if saved else ""


def lower_bound(plan: Facts, objective: Facts) -> str:
    def amount(value: float) -> str:
        if objective["measure"] == "cost":
            return f"{money(value, plan['currency'])} a year"
        return counted(round(value), "host" if objective["measure"] == "hosts" else "licensed core")

    kept, least = objective["kept"], objective["lower_bound"]
    if least is None:
        return "No placement on these hosts can meet the goal."
    if amount(least) == amount(kept):
        return f"The plan takes {amount(kept)}, and no placement can do with less."
    return f"The plan takes {amount(kept)}. Even one that could split VMs would take {amount(least)}."


def memory(cluster: Facts) -> str:
    facts = cluster["memory"]
    if facts["peak_used_gb"] is None:
        return ""
    text = (
        f"{facts['provisioned_gb']:,.0f} GiB are provisioned, for a peak use of {facts['peak_used_gb']:,.0f}"
    )
    if facts["vms_unmeasured"]:
        text += f", without {counted(facts['vms_unmeasured'], 'VM')} that have no figure"
    if (hosts := cluster["hosts_by_use"]) and (hosts < cluster["hosts_kept"] or cluster["shortfall"]):
        return f"{text}. With --memory=used, {counted(hosts, 'host')} would do."
    return f"{text}. It is planned by {'use' if facts['by_use'] else 'size'}."


def resize(plan: Facts) -> str:
    facts, without = plan["resize"], plan["resize"]["without"]
    text = (
        f"The plan counts on new sizes for {counted(facts['vms'], 'VM')}: {facts['vcpus_after']:,.0f} "
        f"vCPUs for {facts['vcpus_before']:,.0f}, and {facts['memory_gb_after']:,.0f} GiB for "
        f"{facts['memory_gb_before']:,.0f}. "
    )
    if not without["goal_met"]:
        return text + "At today's sizes, no plan meets the goal."
    hosts, cores = (without[name] - plan[name] for name in ("hosts_kept", "cores_kept"))
    if not hosts and not cores:
        return text + "That frees no further host."
    return text + (
        f"It keeps {counted(plan['hosts_kept'], 'host')} and {plan['cores_kept']:,.0f} licensed cores, where "
        f"today's sizes take {without['hosts_kept']:,} and {without['cores_kept']:,.0f}."
    )


def new_vms(plan: Facts, facts: Facts) -> str:
    size = f"{facts['vcpus']:g} vCPU{'s' * (facts['vcpus'] != 1)} and {facts['memory_gb']:.4g} GiB"
    text = f"The kept hosts take {counted(facts['on_kept_hosts'], 'more VM')} of {size}"
    text += f", each {percent(plan['unknown_share'])} busy, with no move."
    if facts["hosts"]:
        text += f" Start the first on {facts['hosts'][0]!r}."
    if (facts["on_all_hosts"] or 0) > facts["on_kept_hosts"]:
        text += f" If no host is switched off, {facts['on_all_hosts']:,} fit."
    return text


def growth_seen(facts: Facts | None) -> str:
    if not facts:
        return "It takes three weeks of data to see a trend."
    trends = [
        f"{name} {each['yearly']:+z.0%} ({each['low']:+z.0%} to {each['high']:+z.0%})"
        for name, each in (("CPU use", facts["cpu"]), ("provisioned memory", facts["memory"]))
        if each
    ]
    return (
        f"Drawn out to a year, the last {facts['weeks']} weeks give {' and '.join(trends) or 'no load'}, "
        f"with {facts['confidence']:.0%} confidence. Weeks cannot show seasons or projects."
    )


def refresh(plan: Facts, cluster: Facts) -> str:
    kind = next(kind for kind in cluster["host_types"] if kind["name"] == cluster["cheapest_type"])
    return (
        f"Over {counted(len(kind['years']), 'year')} with {percent(plan['settings']['yearly_growth'])} "
        f"growth in each, {kind['name']!r} is cheapest, at {money(kind['total_cost'], plan['currency'])}. "
        f"Buy {', '.join(str(year['to_buy']) for year in kind['years'])}, year by year."
    )


def previous(facts: Facts) -> Iterator[tuple[str, str]]:
    moves = facts["moves"]
    to_move = counted(sum(map(len, moves.values())), "VM")
    text = f"{len(moves['made']):,} of the {to_move} to move are in place."
    for outcome, words in (("not_made", "Not moved"), ("elsewhere", "On another host"), ("gone", "Gone")):
        text += f" {words}: {listed(moves[outcome])}." * bool(moves[outcome])
    yield "Last plan", text if any(moves.values()) else "It moved no VM."
    if not facts["hours"]:
        yield "Since then", "The data has no later hour."
        return
    planned, today = facts["as_planned"], facts["as_today"]
    text = (
        f"It expected {risk(facts['expected'])} hot hours. In the {counted(facts['hours'], 'hour')} since, "
        f"{planned['hot_host_hours']:,} of {planned['host_hours']:,} host-hours were hot on its placement "
        f"({percent(planned['hot_rate'], 2)})."
    )
    yield "Since then", text + f" On today's, {percent(today['hot_rate'], 2)} were." * (today != planned)
    surprises = listed(each["vm_id"] for each in facts["surprises"])
    text = f"Used clearly more CPU than before: {surprises}." if surprises else "No VM used clearly more CPU."
    yield "Surprises", text + f" New since: {listed(facts['new_vms'])}." * bool(facts["new_vms"])
