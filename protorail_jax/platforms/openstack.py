"""Rates as OpenStack allocation ratios, which belong to hosts and not to VMs."""

import dataclasses
import math
import shlex

import numpy as np
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.core.text import counted
from protorail_jax.evaluation import frontier, guardrails
from protorail_jax.evaluation.calibration import Tracker
from protorail_jax.evaluation.policy_wrappers import Pooled
from protorail_jax.platforms.rendered import Rendered, against, comments
from protorail_jax.policy import Forecast
from protorail_jax.rates.caution import calibrated_on
from protorail_jax.rates.hot_hosts import most_hot
from protorail_jax.rates.inputs import numbers_of
from protorail_jax.rates.recommendation import Recommendation
from protorail_jax.telemetry.inventory import read_hosts

# Without --amend, `inventory set` would replace the provider's whole inventory.
_FUNCTION = """set -eu
export OS_PLACEMENT_API_VERSION="${OS_PLACEMENT_API_VERSION:-1.3}"
case "$*" in
  "") dry_run="" rollback="${0%.sh}.rollback-$(date -u +%Y%m%dT%H%M%SZ)-$$.sh" ;;
  --dry-run) dry_run=--dry-run rollback=/dev/null ;;
  *) echo "usage: sh $0 [--dry-run]" >&2; exit 2 ;;
esac

# Sets $1 on the providers that $2 selects, after noting each one's present ratio in $rollback.
# For one host, $3 is the millicores that its VMs' rates free, and it ran hot if it has under $4 cores.
set_ratio() {
  providers=$(openstack resource provider list "$2" -f value -c uuid)
  [ -n "$providers" ] || { printf 'No resource provider matches %s\\n' "$2" >&2; exit 1; }
  for provider in $providers; do
    now=$(openstack resource provider inventory show "$provider" VCPU -f value \\
      -c allocation_ratio -c reserved -c total -c used)
    fit "${1#*=}" "${3:-}" "${4:-0}" $now
    echo openstack resource provider inventory set "$provider" \\
      --resource "VCPU:allocation_ratio=$old" --amend >>"$rollback"
    openstack resource provider inventory set "$provider" \\
      --resource "VCPU:allocation_ratio=$ratio" --amend $dry_run
  done
}

# Fits the ratio to the provider's own reserve ($5), total ($6) and allocations ($7).
# Its capacity stays above what is allocated: Placement refuses migrations off a host that is over it.
fit() {
  ratio=$1 old=$4
  [ $# -eq 7 ] && [ "$6" -gt "$5" ] || return 0
  cores=$(($6 - $5)) hundredths=$((${1%.*} * 100 + 1${1#*.} - 100))
  [ -z "$2" ] || hundredths=$(((admit_millicores * cores + $2) / (10 * cores)))
  [ "$6" -ge "$3" ] || hundredths=0
  [ $((hundredths * cores)) -gt $((100 * $7)) ] || hundredths=$((100 * $7 / cores + 1))
  ratio=$(printf %d.%02d $((hundredths / 100)) $((hundredths % 100)))
}

"""
_USAGE = (
    "Try it with --dry-run. A real run writes its way back beside this file, as *.rollback-*.sh.",
    "cpu_allocation_ratio must be unset in nova.conf, or nova-compute overwrites these ratios.",
)


def _rounded_down(ratio: float) -> float:
    return math.floor(ratio * 100 + 1e-9) / 100


def _set_ratio(ratio: float, selector: str) -> str:
    return f"set_ratio VCPU:allocation_ratio={_rounded_down(ratio):.2f} {selector}\n"


def _host_sizes(path: str) -> pd.DataFrame:
    """By host: its VCPU inventory's `total`, which counts threads, and its `reserved`."""
    table = read_hosts(path).set_index("host")
    if table.index.has_duplicates or "cores" not in table:
        raise InputError(f"{path} must list each host once, with its cores; check --hosts.")
    cores, threads, reserved = (
        numbers_of(table, name, path) for name in ("cores", "threads_per_core", "reserved_cores")
    )
    sizes = pd.DataFrame({"total": cores * threads.fillna(1), "reserved": reserved.fillna(0)})
    if len(bad := sizes.index[~(sizes["total"] > sizes["reserved"])]):
        raise InputError(f"{path}: the host {bad[0]!r} has no cores beyond its reserve; correct its row.")
    return sizes


def _allocations(recommendation: Recommendation) -> pd.DataFrame:
    """By vm_id: the VMs with a rate, and at their full request those that are stopped or have none."""
    inventory, rated = recommendation.inventory, recommendation.table.set_index("vm_id")
    vms = rated[["vcpus", "reserved_cores", "cluster"]].reindex(rated.index.union(inventory.host.index))
    vcpus = vms["vcpus"].fillna(inventory.vcpus).fillna(recommendation.sizes["seen"])
    held = vms["reserved_cores"].isna() | inventory.stopped.reindex(vms.index, fill_value=False)
    return vms.assign(
        vcpus=vcpus,
        reserved_cores=vms["reserved_cores"].mask(held, vcpus),
        cluster=vms["cluster"].fillna(inventory.cluster),
        host=inventory.host.reindex(vms.index, fill_value=""),
        held=held,
    )


def _held_warnings(vms: pd.DataFrame) -> list[str]:
    held, unsized = vms.index[vms["held"]], vms.index[vms["vcpus"].isna()]
    warnings = []
    if len(held):
        warnings.append(
            f"Stopped or without telemetry, and counted at the full request: {counted(len(held), 'VM')} with "
            f"{vms['vcpus'][held].sum():g} vCPUs, such as {held[0]!r}."
        )
    if len(unsized):
        warnings.append(
            f"--inventory has no vcpus for {counted(len(unsized), 'VM')} without telemetry, such as "
            f"{unsized[0]!r}, so fewer cores are free than shown."
        )
    return warnings


def _cores_to_stay_cool(recommendation: Recommendation, hosts: pd.Series) -> pd.Series:
    """By host: with fewer cores, its present VMs would have blown the budget in the last week."""
    trace, model = recommendation.trace, recommendation.model
    cpu, vcpus = trace.fleet.cpu[:, -HOURS_PER_WEEK:], trace.fleet.vcpus[:, -HOURS_PER_WEEK:]
    load = pd.DataFrame(cpu * vcpus, trace.vm_ids).groupby(hosts).sum()
    allowed = min(most_hot(load.shape[1], model.risk.risk), load.shape[1] - 1)
    return pd.Series(np.sort(load)[:, -1 - allowed], load.index) / model.site.hot_threshold


def _by_host(recommendation: Recommendation, vms: pd.DataFrame, hosts_file: str | None) -> Rendered:
    """A host's ratio covers its VMs' vCPUs and its unreserved cores. So a new VM costs its full request."""
    site, placed = recommendation.model.site, vms[vms["host"] != ""]
    hosts = placed.groupby("host")[["vcpus", "reserved_cores"]].sum()
    sizes = _host_sizes(hosts_file) if hosts_file else hosts[[]].assign(total=np.nan, reserved=0)
    hosts = hosts.join(sizes)
    guessed = int(hosts["total"].isna().sum())
    hosts["needs"] = _cores_to_stay_cool(recommendation, placed["host"])
    hosts = hosts.fillna({"total": site.host_cores, "reserved": 0, "needs": 0})
    lines, full = [f"admit_millicores={math.floor(1000 * site.admit_share + 1e-6)}\n"], 0
    for host, vcpus, reserved_cores, total, reserved, needs in hosts.itertuples():
        if not host.isprintable():
            raise InputError(f"--inventory: the host {host!r} has a control character; correct its name.")
        cores = total - reserved
        room = site.admit_share * cores - reserved_cores
        state = (
            f"{room:.1f} cores are free" if room >= 0 else f"{-room:.1f} cores over, so it takes no new VM"
        )
        if needs > total and room > 0:
            room, state = 0, "it ran hot in the last week, so it takes no new VM"
        full += room <= 0
        least = (math.floor(100 * vcpus / cores + 1e-9) + 1) / 100
        freed = math.floor(1000 * (vcpus - reserved_cores))
        words = shlex.join([f"--name={host}", str(freed), str(math.ceil(needs))])
        lines.append(comments(f"{vcpus:g} vCPUs; {state}. Taken to have {cores:g} cores."))
        lines.append(_set_ratio(max((vcpus + room) / cores, least), words))
    summary = f"Ratios for {counted(len(hosts), 'host')}, of which {full:,} can take no new VM."
    warnings = _held_warnings(placed)
    if unplaced := int((~vms["held"] & (vms["host"] == "")).sum()):
        warnings.append(f"The inventory names no host for {counted(unplaced, 'VM')}, counted in full.")
    if len(empty := sizes.index.difference(hosts.index)):
        warnings.append(
            f"No ratio for {counted(len(empty), 'host')} of --hosts without a VM in --inventory, such as "
            f"{empty[0]!r}. New VMs will fill it to its old ratio; if it is empty, set {site.admit_share:g}."
        )
    if guessed:
        warnings.append(
            f"No size in --hosts for {counted(guessed, 'host')}: the free cores shown are for "
            f"{site.host_cores:g}. The script reads each host's own size before it sets a ratio."
        )
    return Rendered("".join(lines), [summary], warnings)


def _by_cluster(
    recommendation: Recommendation, vms: pd.DataFrame, track: Tracker, current_ratio: float | None
) -> Rendered:
    """One ratio lets busy VMs gather on a host, so the pooled rate gets a calibration of its own."""
    model, table, plain = recommendation.model, recommendation.table, recommendation.plain
    pooled = Pooled(model.policy)
    caution = calibrated_on(recommendation.trace.by_replica(), model, pooled, track)
    floor_from = frontier.floor_from(pooled, model.site)
    clusters = table.groupby("cluster").indices
    checks, commands, lines = [], [], []
    for number, (cluster, rows) in enumerate(clusters.items(), 1):
        vcpus = table["vcpus"].to_numpy()[rows]
        base, margin = (guardrails.pooled(np.asarray(part)[rows], vcpus) for part in plain[:2])
        own = vms if len(clusters) == 1 else vms[vms["cluster"] == cluster]
        held, size = own["vcpus"][own["held"]].sum(), own["vcpus"].sum()
        cores = Forecast(base, margin).rate(caution.value, floor_from) * (size - held) + held
        rate = max(float(cores), own["reserved_cores"].sum()) / size
        ratio = _rounded_down(model.site.admit_share / float(rate))
        variable = "AGGREGATE" if len(clusters) == 1 else f"AGGREGATE_{number}"
        which = f"cluster {cluster!r}" if cluster else "these VMs"
        checks.append(comments(f"{variable}: the hosts of {which}."))
        checks.append(f': "${{{variable}:?set it to the UUID of the host aggregate}}"\n')
        commands.append(_set_ratio(ratio, f'"--member-of=${variable}"'))
        lines.append(f"One ratio for all hosts of {which}: {ratio:.2f}:1{against(ratio, current_ratio)}.")
    warnings = [
        "One ratio for all hosts saves far less than rates for each VM, and cannot protect a pinned VM. "
        "With a host column in --inventory, each host gets its own.",
        *_held_warnings(vms),
        *(
            f"For that ratio: {text}"
            for text in dataclasses.replace(model, policy=pooled, caution=caution).caveats()
        ),
    ]
    return Rendered("".join(checks + commands), lines, warnings)


def render(
    recommendation: Recommendation, hosts_file: str | None, track: Tracker, current_ratio: float | None
) -> Rendered:
    """A script of ratios: one for each host if the inventory places the VMs, else one for each cluster."""
    vms = _allocations(recommendation)
    if (vms["host"] != "").any():
        body = _by_host(recommendation, vms, hosts_file)
    elif hosts_file:
        raise InputError("--hosts needs to know where each VM is; add a host column to --inventory.")
    else:
        body = _by_cluster(recommendation, vms, track, current_ratio)
    header = comments(
        recommendation.heading, *(each.text for each in recommendation.warnings), *body.warnings, *_USAGE
    )
    return dataclasses.replace(body, text=f"#!/bin/sh\n{header}{_FUNCTION}{body.text}")
