"""What follows the loss of hosts: where their VMs restart, with no running VM moved, and the load then.

The failure rule: every VM restarts within the hard limits and the rules, and the survivors pass their full
capacity in at most `goal.failover_risk` of their hours.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from protorail_jax.planner.consolidation import exact, moving
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout, group_members
from protorail_jax.planner.consolidation.limits import MEMORY

MOST_LOSSES = 5000  # sets of hosts that are tried for a finished plan
FEW_LOSSES = 120  # and during the search, and for the load; but always every single host
MOST_EXACT_CHOICES = 300  # of a unit and a host, after one loss
NEAR_FULL = 0.95  # from this share of the capacity an hour counts in part, since the next weeks will differ
MENDS = 8


class Occupancy(NamedTuple):
    """All that a restart depends on. It may have more units than the cluster: new VMs, whose use is flat."""

    cluster: Cluster
    where: np.ndarray  # [U] -1 for a unit that need not restart
    need: np.ndarray  # [U, R]
    size: np.ndarray  # [U]
    groups: np.ndarray  # [U, M]
    may_go: np.ndarray  # [U, H] by all rules but the hard limits
    peaks: np.ndarray  # [U, W]
    rise: np.ndarray  # [U, H] the share by which the unit would raise the host's cost
    log_cost: np.ndarray  # [H] against the full capacity
    free: np.ndarray  # [H, R]
    load: np.ndarray  # [H, N, W]

    @classmethod
    def of(cls, layout: Layout) -> "Occupancy":
        cluster, cost = layout.cluster, layout.cost.sum(axis=1)
        running_rivals = group_members(cluster, np.where(cluster.vms.runs, layout.host, -1))[cluster.groups]
        return cls(
            cluster,
            np.where(cluster.runs, layout.where, -1),
            cluster.need,
            cluster.size,
            cluster.groups,
            cluster.can_run & ~running_rivals.any(axis=1),
            cluster.peaks,
            (cluster.lift @ (layout.cost / cost[:, None]).T - 1).clip(1e-9),
            np.log(cost) - cluster.theta * (cluster.full - cluster.line),
            layout.free + cluster.limit_after_failure - cluster.limit,
            layout.load,
        )

    def with_new_vms(
        self, hosts: np.ndarray, need: np.ndarray, cores: float, can_run: np.ndarray
    ) -> "Occupancy":
        """With a VM on each of `hosts`, which takes the [R] `need`, and may restart on the [H] `can_run`."""
        cluster, added = self.cluster, np.bincount(hosts, minlength=len(self.free))
        values = {
            "need": need,
            "size": cluster.bulk(need).max(),
            "groups": len(cluster.apart_groups),
            "may_go": can_run,
            "peaks": np.float32(cores),
            "rise": np.expm1(cluster.theta * cores),
        }
        longer: dict[str, Any] = {
            name: np.concatenate([old, np.broadcast_to(value, (len(hosts), *old.shape[1:]))])
            for name, value in values.items()
            for old in [getattr(self, name)]
        }
        return self._replace(
            where=np.append(self.where, hosts),
            log_cost=self.log_cost + cluster.theta * cores * added,
            free=self.free - added[:, None] * need,
            load=self.load + (cores * added).astype(np.float32)[:, None, None],
            **longer,
        )


class Restarts(NamedTuple):
    """L losses, after each of which up to C units restart."""

    lost: np.ndarray  # [L, H] bool
    unit: np.ndarray  # [L, C] -1 for none
    host: np.ndarray  # [L, C] -1 where it found no host

    @property
    def stranded(self) -> np.ndarray:
        return (self.unit >= 0) & (self.host < 0)


def losses(now: Occupancy, keep: np.ndarray, most: int) -> np.ndarray:
    """[L, H] every set of `spare_hosts` kept hosts, the gravest first; of too many, those of the gravest."""
    cluster = now.cluster
    memory = cluster.bulk(cluster.limit_after_failure - now.free / 2)[:, MEMORY]
    gravity = memory + (cluster.full + now.load[:, 0].mean(axis=1)) / (2 * cluster.full.max())
    hosts = np.flatnonzero(keep)[np.argsort(-gravity[keep], kind="stable")]
    spare, most = min(cluster.goal.spare_hosts, len(hosts)), max(most, len(hosts))
    among = max(count for count in range(spare, len(hosts) + 1) if math.comb(count, spare) <= most)
    ranks = sorted(itertools.combinations(range(among), spare), key=sum)
    lost = np.zeros((len(ranks), len(keep)), bool)
    np.put_along_axis(lost, hosts[np.array(ranks, int)], True, axis=1)
    return lost


def greedy_restarts(now: Occupancy, keep: np.ndarray, lost: np.ndarray, choice: str) -> Restarts:
    """For all losses at once. Each unit, the largest first, takes the best host that it fits.

    The `choice` of host is by the "least_risk", the "least_memory" left or the "most_memory" left.
    """
    no_group = len(now.cluster.apart_groups)
    grouped, bulk = now.groups[:, 0] < no_group, now.cluster.bulk(now.need).max(axis=1)
    order = np.lexsort((~grouped, -now.size if choice == "least_risk" else -bulk))
    displaced = lost[:, now.where[order]] & (now.where[order] >= 0)
    ranks = np.argsort(~displaced, axis=1, kind="stable")[:, : displaced.sum(axis=1).max()]
    unit = np.where(np.take_along_axis(displaced, ranks, axis=1), order[ranks], -1)
    host, need = np.full_like(unit, -1), now.need.T
    free = np.where(keep & ~lost, now.free.T.copy()[:, None], -1)  # [R, L, H], for speed
    log_cost, log_rise = np.tile(now.log_cost, (len(lost), 1)), np.log(now.rise)
    for rank, units in enumerate(unit.T):
        fits = now.may_go[units] & (free >= need[:, units, None]).all(axis=0) & (units >= 0)[:, None]
        # Rivals from two lost hosts must not meet on a third.
        loss, earlier = np.nonzero(grouped[units, None] & grouped[unit[:, :rank]] & (host[:, :rank] >= 0))
        own, theirs = now.groups[units[loss], :, None], now.groups[unit[loss, earlier], None]
        meet = ((own == theirs) & (own < no_group)).any(axis=(1, 2))
        fits[loss[meet], host[loss, earlier][meet]] = False
        if choice == "least_risk":
            score = log_cost + log_rise[units]
        else:
            score = free[MEMORY] * (1 if choice == "least_memory" else -1)
        placed = np.flatnonzero(fits.any(axis=1))
        host[placed, rank] = chosen = np.where(fits, score, np.inf).argmin(axis=1)[placed]
        free[:, placed, chosen] -= need[:, units[placed]]
        log_cost[placed, chosen] += np.log1p(now.rise[units[placed], chosen])
    return Restarts(lost, unit, host)


def restarts(now: Occupancy, keep: np.ndarray, lost: np.ndarray) -> tuple[Restarts, bool]:
    """The best restarts found, and whether it is proved that the first loss that strands a VM must do so.

    Each VM goes where it adds least risk. If that strands one, best fit is tried, and then the exact solver.
    """
    after = greedy_restarts(now, keep, lost, "least_risk")
    if len(hard := np.flatnonzero(after.stranded.any(axis=1))):
        tight = greedy_restarts(now, keep, lost[hard], "least_memory")
        width = tight.unit.shape[1]
        after.unit[hard, :width], after.host[hard, :width] = tight.unit, tight.host
    for loss in np.flatnonzero(after.stranded.any(axis=1)):
        units = after.unit[loss, after.unit[loss] >= 0]
        solved = exact.assignment(
            now.need[units],
            now.free,
            now.may_go[units] & keep & ~lost[loss],
            exact.rival_sets(now.groups[units], len(now.cluster.apart_groups)),
            np.zeros((len(units), len(keep))),
            MOST_EXACT_CHOICES,
        )
        if solved.host is None:
            return after, solved.impossible
        after.host[loss, : len(units)] = solved.host
    return after, False


def peaks_after(
    now: Occupancy, after: Restarts, loss: int, rough: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The [H] hosts that run VMs after a loss, and all hosts' [H, W] hourly peaks.

    `rough` is quicker and never lower: it adds hourly peaks to a `load` of one slot, as if they coincided.
    """
    placed = after.host[loss] >= 0
    units, hosts, own = after.unit[loss, placed], after.host[loss, placed], now.cluster.cores
    load = now.load.copy()
    for unit, host in zip(units.tolist(), hosts.tolist(), strict=True):
        load[host] += now.peaks[unit] if rough or unit >= len(own) else own[unit]
    running = np.isin(np.arange(len(load)), np.append(now.where, hosts)) & ~after.lost[loss]
    return running, load.max(axis=1)


def _nearly_full(shares: np.ndarray) -> np.ndarray:
    return ((shares - NEAR_FULL) / (1 - NEAR_FULL)).clip(0, 1)


def overload(cluster: Cluster, running: np.ndarray, peaks: np.ndarray) -> float:
    """The share of the [H] `running` hosts' hours in which their [H, W] `peaks` pass the full capacity.

    Near misses count in part, but for those of a VM that nearly fills the largest host by itself.
    """
    seen, largest = np.isfinite(cluster.usage.age), cluster.full.max()
    shares = peaks[running][:, seen] / cluster.full[running, None]
    alone = cluster.peaks[cluster.highest > NEAR_FULL * largest][:, seen] / largest
    hours = max((shares > 1 + 1e-6).sum(), _nearly_full(shares).sum() - _nearly_full(alone).sum())
    return float(hours / max(shares.size, 1))


def short_in_all(cluster: Cluster, keep: np.ndarray, more: np.ndarray | int = 0) -> np.ndarray:
    """[R] what the kept hosts lack together, with the growth and `more`, once the largest are lost."""
    limits, spare = cluster.limit_after_failure[keep & cluster.hosts.usable], cluster.goal.spare_hosts
    unharmed = (cluster.limit + cluster.limits.tolerance)[keep].sum(axis=0)
    left = np.minimum(np.sort(limits, axis=0)[::-1][spare:].sum(axis=0), unharmed)
    return cluster.need.sum(axis=0) * (1 + cluster.goal.growth) + more - left


def pooled_overload(cluster: Cluster, keep: np.ndarray) -> float:
    """The share of hours in which the load passes all that is left once the largest hosts are lost."""
    left = np.sort(cluster.full[keep & cluster.hosts.usable])[::-1][cluster.goal.spare_hosts :].sum()
    return float((cluster.pooled_peaks > left)[np.isfinite(cluster.usage.age)].mean())


def too_few(cluster: Cluster, keep: np.ndarray) -> bool:
    """Whether the hosts would fail the rule even as one large host."""
    too_slow = cluster.goal.spare_hosts > 0 and pooled_overload(cluster, keep) > cluster.goal.failover_risk
    return too_slow or bool((short_in_all(cluster, keep) > 0).any())


def _may_fill(now: Occupancy, after: Restarts, highest: np.ndarray) -> np.ndarray:
    """[L] whether a survivor could come near its capacity, if its [H] `highest` load met every VM's."""
    loss, rank = np.nonzero(after.host >= 0)
    worst = np.tile(highest, (len(after.lost), 1))
    np.add.at(worst, (loss, after.host[loss, rank]), now.peaks.max(axis=1)[after.unit[loss, rank]])
    return ((worst > NEAR_FULL * now.cluster.full) & ~after.lost).any(axis=1)


def holds(now: Occupancy, keep: np.ndarray, most: int = FEW_LOSSES, aim: float = 1.0) -> bool:
    """Whether the failure rule holds on the hosts `keep`, for up to `most` losses and `aim` of its budget."""
    cluster, keep = now.cluster, keep & now.cluster.hosts.usable
    if not cluster.goal.spare_hosts:
        return True
    after = restarts(now, keep, losses(now, keep, most))[0]
    budget = aim * cluster.goal.failover_risk if cluster.goal.failover_risk < 1 else 1
    hourly = now._replace(load=now.load.max(axis=1, keepdims=True))
    in_doubt = _may_fill(now, after, hourly.load.max(axis=(1, 2)))[: max(FEW_LOSSES, keep.sum())]
    return not after.stranded.any() and all(
        overload(cluster, *peaks_after(hourly, after, loss, rough=True)) <= budget
        or overload(cluster, *peaks_after(now, after, loss)) <= budget
        for loss in np.flatnonzero(in_doubt).tolist()
    )


def survives(layout: Layout, keep: np.ndarray, most: int = FEW_LOSSES, aim: float = 1.0) -> bool:
    return not too_few(layout.cluster, keep) and holds(Occupancy.of(layout), keep, most, aim)


def secure(layout: Layout, keep: np.ndarray) -> bool:
    """Gathers scattered free memory until every VM could restart. Moves nothing if that fails."""
    cluster, before = layout.cluster, len(layout.moves)
    keep = keep & cluster.hosts.usable
    for _ in range(0 if too_few(cluster, keep) else MENDS):
        now = Occupancy.of(layout)
        after = restarts(now, keep, losses(now, keep, FEW_LOSSES))[0]
        if not after.stranded.any():
            return True
        loss, rank = np.argwhere(after.stranded)[0]
        unit, headroom = after.unit[loss, rank], cluster.limit_after_failure - cluster.limit
        takes_it = now.may_go[unit] & (now.free >= now.need[unit]).all(axis=1)
        among = keep & ~after.lost[loss] & cluster.can_run[unit] & ~takes_it
        reason = f"Leaves room to restart {cluster.vms.name[cluster.members[unit][0]]} if its host fails"
        if moving.make_room(layout, unit, among, keep, reason, headroom) is None:
            break
    layout.undo(before)
    return False
