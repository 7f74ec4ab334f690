"""All that is planned, and its clusters as the search takes them."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.core import votes
from protorail_jax.core.arrays import Array
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.text import listed
from protorail_jax.planner.consolidation import what_if
from protorail_jax.planner.consolidation.cluster import Cluster, groups_of
from protorail_jax.planner.consolidation.records import Goal, HostTable, Vms
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS, shares_of, totals, usage_of
from protorail_jax.planning import borders, borrowing, costs, demand, memory
from protorail_jax.planning.capacity import with_capacity
from protorail_jax.planning.hosts import hosts_like
from protorail_jax.planning.options import PlanOptions
from protorail_jax.telemetry.trace import Trace

MOST_VMS, MOST_HOSTS = 16_000, 1_000  # in one cluster


@dataclasses.dataclass(frozen=True, eq=False)
class Estate:
    """The tables are those of `vms_of` and `hosts_of`, joined by `estate_of`."""

    trace: Trace
    vms: pd.DataFrame
    hosts: pd.DataFrame  # for a new cluster, the one kind of host to buy
    is_new: bool = False
    advice: tuple[votes.Vote, ...] = ()
    new_sizes: pd.DataFrame | None = None  # by VM, from the table of --resize
    kinds: np.ndarray | None = None  # [K, M] the live prototypes of --checkpoint

    @property
    def hours(self) -> int:
        return int(self.trace.fleet.live.shape[1])


class Needs(NamedTuple):
    """What the VMs count as, in a plan that is made before the hour `end`."""

    end: int
    basis: pd.Series  # by VM, as from `demand.bases`
    unknown_share: float


def estate_of(trace: Trace, vms: pd.DataFrame, hosts: pd.DataFrame | None, options: PlanOptions) -> Estate:
    """Without `hosts`, a new cluster is sized."""
    if is_new := hosts is None:
        vms, hosts = (
            borders.without_hosts(vms),
            hosts_like(["new"], options.host_cores, options.host_memory_gb),
        )
    else:
        vms, hosts = borders.joined(vms, hosts, str(options.hosts))
    if not (hosts["state"] == "up").any():
        raise InputError(f"No host is in service; check their state in {options.hosts}.")
    if is_new and not options.frees:
        raise InputError(f"--goal={options.goal} is for hosts that you have; give --hosts.")
    borders.check_affinity(vms)
    for table, noun, most in ((vms, "VMs", MOST_VMS), (hosts, "hosts", MOST_HOSTS)):
        if (counts := table["cluster"].value_counts()).max() > most:
            raise InputError(
                f"One cluster has {counts.max():,} {noun}, and the limit is {most:,}; "
                "divide it with a column cluster."
            )
    return Estate(trace, vms, costs.with_costs(with_capacity(hosts, options.thread_gain), options), is_new)


def needs_of(estate: Estate, options: PlanOptions, end: int) -> Needs:
    basis = demand.bases(estate.trace, estate.vms, end, options.stopped == "reserve")
    return Needs(end, basis, demand.unknown_share(estate.trace, estate.vms, basis, end))


def host_table(hosts: pd.DataFrame, slots: int, goal: str | None = "hosts") -> HostTable:
    """Without agents, and with none that must stay. `slots` is N."""
    return HostTable(
        name=hosts.index.to_numpy(object),
        **{name: hosts[name].to_numpy(float) for name in ("cpus", "capacity", "reservable", "memory_gb")},
        tier_gb=hosts["memory_tier_gb"].to_numpy(float),
        usable=(hosts["state"] == "up").to_numpy(),
        stays=np.zeros(len(hosts), bool),
        cost=costs.objective(hosts, goal)[1],
        own_memory_gb=hosts["reserved_memory_gb"].to_numpy(float),
        own_cores=np.zeros((len(hosts), slots, WINDOW_HOURS), np.float32),
    )


def doubtful(vms: pd.DataFrame, basis: pd.Series) -> pd.DataFrame:
    """By VM, the doubts under which no host of its cluster can be freed."""
    takes_room = ~basis[vms.index].isin(demand.NO_ROOM) & ~vms["just_deleted"]
    runs_somewhere = takes_room & ~vms["stopped"] & ((vms["row"] >= 0) | vms["said_running"])
    doubts = {
        "memory": takes_room & (vms["memory_gb"] == 0),
        "host": runs_somewhere & (vms["host"] == ""),
        "half": vms["has_hidden_half"],
    }
    return pd.DataFrame(doubts)


def disputed(vms: pd.DataFrame) -> pd.DataFrame:
    """The VMs that the last day's telemetry has on another host than the inventory."""
    both = (
        (vms["listed_host"] != "")
        & (vms["seen_host"].fillna("") != "")
        & (vms["silent_hours"] < HOURS_PER_DAY)
    )
    return vms[both & (vms["listed_host"] != vms["seen_host"])]


def undercounted(estate: Estate) -> pd.Series:
    """For the hosts that state more VMs than are known on them: how many are known."""
    known = estate.vms["host"].value_counts().reindex(estate.hosts.index, fill_value=0)
    return known[known < estate.hosts["own_vm_count"]]


def _advised(estate: Estate, rows: np.ndarray, end: int) -> Array:
    """[V] what down-votes add at the worst hour to come, since a placement stays."""
    turns = np.array([end, *(turn for vote in estate.advice for turn in (vote.start, vote.stop))])
    to_come = turns[(turns >= end) & np.isfinite(turns)]
    return votes.extra_share(votes.tally(estate.advice, rows, to_come, period=1e-6).min(axis=0))


def _reserved_cores(vms: pd.DataFrame, hosts: pd.DataFrame) -> np.ndarray:
    """[V] in cores of speed 1."""
    mhz_a_core = (hosts["core_mhz"] / hosts["relative_speed"]).min()
    if np.isnan(mhz_a_core) and vms["reserved_mhz"].any():  # each vCPU may be reserved in full
        return np.maximum(vms["reserved_cores"], vms["vcpus"] * (vms["reserved_mhz"] > 0)).to_numpy()
    speed = vms["host"].map(hosts["relative_speed"]).fillna(hosts["relative_speed"].max())
    return np.fmax(vms["reserved_cores"] * speed, vms["reserved_mhz"] / mhz_a_core).to_numpy()


def _vms(estate: Estate, needs: Needs, vms: pd.DataFrame, hosts: pd.DataFrame) -> Vms:
    runs, host = ~needs.basis[vms.index].isin(demand.NO_ROOM).to_numpy(), hosts.index.get_indexer(vms["host"])
    # A VM that is off need not start where it rests, and gives way where a group has too few hosts.
    crowded = {
        name
        for name, members in groups_of(vms["anti_affinity"]).items()
        if len(members) > (hosts["state"] == "up").sum()
    }
    apart = [
        names if running else tuple(set(names) - crowded)
        for names, running in zip(vms["anti_affinity"], runs, strict=True)
    ]
    return Vms(
        name=vms.index.to_numpy(object),
        vcpus=np.where(runs, vms["vcpus"], np.minimum(vms["vcpus"], hosts["cpus"].to_numpy()[host])),
        memory_gb=vms["memory_gb"].to_numpy() * runs,
        held_gb=memory.held_gb(
            estate.trace, vms, needs.basis[vms.index].isin(demand.CAUTIOUS).to_numpy(), needs.end
        ),
        reserved_cores=_reserved_cores(vms, hosts) * runs,
        host=host,
        runs=runs,
        movable=vms["movable"].to_numpy(),
        anti_affinity=pd.Series(apart, dtype=object).to_numpy(),
        affinity=vms["affinity"].to_numpy(),
        allowed_hosts=vms["allowed_hosts"].to_numpy(),
    )


def _cluster(
    estate: Estate, needs: Needs, options: PlanOptions, name: str, vms: pd.DataFrame, contested: set[str]
) -> Cluster:
    """The `contested` hosts may have more VMs than are known, and so they stay."""
    trace, basis, rows = estate.trace, needs.basis[vms.index], vms["row"].to_numpy()
    hosts = estate.hosts if estate.is_new else estate.hosts[estate.hosts["cluster"] == name]
    advised = np.asarray(_advised(estate, rows, needs.end))
    lender = borrowing.lenders(estate.kinds, trace.fleet, vms, basis, needs.end)
    usage = usage_of(
        trace.fleet,
        rows,
        needs.end,
        vms["vcpus"].to_numpy() * ~basis.isin(demand.NO_ROOM).to_numpy(),
        demand.measured_speeds(trace, vms, estate.hosts, needs.end),
        demand.least_shares(trace, vms, basis, needs.end, needs.unknown_share, lender.max(axis=1) >= 0),
        advised,
        lender,
    )
    table, is_agent = (
        host_table(hosts, shares_of(trace.fleet).shape[2], options.goal),
        (vms["role"] == "agent").to_numpy(),
    )
    agents, runs = vms[is_agent], ~basis[is_agent].isin(demand.NO_ROOM).to_numpy()
    # A new cluster's hosts each get the agents of the host that has most.
    homes = pd.factorize(agents["host"])[0] if estate.is_new else hosts.index.get_indexer(agents["host"])
    count = max(homes.max(initial=0) + 1, len(hosts))
    cores = totals(usage.cores[is_agent], homes, count)
    memory_gb, reserved = (
        totals(sizes * runs, homes, count)
        for sizes in (agents["memory_gb"].to_numpy(), _reserved_cores(vms, hosts)[is_agent])
    )
    own = [memory_gb.argmax()] if estate.is_new else slice(None)
    in_doubt = doubtful(vms, basis).any(axis=None) and (vms["host"] != "").any()
    table = table._replace(
        own_cores=cores[own],
        reservable=(table.reservable - reserved[own]).clip(1e-6),
        own_memory_gb=table.own_memory_gb + memory_gb[own],
        stays=in_doubt | hosts.index.isin(contested),
    )
    goal = Goal._make(getattr(options, field) for field in Goal._fields)
    goal = goal if options.memory == "used" else goal._replace(memory_risk=None)
    at_full_size = basis.isin(demand.CAUTIOUS).to_numpy() | (advised > 0)
    if not estate.is_new and hosts["alone"].all():
        goal = goal._replace(spare_hosts=0)
    cluster = Cluster(
        name,
        _vms(estate, needs, vms[~is_agent], hosts),
        table,
        goal,
        usage.take(~is_agent),
        (needs.unknown_share, float(demand.speeds_of(trace, estate.hosts).max())),
        memory.use_of(trace, vms[~is_agent], at_full_size[~is_agent], needs.end),
    )
    return what_if.on_new_hosts(cluster, table) if estate.is_new else cluster


def clusters_of(estate: Estate, needs: Needs, options: PlanOptions) -> list[Cluster]:
    """Those that have VMs to place. A VM that takes no room and is on no host is not placed."""
    homeless = (estate.vms["host"] == "") | estate.is_new
    vms = estate.vms[~(needs.basis.isin(demand.NO_ROOM) & homeless) & ~estate.vms["left_behind"]]
    contested = {*disputed(estate.vms)["seen_host"], *undercounted(estate).index}
    clusters = [
        _cluster(estate, needs, options, str(name), own, contested)
        for name, own in vms.groupby("cluster")
        if (own["role"] != "agent").any()
    ]
    if not clusters:
        raise InputError(f"There is no VM to plan for: {listed(estate.vms.index)} are agents, or are off.")
    return clusters


def synthetic_estate(trace: Trace, vms: pd.DataFrame, options: PlanOptions) -> Estate:
    """The synthetic fleet's running VMs, dealt at random to hosts of two sizes, with a few pairs and pins."""
    vms, rng = vms[vms["silent_hours"] == 0].copy(), np.random.default_rng(0)
    count = max(3, round(vms["vcpus"].sum() / 120))
    cores = np.where(np.arange(count) % 2, 64.0, 96.0)
    names, dealt = [f"host-{index + 1:02d}" for index in range(count)], np.zeros(count)
    for vm in rng.permutation(vms.index):
        host = np.argmin(dealt / cores * rng.lognormal(0, 0.3, count))
        vms.loc[vm, "host"], dealt[host] = names[host], dealt[host] + vms.loc[vm, "vcpus"]
    order = np.arange(len(vms))
    vms["anti_affinity"] = [(f"pair-{vm // 2 + 1}",) if vm // 2 < len(vms) // 30 else () for vm in order]
    vms["movable"] = order < len(vms) - 2
    return estate_of(trace, vms, hosts_like(names, cores, 16 * cores), options)
